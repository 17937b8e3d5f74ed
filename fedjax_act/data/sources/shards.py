"""Whether the tables in a folder are shards of one data set, or sets that must not be merged."""

import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedjax_act.data.sources.column_names import words
from fedjax_act.data.sources.columns import Columns
from fedjax_act.data.sources.labels import insist, some
from fedjax_act.data.sources.numerals import as_number
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, role_of
from fedjax_act.data.sources.table_files import Sheet, pc

_HASH = r"[a-f]*\d[0-9a-f]*"
_FIX = "Give one of them, or its folder, as --dataset."


def check_shards(sheet: Sheet, columns: Columns, reading: Reading) -> None:
    if len(sheet.files) < 2:
        return
    paths = [file.relative_to(sheet.root) for file in sheet.files]
    for column in filter(None, (columns.label, columns.client, *columns.inputs)):
        _check_same_names(paths, [own.get(column) for own in sheet.class_names], reading)
    # Stated classes, or the same names in each file, vouch for one meaning.
    named = [columns.label in own for own in sheet.class_names]
    if reading.classes or reading.lenient or all(named):
        return
    labels = _distinct_by_file(sheet, columns.label)
    if doubt := _mixed_kinds(paths, labels) or _two_topics(sheet, paths, labels, columns):
        reading.refuse(
            f"{doubt}, so they look like two data sets. {_FIX} "
            + insist(set().union(*labels), "If they are one set")
        )


def _distinct_by_file(sheet: Sheet, column: str) -> list[set[str]]:
    cells = sheet.table[column]
    if cells.type.num_fields:  # The reader of names refuses these.
        return [set() for _ in sheet.files]
    starts = np.searchsorted(sheet.origins[:, 0], np.arange(len(sheet.files) + 1))
    distinct = (pc.unique(cells[start:end]).to_pylist() for start, end in pairwise(starts))
    return [{str(cell) for cell in own if cell not in (None, "")} for own in distinct]


def _are_numbers(labels: set[str]) -> bool:
    return all(as_number(label) is not None for label in labels)


def _contrast(one: Path, ours: set[str], other: Path, theirs: set[str]) -> str:
    return (
        f"{one.as_posix()} has the labels {some(sorted(ours))}, and {other.as_posix()} has "
        f"{some(sorted(theirs))}"
    )


def _mixed_kinds(paths: list[Path], labels: list[set[str]]) -> str | None:
    """It finds a file that numbers its classes beside one that names them."""
    files = [(path, own) for path, own in zip(paths, labels, strict=True) if len(own) > 1]
    numbered = [(path, own) for path, own in files if _are_numbers(own)]
    worded = [(path, own) for path, own in files if all(as_number(each) is None for each in own)]
    return _contrast(*numbered[0], *worded[0]) if numbered and worded else None


def _two_topics(
    sheet: Sheet, paths: list[Path], labels: list[set[str]], columns: Columns
) -> str | None:
    """It finds training files whose paths differ in words, as a set's configurations do."""
    topics = defaultdict(list)
    for file, path in enumerate(paths):
        roles = filter(None, map(role_of, reversed(path.with_suffix("").parts)))
        if next(roles, TRAIN) == TRAIN:
            topics[_topic(path.parent.parts), _topic((path.stem,))].append(file)

    def by_topic(by_file: list[set[str]]) -> list[set[str]]:
        return [set().union(*(by_file[file] for file in files)) for files in topics.values()]

    if columns.client:  # Files that share no client are shards by client.
        clients = by_topic(_distinct_by_file(sheet, columns.client))
        if sum(map(len, clients)) == len(set().union(*clients)):
            return None
    # A file of one class is a shard by class.
    sets = [
        (folder, paths[files[0]], own)
        for ((folder, _), files), own in zip(topics.items(), by_topic(labels), strict=True)
        if len(own) > 1
    ]
    has_names = any(columns.label in own for own in sheet.class_names)
    for (folder, one, ours), (other_folder, other, theirs) in pairwise(sets):
        if not _are_numbers(ours | theirs):
            if not ours & theirs:
                return _contrast(one, ours, other, theirs)
        elif folder != other_folder or has_names:
            return f"{one.as_posix()} and {other.as_posix()} may mean other classes by one number"
    return None


def _check_same_names(paths: list[Path], names: list[list[str] | None], reading: Reading) -> None:
    named = [(path.as_posix(), own) for path, own in zip(paths, names, strict=True) if own]
    for path, own in named[1:]:
        if own != named[0][1]:
            reading.refuse(
                f"the same numbers mean {some(named[0][1], 6)} in {named[0][0]}, and "
                f"{some(own, 6)} in {path}, so these are not shards of one data set. {_FIX}"
            )


def _topic(parts: tuple[str, ...]) -> tuple[str, ...]:
    """These are a path's words but for those that tell shards apart: splits, columns and counts."""
    own = [word for part in parts if "=" not in part for word in words(part)]
    own = [re.sub(r"\d", "", word) for word in own if not re.fullmatch(_HASH, word)]
    return tuple(word for word in own if len(word) > 1 and word != "of" and not role_of(word))
