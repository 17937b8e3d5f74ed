"""Ditto, from "Ditto: Fair and Robust Federated Learning Through Personalization" (Li et al.)."""

from dataclasses import dataclass

from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number, check_whole
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.nn.population import without_population
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class Ditto(Rule):
    """Ditto (Li et al., 2021): beside FedAvg, each client trains a model of its own.

    That model v descends on `loss + lam / 2 * |v - server|^2`. As in the authors' code, it begins
    as the first weights, and gets the shared model's batches. PN's mu and gamma are not pulled,
    since they follow the client's statistics.

    Attributes:
        lam: The pull toward the server's model. With 0, each client trains alone.
        personal_epochs: How long its own model trains in a round. By default as the shared one.
    """

    lam: ArrayLike = 1.0
    personal_epochs: int | None = None

    def __post_init__(self) -> None:
        check_number("lam", self.lam, "at least 0", lambda value: value >= 0)
        if self.personal_epochs is not None:
            check_whole("personal_epochs", self.personal_epochs)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 1 + (self.personal_epochs or epochs) / epochs

    def client_memory(self, variables: Variables) -> Variables:
        return variables

    def personalize(self, variables: Variables, client_memory: Variables) -> Variables:
        return client_memory

    def start_from(self, visit: Visit) -> Variables:
        return visit.server

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        own = visit.fit(visit.own, _Pulled(self.lam), epochs=self.personal_epochs)
        return Reply(update=tree.sub(trained, visit.server), client_memory=own)


@dataclass(frozen=True)
class _Pulled(Rule):
    lam: ArrayLike

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        distance = without_population(tree.sub(params, visit.server["params"]))
        return tree.add_scale(gradient, self.lam, distance)
