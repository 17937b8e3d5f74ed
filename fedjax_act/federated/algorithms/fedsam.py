"""FedSAM, from "Generalized Federated Learning via Sharpness Aware Minimization" (Qu et al.)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class FedSAM(Rule):
    """FedSAM (Qu et al., 2022): clients seek flat minima, at two gradients a step.

    With g the batch's gradient at w, the optimiser gets the same batch's gradient at
    `w + rho * g / |g|`. Batch statistics follow the first pass alone.

    Attributes:
        rho: The radius within which the loss should stay low.
    """

    rho: ArrayLike = 0.05

    def __post_init__(self) -> None:
        check_number("rho", self.rho, "at least 0", lambda value: value >= 0)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 2

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        reach = self.rho / jnp.maximum(tree.norm(gradient), 1e-12)
        return visit.loss_gradient(tree.add_scale(params, reach, gradient))
