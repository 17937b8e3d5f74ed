"""Numbering and naming the classes and clients that are present."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from fedjax_act.errors import InputError

_MOST_LISTED = 12  # classes in a message


def some(names: Iterable[object], shown: int = 3) -> str:
    words = list(map(str, names))
    more = f" and {len(words) - shown:,} more" if len(words) > shown else ""
    return ", ".join(words[:shown]) + more


def insist(labels: Collection[Any], condition: str = "If they all are classes") -> str:
    """This sentence says how `--classes` makes `labels` count, with its value if that is short."""
    names = sorted(set(map(str, labels)), key=natural_order)
    value = ",".join(names)
    if (
        all(re.fullmatch(r"0|[1-9][0-9]{0,2}", name) for name in names)
        and len(names) > _MOST_LISTED
    ):
        value = str(int(names[-1]) + 1)
    elif (
        len(names) > _MOST_LISTED
        or not re.fullmatch(r"([\w.+-]+,)+[\w.+-]*[\w+-]", value)
        or "," in "".join(names)
    ):
        return f"{condition}, name each with --classes."
    return f"{condition}, add --classes={value}."


def natural_order(name: Any) -> Any:
    """A key by which 2 comes before 10, in text too."""
    if not isinstance(name, str):
        return name
    pieces = re.split(r"(\d{1,100})", name)
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name


def class_set(labels: np.ndarray) -> set[str]:
    return {str(composed(value)) for value in np.unique(labels).tolist()}


def numbered(columns: list[np.ndarray], order: Sequence[Any]) -> tuple[list[np.ndarray], list]:
    """Each value's place among all those present, and those: first in `order`, then sorted."""
    if len({column.dtype.kind == "U" for column in columns}) > 1:
        raise InputError("one split has numbers where the other has names. Use one kind in both.")
    distinct = [np.unique(column) for column in columns]
    values = [list(map(composed, own.tolist())) for own in distinct]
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


def name_classes(present: list[Any], names: Sequence[str] | None) -> tuple[str, ...]:
    """`names` are by number or in the classes' order."""
    if names is None or isinstance(present[0], str):
        return tuple(map(str, present))
    if present[0] >= 0 and present[-1] < len(names):
        return tuple(names[int(label)] for label in present)
    if len(names) == len(present):
        return tuple(names)
    raise InputError(
        f"class_names has {len(names)} names, but there are {len(present)} classes, from "
        f"{present[0]} to {present[-1]}. Give one name for each."
    )


def one_spelling(names: np.ndarray) -> np.ndarray:
    """It spells alike the names that differ only in how their accents are stored."""
    distinct, places = np.unique(names, return_inverse=True)
    last = {composed(name): name for name in distinct.tolist()}
    return np.array([last[composed(name)] for name in distinct.tolist()])[places]


def composed(value: Any) -> Any:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value
