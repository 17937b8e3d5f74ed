"""Clients as rows of indices into shared data, and the cohort that a round draws from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from fedjax_act.errors import InputError, check_whole
from fedjax_act.keys import Purpose, derive


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Cohort:
    """The clients of one round, from `sample` or `Clients.cohort`.

    Only `ids`, `indices` and `sizes` are public.
    """

    ids: jax.Array  # [cohort]; random draws follow the id
    rows: jax.Array  # [cohort]; each one's row in the tables of `State`
    indices: jax.Array  # [cohort, capacity]
    sizes: jax.Array  # [cohort]
    population_size: jax.Array  # the samples that all clients hold, drawn or not
    population_clients: jax.Array  # the clients that hold any
    row_count: int = field(metadata={"static": True})  # above any of `rows`


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Clients:
    """Client `i` holds the data's rows `indices[i, :sizes[i]]`; the rest is padding."""

    indices: jax.Array  # [clients, capacity]
    sizes: jax.Array  # [clients]

    @classmethod
    def from_indices(cls, holdings: Sequence[npt.ArrayLike]) -> "Clients":
        """Clients from one list of row numbers each. A list may be empty."""
        arrays = [np.asarray(holding) for holding in holdings]
        if not arrays:
            raise InputError("holdings is empty. Give one list of row numbers for each client.")
        sizes = [array.size for array in arrays]
        indices = np.zeros((len(arrays), max(1, *sizes)), np.int32)
        for client, array in enumerate(arrays):
            whole = array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0)
            if array.ndim != 1 or not whole:
                raise InputError(f"holdings[{client}] must be a list of row numbers, from 0.")
            indices[client, : array.size] = array
        return cls(indices=jnp.asarray(indices), sizes=jnp.asarray(sizes, jnp.int32))

    def cohort(self, ids: ArrayLike | Sequence[int]) -> Cohort:
        """The cohort of the given distinct clients."""
        ids = jnp.asarray(ids, jnp.int32) if _is_traced(ids) else self._checked(ids)
        return Cohort(
            ids=ids,
            rows=ids,
            indices=self.indices[ids],
            sizes=self.sizes[ids],
            population_size=self.sizes.sum(),
            population_clients=(self.sizes > 0).sum(),
            row_count=len(self.sizes),
        )

    def _checked(self, ids: ArrayLike | Sequence[int]) -> jax.Array:
        chosen, count = np.asarray(ids), len(self.sizes)
        known = chosen.ndim == 1 and chosen.size and np.isin(chosen, np.arange(count)).all()
        if not known or len(np.unique(chosen)) < len(chosen):
            raise InputError(f"ids must be distinct clients from 0 to {count - 1}, not {ids}.")
        return jnp.asarray(chosen, jnp.int32)


def class_counts(clients: Clients, labels: np.ndarray, classes: int) -> np.ndarray:
    """Samples by [client, class]."""
    rows = zip(np.asarray(clients.indices), np.asarray(clients.sizes), strict=True)
    return np.stack([np.bincount(labels[row[:size]], minlength=classes) for row, size in rows])


def _is_traced(ids: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids))


def sample(key: jax.Array, round: ArrayLike, clients: Clients, size: int) -> Cohort:
    """The cohort of `round`: `size` clients, drawn uniformly without replacement."""
    population = len(clients.sizes)
    check_whole("the cohort's size", size, most=population)
    ids = jax.random.choice(derive(key, Purpose.COHORT, round), population, (size,), replace=False)
    return clients.cohort(jnp.sort(ids))
