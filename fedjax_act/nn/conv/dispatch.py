"""Choosing the fastest way to run a traced convolution on each platform.

On a CPU, XLA runs a convolution inside a loop body, and any convolution's gradient, in a layout
that is tens of times slower than PyTorch. So a CPU gets the compiled kernels, or else the matrix
products of `patches.py`. Accelerators get XLA's convolution, by way of `stacked.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_act import tracing
from fedjax_act.nn.conv.patches import patch_conv
from fedjax_act.nn.conv.stacked import Convolution, stackable_conv
from fedjax_act.nn.kernels.primitive import Axis, Operation, can_compile, compiled_layer
from fedjax_act.nn.moments import widened

# `with convolution_method(name)` makes every platform take that one of `stacked.METHODS`.
convolution_method = jax.make_user_context(None)


def convolution_of(traced: tracing.Operation) -> Convolution | None:
    """Describes a traced `conv_general_dilated`, or returns None if it is best left to XLA."""
    params, values = traced.params, [*traced.inputs, *traced.outputs]
    dtypes = {value.dtype for value in values}
    is_float = len(dtypes) == 1 and jnp.issubdtype(dtypes.pop(), jnp.floating)
    is_empty = any(size == 0 for value in values for size in value.shape)
    # The gradient of a kernel is a convolution too, with the images along another axis.
    is_layer = params["dimension_numbers"].lhs_spec[0] == 0 and params["batch_group_count"] == 1
    if is_empty or not (is_float and is_layer) or params["out_sharding"] is not None:
        return None
    return Convolution(
        strides=params["window_strides"],
        padding=params["padding"],
        input_dilation=params["lhs_dilation"],
        kernel_dilation=params["rhs_dilation"],
        groups=params["feature_group_count"],
        # None would stand for the setting at the time of compiling, which may be another.
        precision=params["precision"] or "default",
        method=convolution_method.value or "grouped",
    )


def convolve(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes `convolution.plain` on the platform's fastest path, with nothing fused into it."""
    if convolution.input_dilation == (1,) and jax.default_backend() == "cpu":
        return convolve(_on_one_row(convolution), x[:, None], kernel[None]).squeeze(1)
    if not _has_cpu_path(convolution):
        return stackable_conv(convolution, x, kernel)
    y = jax.eval_shape(convolution.plain, x, kernel)
    operation = as_operation(convolution, kernel.shape, y.shape[1:])
    if operation and can_compile(jax.eval_shape(widened, x)):
        y, *_ = compiled_layer(operation, "linear", {"x": widened(x), "kernel": widened(kernel)})
        return y.astype(x.dtype)
    return _in_jax(convolution, x, kernel)


def as_operation(
    convolution: Convolution, kernel: Sequence[int], out: tuple[int, ...]
) -> Operation | None:
    """Describes the convolution to the compiled kernels, or returns None if they lack it."""
    depthwise = convolution.groups > 1 and tuple(kernel[2:]) == (1, convolution.groups)
    crops = min(min(edges) for edges in convolution.padding) < 0
    if crops or (convolution.groups > 1 and not depthwise) or not _has_cpu_path(convolution):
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


def _has_cpu_path(convolution: Convolution) -> bool:
    return convolution.input_dilation == (1, 1) and not convolution_method.value


def _on_one_row(convolution: Convolution) -> Convolution:
    """Returns a 1D convolution as one over images with a height of 1."""
    return replace(
        convolution,
        strides=(1, *convolution.strides),
        padding=((0, 0), *convolution.padding),
        input_dilation=(1, *convolution.input_dilation),
        kernel_dilation=(1, *convolution.kernel_dilation),
    )


def _in_jax(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    on_cpu = partial(_patch_conv, convolution)
    elsewhere = partial(stackable_conv, convolution)
    return lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)


# Jitted so that layers of one shape are traced once, and so that eager calls compile once.
@partial(jax.jit, static_argnums=0)
def _patch_conv(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return patch_conv(convolution, widened(x), widened(kernel)).astype(x.dtype)
