"""Cutting a client's samples into batches of one shape."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.keys import per_position
from fedjax_act.loops import largest_side_by_side, repeat
from fedjax_act.trees import PyTree, take_rows

_SHORTEST_SORT, _SORT_GROWTH = 16, 32  # Each length costs a compilation of its own.


def holds_tokens(samples: Any) -> bool:
    """Returns whether these samples are texts. Pixels are bytes, and features are floats."""
    return getattr(samples, "dtype", None) == jnp.int32


def shuffle(key: jax.Array, size: jax.Array, capacity: int, *, seldom_full: bool) -> jax.Array:
    """Returns the positions below `size` in a random order that does not depend on `capacity`.

    Where the capacity is `seldom_full`, only about as many are sorted as the size needs. A GPU's
    host waits to learn how many that is.
    """

    def among(length: int) -> jax.Array:
        ranks = jax.vmap(jax.random.bits)(per_position(key, length))
        positions = jnp.arange(length)
        order = jax.lax.sort((positions >= size, ranks, positions), num_keys=2)[2]
        return jnp.pad(order, (0, capacity - length))

    lengths = [capacity]
    while seldom_full and lengths[0] >= _SHORTEST_SORT * _SORT_GROWTH:
        lengths.insert(0, lengths[0] // _SORT_GROWTH)
    too_short = (jnp.array(lengths) < largest_side_by_side(size)).sum()
    return jax.lax.switch(too_short, [partial(among, length) for length in lengths])


def count_batches(size: ArrayLike, batch_size: int) -> jax.Array:
    """Returns the number of batches in `size` samples. The short last one counts."""
    return -(-jnp.asarray(size) // batch_size)


def batch_positions(
    number: ArrayLike, batch_size: int, size: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns the positions in batch `number` of `size` samples, and the mask of the real ones.

    Padding repeats the last real sample, so it is finite wherever the real samples are.
    """
    positions = jnp.arange(batch_size) + number * batch_size
    return jnp.minimum(positions, jnp.asarray(size) - 1), positions < size


def sum_over_batches(
    batch_sum: Callable[[PyTree, jax.Array], PyTree],
    data: PyTree,
    size: ArrayLike,
    batch_size: int,
    most: int | None = None,
) -> PyTree:
    """Returns the sum of `batch_sum(batch, mask)` over the batches of the first `size` rows.

    `most` is a bound on `size` that is usually close.
    """

    # Jitted so that finding the sum's shapes and running the loop share one trace.
    @jax.jit
    def of_batch(number: jax.Array) -> PyTree:
        positions, mask = batch_positions(number, batch_size, size)
        return batch_sum(take_rows(data, positions), mask)

    def add(number: jax.Array, total: PyTree) -> PyTree:
        return optax.tree.add(total, of_batch(number))

    zeros = optax.tree.zeros_like(of_batch.eval_shape(jnp.asarray(0)))
    most_batches = None if most is None else math.ceil(most / batch_size)
    return repeat(add, zeros, count_batches(size, batch_size), most_batches)


def mean_over_batches(
    batch_mean: Callable[[PyTree, jax.Array], PyTree],
    data: PyTree,
    size: ArrayLike,
    batch_size: int,
    most: int | None = None,
) -> PyTree:
    """Returns the mean over the first `size` rows, from `batch_mean(batch, mask)` of each batch."""

    def batch_sum(batch: PyTree, mask: jax.Array) -> PyTree:
        return optax.tree.scale(mask.sum(), batch_mean(batch, mask))

    total = sum_over_batches(batch_sum, data, size, batch_size, most)
    return jax.tree.map(lambda leaf: leaf / size, total)


def even_size(total: int, most: int) -> int:
    """Returns the size of a piece, if `total` is cut evenly into the fewest of at most `most`."""
    return math.ceil(total / math.ceil(total / most))
