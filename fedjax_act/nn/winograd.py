"""Winograd's F(4x4, 3x3) convolution: a quarter of the multiplications, for the CPU.

With d a 6x6 input tile and g a kernel, an output tile is A' [(G g G') * (B' d B)] A, after Lavin
and Gray, "Fast Algorithms for Convolutional Neural Networks". Summed over channels, the product
is one matrix product for each of the 36 positions. The backward pass is the exact transpose.

Each transform is two 1-D passes of weighted sums. The barriers make XLA store every pass:
fused, it would compute the first again for each element of the second.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedjax_act.nn.pieces import in_pieces

TILE = 4
_SPAN = TILE + 2

# From interpolating at 0, 1, -1, 2, -2 and infinity.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_KERNEL_2D = np.einsum("ri,cj->crij", _KERNEL, _KERNEL).reshape(_SPAN**2, 9)
_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def winograd_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same-padded convolution of [n, h, w, in] with [3, 3, in, out], for any h and w."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, ((0, 0), (0, -height % TILE), (0, -width % TILE), (0, 0)))
    spectrum = jnp.asarray(_KERNEL_2D, kernel.dtype) @ kernel.reshape(9, -1)
    growth = (_SPAN / TILE) ** 2 * max(kernel.shape[2:]) / x.shape[-1]
    y = in_pieces(_convolve, x, spectrum.reshape(_SPAN**2, *kernel.shape[2:]), growth)
    return y[:, :height, :width]


@jax.custom_vjp
def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _forward(x, kernel)[0]


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    tiles = _transform_input(x)
    products = lax.optimization_barrier(tiles @ kernel)
    return _transform_output(products, x.shape), (tiles, kernel)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    tiles, kernel = saved
    d_products = _transpose_output(dy)
    d_tiles = lax.optimization_barrier(jnp.einsum("pto,pio->pti", d_products, kernel))
    return _transpose_input(d_tiles, dy.shape), jnp.einsum("pti,pto->pio", tiles, d_products)


_convolve.defvjp(_forward, _backward)


def _transform_input(x: jax.Array) -> jax.Array:
    """[n, h, w, c] to [36, tiles, c]."""

    def along(axis: int, x: jax.Array) -> jax.Array:
        reach = x.shape[axis] - _SPAN + 1
        lines = [lax.slice_in_dim(x, i, i + reach, TILE, axis) for i in range(_SPAN)]
        return _store(_mix(_INPUT, lines), axis=0)

    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    # Each pass puts its axis first, so a position is numbered 6 * column + row.
    return along(3, along(1, padded)).reshape(_SPAN**2, -1, x.shape[-1])


def _transpose_input(d_tiles: jax.Array, shape: Sequence[int]) -> jax.Array:
    """[36, tiles, c] to [n, h, w, c]. A tile's outer lines belong to its neighbours."""

    def along(axis: int, x: jax.Array) -> jax.Array:
        before, *own, after = _mix(_INPUT.T, jnp.unstack(x))
        own[0] += _shift(after, axis, 1)
        own[-1] += _shift(before, axis, -1)
        return _store(own, axis + 1)

    return along(1, along(3, _by_tile(d_tiles, shape))).reshape(*shape[:3], -1)


def _transform_output(products: jax.Array, shape: Sequence[int]) -> jax.Array:
    """[36, tiles, c] to [n, h, w, c]."""
    columns = _store(_mix(_OUTPUT, jnp.unstack(_by_tile(products, shape))), axis=4)
    return _store(_mix(_OUTPUT, jnp.unstack(columns)), axis=2).reshape(*shape[:3], -1)


def _transpose_output(dy: jax.Array) -> jax.Array:
    """[n, h, w, c] to [36, tiles, c]."""
    images, height, width, channels = dy.shape
    tiles = dy.reshape(images, height // TILE, TILE, width // TILE, TILE, channels)
    for axis in (2, 4):
        tiles = _store(_mix(_OUTPUT.T, jnp.unstack(tiles, axis=axis)), axis=0)
    return tiles.reshape(_SPAN**2, -1, channels)


def _by_tile(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    return x.reshape(_SPAN, _SPAN, shape[0], shape[1] // TILE, shape[2] // TILE, -1)


def _mix(matrix: np.ndarray, lines: Sequence[jax.Array]) -> list[jax.Array]:
    """`matrix @ lines`, without the multiplications by 0 and 1."""

    def weighted_sum(weights: list[int]) -> jax.Array:
        pairs = zip(weights, lines, strict=True)
        return functools.reduce(operator.add, (x if w == 1 else w * x for w, x in pairs if w))

    return [weighted_sum(weights) for weights in matrix.tolist()]


def _store(lines: Sequence[jax.Array], axis: int) -> jax.Array:
    return lax.optimization_barrier(jnp.stack(lines, axis))


def _shift(x: jax.Array, axis: int, by: int) -> jax.Array:
    edges = [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)
