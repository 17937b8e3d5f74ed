"""Samples that stay on the host, of which the device gets only what it is about to use."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.data.clients import Clients, Cohort, holdings_of, with_own_rows
from fedjax_act.data.memory import allocate, expect_random_reads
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


class CohortSamples:
    """Gathers a cohort's samples, one client after another, into arrays of one length.

    Where cohorts are `padded`, `cohort_size` is their mean size.
    """

    def __init__(
        self, data: dict[str, np.ndarray], clients: Clients, cohort_size: int, padded: bool = False
    ) -> None:
        self._data = data
        self._holdings = holdings_of(clients)
        self._sizes = np.asarray(clients.sizes)
        self._template = jax.device_get(replace(clients.cohort([0]), padded=padded))
        largest = self._sizes if padded else np.sort(self._sizes)[-cohort_size:]
        self._most = max(1, int(largest.sum()))
        usual = int(_ROOM * cohort_size * self._sizes.mean()) + 1
        self._length = min(usual, self._most)
        for array in data.values():
            expect_random_reads(array)

    def gather(self, ids: np.ndarray) -> tuple[PyTree, Cohort]:
        """Returns the members' samples, and a cohort that trains on them as on the whole data.

        That cohort's rows of the state count from 0, in the order of `ids`.
        """
        sizes = np.where(ids < 0, 0, self._sizes[ids]).astype(np.int32)
        rows = np.concatenate(
            [self._holdings[client][:size] for client, size in zip(ids, sizes, strict=True)]
        )
        while self._length < len(rows):
            self._length = min(2 * self._length, self._most)
        length = self._length
        data = {}
        for name, array in self._data.items():
            data[name] = allocate((length, *array.shape[1:]), array.dtype)
            np.take(array, rows, axis=0, out=data[name][: len(rows)], mode="clip")
            data[name][len(rows) :] = 0
        members = replace(
            self._template.members,
            held=np.arange(length, dtype=np.int32),
            starts=sizes.cumsum(dtype=np.int32) - sizes,
            sizes=sizes,
        )
        cohort = replace(self._template, ids=ids.astype(np.int32), members=members)
        return data, with_own_rows(cohort)
