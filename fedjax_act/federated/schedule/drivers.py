"""The two drivers, which give an algorithm a clock and choose its cohorts, as pure functions."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_act.data.clients import Clients
from fedjax_act.errors import InputError, check_whole, suggestion
from fedjax_act.federated.schedule.jobs import NO_VERSION
from fedjax_act.federated.schedule.scheduler import PastModels, Scheduler, model_of
from fedjax_act.federated.schedule.terms import Terms, check_private
from fedjax_act.federated.selection import Selection
from fedjax_act.federated.state import Algorithm, RoundInfo, State
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Driver:
    """An algorithm with a clock, as pure functions, which work under `jit`, `vmap` and `scan`.

    Attributes:
        start: `start(state, data)` takes the state from `Algorithm.init`, and starts the first
            jobs. It reads only the shapes of `data`.
        step: `step(state, data)` runs the next round, and gives the next state and a `RoundInfo`
            with a `timeline`.
    """

    start: Callable[[State, PyTree], State]
    step: Callable[[State, PyTree], tuple[State, RoundInfo]]


def synchronous(algorithm: Algorithm, clients: Clients, *, cohort: int, **terms: Any) -> Driver:
    """Makes the driver whose rounds start all jobs together, and wait for the last.

    A round in which no reply comes takes its time, and leaves the server as it is. If a timing or
    a selection returns what it must not, the state counts as diverged, and `Timeline.check` says
    why.

    Args:
        algorithm: From `fedavg` or `federate`. A private one gets Poisson cohorts, and takes only
            `timing` and `failure_rate`.
        clients: The population.
        cohort: The number of clients that get a job in each round.
        selection: A `Selection`, such as `Oort()`. By default the draws are those of
            `sample(state.key, state.round, clients, cohort)`.
        timing: A function from a `Job` to its seconds or its `JobTime`, such as a `Speeds`. By
            default every job takes one second.
        availability: An `Availability`. Only an available client starts a job, and one that leaves
            before the job's end loses it.
        deadline: The seconds after a job's start at which the server stops waiting for it. Without
            one, it waits for a lost job until the reply would have come.
        late: With "drop", the default, a job that would end after the deadline is lost. With
            "partial", its client sends the steps that it can finish and upload by then.
        failure_rate: The chance that any job is lost.

    Example:
        >>> loss = lambda variables, key, batch, mask: variables["params"] * batch.mean(where=mask)
        >>> algorithm = fa.fedavg(loss, optax.sgd(0.5), batch_size=2)
        >>> clients, data = fa.Clients.from_indices([[0, 1], [2, 3]]), jnp.ones(4)
        >>> driver = fa.synchronous(algorithm, clients, cohort=2, timing=fa.Speeds.of([4, 1]))
        >>> state = driver.start(algorithm.init(jax.random.key(0), {"params": 0.0}), data)
        >>> float(driver.step(state, data)[1].timeline.clock)
        2.0
    """
    size = check_whole("cohort", cohort, most=len(clients.sizes))
    scheduler = _scheduler(algorithm, clients, terms, size, None)

    def step(state: State, data: PyTree) -> tuple[State, RoundInfo]:
        _check_started(state)
        return scheduler.step(state, data, scheduler.cohort(state, clients))

    return Driver(start=lambda state, data: scheduler.start(state, data, clients), step=step)


def asynchronous(
    algorithm: Algorithm, clients: Clients, *, concurrency: int, buffer: int, **terms: Any
) -> Driver:
    """Makes the driver that keeps clients at work, and ends a round whenever enough have replied.

    A free place goes at once to a client that has no job, and no reply in the buffer. Jobs that
    end at the same time are all settled before that. The state has room for `concurrency` past
    models, so donate it or scan over `step`, or else each round copies them.

    Args:
        algorithm: From `federate`, usually with `FedBuff()` or `FedAsync()`.
        clients: The population.
        concurrency: The number of clients at work.
        buffer: The number of replies that end a round.
        **terms: Those of `synchronous`, from `selection` on.
    """
    concurrency = check_whole("concurrency", concurrency, most=len(clients.sizes))
    size = check_whole("buffer", buffer, most=len(clients.sizes))
    scheduler = _scheduler(algorithm, clients, terms, size, concurrency)

    def start(state: State, data: PyTree) -> State:
        state = scheduler.start(state, data, clients)
        ring = jax.tree.map(lambda row: row.repeat(concurrency, axis=0), state.past_models)
        unused = jnp.full_like(ring.versions, NO_VERSION)
        return replace(state, past_models=ring._replace(versions=unused))

    def step(state: State, data: PyTree) -> tuple[State, RoundInfo]:
        _check_started(state)
        state = replace(state, past_models=_with_current_model(state))
        return scheduler.step(state, data, scheduler.cohort(state, clients))

    return Driver(start=start, step=step)


def _with_current_model(state: State) -> PastModels:
    """Writes the server's model over one that no job needs.

    There is always such a one: the last round ended with a reply, which freed a place.
    """
    past, schedule = state.past_models, state.schedule
    needed = jnp.concatenate([schedule.due.versions, schedule.at_work.versions])
    is_older = (past.versions != NO_VERSION) & (past.versions < state.round)
    is_taken = is_older & jnp.isin(past.versions, needed)
    current = PastModels(state.round, model_of(state))
    row = jnp.argmin(is_taken)
    return jax.tree.map(lambda column, value: column.at[row].set(value), past, current)


def _scheduler(
    algorithm: Algorithm,
    clients: Clients,
    given: dict[str, Any],
    size: int,
    concurrency: int | None,
) -> Scheduler:
    known = [each.name for each in fields(Terms)]
    for name in given.keys() - known:
        raise InputError(f"{name} is not an option.{suggestion(name, known)}")
    terms, count = Terms(**given), len(clients.sizes)
    scheduler = Scheduler(
        algorithm=algorithm,
        terms=terms,
        sizes=clients.sizes,
        seen=jnp.arange(count),
        size=size,
        concurrency=concurrency,
    )
    if privacy := algorithm._recipe.options.privacy:
        check_private(
            selection=type(terms.selection) is not Selection,
            deadline=terms.deadline is not None,
            availability=terms.availability is not None,
            asynchrony=concurrency is not None,
        )
        if (privacy.cohort, privacy.clients) != (size, count):
            raise InputError(
                f"cohort is {size:,}, and the Privacy is for {privacy.cohort:,} of "
                f"{privacy.clients:,} clients, where there are {count:,}. Give both the same."
            )
    return scheduler


def _check_started(state: State) -> None:
    if state.schedule is None:
        raise InputError("The state has no jobs yet. Pass it through the driver's start first.")
