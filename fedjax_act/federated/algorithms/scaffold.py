"""SCAFFOLD (Karimireddy et al., 2020), with its second, cheaper estimate of a client's drift."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_act.federated.federate import federate
from fedjax_act.federated.keywords import ClientOptimizer, Rate
from fedjax_act.federated.loss import Loss, Variables
from fedjax_act.federated.rule import Reply, Rule, Tally
from fedjax_act.federated.state import Algorithm
from fedjax_act.federated.visit import Visit
from fedjax_act.trees import PyTree


def scaffold(loss: Loss, optimizer: ClientOptimizer, *, rate: Rate, **options: Any) -> Algorithm:
    """Makes SCAFFOLD. It is `federate(Scaffold(), ...)`, and takes all that `fedavg` does.

    `rate` is the optimiser's learning rate, or a function from the number of rounds done to it.
    `init` needs the number of `clients`.
    """
    return federate(Scaffold(), loss, optimizer, rate=rate, **options)


@dataclass(frozen=True)
class Scaffold(Rule):
    """SCAFFOLD (Karimireddy et al., 2020): each local step is corrected for the client's drift.

    The memories are the control variates: c on the server, and c_i on client i. After the
    optimiser's step, a client moves by `rate * (c_i - c)`.
    """

    def server_memory(self, variables: Variables) -> PyTree:
        return optax.tree.zeros_like(variables["params"])

    client_memory = server_memory

    def step(self, visit: Visit, step: PyTree) -> PyTree:
        # After the optimiser: c_i already holds momentum's gain, which must not apply twice.
        drift = optax.tree.sub(visit.client_memory, visit.server_memory)
        return optax.tree.add_scale(step, visit.rate, drift)

    def reply(self, visit: Visit, trained: Variables) -> Reply:
        update = optax.tree.sub(trained, visit.server)
        reach = visit.steps * visit.rate
        change = jax.tree.map(
            # A rate that has decayed to 0 moves nothing, and so shows no drift.
            lambda moved, c: jnp.where(reach > 0, -moved / reach - c, 0),
            update["params"],
            visit.server_memory,
        )
        memory = optax.tree.add(visit.client_memory, change)
        return Reply(update=update, extra=change, client_memory=memory)

    def combine(self, tally: Tally) -> tuple[Variables, PyTree]:
        return tally.update, optax.tree.add_scale(tally.server_memory, tally.share, tally.extra)
