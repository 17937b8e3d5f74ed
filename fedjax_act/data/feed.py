"""Samples that stay on the host, of which the device gets only what it is about to use."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.data.clients import Clients, Cohort, changed, holdings_of
from fedjax_act.data.memory import allocate, expect_random_reads
from fedjax_act.data.tables import Packed, capacity_of
from fedjax_act.trees import PyTree

_ROOM = 1.5  # times the usual cohort's samples. A cohort that needs more costs a compilation.


@dataclass(frozen=True, eq=False)
class OnHost:
    """Stands for an array in compiled code, which asks the host for the rows that it reads."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> "OnHost":
        return cls(lambda rows: array.take(rows, axis=0, mode="clip"), array.shape, array.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def take_rows(self, rows: ArrayLike) -> jax.Array:
        rows = jax.numpy.asarray(rows)
        result = jax.ShapeDtypeStruct((*rows.shape, *self.shape[1:]), self.dtype)
        return jax.pure_callback(
            lambda rows: self.read(np.asarray(rows)), result, rows, vmap_method="expand_dims"
        )


class CohortFeed:
    """Gathers a cohort's samples, one client after another, into arrays of one length."""

    def __init__(
        self, data: dict[str, np.ndarray], clients: Clients, cohort_size: int, padded: bool = False
    ) -> None:
        """Where cohorts are `padded`, `cohort_size` is their mean."""
        self._data, self._holdings = data, holdings_of(clients)
        self._sizes, self._capacity = np.asarray(clients.sizes), capacity_of(clients.table)
        self._template = jax.device_get(changed(clients.cohort([0]), table=None, padded=padded))
        self._most = max(1, int(np.sort(self._sizes)[0 if padded else -cohort_size :].sum()))
        usual = int(_ROOM * cohort_size * self._sizes.mean()) + 1
        self._length = min(usual, self._most)
        for array in data.values():
            expect_random_reads(array)

    def gather(self, ids: np.ndarray) -> tuple[PyTree, Cohort]:
        """The cohort trains on these exactly as on the whole data, with its own rows of state."""
        sizes = np.where(ids < 0, 0, self._sizes[ids])
        rows = np.concatenate(
            [self._holdings[c][:size] for c, size in zip(ids, sizes, strict=True)]
        )
        while self._length < len(rows):
            self._length = min(2 * self._length, self._most)
        data, length = {}, self._length
        for name, array in self._data.items():
            data[name] = allocate((length, *array.shape[1:]), array.dtype)
            np.take(array, rows, axis=0, out=data[name][: len(rows)], mode="clip")
            data[name][len(rows) :] = 0
        table: PyTree = {
            "rows": np.arange(length),
            "starts": sizes.cumsum() - sizes,
            "lengths": sizes,
        }
        own: PyTree = {"ids": ids, "rows": np.arange(len(ids)), "sizes": sizes}
        table, own = jax.tree.map(lambda array: array.astype(np.int32), (table, own))
        packed = Packed(**table, capacity=self._capacity)
        return data, changed(self._template, **own, table=packed, row_count=len(ids))
