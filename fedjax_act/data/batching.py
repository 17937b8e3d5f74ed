"""Cutting a client's samples into batches of one shape."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.keys import per_position
from fedjax_act.trees import PyTree, take_rows


def shuffle(key: jax.Array, indices: jax.Array, size: jax.Array) -> jax.Array:
    """`indices` with its first `size` entries permuted, the same way however it is padded."""
    ranks = jax.vmap(jax.random.bits)(per_position(key, len(indices)))
    is_padding = jnp.arange(len(indices)) >= size
    return jax.lax.sort((is_padding, ranks, indices), num_keys=2)[2]


def count_batches(size: ArrayLike, batch_size: int) -> jax.Array:
    """The short last batch counts."""
    return -(-jnp.asarray(size) // batch_size)


def batch_positions(
    number: ArrayLike, batch_size: int, size: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The positions in batch `number` of `size` samples, and the mask of the real ones.

    Padding repeats the last real sample, so it is finite wherever the real samples are.
    """
    positions = jnp.arange(batch_size) + number * batch_size
    return jnp.minimum(positions, jnp.asarray(size) - 1), positions < size


def mean_over_batches(
    batch_mean: Callable[[PyTree, jax.Array], PyTree],
    data: PyTree,
    size: ArrayLike,
    batch_size: int,
) -> PyTree:
    """The mean over the first `size` rows, from `batch_mean(batch, mask)` of each batch."""

    # Jitted so that finding the sum's shapes and running the loop share one trace.
    @jax.jit
    def share(number: jax.Array) -> PyTree:
        positions, mask = batch_positions(number, batch_size, size)
        return optax.tree.scale(mask.sum(), batch_mean(take_rows(data, positions), mask))

    def add(number: jax.Array, total: PyTree) -> PyTree:
        return optax.tree.add(total, share(number))

    first = jnp.zeros((), jnp.int32)
    zeros = optax.tree.zeros_like(share.eval_shape(first))
    total = jax.lax.fori_loop(
        first, count_batches(size, batch_size).astype(first.dtype), add, zeros
    )
    return jax.tree.map(lambda leaf: leaf / size, total)


def even_size(total: int, most: int) -> int:
    """Of the fewest pieces of at most `most` that cover `total`, as equal as they can be."""
    return math.ceil(total / math.ceil(total / most))
