"""Numbering labels by classes that are stated, so that no label changes another's number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedjax_act.data.sources.labels import composed, some
from fedjax_act.data.sources.numerals import as_number
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError


class StatedClasses:
    """The classes of `--classes`, or else the `names` that a source has for its numbers."""

    def __init__(self, names: Sequence[str] | None, reading: Reading) -> None:
        self.names = tuple(reading.classes or names or ())
        if len(self.names) < 2:
            raise InputError(
                "a private run may not take the classes from the labels, since one client's label "
                "would show in the model. State them with --classes, by name as in cat,dog, or by "
                "their number if the labels count from 0."
            )
        self._stated = bool(reading.classes)
        self._by_text = {composed(name): place for place, name in enumerate(self.names)}
        self._by_value = {_value(name): place for name, place in self._by_text.items()}
        self._by_index: dict[int, int | None] = {}
        if not self._stated:
            self._by_index = {place: place for place in range(len(self.names))}
        elif names and any(as_number(name) is None and name in self._by_text for name in names):
            self._by_index = {place: self._by_text.get(name) for place, name in enumerate(names)}

    def place_of(self, label: Any) -> int | None:
        if isinstance(label, int) and self._by_index:
            return self._by_index.get(label)
        text = composed(str(label)).strip()
        return self._by_text.get(text, self._by_value.get(_value(text)))

    def number(self, labels: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
        distinct, inverse = np.unique(labels, return_inverse=True)
        places = [self.place_of(label) for label in distinct.tolist()]
        if None in places:
            row = int(np.argmax(inverse == places.index(None)))
            fix = "add it to --classes" if self._stated else "state all labels with --classes"
            raise InputError(
                f"{where(row)} has the label {labels[row].item()!r}, which is none of the classes "
                f"{some(self.names, 10)}. Mend or drop that sample, or {fix}."
            )
        return np.array(places, np.int32)[inverse]


def _value(text: str) -> Any:
    """Equal numbers have one value, and so have true and 1, which files store alike."""
    number = as_number({"false": "0", "true": "1"}.get(text.lower(), text))
    return text if number is None else number
