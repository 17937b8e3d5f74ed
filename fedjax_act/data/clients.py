"""Clients as rows of indices into shared data, and the cohort that a round draws from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from fedjax_act.data import tables
from fedjax_act.data.tables import Table
from fedjax_act.errors import InputError, check_whole
from fedjax_act.keys import Purpose, derive

_OVERFLOW = 1e-16  # the chance that a Poisson sample outgrows its room
_ABOUT_EQUAL = 4 / 3  # the largest client's size over the mean


@dataclass(frozen=True)
class _Hint:
    """The clients' mean size, if it is known, from which a round chooses its loops.

    It changes speed and no result, so pytrees that differ in it have the same structure.
    """

    mean_size: float | None = field(compare=False)


class _Indices:
    """A field that reads as a padded array, however its owner's `table` is stored."""

    def __get__(self, owner: Any, kind: type | None = None) -> jax.Array:
        if owner is None:
            raise AttributeError("indices has no default")
        return tables.padded(owner.table)

    def __set__(self, owner: Any, table: Table) -> None:
        vars(owner)["table"] = table


@dataclass(frozen=True, kw_only=True)
class Cohort:
    """A cohort is the clients that take part in one round, as `Algorithm.step` takes them.

    Get one from `sample` or `Clients.cohort`. It is a pytree. Only the fields below are public.

    Attributes:
        ids: Each member's number in `Clients`, [cohort]. A member's random draws follow its id,
            not its place in the cohort. `poisson_sample` fills its cohort up with -1.
        indices: The rows of the data that each member holds, [cohort, capacity]. Member `i` holds
            `indices[i, :sizes[i]]`, and the rest is padding.
        sizes: Each member's number of samples, [cohort].
    """

    ids: jax.Array
    rows: jax.Array  # [cohort]; each one's row in the tables of `State`
    indices: _Indices = _Indices()
    sizes: jax.Array
    population_size: jax.Array  # the number of samples of all clients, in the cohort or not
    population_clients: jax.Array  # the number of all clients that hold any sample
    row_count: int  # the number of rows that the tables of `State` need
    hint: _Hint
    padded: bool = False  # whether many places may be padding, which has the id -1
    table: ClassVar[Table]  # Each instance has its own, which `indices` sets.


@dataclass(frozen=True, kw_only=True)
class Clients:
    """A population of clients, each of which holds some rows of one shared data set.

    It stores row numbers, not data, and is a pytree. Get one from a split, such as
    `dirichlet_split`, or from `from_indices`. Make it outside `jit`, since only then can a round
    fit its loops to the clients' sizes.

    Attributes:
        indices: The rows that each client holds, [clients, capacity]. Client `i` holds
            `indices[i, :sizes[i]]`, and the rest is padding. Where the padding would be very
            large, `from_indices` and the splits store none, and reading this field builds it.
        sizes: Each client's number of samples, [clients].

    Example:
        >>> clients = fa.Clients.from_indices([[0, 1, 2], [3], [4, 5]])
        >>> clients.sizes.tolist()
        [3, 1, 2]
        >>> clients.indices.tolist()
        [[0, 1, 2], [3, 0, 0], [4, 5, 0]]
    """

    indices: _Indices = _Indices()
    sizes: jax.Array
    table: ClassVar[Table]
    hint: ClassVar[_Hint]

    def __post_init__(self) -> None:
        known = isinstance(self.sizes, np.ndarray | jax.Array) and not _is_traced(self.sizes)
        vars(self)["hint"] = _Hint(float(np.asarray(self.sizes).mean()) if known else None)

    @classmethod
    def from_indices(cls, holdings: Sequence[npt.ArrayLike]) -> "Clients":
        """Makes clients from a split of your own. Call it outside `jit`.

        Args:
            holdings: For each client, a list of the data's row numbers, counted from 0. A list may
                be empty, and lists may overlap. The numbers are not checked against the data.

        Raises:
            InputError: If there is no list, or one holds anything but whole numbers from 0.
        """
        arrays = [np.asarray(holding) for holding in holdings]
        if not arrays:
            raise InputError("holdings is empty. Give one list of row numbers for each client.")
        for client, array in enumerate(arrays):
            whole = array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0)
            if array.ndim != 1 or not whole:
                raise InputError(f"holdings[{client}] must be a list of row numbers, from 0.")
        sizes = jnp.asarray(np.array([array.size for array in arrays], np.int32))
        return cls(indices=tables.make_table(arrays), sizes=sizes)

    def cohort(self, ids: ArrayLike | Sequence[int]) -> Cohort:
        """Returns the `Cohort` of the clients that you choose, in the order given.

        Args:
            ids: The numbers of one or more distinct clients, [cohort]. They may be traced, and are
                then not checked.

        Raises:
            InputError: If `ids` is empty, repeats a client, or names one that does not exist.
        """
        ids = jnp.asarray(ids, jnp.int32) if _is_traced(ids) else self._checked(ids)
        return Cohort(
            ids=ids,
            rows=ids,
            indices=tables.of_clients(self.table, ids),
            sizes=self.sizes[ids],
            population_size=self.sizes.sum(),
            population_clients=(self.sizes > 0).sum(),
            row_count=len(self.sizes),
            hint=self.hint,
        )

    def _checked(self, ids: ArrayLike | Sequence[int]) -> jax.Array:
        chosen, count = np.asarray(ids), len(self.sizes)
        known = chosen.dtype != bool and chosen.ndim == 1 and chosen.size
        known = known and np.isin(chosen, np.arange(count)).all()
        if not known or len(np.unique(chosen)) < len(chosen):
            raise InputError(f"ids must be distinct clients from 0 to {count - 1}, not {ids}.")
        return jnp.asarray(chosen, jnp.int32)


