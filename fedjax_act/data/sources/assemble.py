"""Making a `Dataset` of any source's splits: numbering classes and clients, and holding out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset, checksum_before_holdout, split
from fedjax_act.data.encoding import Encoding
from fedjax_act.data.holdout import drawn_rows, held_out_rows
from fedjax_act.data.sources.label_checks import check_clients, check_labels
from fedjax_act.data.sources.labels import (
    StatedClasses,
    Tally,
    Where,
    composed,
    map_distinct,
    natural_order,
    some,
    value_of,
)
from fedjax_act.data.sources.positive import TWO_CLASSES, are_positive, merged_classes
from fedjax_act.data.sources.reading import Reader, Reading
from fedjax_act.data.sources.scales import check_one_scale
from fedjax_act.data.sources.splits import TEST, TRAIN, VALIDATION
from fedjax_act.data.sources.targets import as_targets
from fedjax_act.data.strata import CLASSES, NUMBERS, TOKENS, strata_of
from fedjax_act.data.tokenizer import Tokenizer
from fedjax_act.errors import InputError

NEEDS_TEXT = (
    "it holds no text, whose next tokens the task could predict. Give a table with a column of "
    "text, or one of LEAF's sets."
)


@dataclass(frozen=True)
class RawSplit:
    """Holds one split as its source has it, before its samples are read."""

    labels: np.ndarray  # integers or text; a regression's floats; or rows of tokens
    read: Reader
    where: Where
    clients: np.ndarray | None = None  # integers or text


def assemble(
    raw: dict[str, RawSplit],
    reading: Reading,
    class_names: Sequence[str] | None = None,
    *,
    from_folders: bool = False,
    typed_clients: bool = True,
    encoding: Encoding | None = None,
    tokenizer: Tokenizer | None = None,
) -> Dataset:
    """Checks and numbers the labels and clients, holds a test split out if need be, and reads.

    Args:
        raw: The source's splits by role, with training first.
        reading: How to read the source.
        class_names: The source's own names for its classes, if it has any.
        from_folders: Whether the labels are folders' names, which are never measurements.
        typed_clients: Whether a person may have typed the clients' names.
        encoding: That of a table, whose samples are read as its codes.
        tokenizer: That of texts, whose samples are read as its tokens.
    """
    if reading.labels == CLASSES:
        labels, class_names = _number_classes(raw, class_names, reading, from_folders)
    else:
        labels, class_names = _read_other_labels(raw, reading, tokenizer is not None), ()

    # Each split of the result is some rows of a raw split.
    rows_of = {role: (role, np.arange(len(own))) for role, own in labels.items()}
    held = None
    if TEST not in raw:
        held = _hold_out(labels[TRAIN], raw[TRAIN].clients, reading)
        rows_of = {TRAIN: (TRAIN, np.flatnonzero(~held)), TEST: (TRAIN, np.flatnonzero(held))}
    _, training_rows = rows_of[TRAIN]
    clients, client_names = _number_clients(raw, training_rows, reading, typed_clients)

    splits = {}
    for role, (origin, rows) in rows_of.items():
        owners = clients[origin][rows] if origin in clients else None
        splits[role] = split(raw[origin].read(rows), labels[origin][rows], owners)
        if origin != TRAIN and not (reading.private or tokenizer):
            ours, theirs = (_measurements(splits[each]["x"], encoding) for each in (TRAIN, role))
            check_one_scale(ours, theirs, role, reading)
    for role, word in ((TRAIN, "training"), (TEST, "test")):
        lacking = np.setdiff1d(np.arange(len(class_names)), splits[role]["y"])
        if len(lacking):
            reading.note(f"there is no {word} sample of {some(class_names[c] for c in lacking)}.")
    dataset = Dataset(
        train=splits[TRAIN],
        test=splits[TEST],
        validation=splits.get(VALIDATION),
        class_names=class_names,
        client_names=client_names,
        held_out=held is not None,
        in_train=None if held is None else ~held,
        holdout_seed=0 if held is None else reading.holdout_seed,
        encoding=encoding,
        tokenizer=tokenizer,
    )
    if dataset.held_out and reading.follows_seed:
        return replace(dataset, source_checksum=checksum_before_holdout(dataset))
    return dataset


def _read_other_labels(
    raw: dict[str, RawSplit], reading: Reading, has_text: bool
) -> dict[str, np.ndarray]:
    """Returns each split's numbers or next tokens."""
    if reading.labels == TOKENS:
        if not has_text:
            raise InputError(NEEDS_TEXT)
        return {role: own.labels for role, own in raw.items()}
    targets = {role: as_targets(own.labels, own.where) for role, own in raw.items()}
    if not (reading.private or np.ptp(targets[TRAIN])):
        raise InputError(f"every label is {targets[TRAIN][0]:g}, so there is nothing to predict.")
    return targets


