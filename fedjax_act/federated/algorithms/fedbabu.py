"""FedBABU, from "Towards Enhanced Representation for Federated Image Classification"."""

from dataclasses import dataclass, replace

from fedjax_act.federated.layers import head_paths, head_patterns
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Rule
from fedjax_act.trees import PyTree, select_leaves


@dataclass(frozen=True)
class FedBABU(Rule):
    """FedBABU (Oh et al., 2022): only the body trains and travels, under a head that stays random.

    A client gets a model of its own by fine-tuning all layers. So give `fine_tune_epochs` too,
    which a run sets to 5.

    Attributes:
        layers: Those of the head, as for `FedPer`.
    """

    layers: str | tuple[str, ...] | None = None

    def trainable(self, variables: Variables) -> list[str]:
        return [f"!{pattern}" for pattern in head_patterns(self.layers, variables)]

    def uploaded_variables(self, variables: Variables) -> PyTree:
        head = head_paths("FedBABU", self.layers, variables)
        # Statistics move even where the weights do not, so they are averaged.
        return select_leaves(variables, lambda path: path[0] != "params" or path[1:] not in head)

    def for_whole_model(self, variables: Variables) -> Rule:
        return replace(self, layers=tuple(head_patterns(self.layers, variables)))
