"""Planning a round that ends once enough replies have come, while other jobs run on.

No job's time depends on a model, so the events can be played through before anything trains.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedjax_act.federated.schedule.clock import NEVER
from fedjax_act.federated.schedule.jobs import Dispatcher, Jobs, Schedule
from fedjax_act.federated.selection import NOBODY, Selection, one_eligible
from fedjax_act.loops import largest_side_by_side
from fedjax_act.trees import PyTree, take_rows

# A round gives up after so many lost jobs for each reply that it wants, beyond the concurrency.
_PATIENCE = 100


class _Progress(NamedTuple):
    schedule: Schedule
    setbacks: jax.Array  # lost jobs, and waits with nobody at work


def plan_round(dispatcher: Dispatcher, schedule: Schedule) -> Schedule:
    """Returns the schedule with the next replies, in the order of their arrival."""
    buffer, concurrency = len(schedule.due.clients), len(_at_work(schedule).clients)
    schedule = schedule._replace(due=Jobs.none(buffer), lost=jnp.zeros_like(schedule.lost))
    nobody_works = ~_at_work(schedule).exist.any()
    schedule = _only_if(nobody_works, lambda: _start_everyone(dispatcher, schedule), schedule)

    def goes_on(progress: _Progress) -> jax.Array:
        has_room = ~progress.schedule.due.exist.all()
        return has_room & (progress.setbacks < concurrency + _PATIENCE * buffer)

    def play(progress: _Progress) -> _Progress:
        schedule = _fill_places(dispatcher, progress.schedule)
        return _next_event(dispatcher, progress._replace(schedule=schedule))

    return jax.lax.while_loop(goes_on, play, _Progress(schedule, jnp.zeros((), int))).schedule


def _start_everyone(dispatcher: Dispatcher, schedule: Schedule) -> Schedule:
    """Fills all places with one draw, which is the one that a synchronous round would make."""
    request = dispatcher.request(schedule, len(_at_work(schedule).clients))
    schedule, ids = dispatcher.draw(schedule, request)
    schedule, jobs = dispatcher.start(schedule, _with_samples(dispatcher, ids))
    return schedule._replace(at_work=jobs)


def _fill_places(dispatcher: Dispatcher, schedule: Schedule) -> Schedule:
    """Starts jobs until no place is free, or the selection offers nobody."""
    is_uniform = type(dispatcher.terms.selection).draw is Selection.draw

    def goes_on(carried: tuple[Schedule, jax.Array]) -> jax.Array:
        schedule, found_one = carried
        return found_one & _wants_client(schedule)

    def start_one(carried: tuple[Schedule, jax.Array]) -> tuple[Schedule, jax.Array]:
        schedule, _ = carried
        attempt = schedule.started + 1
        request = dispatcher.request(schedule, 1, attempt)
        if is_uniform:
            ids = one_eligible(request)
        else:
            schedule, ids = dispatcher.draw(schedule, request)
        schedule, job = dispatcher.start(schedule, _with_samples(dispatcher, ids), attempt)
        return schedule._replace(at_work=_with_job(_at_work(schedule), job)), job.exist[0]

    return jax.lax.while_loop(goes_on, start_one, (schedule, jnp.ones((), bool)))[0]


def _next_event(dispatcher: Dispatcher, progress: _Progress) -> _Progress:
    """Moves the clock to the next job's end, or to when a client comes for a free place."""
    schedule, at_work = progress.schedule, _at_work(progress.schedule)
    ends = jnp.where(at_work.exist, at_work.ticks, NEVER)
    place = jnp.argmin(ends)
    opening = _only_if(
        _wants_client(schedule), lambda: dispatcher.ticks_to_opening(schedule.clock), NEVER
    )
    wait = jnp.minimum(ends[place], opening)
    wait = jnp.where(wait == NEVER, 0, wait)
    has_ended = ends[place] == wait
    job = take_rows(at_work, place[None]).only(has_ended)
    is_lost = has_ended & ~job.replies[0]
    at_work = at_work._replace(ticks=at_work.ticks - wait)
    schedule = schedule._replace(
        due=_with_job(schedule.due, job.only(job.replies)),
        at_work=at_work.only(at_work.exist & ~(has_ended & (jnp.arange(len(ends)) == place))),
        clock=schedule.clock.after(wait),
        lost=schedule.lost + is_lost,
    )
    if dispatcher.terms.may_lose_jobs:
        no_loss = jnp.full(1, jnp.nan)
        schedule = _only_if(is_lost, lambda: dispatcher.learn(schedule, job, no_loss), schedule)
    return _Progress(schedule, progress.setbacks + (is_lost | ~at_work.exist.any()))


def _wants_client(schedule: Schedule) -> jax.Array:
    """Returns whether a job can start. All jobs that end at this very time are settled first."""
    at_work = _at_work(schedule)
    return ~at_work.exist.all() & ~(at_work.exist & (at_work.ticks == 0)).any()


def _with_job(jobs: Jobs, job: Jobs) -> Jobs:
    """Puts one job, or an empty place, into the first free place."""
    free = jnp.argmin(jobs.exist)
    return jax.tree.map(lambda column, value: column.at[free].set(value[0]), jobs, job)


def _with_samples(dispatcher: Dispatcher, ids: jax.Array) -> jax.Array:
    """Leaves out clients without samples, whose replies would fill the buffer in no time."""
    return jnp.where(dispatcher.sizes[ids] > 0, ids, NOBODY)


def _only_if(condition: jax.Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """Chooses as `where` does, but spares the work unless a run under `vmap` needs it."""
    computed = jax.lax.cond(largest_side_by_side(condition), compute, lambda: otherwise)
    return optax.tree.where(condition, computed, otherwise)


def _at_work(schedule: Schedule) -> Jobs:
    assert schedule.at_work is not None
    return schedule.at_work
