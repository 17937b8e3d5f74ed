"""FedDyn, from "Federated Learning Based on Dynamic Regularization" (Acar et al., 2021)."""

from dataclasses import dataclass

from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule, Tally
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class FedDyn(Rule):
    """FedDyn (Acar et al., 2021): a regulariser moves each client's optimum to the global one.

    Client k descends on `loss - <g_k, w> + alpha / 2 * |w - server|^2`, and then sets
    `g_k -= alpha * (w - server)`. The server takes the clients' mean, less `h / alpha`, where h
    is the mean of g over all clients. The memories hold `-g_k / alpha` and `-h / alpha`.

    Only the corrected model is sent. As in the authors' code, the one that is tested is the
    cohort's mean, without the correction.

    Attributes:
        alpha: The regulariser's strength.
    """

    alpha: ArrayLike = 0.01

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "above 0", lambda value: value > 0)

    def server_memory(self, variables: Variables) -> PyTree:
        return tree.zeros_like(variables["params"])

    client_memory = server_memory

    def broadcast(self, server_memory: PyTree) -> None:
        return None

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        pull = tree.add(tree.sub(params, visit.server["params"]), visit.client_memory)
        return tree.add_scale(gradient, self.alpha, pull)

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        update = tree.sub(trained, visit.server)
        return Reply(update=update, client_memory=tree.add(visit.client_memory, update["params"]))

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        memory = tree.add_scale(tally.server_memory, tally.share, tally.mean_update["params"])
        return {**tally.update, "params": tree.add(tally.update["params"], memory)}, memory

    def tested_model(self, tally: Tally, variables: Variables, server_memory: PyTree) -> Variables:
        return {**variables, "params": tree.add(tally.server["params"], tally.update["params"])}
