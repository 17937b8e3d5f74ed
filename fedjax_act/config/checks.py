"""Rules for option values. Each takes the flag and a value, and returns its usual form."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fedjax_act.errors import InputError, check_choice, check_whole
from fedjax_act.tasks.scores import Score

Check: TypeAlias = Callable[[str, Any], Any]

_FLOAT32_MAX = 3.4e38
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_REFERENCE = re.compile(r"([\w.]+|[^\0]+\.py|<object>):(?!\d)\w[\w.]*")
_RUN_METRICS = re.compile(
    r"round|clients|diverged_clients|images|seconds|train_loss|epsilon(_simulated)?|bytes_(up|down)"
    r"|residual_h[12]_(median|max)|job_seconds"
)


def is_run_metric(name: str, scores: Iterable[Score]) -> bool:
    """Returns whether a run with these scores logs this itself, so that no rule or callback may."""
    return bool(_RUN_METRICS.fullmatch(name)) or any(name in score.keys for score in scores)


def one_of(choices: Collection[str]) -> Check:
    return partial(check_choice, choices=choices)


def named_or_imported(choices: Collection[str]) -> Check:
    """Checks a name or a reference. It imports nothing, so reading a config runs no code."""

    def check(flag: str, value: Any) -> str:
        if isinstance(value, str) and _REFERENCE.fullmatch(value):
            return value
        try:
            return check_choice(flag, value, choices)
        except InputError as error:
            raise InputError(f"{error} Your own goes in as module:attribute.") from None

    return check


def whole(least: int = 1, **limits: int) -> Check:
    return partial(check_whole, least=least, **limits)


def number(description: str, holds: Callable[[float], bool]) -> Check:
    def check(flag: str, value: Any) -> float:
        if isinstance(value, np.integer | np.floating):
            value = value.item()
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and _FLOAT32_MAX < abs(value) < math.inf:
            raise InputError(f"{flag} must be below {_FLOAT32_MAX}, not {value!r}.")
        if not (is_number and math.isfinite(value) and holds(float(value))):
            raise InputError(f"{flag} must be a number {description}, not {value!r}.")
        return float(value)

    return check


finite = number("that is finite", lambda value: True)
positive = number("above 0", lambda value: value > 0)
not_negative = number("of at least 0", lambda value: value >= 0)
fraction = number("above 0 and at most 1", lambda value: 0 < value <= 1)
below_one = number("of at least 0 and below 1", lambda value: 0 <= value < 1)


def off_or_positive(flag: str, value: Any) -> float | None:
    """Reads 0 as off, as None is."""
    return not_negative(flag, value) or None


def optional(check: Check) -> Check:
    return lambda flag, value: None if value is None else check(flag, value)


def each(check: Check) -> Check:
    """Checks a list, and drops repeats. From Python, one value may stand for a list of one."""

    def check_all(flag: str, values: Any) -> tuple[Any, ...]:
        values = values if isinstance(values, list | tuple) else [values]
        return tuple(dict.fromkeys(check(flag, value) for value in values))

    return check_all


def numbers(check: Check) -> Check:
    """Checks a list as `each` does, but keeps values that repeat."""

    def check_all(flag: str, values: Any) -> tuple[float, ...]:
        several = isinstance(values, list | tuple | np.ndarray)
        return tuple(check(flag, value) for value in (values if several else [values]))

    return check_all


def switch(flag: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{flag} must be true or false, not {value!r}.")
    return bool(value)


def text(flag: str, value: Any) -> str:
    if not value:
        raise InputError(f"{flag} needs a value.")
    return value


def name(flag: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{flag} must be a name, not {value!r}.")
    return value.strip()


def patterns(flag: str, values: Any) -> tuple[str, ...]:
    """Returns the patterns, which may also stand between commas."""
    words = ",".join(each(name)(flag, values)).split(",")
    return tuple(filter(None, map(str.strip, words)))


def path(flag: str, value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{flag} must be a path, not {value!r}.")
    return value


def duration(flag: str, value: Any) -> float:
    """Returns a time such as 10m in seconds."""
    found = re.fullmatch(r"(\d{1,5}(?:\.\d*)?|\.\d+) *([a-z]*)", str(value).strip().lower())
    seconds = float(found[1]) * _SECONDS.get(found[2], 0) if found else 0
    if not 0 < seconds <= 7 * 24 * 3600:
        raise InputError(
            f"{flag} must be a time such as 90s, 10m or 2h, up to a week, not {value!r}."
        )
    return seconds


def address(flag: str, value: Any) -> str:
    host, _, port = str(value).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"{flag} must be HOST:PORT, such as node1:12345, not {value!r}.")
    return value


def round_numbers(flag: str, value: Any) -> tuple[int, ...]:
    values = value if isinstance(value, list | tuple | range | np.ndarray) else [value]
    try:
        return tuple(sorted(check_whole(f"Each of {flag}", round) for round in values))
    except InputError as error:
        raise InputError(f"{error} Write them as in {flag} 50 75.") from None
