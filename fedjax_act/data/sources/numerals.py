"""Labels that are numbers: equal ones are one label, and measurements are no classes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from fedjax_act.data.sources.labels import insist, some
from fedjax_act.data.sources.reading import Reading

# 1,000 could be one or a thousand, and 30e1 is more likely a code than 300.
_NUMBER = (
    r"[-+]?(?![1-9][0-9]{0,2},[0-9]{3}$)"
    r"(?:(?:[0-9]+[.,][0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]{1,3})?|[0-9]+(?:[eE][-+][0-9]{1,3})?)"
)
_WITH_UNIT = r"[<>~$€£]?\s*[-+]?[$€£]?([0-9][0-9.,]*)\s*([^0-9]{0,8})"
_FEW, _MANY = 10, 20  # different labels
_SMALL_CLASS = 10  # samples


def as_number(label: Any) -> Decimal | None:
    text = str(label).strip()
    return Decimal(text.replace(",", ".")) if re.fullmatch(_NUMBER, text) else None


def settle_numbers(
    labels: dict[str, np.ndarray],
    where: Callable[[str, int], str],
    names: Sequence[str] | None,
    reading: Reading,
) -> dict[str, np.ndarray]:
    """It gives each split's labels with one spelling for each number, or refuses measurements."""
    if reading.states_classes or reading.lenient or not labels:
        return labels
    distinct = {split: np.unique(own) for split, own in labels.items()}
    present = list(dict.fromkeys(label for own in distinct.values() for label in own.tolist()))
    if names and set(present) <= set(names):
        return labels
    spelling = _shortest_spellings([label for label in present if isinstance(label, str)])
    settled = dict(labels)
    for split, own in distinct.items():
        if own.dtype.kind == "U":
            spelt = np.array([spelling[label] for label in own.tolist()])
            settled[split] = spelt[np.searchsorted(own, labels[split])]
    present = list(dict.fromkeys(spelling.get(label, label) for label in present))
    measured = _fractions(present) or _quantities(present)
    if not measured and names is None:
        measured = _whole_measurements(max(settled.values(), key=len))
    if not measured:
        return settled
    for split, own in settled.items():
        for row in np.flatnonzero(own.astype(str) == str(measured[0]))[:1]:
            reading.refuse(
                f"{where(split, row)} has the label {measured[0]}. The {len(present):,} different "
                f"labels, such as {some(measured)}, look like measurements, and a classifier needs "
                f"classes. Group them into classes, or give other labels. {insist(present)}"
            )
    return settled


def _shortest_spellings(labels: list[str]) -> dict[str, str]:
    shortest: dict[Decimal | str, str] = {}
    spelling = {}
    for label in sorted(labels, key=lambda label: (len(label), label)):
        number = as_number(label)
        spelling[label] = shortest.setdefault(label if number is None else number, label)
    return spelling


def _fractions(labels: Collection[Any]) -> list[Any]:
    """These are the labels that are not whole, if at least half of all are numbers."""
    numbers = {label: number for label in labels if (number := as_number(label)) is not None}
    if 2 * len(numbers) < len(labels):
        return []
    return [label for label, number in numbers.items() if number != number.to_integral_value()]


def _quantities(labels: Collection[Any]) -> list[Any]:
    """These are labels such as 1.5 kg or $3.20. A few, as in 1.5T and 3T, are names."""
    found = [match for label in labels if (match := re.fullmatch(_WITH_UNIT, str(label)))]
    units = Counter(match[2] for match in found)
    if max(units.values(), default=0) <= max(_FEW, len(labels) / 2):
        return []
    return [match[0] for match in found if re.search(r"[.,][0-9]*[1-9]", match[1])]


def _whole_measurements(labels: np.ndarray) -> list[Any]:
    """These are many whole numbers that are no numbering, and of which some are scarce."""
    values, counts = np.unique(labels, return_counts=True)
    numbers = [number for value in values.tolist() if (number := as_number(value)) is not None]
    if len(numbers) < len(values) or len(values) <= _FEW:
        return []
    is_numbering = -1 <= min(numbers) <= 1 and len(numbers) >= 0.75 * float(max(numbers))
    is_balanced = counts.min() > 1 and 2 * counts.min() >= counts.max()
    scarce = counts.min() < _SMALL_CLASS if len(values) > _MANY else (counts == 1).mean() > 1 / 3
    return values.tolist() if scarce and not (is_numbering or is_balanced) else []
