"""FedProx (Li et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_number
from fedjax_act.federated.federate import federate
from fedjax_act.federated.keywords import ClientOptimizer
from fedjax_act.federated.loss import Loss
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.state import Algorithm
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class FedProx(Rule):
    """FedProx (Li et al., 2020): clients add `mu / 2 * |w - start|^2` to their loss.

    Attributes:
        mu: The pull toward the round's starting weights.
    """

    mu: ArrayLike = 0.01

    def __post_init__(self) -> None:
        check_number("mu", self.mu, "at least 0", lambda value: value >= 0)

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        pull = jax.grad(proximal_term, argnums=1)(self.mu, params, visit.start["params"])
        return optax.tree.add(gradient, pull)


def fedprox(
    loss: Loss, optimizer: ClientOptimizer, *, mu: ArrayLike = 0.01, **options: Any
) -> Algorithm:
    """Makes FedProx. It is `federate(FedProx(mu), ...)`, and takes all that `fedavg` does."""
    return federate(FedProx(mu), loss, optimizer, **options)


def proximal_term(mu: ArrayLike, params: PyTree, start: PyTree) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(params, start), squared=True) * mu / 2
