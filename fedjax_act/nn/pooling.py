"""Max-pooling by pairwise choice.

The gradient of `reduce_window` has no deterministic GPU kernel. That of `max` looks for the input
that equals the output, and is 0/0 when XLA has computed the input twice with different rounding.
"""

from functools import reduce

import jax
import jax.numpy as jnp

from fedjax_act.nn.kernels.fusion import can_compile, known_moments, run_compiled, stored
from fedjax_act.nn.kernels.primitive import Axis, Operation

_PAIRS = Axis(size=2, stride=2)


def max_pool(x: jax.Array) -> jax.Array:
    """Takes the maximum of each 2x2 window of pixels, at stride 2.

    An odd last row or column is dropped, unless it is the only one. Where values tie, the whole
    gradient goes to the first of them.

    Args:
        x: An array of shape [images, height, width, channels].

    Returns:
        An array of shape [images, max(height // 2, 1), max(width // 2, 1), channels].
    """
    if not can_compile(x) or min(x.shape[1:3]) < 2:
        return _in_jax(x)
    out = x.shape[1] // 2, x.shape[2] // 2, x.shape[3]
    return run_compiled(
        Operation(name="max_pool", out=out, down=_PAIRS, across=_PAIRS, in_jax=_in_jax), x
    )


def overlapping_max_pool(x: jax.Array) -> jax.Array:
    """Takes the maximum of each 3x3 window at stride 2, with one pixel of padding."""
    for axis in (1, 2):
        padding = [(1, 1) if each == axis else (0, 0) for each in range(x.ndim)]
        padded = jnp.pad(x, padding, constant_values=-jnp.inf)
        shifted = (jax.lax.slice_in_dim(padded, n, n + x.shape[axis], 2, axis) for n in range(3))
        x = reduce(_larger, shifted)
    return x


def mean_pool(x: jax.Array) -> jax.Array:
    """Returns the mean over each image's pixels, [images, channels]."""
    moments = known_moments(stored(x))
    return x.mean(axis=(1, 2)) if moments is None else moments[0]


def _in_jax(x: jax.Array) -> jax.Array:
    pooled = _halve(_halve(x, axis=2), axis=1)
    # Fused with a reshape that follows, XLA's CPU loop is not vectorised, and six times slower.
    return jax.lax.platform_dependent(pooled, cpu=jax.lax.optimization_barrier, default=jnp.asarray)


def _halve(x: jax.Array, axis: int) -> jax.Array:
    pairs = x.shape[axis] // 2
    if pairs == 0:
        return x
    x = jax.lax.slice_in_dim(x, 0, 2 * pairs, axis=axis)
    paired = x.reshape(*x.shape[:axis], pairs, 2, *x.shape[axis + 1 :])
    return _larger(*jnp.unstack(paired, axis=axis + 1))


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first >= second) | jnp.isnan(first), first, second)
