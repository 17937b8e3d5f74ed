"""FedRep, from "Exploiting Shared Representations for Personalized Federated Learning"."""

from dataclasses import dataclass

from jax.typing import ArrayLike

from fedjax_act.errors import check_whole
from fedjax_act.federated.algorithms.fedper import FedPer
from fedjax_act.federated.layers import head_patterns
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import FORWARDS_IN_A_STEP
from fedjax_act.federated.visit import Visit


@dataclass(frozen=True)
class FedRep(FedPer):
    """FedRep (Collins et al., 2021): a client first fits its own head, and then the shared body.

    While one of the two trains, the other is held still. The body trains for the round's epochs.

    Attributes:
        layers: Those of the head, as for `FedPer`.
        upload_personal: Sends the head too, so that the server's model has the heads' mean.
        head_epochs: How long the head trains in a round.
    """

    head_epochs: int = 10

    def __post_init__(self) -> None:
        check_whole("head_epochs", self.head_epochs)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        # The head needs only forward passes of the body.
        return 1 + self.head_epochs / epochs / FORWARDS_IN_A_STEP

    def start_from(self, visit: Visit) -> Variables:
        head = head_patterns(self.layers, visit.own)
        return visit.fit(visit.own, epochs=self.head_epochs, trainable=head, order=1)

    def trainable(self, variables: Variables) -> list[str]:
        return [f"!{pattern}" for pattern in head_patterns(self.layers, variables)]
