"""What every algorithm is: pure functions, a state and a report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
from jax.typing import ArrayLike

from fedjax_act.data.clients import Cohort
from fedjax_act.federated.loss import Variables
from fedjax_act.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """Everything that passes from one round to the next."""

    variables: Variables  # the server's model, after the last good round
    round: jax.Array  # good rounds so far
    diverged: jax.Array  # once true, `step` changes nothing
    key: jax.Array
    server_optimizer_state: PyTree
    client_optimizer_state: PyTree  # a row for each client; None unless it is kept
    server_memory: PyTree = None  # the algorithm's own
    client_memory: PyTree = None  # the same, with a row for each client


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RoundInfo:
    """What happened in one round."""

    clients: jax.Array  # [cohort] ids
    client_diverged: jax.Array  # [cohort]; true where a loss or a variable was not finite
    train_loss: jax.Array  # the mean over all samples that the other clients saw; NaN if none
    samples: jax.Array  # real samples trained on, counted once an epoch


class Init(Protocol):
    def __call__(
        self, key: jax.Array, variables: Variables, *, clients: int | None = None
    ) -> State:
        """`clients`, their number, is needed only where they keep state between rounds."""
        ...


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """`init(key, variables)` gives a state, and `step(state, data, cohort)` runs one round.

    `client_models(state, data, cohort)` gives the cohort's variables as they are before that
    round's aggregation, stacked. `personal(state, client)` gives the variables that one client
    would use now, which are the server's unless it keeps some of its own.
    """

    init: Init
    step: Callable[[State, PyTree, Cohort], tuple[State, RoundInfo]]
    client_models: Callable[[State, PyTree, Cohort], Variables]
    personal: Callable[[State, ArrayLike], Variables]
