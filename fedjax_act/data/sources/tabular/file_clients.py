"""Naming clients after the files of a folder, where each file holds one client's rows."""

import re

import numpy as np

from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, role_of
from fedjax_act.data.sources.tabular.files import JoinedTable, TableFile
from fedjax_act.data.sources.tabular.shards import distinct_cells
from fedjax_act.data.strata import CLASSES

# A program wrote these names for pieces of one table, as in part-3 or train-00000-of-00002.
_SHARD = (
    r"(?i)^(part|shard|chunk|batch|data|train)[\W_]*\d|[\W_](part|shard|chunk)[\W_]*\d"
    r"|\d-of-\d|^0\d{3,}|[0-9a-f]{16}"
)


def clients_of_files(
    table: JoinedTable, label: str, rows: dict[str, np.ndarray], reading: Reading
) -> dict[str, np.ndarray]:
    """Returns each row's client for each split whose files name them. Training is first."""
    file_of_row = np.repeat(np.arange(len(table.files)), [len(f.columns) for f in table.files])
    used = {name: np.unique(file_of_row[own]).tolist() for name, own in rows.items()}
    training = next(iter(used.values()))
    parts = [_naming_parts(table, file) for file in table.files]
    if reading.private:
        # No name may depend on who else there is, and a client's folder must stay one client.
        names = [own[0] if own else "" for own in parts]
    else:
        pieces = [[piece for part in own for piece in part.split(".")] for own in parts]
        names = _without_shared([pieces[place] for place in training], pieces)
        files = [table.files[place] for place in training]
        if len({names[place] for place in training}) < 2:
            return {}
        if reading.labels == CLASSES and _are_by_class(files, label):
            return {}
    clients = {
        name: np.array(names)[file_of_row[rows[name]]]
        for name, places in used.items()
        if all(names[place] for place in places)
    }
    if next(iter(rows)) not in clients:
        return {}
    named = dict.fromkeys(names[place] for place in training)
    reading.note(f"its files name the clients: {some(named, 6)}.")
    return clients


def names_clients(table: JoinedTable) -> bool:
    """Tells whether the paths of its training files could name clients."""
    training = [file for file in table.files if table.split_of(file) in (None, TRAIN)]
    return all(_naming_parts(table, file) for file in training)


def _naming_parts(table: JoinedTable, file: TableFile) -> list[str]:
    """Returns its folders and its stem, but for those of shards and any word for a split."""
    parts = [
        part for part in table.parts_of(file) if "=" not in part and not re.search(_SHARD, part)
    ]
    bare = (re.sub(r"[^\W_]+", lambda word: "" if role_of(word[0]) else word[0], p) for p in parts)
    return [name for part in bare if (name := part.strip("._- ")) not in ("", "data", "set")]


def _without_shared(training: list[list[str]], parts: list[list[str]]) -> list[str]:
    """Returns each file's first piece that tells training files apart, or else nothing."""
    shared = set.intersection(*map(set, training))
    return [next((piece for piece in own if piece not in shared), "") for own in parts]


def _are_by_class(files: list[TableFile], label: str) -> bool:
    """Tells whether each file holds one class, which no other file has."""
    labels = [distinct_cells([file], label) for file in files]
    return all(len(own) == 1 for own in labels) and len(set().union(*labels)) == len(files)
