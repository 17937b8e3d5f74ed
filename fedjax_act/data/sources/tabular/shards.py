"""Whether the files in a folder are shards of one data set, or sets that must not be merged."""

import re
from collections import defaultdict
from itertools import pairwise

from fedjax_act.data.sources.label_checks import classes_hint
from fedjax_act.data.sources.labels import as_number, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, role_of
from fedjax_act.data.sources.tabular.columns import Columns, words
from fedjax_act.data.sources.tabular.files import JoinedTable, TableFile, pc
from fedjax_act.data.strata import CLASSES

_HASH = r"[a-f]*\d[0-9a-f]*"
_FIX = "Give one of them, or its folder, as --dataset."


def check_shards(table: JoinedTable, columns: Columns, reading: Reading) -> None:
    for column in filter(None, (columns.label, columns.client, *columns.inputs)):
        named = [file for file in table.files if file.class_names.get(column)]
        for one, other in pairwise(named):
            ours, theirs = one.class_names[column], other.class_names[column]
            if ours != theirs:
                reading.refuse_unless_lenient(
                    f"the same numbers mean {some(ours, 6)} in {table.name_of(one)}, and "
                    f"{some(theirs, 6)} in {table.name_of(other)}, so these are not shards of one "
                    f"data set. {_FIX}"
                )
    if reading.labels != CLASSES:
        return
    # Stated classes, or the same names in each file, vouch for one meaning.
    if reading.classes or all(columns.label in file.class_names for file in table.files):
        return
    if pair := _numbers_beside_words(table, columns.label) or _two_topics(table, columns):
        one, other = (
            f"{table.name_of(file)} has the labels "
            f"{some(sorted(distinct_cells([file], columns.label)))}"
            for file in pair
        )
        hint = classes_hint(distinct_cells(table.files, columns.label), "If they are one set")
        reading.refuse_unless_lenient(
            f"{one}, and {other}, so they may be two data sets. {_FIX} {hint}"
        )


def distinct_cells(files: list[TableFile], column: str) -> set[str]:
    """Returns the column's different cells. It has none if it is nested, and is refused later."""
    flat = [file.columns[column] for file in files if not file.columns[column].type.num_fields]
    cells = (cell for own in flat for cell in pc.unique(own).to_pylist())
    return {str(cell) for cell in cells if cell not in (None, "")}


def _numbers_beside_words(table: JoinedTable, label: str) -> tuple[TableFile, TableFile] | None:
    """Finds a file that numbers its classes, and one that names them."""
    numbered, worded = [], []
    for file in table.files:
        are_numbers = [as_number(each) is not None for each in distinct_cells([file], label)]
        if len(are_numbers) > 1 and all(are_numbers):
            numbered.append(file)
        elif len(are_numbers) > 1 and not any(are_numbers):
            worded.append(file)
    return (numbered[0], worded[0]) if numbered and worded else None


def _two_topics(table: JoinedTable, columns: Columns) -> tuple[TableFile, TableFile] | None:
    """Finds training files whose paths differ in words, and whose labels may differ in meaning."""
    topics = defaultdict(list)
    for file in table.files:
        if table.split_of(file) in (None, TRAIN):
            parts = table.parts_of(file)
            topics[_topic(parts[:-1]), _topic(parts[-1:])].append(file)
    if columns.client:  # Files that share no client are shards by client.
        clients = [distinct_cells(files, columns.client) for files in topics.values()]
        if sum(map(len, clients)) == len(set().union(*clients)):
            return None
    labels = {topic: distinct_cells(files, columns.label) for topic, files in topics.items()}
    has_names = any(columns.label in file.class_names for file in table.files)
    # A file of one class is a shard by class.
    for one, other in pairwise(topic for topic in topics if len(labels[topic]) > 1):
        if all(as_number(label) is not None for label in labels[one] | labels[other]):
            (folder, _), (other_folder, _) = one, other
            may_differ = has_names or folder != other_folder
        else:
            may_differ = not labels[one] & labels[other]
        if may_differ:
            return topics[one][0], topics[other][0]
    return None


def _topic(parts: tuple[str, ...]) -> tuple[str, ...]:
    """Returns a path's words but for those that tell shards apart: splits, columns and counts."""
    own = [word for part in parts if "=" not in part for word in words(part)]
    own = [re.sub(r"\d", "", word) for word in own if not re.fullmatch(_HASH, word)]
    return tuple(word for word in own if len(word) > 1 and word != "of" and not role_of(word))
