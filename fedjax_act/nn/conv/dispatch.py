"""One convolution module that is fast on every platform.

On a CPU, XLA runs a convolution inside a loop body, and any convolution's gradient, in a layout
that is tens of times slower than PyTorch. So a CPU gets the compiled kernels of `native`, or else
the matrix products of `patches.py`. Accelerators get XLA's convolution, by way of `stacked.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from fedjax_act.errors import InputError
from fedjax_act.nn.conv.patches import patch_conv
from fedjax_act.nn.conv.stacked import Convolution, channels_last, stackable_conv
from fedjax_act.nn.kernels.fusion import can_compile, run_compiled
from fedjax_act.nn.kernels.primitive import Axis, Operation
from fedjax_act.nn.moments import widened

# `with convolution_method(name)` makes every platform take that one of `stacked.METHODS`.
convolution_method = jax.make_user_context(None)

_DENSE_MOST_ROWS = 64


def tuned_conv(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    *,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    precision: Any,
) -> jax.Array:
    """Computes `lax.conv_general_dilated`, as Flax calls it, on the platform's fastest path."""
    if dimension_numbers != channels_last(x.ndim):
        raise InputError(f"The tuned convolution takes channels last, not {dimension_numbers}.")
    if isinstance(padding, str):
        window = [(k - 1) * d + 1 for k, d in zip(kernel.shape[:-2], rhs_dilation, strict=True)]
        padding = lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    convolution = Convolution(
        strides=tuple(strides),
        padding=tuple((low, high) for low, high in padding),
        input_dilation=tuple(lhs_dilation),
        kernel_dilation=tuple(rhs_dilation),
        groups=feature_group_count,
        # Read now, since the setting may be another by the time that this is compiled.
        precision=precision or jax.config.values["jax_default_matmul_precision"] or "default",
        method=convolution_method.value or "grouped",
    )
    y = jax.eval_shape(convolution.plain, x, kernel)
    if y.size == 0:
        return convolution.plain(x, kernel)
    if convolution_method.value or convolution.input_dilation != (1, 1):
        return stackable_conv(convolution, x, kernel)
    operation = _as_operation(convolution, kernel.shape, y.shape[1:])
    if operation and can_compile(jax.eval_shape(widened, x)):
        return run_compiled(operation, widened(x), widened(kernel)).astype(x.dtype)
    return _in_jax(convolution, x, kernel)


class Conv(nn.Conv):
    """A `flax.linen.Conv` that takes the platform's fast path, with the same arguments and params.

    On a CPU, a 2D convolution runs as compiled kernels or as matrix products, since XLA's own is
    slow in loops and gradients. Accelerators use XLA's. `classifier` and `evaluate` put a plain
    `flax.linen.Conv` on this path too, so this class matters where you apply a model yourself.

    In 2D, it maps [images, height, width, channels] to [images, new height, new width, features].
    The main arguments follow, and `flax.linen.Conv` describes the rest.

    Attributes:
        features: The number of filters.
        kernel_size: The size of a filter, such as `(3, 3)`.
        strides: The step between windows, by default 1.
        padding: "SAME" (the default), "VALID", or the amounts to pad by.
        feature_group_count: The number of groups that the channels are cut into, by default 1.
        use_bias: Whether to add a bias, by default True.
        conv_general_dilated: The function that convolves. Its default is the fast path.
    """

    conv_general_dilated: Callable[..., Any] | None = tuned_conv


def tuned_dense(x: jax.Array, kernel: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
    """Computes a dense layer's `lax.dot_general`. A few rows go as a compiled 1x1 convolution."""
    if x.ndim == 2 and x.dtype == kernel.dtype and options.get("preferred_element_type") is None:
        images = jax.ShapeDtypeStruct((x.shape[0], 1, 1, x.shape[1]), x.dtype)
        if can_compile(images) and kernel.size and len(x) <= _DENSE_MOST_ROWS:
            operation = Operation(
                name="convolution",
                out=(1, 1, kernel.shape[1]),
                in_jax=_dense_in_jax,
                options=(options.get("precision"),),
            )
            return run_compiled(operation, x[:, None, None], kernel[None, None]).squeeze((1, 2))
    return lax.dot_general(x, kernel, dimensions, **options)


def _dense_in_jax(precision: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.dot(x, kernel.squeeze((0, 1)), precision=precision)


def _in_jax(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    on_cpu = partial(_patch_conv, convolution)
    elsewhere = partial(stackable_conv, convolution)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)


# Jitted so that layers of one shape are traced once, and so that eager calls compile once.
@partial(jax.jit, static_argnums=0)
def _patch_conv(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return patch_conv(convolution, widened(x), widened(kernel)).astype(x.dtype)


def _as_operation(
    convolution: Convolution, kernel: Sequence[int], out: tuple[int, ...]
) -> Operation | None:
    """Describes the convolution to the compiled kernels, or returns None if they lack it."""
    depthwise = tuple(kernel) == (3, 3, 1, convolution.groups)
    crops = min(min(edges) for edges in convolution.padding) < 0
    if crops or (convolution.groups > 1 and not depthwise):
        return None
    before = [low for low, _ in convolution.padding]
    down, across = map(Axis, kernel, convolution.strides, convolution.kernel_dilation, before)
    return Operation(
        name="depthwise" if depthwise else "convolution",
        out=out,
        down=down,
        across=across,
        in_jax=_in_jax,
        options=(convolution,),
    )
