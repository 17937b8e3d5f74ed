"""From any source's labels and samples to a `Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset, split
from fedjax_act.data.holdout import held_out_rows
from fedjax_act.data.sources.labels import name_classes, numbered, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.scales import check_one_scale
from fedjax_act.data.sources.splits import TEST, TRAIN, VALIDATION


@dataclass(frozen=True, kw_only=True)
class Part:
    """One split of a source, before its samples are read."""

    labels: np.ndarray  # integers or text
    read: Callable[[np.ndarray], np.ndarray]  # from rising row numbers to images or features
    owners: np.ndarray | None = None  # the client of each row


def assemble(parts: dict[str, Part], names: Sequence[str] | None, reading: Reading) -> Dataset:
    """`parts` are by role, with training first. `names` are those of the classes."""
    numbers, present = numbered([part.labels for part in parts.values()], names or ())
    class_names = name_classes(present, names, sum(map(len, numbers)), reading)
    labels = dict(zip(parts, numbers, strict=True))
    pieces = {role: (role, np.arange(len(own))) for role, own in labels.items()}
    held = None
    if TEST not in parts:
        held = held_out_rows(labels[TRAIN], parts[TRAIN].owners)
        pieces = {TRAIN: (TRAIN, np.flatnonzero(~held)), TEST: (TRAIN, np.flatnonzero(held))}
        reading.note(
            f"there is no test split, so {held.sum():,} of {len(held):,} samples are held out: "
            "a fifth of each class."
        )
    labels = {role: labels[origin][rows] for role, (origin, rows) in pieces.items()}
    for word, role in (("training", TRAIN), ("test", TEST)):
        if len(lacking := np.setdiff1d(np.arange(len(present)), labels[role])):
            reading.note(f"there is no {word} sample of {some(class_names[c] for c in lacking)}.")
    owners, client_names = _number_owners(
        {
            role: own[rows]
            for role, (origin, rows) in pieces.items()
            if (own := parts[origin].owners) is not None
        }
    )
    splits = {
        role: split(parts[origin].read(rows), labels[role], owners.get(role))
        for role, (origin, rows) in pieces.items()
    }
    for role in list(parts)[1:]:
        check_one_scale(splits[TRAIN]["x"], splits[role]["x"], role, reading)
    return Dataset(
        train=splits[TRAIN],
        test=splits[TEST],
        validation=splits.get(VALIDATION),
        class_names=class_names,
        client_names=client_names,
        held_out=held is not None,
        in_train=None if held is None else ~held,
    )


def _number_owners(columns: dict[str, np.ndarray]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Those that train come first."""
    if TRAIN not in columns:
        return {}, ()
    numbers, present = numbered(list(columns.values()), numbered([columns[TRAIN]], ())[1])
    return dict(zip(columns, numbers, strict=True)), tuple(map(str, present))
