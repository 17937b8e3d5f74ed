"""The error for bad input, and the checks that every layer shares."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Generator
from contextlib import contextmanager
from typing import Any

from rapidfuzz.distance import OSA

_FLAG = re.compile(r"(?<![^\s(])--(no-)?(?!help)([a-z][a-z0-9-]*)(?:=(\S*?)(?=[.,;:)]?(?:\s|$)))?")


class InputError(ValueError):
    """The error for an argument, option or file that cannot be used. It names that, and the fix."""


def without_flags(message: str) -> str:
    """Returns the message for a Python caller, with `--image-size=28` as `image_size=28`."""

    def argument(flag: re.Match[str]) -> str:
        negated, name, value = flag[1], flag[2].replace("-", "_"), flag[3]
        if value is None:
            return f"{name}=False" if negated else f"`{name}`"
        return f"{name}={value}" if re.fullmatch(r"[\d.e+-]+", value) else f'{name}="{value}"'

    return _FLAG.sub(argument, message)


@contextmanager
def naming_arguments() -> Generator[None]:
    """Makes errors name keywords, in a public function that shares its checks with a command."""
    try:
        yield
    except InputError as error:
        error.args = (without_flags(str(error)),)
        raise


def suggestion(word: str, known: Collection[str]) -> str:
    """Returns a space and a sentence that offers what `word` is likely a slip for, or nothing."""

    def plain(name: str) -> str:
        return name.strip().lstrip("-").replace("_", "-").lower()

    def slips(name: str) -> float:
        typed, meant = plain(word), plain(name)
        if f"-{typed}-" in f"-{meant}-":  # As epochs is for local-epochs. The shortest wins.
            return 3 - len(typed) / len(meant)
        # With another first letter or number, it is another thing: emnist, selu, resnet50.
        alike = typed[:1] == meant[:1] and re.findall(r"\d", typed) == re.findall(r"\d", meant)
        distance = OSA.distance(typed, meant)
        most_slips = 2 if len(meant) > 7 else 1
        return distance if alike and distance <= most_slips else math.inf

    nearest = min(known, key=slips, default=None)
    return f" Did you mean {nearest}?" if nearest and slips(nearest) < math.inf else ""


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Returns the choice that `value` spells, whatever its letter case, dashes and underscores."""

    def plain(word: str) -> str:
        return word.strip().lower().replace("-", "").replace("_", "")

    for choice in choices:
        if isinstance(value, str) and plain(choice) == plain(value):
            return choice
    raise InputError(
        f"{name} cannot be {value!r}.{suggestion(str(value).lower(), choices)} "
        f"The choices are {', '.join(choices)}."
    )


def check_whole(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Returns `value` as an int. The default upper limit is what JAX's 32-bit counters hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise InputError(f"{name} must be at most {most}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any, description: str, holds: Callable[[Any], bool]) -> None:
    """Refuses a number for which `holds` is false. An array passes, since it may be traced."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if holds(value) and math.isfinite(value):
            return
    elif hasattr(value, "dtype"):
        return
    raise InputError(f"{name} must be {description}, not {value!r}.")
