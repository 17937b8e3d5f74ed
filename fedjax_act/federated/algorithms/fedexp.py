"""FedExP, from "FedExP: Speeding Up Federated Averaging via Extrapolation"."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from optax import tree

from fedjax_act.errors import check_number
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.rule import Reply, Rule, Tally, Visit, with_scaled_params
from fedjax_act.trees import PyTree


@dataclass(frozen=True)
class FedExP(Rule):
    """FedExP (Jhunjhunwala et al., 2023): the server steps further where its clients disagree.

    It multiplies the mean update by `max(1, mean(|update|^2) / 2 / (|mean|^2 + floor))`, and
    logs that as "server_step". As in the authors' code, the floor is `epsilon` times the cohort's
    size times the square of the rate's decay, and the mean of the last two models is tested.

    Attributes:
        epsilon: Bounds the step where the mean update is short.
    """

    epsilon: ArrayLike = 1e-3

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon, "above 0", lambda value: value > 0)

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        update = tree.sub(trained, visit.server)
        return Reply(update=update, extra=tree.norm(update["params"], squared=True))

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        return with_scaled_params(tally.update, self._server_step(tally)), None

    def tested_model(self, tally: Tally, variables: Variables, server_memory: PyTree) -> Variables:
        # The first weights are no round's model.
        last = tree.where(tally.round > 0, tally.server["params"], variables["params"])
        return {**variables, "params": tree.scale(0.5, tree.add(last, variables["params"]))}

    def server_metrics(self, tally: Tally) -> dict[str, jax.Array]:
        return {"server_step": self._server_step(tally)}

    def _server_step(self, tally: Tally) -> jax.Array:
        agreed = tree.norm(tally.mean_update["params"], squared=True)
        floor = self.epsilon * tally.replies * tally.rate_factor**2
        # A rate that has decayed to 0 moves nothing.
        return jnp.maximum(1, tally.extra / (2 * jnp.maximum(agreed + floor, 1e-30)))
