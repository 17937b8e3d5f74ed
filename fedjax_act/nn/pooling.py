"""A pool's window, as the compiled kernels take it and in plain JAX.

In plain JAX, a maximum is taken by pairwise choice. The gradient of `reduce_window` has no
deterministic GPU kernel. That of `max` looks for the input that equals the output, and is 0/0 when
XLA has computed the input twice with different rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_act import tracing
from fedjax_act.nn.kernels.primitive import Axis, Operation

_LARGEST_SMALL_SIDE = 4


@dataclass(frozen=True, kw_only=True)
class Window:
    """How a pool moves down and across channels-last images. `out` is one image's result."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    out: tuple[int, ...]

    @property
    def is_small(self) -> bool:
        """Whether `largest` makes few enough choices to be worth spelling them out."""
        return max(self.size) <= _LARGEST_SMALL_SIDE

    def as_max_pool(self) -> Operation:
        return self._as_operation("max_pool", Window.largest)

    def as_sum_pool(self) -> Operation:
        """Returns a layer that takes a kernel of ones."""
        return self._as_operation("depthwise", Window._weighted_sum)

    def largest(self, x: jax.Array) -> jax.Array:
        """Returns each window's maximum. Of equal values, the first gets the whole gradient."""
        pooled = reduce(
            _larger, self._taps(reduce(_larger, self._taps(x, 2, -jnp.inf)), 1, -jnp.inf)
        )
        # Fused with a reshape that follows, XLA's CPU loop is not vectorised, and six times slower.
        return lax.platform_dependent(pooled, cpu=lax.optimization_barrier, default=jnp.asarray)

    def _weighted_sum(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        taps = [tap for rows in self._taps(x, 1, 0) for tap in self._taps(rows, 2, 0)]
        weights = kernel.reshape(len(taps), 1, 1, 1, -1)
        return reduce(jnp.add, map(jnp.multiply, taps, weights))

    def _taps(self, x: jax.Array, axis: int, padding: float) -> list[jax.Array]:
        """Returns what each of the window's positions along this axis of the images sees."""
        size, stride, places = self.size[axis - 1], self.strides[axis - 1], self.out[axis - 1]
        if any(edges := self.padding[axis - 1]):
            widths = [edges if each == axis else (0, 0) for each in range(x.ndim)]
            x = jnp.pad(x, widths, constant_values=padding)
        if size == stride:  # The gradient of this needs no padding between pixels.
            x = lax.slice_in_dim(x, 0, places * size, axis=axis)
            x = x.reshape(*x.shape[:axis], places, size, *x.shape[axis + 1 :])
            return list(jnp.unstack(x, axis=axis + 1))
        reach = (places - 1) * stride + 1
        return [lax.slice_in_dim(x, start, start + reach, stride, axis) for start in range(size)]

    def _as_operation(self, name: str, in_jax: Callable[..., jax.Array]) -> Operation:
        down, across = (
            Axis(size=size, stride=stride, padding=before)
            for size, stride, (before, _) in zip(self.size, self.strides, self.padding, strict=True)
        )
        return Operation(
            name=name, out=self.out, down=down, across=across, in_jax=in_jax, options=(self,)
        )


def window_of(pool: tracing.Operation, layout: tuple[int, ...]) -> Window | None:
    """Returns the window of a traced pool, unless a place of it covers no floats at all."""
    [y], pixels = pool.outputs, layout[1:3]
    size, strides, padding = (
        tuple(pool.params[name][axis] for axis in pixels)
        for name in ("window_dimensions", "window_strides", "padding")
    )
    out = tuple(y.shape[axis] for axis in layout[1:])
    only_padding = any(max(edges) >= side for edges, side in zip(padding, size, strict=True))
    if only_padding or 0 in out or not jnp.issubdtype(y.dtype, jnp.floating):
        return None
    return Window(size=size, strides=strides, padding=padding, out=out)


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first >= second) | jnp.isnan(first), first, second)
