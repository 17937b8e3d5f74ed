"""A product of two float32 arrays, as `einsum` describes it, as a JAX primitive.

The compiled kernel reads and writes the arrays as they lie, so no transpose is ever stored. The
method is chosen at lowering, when `vmap` has added its axes.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from fedjax_act.nn.kernels.build import target
from fedjax_act.nn.kernels.lowering import define_lowering, type_like
from fedjax_act.nn.kernels.storing import copy_in_kernel

# A large result of so few terms costs more to store and to read again than to compute.
_FEW_TERMS, _LARGE_RESULT = 12, 2**15
_SMALLEST_IN_A_BATCH = 1024  # multiplications. XLA's own loop is faster over smaller matrices.


class Labels(NamedTuple):
    """A number for each axis of the operands and the result. Each is in two of them, or in all."""

    a: tuple[int, ...]
    b: tuple[int, ...]
    out: tuple[int, ...]

    def unused(self) -> int:
        return max((*self.a, *self.b), default=0) + 1

    def with_axis(self, *, a: bool, b: bool, out: bool) -> "Labels":
        """Returns the labels with one new axis in front, in the arrays that are marked."""
        new = self.unused()
        pairs = zip(self, (a, b, out), strict=True)
        return Labels(*((new, *labels) if marked else labels for labels, marked in pairs))


def contract(
    a: jax.Array, b: jax.Array, *, labels: Labels, precision: Any = None, is_last: bool = False
) -> jax.Array:
    """Returns the `einsum` of two float32 arrays.

    Args:
        a: The first operand.
        b: The second operand.
        labels: Which axes correspond.
        precision: As for `einsum`. Only other platforms heed it.
        is_last: Whether the result is a finished gradient, which goes to the optimiser next.
    """
    return _product.bind(a, b, labels=labels, precision=precision, is_last=is_last)


_product = Primitive("compiled_product")


class _Axis(NamedTuple):
    """An axis's size, and its stride in each array. That is 0 in an array that lacks it."""

    size: int = 1
    in_a: int = 0
    in_b: int = 0
    in_out: int = 0


def _sizes(a: Any, b: Any, labels: Labels) -> dict[int, int]:
    return dict(zip((*labels.a, *labels.b), (*a.shape, *b.shape), strict=True))


def _type(a: Any, b: Any, *, labels: Labels, **_: Any) -> Any:
    sizes = _sizes(a, b, labels)
    return type_like(a, tuple(sizes[label] for label in labels.out))


def _in_jax(a: jax.Array, b: jax.Array, *, labels: Labels, precision: Any, **_: Any) -> jax.Array:
    return jnp.einsum(a, labels.a, b, labels.b, labels.out, precision=precision)


def _on_cpu(
    a: jax.Array, b: jax.Array, *, labels: Labels, precision: Any, is_last: bool
) -> jax.Array:
    sizes = _sizes(a, b, labels)
    shape = tuple(sizes[label] for label in labels.out)
    summed = [label for label in labels.a if label not in labels.out]
    terms = math.prod(sizes[label] for label in summed)
    if 0 in sizes.values():
        return jnp.zeros(shape, np.float32)
    if is_last and terms <= _FEW_TERMS and math.prod(shape) >= _LARGE_RESULT:
        return _sum_of_outer_products(a, b, labels, summed)
    innermost = [label for label in labels.out if sizes[label] > 1][-1:]
    if innermost and innermost[0] not in labels.b:
        a, b, labels = b, a, Labels(labels.b, labels.a, labels.out)
    axes = _as_matrices(labels, sizes)
    if axes is None:
        return _in_jax(a, b, labels=labels, precision=precision)
    call = jax.ffi.ffi_call(target("product"), jax.ShapeDtypeStruct(shape, np.float32))
    return call(a, b, axes=np.array(axes, np.int64).ravel())


def _sum_of_outer_products(
    a: jax.Array, b: jax.Array, labels: Labels, summed: Sequence[int]
) -> jax.Array:
    """Returns the product as elementwise steps, which XLA fuses into the optimiser's loop."""

    def terms_of(x: jax.Array, own: tuple[int, ...]) -> list[jax.Array]:
        order = [own.index(label) for label in (*summed, *labels.out) if label in own]
        shape = [x.shape[own.index(label)] if label in own else 1 for label in labels.out]
        stacked = copy_in_kernel(lax.transpose(x, order)).reshape(-1, *shape)
        return [lax.index_in_dim(stacked, n, keepdims=False) for n in range(len(stacked))]

    return reduce(lax.add, map(lax.mul, terms_of(a, labels.a), terms_of(b, labels.b)))


def _as_matrices(labels: Labels, sizes: dict[int, int]) -> list[_Axis] | None:
    """Returns the outer axes, the rows, the depth and the columns, if the kernel can take them."""

    def stride(label: int, own: tuple[int, ...]) -> int:
        if label not in own:
            return 0
        return math.prod(sizes[later] for later in own[own.index(label) + 1 :])

    def merged(chosen: Sequence[int]) -> list[_Axis]:
        axes: list[_Axis] = []
        for label in (label for label in chosen if sizes[label] > 1):
            axis = _Axis(sizes[label], *(stride(label, own) for own in labels))
            if axes and axes[-1][1:] == tuple(axis.size * each for each in axis[1:]):
                axis = axis._replace(size=axis.size * axes.pop().size)
            axes.append(axis)
        return axes

    outer = merged(labels.out)
    depth, *more_depth = merged([n for n in labels.a if n not in labels.out]) or [_Axis()]
    if more_depth or depth.size == 1 or not outer:
        return None
    columns = outer.pop()
    if columns.in_a or 1 not in (columns.in_b, depth.in_b):
        return None
    rows = max((axis for axis in outer if not axis.in_b), default=_Axis())
    outer = [axis for axis in outer if axis is not rows]
    if outer and rows.size * depth.size * columns.size < _SMALLEST_IN_A_BATCH:
        return None
    return [*outer, rows, depth, columns]


def _gradient_of_a(cotangent: Any, a: Any, b: Any, *, labels: Labels, **options: Any) -> jax.Array:
    turned = Labels(labels.out, labels.b, labels.a)
    return contract(cotangent, b, labels=turned, precision=options["precision"])


def _gradient_of_b(cotangent: Any, a: Any, b: Any, *, labels: Labels, **options: Any) -> jax.Array:
    turned = Labels(labels.a, labels.out, labels.b)
    return contract(a, cotangent, labels=turned, precision=options["precision"])


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, labels: Labels, **options: Any
) -> tuple[jax.Array, int]:
    pairs = zip(operands, axes, strict=True)
    a, b = (x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    batched = labels.with_axis(a=axes[0] is not None, b=axes[1] is not None, out=True)
    return contract(a, b, labels=batched, **options), 0


_product.def_abstract_eval(_type)
define_lowering(_product, _on_cpu, _in_jax)
ad.defbilinear(_product, _gradient_of_a, _gradient_of_b)
batching.primitive_batchers[_product] = _batch
