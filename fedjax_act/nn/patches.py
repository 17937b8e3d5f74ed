"""Convolution from shifted copies of the image, for the CPU. Nothing here pads."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK_ROWS = 1024


def patch_conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int], groups: int
) -> jax.Array:
    """[n, h, w, in] with [kh, kw, in / groups, out], as one matrix product."""
    shifted = _windows(x, kernel.shape[:2], strides, dilation)
    features, group_size = kernel.shape[3], kernel.shape[2]
    # The barriers keep the gathering out of the product, which then gets the fast library kernel.
    if groups == 1:
        patches = lax.optimization_barrier(jnp.concatenate(shifted, -1))
        y = _product(patches.reshape(-1, patches.shape[-1]), kernel.reshape(-1, features))
    else:
        patches = jnp.concatenate([w.reshape(-1, groups, group_size) for w in shifted], -1)
        weights = kernel.reshape(-1, groups, features // groups)
        y = jnp.einsum("pgi,igo->pgo", lax.optimization_barrier(patches), weights)
    return y.reshape(*shifted[0].shape[:3], features)


def depthwise_conv(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], dilation: Sequence[int]
) -> jax.Array:
    """[n, h, w, c] with [kh, kw, 1, c], as a weighted sum."""
    shifted = _windows(lax.optimization_barrier(x), kernel.shape[:2], strides, dilation)
    weights = jnp.unstack(kernel.reshape(len(shifted), 1, 1, 1, -1))
    first, *rest = (window * weight for window, weight in zip(shifted, weights, strict=True))
    return lax.optimization_barrier(sum(rest, first))


@jax.custom_vjp
def _product(rows: jax.Array, weights: jax.Array) -> jax.Array:
    return rows @ weights


def _product_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, ...]:
    rows, weights = saved
    # XLA is slow at one long sum into a small matrix, and faster at several shorter ones.
    blocks = next(n for n in range(len(rows) // _BLOCK_ROWS or 1, 0, -1) if len(rows) % n == 0)
    blocked = (array.reshape(blocks, -1, array.shape[1]) for array in (rows, dy))
    return dy @ weights.T, lax.optimization_barrier(jnp.einsum("bti,bto->bio", *blocked)).sum(0)


_product.defvjp(lambda *inputs: (_product(*inputs), inputs), _product_backward)


def _windows(
    x: jax.Array, size: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> list[jax.Array]:
    """What each of a kernel's taps sees, row by row."""
    rows = _taps(x, 1, size[0], strides[0], dilation[0])
    return [tap for row in rows for tap in _taps(row, 2, size[1], strides[1], dilation[1])]


def _taps(x: jax.Array, axis: int, size: int, stride: int, dilation: int) -> list[jax.Array]:
    reach = x.shape[axis] - (size - 1) * dilation
    starts = range(0, size * dilation, dilation)
    return [lax.slice_in_dim(x, start, start + reach, stride, axis) for start in starts]
