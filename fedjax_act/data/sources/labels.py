"""Numbering classes and clients, and checking that each label names a real class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

_FEWEST_TO_JUDGE = 20  # samples, below which a class for each may be meant


def some(names: Iterable[object], shown: int = 3) -> str:
    words = list(map(str, names))
    more = f" and {len(words) - shown:,} more" if len(words) > shown else ""
    return ", ".join(words[:shown]) + more


def natural_order(name: Any) -> Any:
    """A key by which 2 comes before 10, in text too."""
    if not isinstance(name, str):
        return name
    pieces = re.split(r"(\d{1,100})", name)
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name


def class_set(labels: np.ndarray) -> set[str]:
    return {str(_composed(value)) for value in np.unique(labels).tolist()}


def numbered(columns: list[np.ndarray], order: Sequence[Any]) -> tuple[list[np.ndarray], list]:
    """Each value's place among all those present, and those: first in `order`, then sorted."""
    if len({column.dtype.kind == "U" for column in columns}) > 1:
        raise InputError("one split has numbers where the other has names. Use one kind in both.")
    distinct = [np.unique(column) for column in columns]
    values = [list(map(_composed, own.tolist())) for own in distinct]
    known = set().union(*values)
    given = [value for value in dict.fromkeys(order) if value in known]
    present = given + sorted(known - set(given), key=natural_order)
    number = {value: place for place, value in enumerate(present)}
    for other in values[1:]:
        check_spellings(set(map(str, values[0])), set(map(str, other)))
    return [
        np.array([number[value] for value in names], np.int32)[np.searchsorted(own, column)]
        for column, own, names in zip(columns, distinct, values, strict=True)
    ], present


def check_spellings(train: set[str], test: set[str]) -> None:
    plain = {name.strip().casefold(): name for name in train - test}
    for name in sorted(test - train):
        if other := plain.get(name.strip().casefold()):
            raise InputError(
                f"the training split has {other!r} and the test split {name!r}, which may be the "
                "same. Spell them alike."
            )


def name_classes(
    present: list[Any], names: Sequence[str] | None, samples: int, reading: Reading
) -> tuple[str, ...]:
    """`names` are by number or in the classes' order. With them, any number is a real class."""
    if len(present) < 2:
        raise InputError(f"every label is {present[0]}. A classifier needs two classes or more.")
    if samples >= _FEWEST_TO_JUDGE and len(present) > 0.75 * samples:
        raise InputError(
            f"its {samples:,} samples have {len(present):,} different labels, such as "
            f"{some(present[:3])}, so those look like ids or measurements. Give each its class."
        )
    if isinstance(present[0], str):
        _check_text(present, reading)
    elif names is None:
        _check_numbers(present, reading)
    elif present[0] >= 0 and present[-1] < len(names):
        return tuple(names[int(label)] for label in present)
    elif len(names) == len(present):
        return tuple(names)
    else:
        raise InputError(
            f"class_names has {len(names)} names, but there are {len(present)} classes, from "
            f"{present[0]} to {present[-1]}. Give one name for each."
        )
    return tuple(map(str, present))


def _check_text(present: list[str], reading: Reading) -> None:
    alike = defaultdict(list)
    for name in present:
        if name.strip() in ("", "nan", "NaN", "<NA>"):
            raise InputError(f"the label {name!r} is no class. Label those samples, or drop them.")
        alike[name.strip().casefold()].append(name)
    for first, second, *_ in (names for names in alike.values() if len(names) > 1):
        twins = f"{first!r} and {second!r}"
        if first.strip() == second.strip():
            raise InputError(f"the labels {twins} differ only in spaces. Spell them alike.")
        if len(first) > 1:  # Letters are classes in either case.
            reading.warn(f"{twins} are two classes. If they are one, spell them alike.")


def _check_numbers(present: list[int], reading: Reading) -> None:
    fix = "Drop those samples or, if it is a class, give class_names or labels that are text."
    # -1 and 1, or a scale from -2 to 2, are classes.
    if present[0] < 0 <= present[1] < present[-1] != -present[0]:
        raise InputError(f"the label {present[0]} usually marks a sample without a class. {fix}")
    *rest, last = present
    if len(rest) > 1 and rest[-1] - rest[0] == len(rest) - 1 and last > 10 * max(rest[-1], 5):
        reading.warn(f"the labels run up to {rest[-1]}, but for {last}, which may mark none. {fix}")


def _composed(value: Any) -> Any:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value
