"""Sums along axes, such as a normalisation's or a bias's gradient, as products with ones.

For a sum of its own, XLA:CPU first stores each broadcast that leads to it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.nn.kernels.contraction import Labels, contract
from fedjax_act.tracing import Operation

_LEAST_SIZE, _SHORTEST_SIDE = 2**15, 16
_MOST_TERMS = 4096  # A product adds its terms one by one, so its rounding grows with their number.


def is_many_short_sums(reduction: Operation) -> bool:
    """Returns whether `sum_as_product` suits this `reduce_sum`."""
    [x], [result], axes = reduction.inputs, reduction.outputs, reduction.params["axes"]
    sums, terms = math.prod(result.shape), math.prod(x.shape[axis] for axis in axes)
    return (
        x.dtype == np.float32
        and reduction.params["out_sharding"] is None
        and sums * terms >= _LEAST_SIZE
        and min(sums, terms) >= _SHORTEST_SIDE
        and terms <= _MOST_TERMS
        and max(axes) - min(axes) == len(axes) - 1
    )


def sum_as_product(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    summed = tuple(axis for axis in range(x.ndim) if axis in axes)
    kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
    ones = jnp.ones_like(x, shape=[x.shape[axis] for axis in summed])
    return contract(ones, x, labels=Labels(summed, tuple(range(x.ndim)), kept), precision="highest")
