"""Clients' state on the host, with a row only for those that have been drawn."""

import threading
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from fedjax_act.data.dataset import take_samples
from fedjax_act.data.memory import allocate, row_blocks
from fedjax_act.storage.client_rows import UNDRAWN, rows_by_client
from fedjax_act.trees import PyTree


class Written(NamedTuple):
    """What one round's cohort keeps."""

    round: int
    ids: np.ndarray
    tables: PyTree


class _Store:
    def __init__(self, tables: PyTree, ids: np.ndarray, clients: int, room: int) -> None:
        def with_room(column: np.ndarray) -> np.ndarray:
            roomy = allocate((len(ids) + room, *column.shape[1:]), column.dtype)
            for block in row_blocks(column):  # The rest takes no memory until it is written.
                roomy[block] = column[block]
            return roomy

        self.tables = jax.tree.map(with_room, tables)
        self.ids = ids  # each row's client
        self.rows = rows_by_client(ids, clients)  # each client's row
        self.round = -1  # the last one whose rows are in the tables
        self.pending: list[Written] = []  # of later rounds
        self.lock = threading.Lock()  # One thread trains and tests, and another records.

    def merge(self, round: int) -> None:
        """Moves the rows of all rounds up to this one into the tables."""
        with self.lock:
            while self.pending and self.pending[0].round <= round:
                self._write(self.pending.pop(0))

    def _write(self, written: Written) -> None:
        new = written.ids[self.ids[self.rows[written.ids]] == UNDRAWN]
        self.rows[new] = len(self.ids) + np.arange(len(new))
        columns = jax.tree.leaves(self.tables)
        for column, values in zip(columns, jax.tree.leaves(written.tables), strict=True):
            column[self.rows[written.ids]] = values
        self.ids = np.append(self.ids, new)
        self.round = written.round


@dataclass(frozen=True, eq=False)
class HostTables:
    """The clients' state as of one round.

    The device runs ahead of the round that a checkpoint saves. So a round's rows are kept apart,
    and reach the shared store only once no earlier round can be asked for.
    """

    _store: _Store
    _round: int = -1

    @classmethod
    def start(cls, tables: PyTree, ids: np.ndarray, clients: int, draws: int) -> "HostTables":
        """Makes the first tables, with room for the `draws` clients that can still be drawn."""
        return cls(_Store(tables, ids, clients, min(draws, clients + 1 - len(ids))))

    @property
    def columns(self) -> PyTree:
        """The stored arrays, which lack the last rounds. Read only their structure and shapes."""
        return self._store.tables

    def read(self, ids: np.ndarray) -> PyTree:
        columns, structure = jax.tree.flatten(self.columns)
        return structure.unflatten(self.read_column(n, ids) for n in range(len(columns)))

    def read_column(self, number: int, ids: np.ndarray) -> np.ndarray:
        store = self._store
        with store.lock:
            values = take_samples(jax.tree.leaves(store.tables)[number], store.rows[ids])
            for written in store.pending:
                if written.round <= self._round:
                    column = jax.tree.leaves(written.tables)[number]
                    ours, theirs = _matches(ids, written.ids)
                    for block in row_blocks(values[: len(ours)]):  # One go would copy them twice.
                        values[ours[block]] = column[theirs[block]]
        return values

    def after(self, written: Written) -> "HostTables":
        """Returns the tables after one more round. Two rounds before it can still be asked for."""
        store = self._store
        store.merge(written.round - 2)
        with store.lock:
            store.pending = [each for each in store.pending if each.round < written.round]
            store.pending.append(written)
        return HostTables(store, written.round)

    def settled(self) -> tuple[PyTree, np.ndarray]:
        """Returns all rows, and whose they are. No earlier round can be asked for after this."""
        if self._store.round > self._round:
            raise RuntimeError("The clients' state of this round has been overwritten.")
        self._store.merge(self._round)
        ids = self._store.ids
        return jax.tree.map(lambda column: column[: len(ids)], self._store.tables), ids


def _matches(asked: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places of the ids that are in both. Padding may ask for one more than once."""
    ours = np.flatnonzero(np.isin(asked, held))
    order = np.argsort(held)
    return ours, order[np.searchsorted(held, asked[ours], sorter=order)]
