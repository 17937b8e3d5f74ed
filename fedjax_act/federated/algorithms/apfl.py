"""APFL, from "Adaptive Personalized Federated Learning" (Deng et al., 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import InputError, check_number
from fedjax_act.federated.loss import LossOutput, Variables
from fedjax_act.federated.rule import Reply, Rule
from fedjax_act.federated.visit import Learner, Visit
from fedjax_act.trees import PyTree, inner_product


@dataclass(frozen=True)
class APFL(Rule):
    """APFL (Deng et al., 2020): a client uses the mixture `alpha * v + (1 - alpha) * w`.

    The shared model w trains as under FedAvg. In each of its steps, the client's own weights v,
    and its own alpha, descend on the mixture's loss. Alpha takes plain steps at the clients' rate,
    and stays between 0 and 1. A client is tested with the server's w, and with the statistics
    that its mixture left in training.

    Attributes:
        alpha: The share of a client's own weights, at first.
        adaptive: Whether each client learns its alpha.
    """

    alpha: ArrayLike = 0.5
    adaptive: bool = True

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "from 0 to 1", lambda value: 0 <= value <= 1)
        if not isinstance(self.adaptive, bool):
            raise InputError(f"adaptive must be true or false, not {self.adaptive!r}.")

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 2

    def client_memory(self, variables: Variables) -> PyTree:
        return {"own": variables, "alpha": jnp.asarray(self.alpha, float)}

    def personalize(self, variables: Variables, client_memory: PyTree) -> Variables:
        own, alpha = client_memory["own"], client_memory["alpha"]
        return {**own, "params": _mixture(alpha, own["params"], variables["params"])}

    def start_from(self, visit: Visit) -> Variables:
        return visit.server

    def before_training(self, visit: Visit) -> tuple[Learner, jax.Array]:
        return visit.learner(visit.client_memory["own"]), visit.client_memory["alpha"]

    def each_step(
        self, visit: Visit, params: PyTree, output: LossOutput
    ) -> tuple[Learner, jax.Array]:
        own, alpha = visit.prepared
        gradient, own = visit.differentiate(own, at=_mixture(alpha, own.params, params))
        moved = visit.descend(own, tree.scale(alpha, gradient))
        if self.adaptive:
            slope = inner_product(tree.sub(own.params, params), gradient)
            alpha = jnp.clip(alpha - visit.rate * slope, 0, 1)
        return moved, alpha

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        own, alpha = visit.prepared
        memory = {"own": own.variables, "alpha": alpha}
        return Reply(update=tree.sub(trained, visit.server), client_memory=memory)


def _mixture(alpha: jax.Array, own: PyTree, shared: PyTree) -> PyTree:
    return tree.add(tree.scale(alpha, own), tree.scale(1 - alpha, shared))
