"""The terms on which clients work, and the checks of what a user's functions make of them."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_choice, check_number
from fedjax_act.federated.schedule.availability import Availability
from fedjax_act.federated.schedule.clock import MOST_SECONDS
from fedjax_act.federated.schedule.timing import Job, JobTime, Speeds, Timing
from fedjax_act.federated.selection import Selection
from fedjax_act.trees import PyTree, check_like

LATE = ("drop", "partial")


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The keywords of `synchronous`, which describes each."""

    selection: Selection = field(default_factory=Selection)
    timing: Timing | None = None
    availability: Availability | None = None
    deadline: ArrayLike | None = None
    late: str = "drop"
    failure_rate: ArrayLike | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.selection, Selection):
            raise InputError(f"selection must be an instance of Selection, not {self.selection!r}.")
        if not (self.timing is None or callable(self.timing)):
            raise InputError(f"timing must be a function of a Job, not {self.timing!r}.")
        if self.timing is None and (self.deadline is not None or self.availability is not None):
            raise InputError("A deadline and availability need a timing, to tell a job's time.")
        if self.deadline is not None:
            within = f"above 0 and at most {MOST_SECONDS:,}"
            check_number("deadline", self.deadline, within, lambda time: 0 < time <= MOST_SECONDS)
        if self.failure_rate is not None:
            check_number("failure_rate", self.failure_rate, "from 0 to 1", lambda p: 0 <= p <= 1)
        object.__setattr__(self, "late", check_choice("late", self.late, LATE))

    @property
    def may_lose_jobs(self) -> bool:
        return any(t is not None for t in (self.availability, self.deadline, self.failure_rate))

    def check_covers(self, clients: int) -> None:
        """Refuses a table of another length, whose last row JAX would read for those it lacks."""
        for table in (self.timing, self.availability):
            if isinstance(table, Speeds | Availability) and len(table[0]) != clients:
                raise InputError(
                    f"the {type(table).__name__} has {len(table[0]):,} clients, and the "
                    f"federation has {clients:,}."
                )

    def time_of(self, job: Job) -> JobTime:
        """Returns a job's seconds as three numbers. Without a timing, every job takes a second."""
        time = 1.0 if self.timing is None else self.timing(job)
        parts = time if isinstance(time, tuple) else (0.0, time, 0.0)
        if len(parts) != 3 or any(part is None or jnp.shape(part) != () for part in parts):
            raise InputError("a timing must return one number of seconds, or a JobTime of three.")
        return JobTime(*(jnp.asarray(part, jnp.float32) for part in parts))


def checked_draw(ids: jax.Array, count: int) -> jax.Array:
    if ids.shape != (count,) or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(
            f"draw must return request.count ids, which is int32[{count}], and not "
            f"{ids.dtype}{list(ids.shape)}."
        )
    return ids.astype(jnp.int32)


def checked_state(state: PyTree, before: PyTree) -> PyTree:
    check_like("update's result, like init's,", state, before)
    for new, old in zip(jax.tree.leaves(state), jax.tree.leaves(before), strict=True):
        if jnp.shape(new) != old.shape or jnp.result_type(new, old) != old.dtype:
            raise InputError(
                f"its state starts as {old.dtype}{list(old.shape)}, and becomes "
                f"{jnp.result_type(new)}{list(jnp.shape(new))}."
            )
    return optax.tree.cast_like(jax.tree.map(jnp.asarray, state), before)


def check_private(*, selection: bool, deadline: bool, availability: bool, asynchrony: bool) -> None:
    """Refuses what privacy's account does not cover. Each argument says whether it is asked for.

    A timing that only tells the time changes no weight, and random failures only thin a cohort.
    """
    asked = {
        "a selection": selection,
        "a deadline": deadline,
        "times of availability": availability,
        "asynchronous rounds": asynchrony,
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise InputError(
                "Privacy's account holds only if each client takes part in each round by the same "
                f"independent chance, and with {name} it would not. Leave one out."
            )
