"""LG-FedAvg, from "Think Locally, Act Globally" (Liang et al., 2020)."""

from dataclasses import dataclass

from fedjax_act.federated.algorithms.fedper import FedPer
from fedjax_act.federated.layers import Path
from fedjax_act.federated.loss import Variables
from fedjax_act.trees import leaf_paths


@dataclass(frozen=True)
class LGFedAvg(FedPer):
    """LG-FedAvg (Liang et al., 2020): clients share the last layers, and keep the first ones.

    It is FedPer the other way round. The authors start it from a model that FedAvg has trained.

    Attributes:
        layers: The shared layers, in the form that `FedPer` takes. By default it is the last.
        upload_personal: Sends the personal layers too, so that the server's model has their mean.
    """

    def _personal_paths(self, variables: Variables) -> set[Path]:
        shared = super()._personal_paths(variables)
        return {path[1:] for path in leaf_paths(variables)} - shared
