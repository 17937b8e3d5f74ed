"""FedBuff, from "Federated Learning with Buffered Asynchronous Aggregation" (Nguyen et al.)."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_number
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Arrival, Rule


@dataclass(frozen=True)
class FedBuff(Rule):
    """FedBuff (Nguyen et al., 2022): the server steps along the mean of a few stale updates.

    Each update is taken against the model from which its client started, and is multiplied by
    `(1 + staleness) ** -exponent`. The mean is not divided by those factors, so stale replies
    shorten the step.

    Attributes:
        exponent: How much staleness counts. With 0, it does not.
    """

    exponent: ArrayLike = 0.5

    def __post_init__(self) -> None:
        check_number("exponent", self.exponent, "at least 0", lambda value: value >= 0)

    def on_arrival(self, arrival: Arrival, update: Variables) -> Variables:
        discount = 1 / jnp.power(1.0 + arrival.staleness, self.exponent)
        return optax.tree.scale(discount, super().on_arrival(arrival, update))
