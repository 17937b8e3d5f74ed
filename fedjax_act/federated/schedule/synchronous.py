"""Planning a round in which all jobs start together, and the server waits for the last."""

import jax.numpy as jnp

from fedjax_act.federated.schedule.clock import NEVER
from fedjax_act.federated.schedule.jobs import Dispatcher, Schedule
from fedjax_act.trees import take_rows


def plan_round(dispatcher: Dispatcher, schedule: Schedule) -> Schedule:
    """Returns the schedule with the next round's jobs. If nobody is available, it waits first."""
    count = len(schedule.due.clients)
    if dispatcher.terms.availability is not None:
        wait = dispatcher.ticks_to_opening(schedule.clock)
        can_start = dispatcher.request(schedule, count).eligible.any() | (wait == NEVER)
        schedule = schedule._replace(clock=schedule.clock.after(jnp.where(can_start, 0, wait)))
    schedule, ids = dispatcher.draw(schedule, dispatcher.request(schedule, count))
    schedule, jobs = dispatcher.start(schedule, ids)
    return schedule._replace(
        due=take_rows(jobs, jnp.argsort(~jobs.replies, stable=True)),
        clock=schedule.clock.after(jobs.ticks.max()),
        lost=(jobs.exist & ~jobs.replies).sum(),
    )
