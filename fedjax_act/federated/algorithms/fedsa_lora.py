"""FedSA-LoRA, from "Selective Aggregation for Low-Rank Adaptation in Federated Learning"."""

from dataclasses import dataclass, field

from fedjax_act.errors import InputError
from fedjax_act.federated.algorithms.fedper import FedPer
from fedjax_act.federated.layers import Path
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Rule
from fedjax_act.nn.lora import LORA_A
from fedjax_act.trees import leaf_paths


@dataclass(frozen=True)
class FedSALoRA(FedPer):
    """FedSA-LoRA (Guo et al., 2025): clients share each adapter's A, and keep B and the head.

    Attributes:
        upload_personal: Sends B and the head too, so that the server's model has their mean.
    """

    layers: None = field(default=None, init=False)

    def for_whole_model(self, variables: Variables) -> Rule:
        return self

    def _personal_paths(self, variables: Variables) -> set[Path]:
        paths = leaf_paths(variables["params"])
        if not any(path[-1] == LORA_A for path in paths):
            raise InputError("FedSA-LoRA needs adapters that train, as `add_adapters` makes them.")
        return {path for path in paths if path[-1] != LORA_A}