def _number_classes(
    raw: dict[str, RawSplit], names: Sequence[str] | None, reading: Reading, from_folders: bool
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Returns each split's labels as numbers, and the names of the classes that they stand for."""
    if reading.private and reading.positive and not (reading.classes or names):
        return {role: are_positive(own.labels, reading) for role, own in raw.items()}, TWO_CLASSES
    if reading.classes or reading.private:
        classes = StatedClasses(names, reading)
        labels = {role: classes.numbered(own.labels, own.where) for role, own in raw.items()}
        names = classes.names
    else:
        labels, names = _number_classes_present(raw, names, reading, from_folders)
    if not reading.positive:
        return labels, names
    merged = merged_classes(names, reading)
    return {role: merged[own] for role, own in labels.items()}, TWO_CLASSES


def _number_classes_present(
    raw: dict[str, RawSplit], names: Sequence[str] | None, reading: Reading, from_folders: bool
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Numbers the labels that occur, and refuses those that seem to be no classes."""
    where = {role: own.where for role, own in raw.items()}
    labels = Tally({role: own.labels for role, own in raw.items()}, where)
    named = names is not None and (not labels.is_text or set(labels.counts) <= set(names))
    if labels.is_text and not (named or from_folders or reading.lenient):
        labels = Tally(_with_equal_numbers_merged(labels), where)
    check_labels(labels, reading, named=named, from_folders=from_folders)
    listed = [name for name in dict.fromkeys(names or ()) if name in labels.counts]
    present: list[Any] = listed + sorted(labels.counts.keys() - listed, key=natural_order)
    numbers = labels.numbered(present)
    if names is None or labels.is_text:
        return numbers, tuple(map(str, present))
    if present[0] >= 0 and present[-1] < len(names):
        return numbers, tuple(names[int(label)] for label in present)
    if len(names) == len(present):
        return numbers, tuple(names)
    raise InputError(
        f"class_names has {len(names)} names, but there are {len(present)} classes, from "
        f"{present[0]} to {present[-1]}. Give one name for each."
    )


def _with_equal_numbers_merged(labels: Tally) -> dict[str, np.ndarray]:
    """Returns each split's labels, with every number in its shortest spelling: 1 for 1.0."""
    shortest: dict[Any, Any] = {}
    for label in sorted(labels.counts, key=lambda label: (len(str(label)), str(label))):
        shortest.setdefault(value_of(label), label)
    return {
        role: map_distinct(lambda label: shortest[value_of(label)], own)
        for role, own in labels.values.items()
    }


def _number_clients(
    raw: dict[str, RawSplit], training_rows: np.ndarray, reading: Reading, typed: bool
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Returns each split's clients as numbers, and their names. Those that train come first."""
    names = {role: own.clients for role, own in raw.items() if own.clients is not None}
    if TRAIN not in names:
        return {}, ()
    clients = Tally(names, {role: own.where for role, own in raw.items()})
    check_clients(clients, reading, typed=typed)
    training = set(clients.values[TRAIN][training_rows].tolist())
    order = sorted(clients.counts, key=lambda name: (name not in training, natural_order(name)))
    return clients.numbered(order), tuple(map(str, order))


def _measurements(samples: np.ndarray, encoding: Encoding | None) -> np.ndarray:
    """Returns the samples without a table's columns of categories, whose codes have no scale."""
    if encoding is None or encoding.is_number.all():
        return samples
    return samples[:, [column.categories is None for column in encoding.columns]]


def _hold_out(labels: np.ndarray, clients: np.ndarray | None, reading: Reading) -> np.ndarray:
    """Returns a mask of the training rows that stand in for a test split."""
    if clients is not None and not reading.lenient:
        # How an accent is stored must not make two clients of one.
        spelling = {composed(name): name for name in np.unique(clients).tolist()}
        clients = map_distinct(lambda name: spelling[composed(name)], clients)
    if reading.private:
        owners = np.zeros(len(labels), int) if clients is None else clients
        held = drawn_rows(owners, TEST, seed=reading.holdout_seed)
        how = "about a fifth, by a lottery"
    else:
        held = held_out_rows(strata_of(labels), clients, seed=reading.holdout_seed)
        among = {CLASSES: "each class", NUMBERS: "each range of targets", TOKENS: "the pieces"}
        how = f"a fifth of {among[reading.labels]}"
    if reading.follows_seed:
        how += ", which the run's seed draws"
    reading.note(
        f"there is no test split, so {held.sum():,} of {len(held):,} samples are held out: {how}."
    )
    return held
