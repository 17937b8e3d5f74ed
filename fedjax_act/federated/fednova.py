"""FedNova (Wang et al., 2020)."""

from dataclasses import dataclass
from typing import Unpack

import jax
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import Algorithm
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.federated.options import ClientOptimizer, Keywords
from fedjax_act.federated.rounds import federate
from fedjax_act.federated.rule import Reply, Rule, Tally, Visit
from fedjax_act.trees import PyTree


def fednova(
    loss: Loss, optimizer: ClientOptimizer, *, momentum: ArrayLike, **options: Unpack[Keywords]
) -> Algorithm:
    """`fedavg`, in which a client that takes more steps does not pull harder for it.

    `optimizer` is SGD, and `momentum` is its momentum, or 0.
    """
    if isinstance(momentum, int | float) and not 0 <= momentum < 1:
        raise InputError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
    if options.get("keep_momentum"):
        raise InputError("fednova counts on momentum that starts at 0. Leave keep_momentum out.")
    return federate(_FedNova(momentum), loss, optimizer, **options)


@dataclass(frozen=True)
class _FedNova(Rule):
    momentum: ArrayLike

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        # The sum of all gradients' weights in the update. Its closed form cancels badly in float32.
        def add_step(_: jax.Array, sums: PyTree) -> PyTree:
            velocity = self.momentum * sums[0] + 1
            return velocity, sums[1] + velocity

        work = jax.lax.fori_loop(1, visit.steps, add_step, (1.0, 1.0))[1]
        return Reply(update=_scaled(optax.tree.sub(trained, visit.server), 1 / work), extra=work)

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        return _scaled(tally.update, tally.extra), None


def _scaled(update: Variables, factor: jax.Array) -> Variables:
    return {**update, "params": optax.tree.scale(factor, update["params"])}
