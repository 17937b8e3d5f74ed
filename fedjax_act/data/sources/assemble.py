"""From any source's labels and samples to a `Dataset`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset, split
from fedjax_act.data.holdout import drawn_rows, held_out_rows
from fedjax_act.data.sources.label_checks import check_all_train, check_clients, check_labels
from fedjax_act.data.sources.labels import name_classes, numbered, one_spelling, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.scales import check_one_scale
from fedjax_act.data.sources.splits import TEST, TRAIN, VALIDATION
from fedjax_act.data.sources.stated_classes import StatedClasses


@dataclass(frozen=True, kw_only=True)
class Part:
    """One split of a source, before its samples are read."""

    labels: np.ndarray  # integers or text
    read: Callable[[np.ndarray], np.ndarray]  # from rising row numbers to images or features
    where: Callable[[int], str]  # from a row's number to what a message calls it
    owners: np.ndarray | None = None  # the client of each row
    typed_owners: bool = True  # whether a person may have typed the clients' names


def assemble(parts: dict[str, Part], names: Sequence[str] | None, reading: Reading) -> Dataset:
    """`parts` are by role, with training first. `names` are those of the classes."""
    if reading.states_classes:
        classes = StatedClasses(names, reading)
        labels = {role: classes.number(part.labels, part.where) for role, part in parts.items()}
        class_names = classes.names
    else:
        labels, class_names = _classes_present(parts, names, reading)
    _check_owners(parts, reading)
    pieces = {role: (role, np.arange(len(own))) for role, own in labels.items()}
    held = None
    if TEST not in parts:
        held = _hold_out(labels[TRAIN], parts[TRAIN].owners, reading)
        pieces = {TRAIN: (TRAIN, np.flatnonzero(~held)), TEST: (TRAIN, np.flatnonzero(held))}
    labels = {role: labels[origin][rows] for role, (origin, rows) in pieces.items()}
    for word, role in (("training", TRAIN), ("test", TEST)):
        if len(lacking := np.setdiff1d(np.arange(len(class_names)), labels[role])):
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


def _classes_present(
    parts: dict[str, Part], names: Sequence[str] | None, reading: Reading
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    numbers, present = numbered([part.labels for part in parts.values()], names or ())
    counts, locate = _tally(list(parts.values()), numbers, present)
    named = names is not None and (not isinstance(present[0], str) or set(present) <= set(names))
    check_labels(counts, named, locate, reading)
    if not named:
        trained = dict.fromkeys(str(present[place]) for place in np.unique(numbers[0]))
        for own in numbers[1:]:
            tested = Counter(str(present[place]) for place in own.tolist())
            check_all_train(trained, tested, locate, reading)
    return dict(zip(parts, numbers, strict=True)), name_classes(present, names)


def _check_owners(parts: dict[str, Part], reading: Reading) -> None:
    typed = [part for part in parts.values() if part.owners is not None and part.typed_owners]
    columns = [part.owners for part in typed if part.owners is not None]
    if (
        parts[TRAIN].owners is not None
        and columns
        and all(column.dtype.kind == "U" for column in columns)
    ):
        check_clients(*_tally(typed, *numbered(columns, ())), reading)


def _tally(
    parts: list[Part], numbers: list[np.ndarray], present: list[Any]
) -> tuple[dict[Any, int], Callable[[Any], str]]:
    """It counts each of `present`, and makes a function that says where one first stands."""
    places = {str(name): place for place, name in enumerate(present)}

    def locate(name: Any) -> str:
        found = (np.flatnonzero(own == places[str(name)]) for own in numbers)
        return next(
            p.where(int(rows[0])) for p, rows in zip(parts, found, strict=True) if len(rows)
        )

    return dict(zip(present, np.bincount(np.concatenate(numbers)).tolist(), strict=True)), locate


def _hold_out(labels: np.ndarray, owners: np.ndarray | None, reading: Reading) -> np.ndarray:
    if owners is not None and not reading.lenient:
        owners = one_spelling(owners)
    if reading.private:
        held = drawn_rows(np.zeros(len(labels), int) if owners is None else owners, TEST)
        how = "about a fifth, by a fixed lottery"
    else:
        held, how = held_out_rows(labels, owners), "a fifth of each class"
    reading.note(
        f"there is no test split, so {held.sum():,} of {len(held):,} samples are held out: {how}."
    )
    return held


def _number_owners(columns: dict[str, np.ndarray]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Those that train come first."""
    if TRAIN not in columns:
        return {}, ()
    numbers, present = numbered(list(columns.values()), numbered([columns[TRAIN]], ())[1])
    return dict(zip(columns, numbers, strict=True)), tuple(map(str, present))
