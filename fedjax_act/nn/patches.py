"""Convolution as a matrix product over image patches, for the CPU."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def patch_conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int], groups: int
) -> jax.Array:
    """The unpadded convolution of [n, h, w, in] with [kh, kw, in / groups, out]."""
    rows, columns, _, features = kernel.shape
    images, height, width, channels = x.shape
    reach = (height - (rows - 1) * dilation[0], width - (columns - 1) * dilation[1])
    windows = [
        lax.slice(
            x,
            (0, top, left, 0),
            (images, top + reach[0], left + reach[1], channels),
            (1, *strides, 1),
        )
        for top in range(0, rows * dilation[0], dilation[0])
        for left in range(0, columns * dilation[1], dilation[1])
    ]
    patches = jnp.concatenate([w.reshape(-1, groups, channels // groups) for w in windows], -1)
    weights = kernel.reshape(-1, groups, features // groups)
    # The barrier keeps the gathering out of the product, which then gets the fast library kernel.
    y = jnp.einsum("pgi,igo->pgo", lax.optimization_barrier(patches), weights)
    return y.reshape(*windows[0].shape[:3], features)
