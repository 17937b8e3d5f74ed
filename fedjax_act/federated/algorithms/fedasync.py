"""FedAsync, from "Asynchronous Federated Optimization" (Xie et al., 2019)."""

from dataclasses import dataclass

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import check_number
from fedjax_act.federated.algorithms.fedprox import FedProx
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Arrival


@dataclass(frozen=True)
class FedAsync(FedProx):
    """FedAsync (Xie et al., 2019): the server mixes each arriving model into its own.

    With `a = mixing * (1 + staleness) ** -exponent`, its next model is `(1 - a) * server + a *
    trained`. Clients train as under FedProx.

    Attributes:
        mu: The pull toward the model from which a client started.
        mixing: The share of a fresh reply, alpha in the paper.
        exponent: How much staleness counts. With 0, it does not.
    """

    mixing: ArrayLike = 0.9
    exponent: ArrayLike = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mixing", self.mixing, "above 0 and at most 1", lambda value: 0 < value <= 1)
        check_number("exponent", self.exponent, "at least 0", lambda value: value >= 0)

    def on_arrival(self, arrival: Arrival, update: Variables) -> Variables:
        share = self.mixing / jnp.power(1.0 + arrival.staleness, self.exponent)
        return optax.tree.scale(share, arrival.from_server(update))
