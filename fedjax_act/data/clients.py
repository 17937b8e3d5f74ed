"""Clients as row numbers in shared data, and the cohort that takes part in a round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import ArrayLike

from fedjax_act.errors import InputError

_ABOUT_EQUAL = 4 / 3  # the largest client's size over the mean
_STATIC = {"static": True}


@dataclass(frozen=True)
class Evenness:
    """How equal the clients' sizes are, from which a round chooses its loops.

    It changes speed and no result, so pytrees that differ in it have the same structure.
    """

    mean_size: float = field(compare=False)

    @property
    def usual_size(self) -> int:
        """The most samples that a client of usual size holds."""
        return max(1, math.ceil(_ABOUT_EQUAL * self.mean_size))

    def about_equal(self, largest: int, batch_size: int) -> bool:
        """Returns whether little is wasted if every client takes as many steps as the largest."""
        return math.ceil(largest / batch_size) <= math.ceil(self.usual_size / batch_size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Clients:
    """A population of clients, each of which holds some rows of one shared data set.

    It stores row numbers, not data, and is a pytree. Get one from a split, such as
    `dirichlet_split`, or from `from_indices`.

    Attributes:
        sizes: Each client's number of samples, [clients].

    Example:
        >>> clients = fa.Clients.from_indices([[0, 1, 2], [3], [4, 5]])
        >>> clients.sizes.tolist()
        [3, 1, 2]
        >>> clients.rows(2).tolist()
        [4, 5]
    """

    # Client `i` holds `held[starts[i] : starts[i] + sizes[i]]`.
    held: jax.Array
    starts: jax.Array
    sizes: jax.Array
    capacity: int = field(metadata=_STATIC)  # a size that no client exceeds
    evenness: Evenness = field(metadata=_STATIC)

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
        sizes = np.array([array.size for array in arrays], np.int32)
        held = np.concatenate(arrays, dtype=np.int32, casting="unsafe")
        return cls(  # Unlike `jnp.asarray`, `device_put` compiles nothing for a new shape.
            held=jax.device_put(held if len(held) else np.zeros(1, np.int32)),  # JAX needs a row.
            starts=jax.device_put(sizes.cumsum(dtype=np.int32) - sizes),
            sizes=jax.device_put(sizes),
            capacity=max(1, int(sizes.max())),
            evenness=Evenness(float(sizes.mean())),
        )

    def rows(self, client: int) -> np.ndarray:
        """Returns the numbers of the data's rows that one client holds. Call it outside `jit`."""
        held, starts, sizes = jax.device_get((self.held, self.starts, self.sizes))
        return held[starts[client] :][: sizes[client]]

    def cohort(self, ids: ArrayLike | Sequence[int]) -> "Cohort":
        """Returns the `Cohort` of the clients that you choose, in the order given.

        Args:
            ids: The numbers of one or more distinct clients, [cohort]. They may be traced, and are
                then not checked.

        Raises:
            InputError: If `ids` is empty, repeats a client, or names one that does not exist.
        """
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(ids)):
            _check_ids(ids, len(self.sizes))
        return cohort_of(self, jnp.asarray(ids, jnp.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Cohort:
    """A cohort is the clients that take part in one round, as `Algorithm.step` takes them.

    Get one from `sample` or `Clients.cohort`. It is a pytree.

    Attributes:
        ids: Each member's number in `Clients`, [cohort]. A member's random draws follow its id,
            not its place in the cohort. `poisson_sample` fills its cohort up with -1.
        members: The members' own `Clients`, in the order of `ids`.
    """

    ids: jax.Array
    members: Clients
    state_rows: jax.Array  # [cohort]; each member's row in the clients' part of `State`
    population_size: jax.Array  # the number of samples of all clients, in the cohort or not
    population_clients: jax.Array  # the number of all clients that hold any sample
    state_row_count: int = field(metadata=_STATIC)  # the number of rows that `State` needs
    padded: bool = field(metadata=_STATIC)  # whether many members may have no sample
    has_own_rows: bool = field(default=False, metadata=_STATIC)  # as after `with_own_rows`
    briefing: Any = None  # the `Briefing` of a round that a schedule has planned

    @property
    def sizes(self) -> jax.Array:
        """Each member's number of samples, [cohort]."""
        return self.members.sizes


def cohort_of(clients: Clients, ids: jax.Array, *, padded: bool = False) -> Cohort:
    """Returns the cohort with these ids. An id of -1 is padding, and has no samples."""
    rows = jnp.maximum(ids, 0)
    sizes = jnp.where(ids < 0, 0, clients.sizes[rows])
    return Cohort(
        ids=ids,
        members=replace(clients, starts=clients.starts[rows], sizes=sizes),
        state_rows=rows,
        population_size=clients.sizes.sum(),
        population_clients=(clients.sizes > 0).sum(),
        state_row_count=len(clients.sizes),
        padded=padded,
    )


def without_samples(cohort: Cohort, idle: jax.Array) -> Cohort:
    """Returns the cohort in which the `idle` members hold nothing, and so do not train."""
    members = replace(cohort.members, sizes=jnp.where(idle, 0, cohort.sizes))
    return replace(cohort, members=members)


def with_own_rows(cohort: Cohort) -> Cohort:
    """Returns the cohort for a state whose tables have only its members' rows, in their order."""
    count = len(cohort.ids)
    rows = np.arange(count, dtype=np.int32)
    return replace(cohort, state_rows=rows, state_row_count=count, has_own_rows=True)


def with_room(clients: Clients, *, capacity: int, held: int) -> Clients:
    """Returns the same clients in a larger shape. Padding changes none of their draws."""
    padding = max(0, held - len(clients.held))
    padded = jnp.pad(clients.held, (0, padding)) if padding else clients.held
    return replace(clients, held=padded, capacity=capacity)


def holdings_of(clients: Clients) -> list[np.ndarray]:
    """Returns the row numbers that each client holds, as NumPy arrays."""
    held, starts, sizes = jax.device_get((clients.held, clients.starts, clients.sizes))
    return [held[start:][:size] for start, size in zip(starts, sizes, strict=True)]


def class_counts(clients: Clients, labels: np.ndarray, classes: int) -> np.ndarray:
    """Counts each client's samples of each class, as [clients, classes]."""
    owners, held_labels, amounts = held_classes(clients, labels).T
    counts = np.zeros((len(clients.sizes), classes), int)
    counts[owners, held_labels] = amounts
    return counts


def held_classes(clients: Clients, labels: np.ndarray) -> np.ndarray:
    """Returns the counts that are not 0, as rising rows of (client, class, count)."""
    holdings = holdings_of(clients)
    classes = int(labels.max()) + 1
    owners = np.repeat(np.arange(len(holdings)), list(map(len, holdings)))
    pairs, counts = np.unique_counts(owners * classes + labels[np.concatenate(holdings)])
    return np.stack([*np.divmod(pairs, classes), counts], axis=1)


def _check_ids(ids: ArrayLike | Sequence[int], count: int) -> None:
    chosen = np.asarray(ids)
    is_list = chosen.dtype != bool and chosen.ndim == 1 and chosen.size > 0
    exist = is_list and np.isin(chosen, np.arange(count)).all()
    if not exist or len(np.unique(chosen)) < len(chosen):
        raise InputError(f"ids must be distinct clients from 0 to {count - 1}, not {ids}.")
