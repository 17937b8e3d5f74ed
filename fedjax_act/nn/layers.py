"""Small pieces that model families share."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def torch_uniform(fan_in: int) -> Callable[..., jax.Array]:
    """PyTorch's default for weights and biases alike: uniform within 1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(fan_in)

    def initialize(
        key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        # Drawn flat, which gives the same numbers and compiles several times faster on a CPU.
        flat = jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound)
        return jax.lax.optimization_barrier(flat).reshape(shape)

    return initialize


def max_pool(x: jax.Array) -> jax.Array:
    """2x2 pooling that drops an odd last line, as PyTorch does, but never the only one.

    It reshapes, because the gradient of `reduce_window` has no deterministic GPU kernel.
    """
    images, height, width, channels = x.shape
    tall, wide = min(height, 2), min(width, 2)
    rows, columns = height // tall, width // wide
    x = x[:, : rows * tall, : columns * wide]
    return x.reshape(images, rows, tall, columns, wide, channels).max(axis=(2, 4))