_Holders = TypeVar("_Holders", Clients, Cohort)


def changed(holders: _Holders, **fields: Any) -> _Holders:
    """Copies `holders` with new fields. Unlike `dataclasses.replace`, it keeps table and hint."""
    copy = object.__new__(type(holders))
    vars(copy).update(vars(holders) | fields)
    return copy


def _register(kind: type, arrays: tuple[str, ...], static: tuple[str, ...]) -> None:
    def flatten(holders: Any) -> tuple[list[Any], tuple[Any, ...]]:
        keys = [jax.tree_util.GetAttrKey(name.replace("table", "indices")) for name in arrays]
        children = [(key, vars(holders)[name]) for key, name in zip(keys, arrays, strict=True)]
        return children, tuple(vars(holders)[name] for name in static)

    def unflatten(fixed: Any, children: Any) -> Any:
        fields = dict(zip((*arrays, *static), (*children, *fixed), strict=True))
        return changed(object.__new__(kind), **fields)

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


_register(Clients, ("table", "sizes"), ("hint",))
_register(
    Cohort,
    ("ids", "rows", "table", "sizes", "population_size", "population_clients"),
    ("row_count", "hint", "padded"),
)


def usual_size(mean_size: float | None, batch_size: int) -> int:
    """Returns the most samples that a client of usual size holds, or without a mean, one batch."""
    return batch_size if mean_size is None else max(1, math.ceil(_ABOUT_EQUAL * mean_size))


def about_equal(mean_size: float | None, largest: int, batch_size: int) -> bool:
    """Returns whether little is wasted if every client takes as many steps as the largest."""
    usual = usual_size(mean_size, batch_size)
    return math.ceil(largest / batch_size) <= math.ceil(usual / batch_size)


def holdings_of(clients: Clients) -> list[np.ndarray]:
    """Returns the row numbers that each client holds, as NumPy arrays without padding."""
    table, sizes = jax.device_get((tables.packed(clients.table), clients.sizes))
    return [table.rows[start:][:size] for start, size in zip(table.starts, sizes, strict=True)]


def class_counts(clients: Clients, labels: np.ndarray, classes: int) -> np.ndarray:
    """Counts each client's samples of each class, as [clients, classes]."""
    counts, held = np.zeros((len(clients.sizes), classes), int), held_classes(clients, labels)
    counts[held[:, 0], held[:, 1]] = held[:, 2]
    return counts


