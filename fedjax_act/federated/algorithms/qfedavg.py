"""q-FedAvg, from "Fair Resource Allocation in Federated Learning" (Li et al., 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import (
    FORWARDS_IN_A_STEP,
    Reply,
    Rule,
    Tally,
    Visit,
    with_scaled_params,
)
from fedjax_act.trees import PyTree

_ROUNDING = 1e-6  # by which a loss of 0 may come out below it


@dataclass(frozen=True)
class QFedAvg(Rule):
    """q-FedAvg (Li et al., 2020): clients with a high loss weigh more, for even accuracy.

    With F a client's loss at the server's model, and u its update, the server moves by
    `mean(F^q * u) / mean(F^q + q * F^(q - 1) * |u|^2 / rate)`. This is the paper's step, with
    its Lipschitz constant at `1 / rate`. The mean of F is logged as "start_loss". A
    negative F has no such power, so the client then counts as diverged.

    Attributes:
        q: The weight of fairness. At 0 this is FedAvg.
    """

    q: ArrayLike = 0.1

    def __post_init__(self) -> None:
        check_number("q", self.q, "at least 0", lambda value: value >= 0)

    def relative_work(self, epochs: ArrayLike) -> ArrayLike:
        return 1 + 1 / epochs / FORWARDS_IN_A_STEP  # The loss is measured before the training.

    def before_training(self, visit: Visit) -> jax.Array:
        loss = visit.loss(visit.start["params"])
        return jnp.where(loss < -_ROUNDING, jnp.nan, jnp.maximum(loss, 1e-10))

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        loss = visit.prepared
        update = tree.sub(trained, visit.server)
        # A rate that has decayed to 0 moves nothing.
        spread = tree.norm(update["params"], squared=True) / jnp.maximum(visit.rate, 1e-30)
        return Reply(
            update=with_scaled_params(update, loss**self.q),
            extra=loss**self.q * (1 + self.q * spread / loss),
            metrics={"start_loss": loss},
        )

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        # Privacy's noise can take the divisor below 0.
        factor = jnp.where(tally.extra > 1e-30, 1 / tally.extra, 0)
        return with_scaled_params(tally.update, factor), None
