"""Simulated time, counted in whole ticks of a millisecond.

Sums of integers are the same on all hardware, and a late tick is as exact as an early one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.errors import InputError

TICKS_A_SECOND = 1000
MOST_SECONDS = 700_000  # A job has three parts, whose ticks must add up within 32 bits.
NEVER = np.int32(2**31 - 1)  # ticks
_LAST_SECOND = 2_000_000_000  # 63 years


class Clock(NamedTuple):
    """The time since a run began, in two parts, since 32 bits of ticks would last only 24 days."""

    whole_seconds: jax.Array
    ticks: jax.Array

    @classmethod
    def at_start(cls) -> "Clock":
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def seconds(self) -> jax.Array:
        return self.whole_seconds + to_seconds(self.ticks)

    @property
    def has_run_out(self) -> jax.Array:
        return self.whole_seconds >= _LAST_SECOND

    def check(self) -> None:
        if self.has_run_out.any():
            raise InputError(f"The clock has reached its limit of {_LAST_SECOND:,} seconds.")

    def after(self, ticks: ArrayLike) -> "Clock":
        seconds, rest = jnp.divmod(self.ticks + ticks, TICKS_A_SECOND)
        return Clock(jnp.minimum(self.whole_seconds + seconds, _LAST_SECOND), rest)


def to_ticks(seconds: ArrayLike) -> jax.Array:
    bounded = jnp.clip(jnp.asarray(seconds, jnp.float32), 0, MOST_SECONDS)
    return jnp.round(bounded * TICKS_A_SECOND).astype(jnp.int32)


def to_seconds(ticks: jax.Array) -> jax.Array:
    return ticks / TICKS_A_SECOND
