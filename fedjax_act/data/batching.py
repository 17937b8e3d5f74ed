"""Cutting a client's samples into batches of one shape."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_act.keys import per_position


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
