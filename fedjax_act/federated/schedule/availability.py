"""When each client can work: windows of time that repeat."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from fedjax_act.errors import InputError
from fedjax_act.federated.schedule.clock import MOST_SECONDS, NEVER, TICKS_A_SECOND, Clock
from fedjax_act.trees import take_rows

DAY = 86_400  # seconds
_MOST_PLACES = 50_000_000  # clients times the most windows of one, which takes 400 MB


class Availability(NamedTuple):
    """The times at which each client is available. It is a pytree. Make one with `of`."""

    openings: np.ndarray  # in ticks from the period's start, [clients, windows]
    lengths: np.ndarray  # in ticks, or NEVER for a window that does not close
    periods: np.ndarray  # in seconds, [clients]

    @classmethod
    def of(
        cls,
        windows: Sequence[Sequence[tuple[float, float]]],
        period: npt.ArrayLike = DAY,
        names: Sequence[str] = (),
    ) -> "Availability":
        """Takes a list of windows for each client. Call it outside `jit`.

        Args:
            windows: A window is the pair of seconds, from 0 to `period`, at which it opens and
                closes. If the second is the smaller, it lasts into the next period. A client
                without any window is always available.
            period: The whole seconds after which the windows repeat, for all clients or for each.
            names: What messages call the clients. By default their ids.

        Example:
            >>> night, always = [(22 * 3600, 6 * 3600)], []
            >>> fa.Availability.of([night, always]).periods.tolist()
            [86400, 86400]
        """
        periods = np.broadcast_to(period, len(windows)).tolist()
        merged = []
        for client, (own, own_period) in enumerate(zip(windows, periods, strict=True)):
            try:
                merged.append(_merged(own, own_period))
            except InputError as error:
                raise InputError(f"client {names[client] if names else client}: {error}") from None
        most = max(map(len, merged))
        if most * len(merged) > _MOST_PLACES:
            raise InputError(
                f"{len(merged):,} clients with up to {most:,} windows each are too many. The "
                f"product of the two may be {_MOST_PLACES:,}."
            )
        spans = np.array([own + own[:1] * (most - len(own)) for own in merged], np.int32)
        return cls(spans[..., 0], spans[..., 1], np.array(periods, np.int32))

    def ticks_left(self, ids: jax.Array, clock: Clock) -> jax.Array:
        """Returns for how long each of these clients stays available, or 0 if it is not."""
        since_opening, lengths, _ = self._phases(ids, clock)
        left = jnp.where(lengths == NEVER, NEVER, lengths - since_opening)
        return jnp.maximum(left, 0).max(-1)

    def ticks_to_opening(self, ids: jax.Array, clock: Clock) -> jax.Array:
        """Returns how long it is until each client's next window opens, or NEVER."""
        since_opening, lengths, period = self._phases(ids, clock)
        return jnp.where(lengths == NEVER, NEVER, period - since_opening).min(-1)

    def _phases(self, ids: jax.Array, clock: Clock) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the ticks since each window last opened, its length, and the period."""
        openings, lengths, seconds = take_rows(self, ids)
        into_period = clock.whole_seconds % seconds * TICKS_A_SECOND + clock.ticks
        period = seconds[..., None] * TICKS_A_SECOND
        return (into_period[..., None] - openings) % period, lengths, period


def _check_window(opens: float, closes: float, period: float) -> None:
    if not (1 <= period <= MOST_SECONDS and period == int(period)):
        raise InputError(f"the period must be whole seconds from 1 to {MOST_SECONDS:,}.")
    if not (0 <= opens < period and 0 <= closes <= period):
        raise InputError(
            f"a window from {opens:g} to {closes:g} does not lie within the period of {period:g} "
            "seconds, after which windows repeat. Give a longer period."
        )
    if math.isclose(opens, closes, rel_tol=0, abs_tol=1 / TICKS_A_SECOND):
        raise InputError(f"a window from {opens:g} to {closes:g} has no length.")


def _merged(windows: Sequence[tuple[float, float]], seconds: float) -> list[tuple[int, int]]:
    """Returns each opening and length in ticks. Windows that touch become one."""
    period, spans = round(seconds * TICKS_A_SECOND), []
    for window in windows or [(0, seconds)]:
        _check_window(*window, seconds)
        opens, closes = (round(each * TICKS_A_SECOND) for each in window)
        spans += [[opens, closes]] if opens < closes else [[opens, period], [0, closes]]
    first, *later = sorted(spans)
    merged = [first]
    for opens, closes in later:
        if opens <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], closes)
        else:
            merged.append([opens, closes])
    if merged == [[0, period]]:
        return [(0, int(NEVER))]
    if merged[0][0] == 0 and merged[-1][1] == period:
        merged[-1][1] += merged.pop(0)[1]
    return [(opens, closes - opens) for opens, closes in merged]
