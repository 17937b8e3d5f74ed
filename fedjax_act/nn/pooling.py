"""Pooling."""

import jax


def max_pool(x: jax.Array) -> jax.Array:
    """2x2 pooling that drops an odd last line, as PyTorch does, but never the only one.

    It reshapes, because the gradient of `reduce_window` has no deterministic GPU kernel.
    """
    images, height, width, channels = x.shape
    tall, wide = min(height, 2), min(width, 2)
    rows, columns = height // tall, width // wide
    x = x[:, : rows * tall, : columns * wide]
    return x.reshape(images, rows, tall, columns, wide, channels).max(axis=(2, 4))
