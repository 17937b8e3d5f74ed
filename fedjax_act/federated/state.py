"""The state that passes from round to round, a round's report, and the functions on them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
from jax.typing import ArrayLike

from fedjax_act.data.clients import Cohort
from fedjax_act.federated.loss import Variables
from fedjax_act.trees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class State:
    """Everything that passes from one round to the next. It is a pytree.

    Attributes:
        variables: The server's model, after the last good round. Clients train from it.
        tested_variables: The model to test, where the rule names another, and else None.
        round: The number of good rounds so far.
        diverged: Whether a round was not finite. Once it is true, `step` changes nothing.
        key: The random key from which every round's draws are folded.
        server_optimizer_state: That of the server's optax optimiser.
        client_optimizer_state: A row for each client, or None without `keep_momentum`.
        server_memory: What the rule keeps on the server.
        client_memory: What the rule keeps on the clients, with a row for each.
        server_stage_state: That of the attack, the aggregator and the server's transform.
        client_transform_state: That of the clients' transform, with a row for each.
        schedule: Under a `Driver`, the clock, the jobs and the selection's state. Else None.
        past_models: Under an asynchronous one, the models from which running jobs started.
    """

    variables: Variables
    round: jax.Array
    diverged: jax.Array
    key: jax.Array
    server_optimizer_state: PyTree
    client_optimizer_state: PyTree
    server_memory: PyTree = None
    client_memory: PyTree = None
    server_stage_state: PyTree = None
    client_transform_state: PyTree = None
    tested_variables: Variables | None = None
    schedule: Any = None
    past_models: Any = None

    @property
    def tested(self) -> Variables:
        """The model to test and to keep. It is `variables`, except under a rule such as FedDyn."""
        return self.tested_variables or self.variables


def on_models(state: State, change: Callable[[Variables], Variables]) -> State:
    """Returns the state with `change` applied to the server's model, and to any tested one."""
    tested = None if state.tested_variables is None else change(state.tested_variables)
    return replace(state, variables=change(state.variables), tested_variables=tested)


# The fields with a row for each client.
TABLES: tuple[str, ...] = ("client_optimizer_state", "client_memory", "client_transform_state")


def tables_of(state: State) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in TABLES}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Timeline:
    """What a `Driver` adds to a round's report. It is a pytree.

    Attributes:
        started: The number of jobs that began in the round, each with a download.
        lost: The number that ended in it without a reply.
        partial: The number of replies whose clients stopped early for the deadline.
        staleness: For each of `RoundInfo.clients`, the rounds since it started, [cohort].
        seconds: For each of them, how long its whole job took or would have taken, [cohort].
    """

    started: jax.Array
    lost: jax.Array
    partial: jax.Array
    staleness: jax.Array
    seconds: jax.Array
    _clock: Any
    _faults: Any

    @property
    def clock(self) -> jax.Array:
        """The simulated seconds at the round's end."""
        return self._clock.seconds

    def check(self) -> None:
        """Raises an `InputError` if the schedule has stopped the run. Call it outside `jit`."""
        self._faults.check()
        self._clock.check()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class RoundInfo:
    """What happened in one round. It is a pytree.

    Attributes:
        clients: The cohort's ids, [cohort], with -1 for padding.
        client_diverged: True where a client's loss or variables were not finite, [cohort].
        train_loss: The mean over all samples that the other clients saw, or NaN if none did.
        samples: The real samples trained on, counted each time that they were.
        metrics: The numbers that the rule logged, by name.
        senders: The number of clients that took part and hold any sample.
        upload_bytes: What each of them sent, as a plain number, with indices and scales.
        download_bytes: What each got: the rule's downloaded variables, and its broadcast.
        stack_bytes: The size of the cohort's uploads side by side, or 0 if they are only summed.
        client_losses: Under a `Driver`, each member's mean training loss, [cohort]. Else None.
        timeline: Under a `Driver`, the round's `Timeline`. Else None.
    """

    clients: jax.Array
    client_diverged: jax.Array
    train_loss: jax.Array
    samples: jax.Array
    metrics: dict[str, jax.Array]
    senders: jax.Array
    upload_bytes: int = field(metadata={"static": True})
    download_bytes: int = field(metadata={"static": True})
    stack_bytes: int = field(metadata={"static": True})
    client_losses: jax.Array | None = None
    timeline: Timeline | None = None


class Init(Protocol):
    def __call__(
        self, key: jax.Array, variables: Variables, *, clients: int | None = None
    ) -> State:
        """`clients`, their number, is needed only where they keep state between rounds."""
        ...


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A federated algorithm as pure functions, which work under `jit`, `vmap` and `scan`.

    Attributes:
        init: `init(key, variables, clients=None)` gives the first `State`. The number of
            `clients` is needed only where they keep something between rounds.
        step: `step(state, data, cohort)` runs one round, and gives the next state and a
            `RoundInfo`. `data` is a pytree of arrays with a row for each sample.
        client_models: Takes the same, and gives the cohort's variables as they are before that
            round's aggregation, stacked.
        personal: `personal(state, client)` gives the variables that one client would use now.
            They are the server's, unless the client keeps some of its own.
        adapted: `adapted(state, data, cohort)` gives the members' own models, stacked, after
            `Rule.adapt` and `fine_tune_epochs` on their samples. Clients are tested with these.
        join: `join(state, data, cohort)` gives the state in which the members have come as new
            clients, and trained for one round. They send nothing, so only their memory changes.
        predict: `predict(state, client, logits, features)` gives what `Rule.predict` makes of a
            model's outputs on one client.
    """

    init: Init
    step: Callable[[State, PyTree, Cohort], tuple[State, RoundInfo]]
    client_models: Callable[[State, PyTree, Cohort], Variables]
    personal: Callable[[State, ArrayLike], Variables]
    adapted: Callable[[State, PyTree, Cohort], Variables]
    join: Callable[[State, PyTree, Cohort], State]
    predict: Callable[[State, ArrayLike, jax.Array, jax.Array | None], jax.Array]
    _recipe: Any = None  # from which a driver learns how long clients train