def held_classes(clients: Clients, labels: np.ndarray) -> np.ndarray:
    """The counts that are not 0, as rising rows of (client, class, count)."""
    holdings, classes = holdings_of(clients), int(labels.max()) + 1
    owners = np.repeat(np.arange(len(holdings)), list(map(len, holdings)))
    pairs, counts = np.unique_counts(owners * classes + labels[np.concatenate(holdings)])
    return np.stack([*np.divmod(pairs, classes), counts], axis=1)


def _is_traced(ids: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids))


def sample(key: jax.Array, round: ArrayLike, clients: Clients, size: int) -> Cohort:
    """Draws the cohort of a round, uniformly and without replacement.

    Args:
        key: A random key. The round is folded into it, so one key serves a whole run.
        round: The round's number, such as `state.round`. It may be traced.
        clients: The clients to draw from. Those without samples can be drawn too.
        size: The number of clients to draw. It may not be traced.

    Returns:
        A `Cohort` whose `ids` are in rising order.

    Raises:
        InputError: If `size` is not a whole number from 1 to the number of clients.

    Example:
        >>> clients = fa.Clients.from_indices([[0, 1, 2], [3], [4, 5]])
        >>> cohort = jax.eval_shape(lambda key: fa.sample(key, 0, clients, 2), jax.random.key(0))
        >>> cohort.ids.shape, cohort.indices.shape
        ((2,), (2, 3))
    """
    check_whole("the cohort's size", size, most=len(clients.sizes))
    return clients.cohort(draw_ids(key, round, len(clients.sizes), size))


def draw_ids(key: jax.Array, round: ArrayLike, population: int, size: int) -> jax.Array:
    key = derive(key, Purpose.COHORT, round)
    return jnp.sort(jax.random.choice(key, population, (size,), replace=False))


def poisson_sample(key: jax.Array, round: ArrayLike, clients: Clients, size: int) -> Cohort:
    """Draws a round's cohort as privacy needs it: each client on its own, `size` on average.

    Arrays have one shape, so the cohort has room for as many as come in all but one round of
    10^16. Its other places have the id -1 and no samples, and cost next to no time.
    `epsilon_spent` accounts for this sampling, with that limit. The arguments are `sample`'s.

    Example:
        >>> clients = fa.Clients.from_indices(np.arange(1000)[:, None])
        >>> fa.poisson_sample(jax.random.key(0), 0, clients, 20).ids.shape
        (66,)
    """
    population = len(clients.sizes)
    check_whole("the cohort's size", size, most=population)
    return padded_cohort(clients, draw_poisson_ids(key, round, population, size))


def padded_cohort(clients: Clients, ids: jax.Array) -> Cohort:
    cohort, rows = clients.cohort([0]), jnp.maximum(ids, 0)
    table, sizes = (
        tables.of_clients(clients.table, rows),
        jnp.where(ids < 0, 0, clients.sizes[rows]),
    )
    return changed(cohort, ids=ids, rows=rows, table=table, sizes=sizes, padded=True)


def draw_poisson_ids(key: jax.Array, round: ArrayLike, population: int, size: int) -> jax.Array:
    if size == population:
        return jnp.arange(population)
    # Whole numbers, since a float32 has too few values for a chance of one in a million.
    lots = jax.random.bits(derive(key, Purpose.COHORT, round), (population,), jnp.uint32)
    ids = jax.lax.top_k(~lots, poisson_room(population, size))[1]
    ids = jnp.sort(jnp.where(lots[ids] < np.uint32(2**32 * size // population), ids, population))
    return jnp.where(ids < population, ids, -1)


@cache
def poisson_room(population: int, size: int) -> int:
    from scipy.special import bdtrc  # Slow to import.

    counts = np.arange(size, min(population, size + 50 + 10 * math.isqrt(size)) + 1)
    return int(counts[np.argmax(bdtrc(counts, population, size / population) < _OVERFLOW)])
