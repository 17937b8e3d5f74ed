"""Per-FedAvg, from "Personalized Federated Learning with Theoretical Guarantees" (2020)."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_number, check_whole
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class PerFedAvg(Rule):
    """Per-FedAvg (Fallah et al., 2020): the shared model learns to be good after one local step.

    This is the first-order form. With g a batch's gradient at w, the optimiser gets the next
    batch's gradient at `w - alpha * g`. To be tested, a client takes that plain step on a batch
    of its training samples.

    Attributes:
        alpha: The rate of the step by which a client adapts.
        test_steps: The number of such steps before a test.
    """

    alpha: ArrayLike = 0.01
    test_steps: int = 1

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, "at least 0", lambda value: value >= 0)
        check_whole("test_steps", self.test_steps)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 2

    def gradient(self, visit: Visit, params: PyTree, gradient: PyTree) -> PyTree:
        adapted = optax.tree.sub(params, optax.tree.scale(self.alpha, gradient))
        return visit.next_batch().loss_gradient(adapted)

    def adapt(self, visit: Visit) -> Variables:
        plain = optax.sgd(jnp.asarray(self.alpha))
        return visit.fit(visit.own, steps=self.test_steps, optimizer=plain)
