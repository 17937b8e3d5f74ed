"""A compiled layer as a JAX primitive, so that every transformation works on it.

    y = operation(activation(x * factor + offset + addend), kernel)

It also gives the `sums` and `squares` of y, for each image and channel. The kernels compute that,
and its reverse-mode gradient. All else is taken from the same layer in plain JAX: `jvp`, higher
derivatives, `jax.export`, and lowering for another platform.

Arrays are passed by name, and have five axes: images are [stack, images, height, width, channels],
with a height and width of 1 for factors and sums, and kernels [stack, height, width, in, out].
Each member of the stack has its own kernel. `vmap` makes the stack higher.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.nn.conv.stacked import merge_batch
from fedjax_act.nn.kernels.build import target, uses_kernels

# In the order of activations.h. Any other activation runs in JAX.
FUSED_ACTIVATIONS = {
    name: ACTIVATIONS[name]
    for name in ("linear", "tanh", "hardtanh", "relu", "leaky_relu", "swish", "mish", "gelu")
} | {"relu6": jax.nn.relu6}
OPERATIONS = ("convolution", "depthwise", "max_pool", "identity")

# In the order of handlers.cc. "d_" marks a gradient, and "t_" a tangent.
_INPUTS = ("x", "factor", "offset", "addend", "kernel")
_OUTPUTS = ("y", "sums", "squares")
_D_INPUTS, _D_OUTPUTS = (tuple(f"d_{name}" for name in names) for names in (_INPUTS, _OUTPUTS))

Arrays: TypeAlias = dict[str, Any]


class Axis(NamedTuple):
    """How a window moves along the height or the width. `padding` is that before the image."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0


@dataclass(frozen=True, kw_only=True)
class Operation:
    """What a layer does with its activated input.

    Attributes:
        name: One of `OPERATIONS`.
        out: The height, width and channels of y.
        in_jax: The same in plain JAX, as `in_jax(*options, images)` or with the kernel after.
    """

    name: str
    out: tuple[int, ...]
    down: Axis = Axis()
    across: Axis = Axis()
    in_jax: Callable[..., jax.Array]
    options: tuple[Hashable, ...] = ()


def can_compile(images: Any) -> bool:
    """Returns whether the compiled kernels are in use, and take images of this shape and dtype."""
    shape = getattr(images, "shape", ())
    known = all(isinstance(size, int) and size > 0 for size in shape)  # and not symbolic
    return len(shape) == 4 and known and images.dtype == jnp.float32 and uses_kernels()


# Jitted so that layers of one shape are traced once.
@partial(jax.jit, static_argnames=("operation", "activation"))
def compiled_layer(operation: Operation, activation: str, inputs: Arrays) -> list[jax.Array]:
    """Returns y, sums and squares, from float32 `inputs` without the stack's axis."""
    # Inside `shard_map`, this makes each vary over the devices that any does.
    zero = sum(jnp.zeros_like(array, shape=()) for array in inputs.values())
    stacks = {name: (array + zero)[None] for name, array in inputs.items()}
    outputs = _Call(operation, activation, tuple(stacks), _OUTPUTS).bind(_layer, stacks)
    return [outputs[name].squeeze(0) for name in _OUTPUTS]


@dataclass(frozen=True)
class _Call:
    """A primitive's one parameter: the layer, and the names of its operands and results."""

    operation: Operation
    activation: str
    given: tuple[str, ...]
    wanted: tuple[str, ...]

    def bind(self, primitive: Primitive, arrays: Arrays, wanted: Sequence[str] = ()) -> Arrays:
        call = _Call(self.operation, self.activation, tuple(arrays), tuple(wanted or self.wanted))
        return dict(zip(call.wanted, primitive.bind(*arrays.values(), call=call), strict=True))

    def named(self, operands: Sequence[Any]) -> Arrays:
        return dict(zip(self.given, operands, strict=True))

    @property
    def is_forward(self) -> bool:
        return self.wanted == _OUTPUTS


# Forward or backward. Its `jvp` is `_tangent`, whose transpose is the backward `_layer`.
_layer, _tangent = Primitive("compiled_layer"), Primitive("compiled_layer_tangent")


def _types(*operands: Any, call: _Call) -> list[Any]:
    types = call.named(operands)
    x = types["x"]
    out = call.operation.out
    sums = x.update(shape=(*x.shape[:2], 1, 1, out[-1]))
    types |= {"y": x.update(shape=(*x.shape[:2], *out)), "sums": sums, "squares": sums}
    return [types[name.split("_")[-1]] for name in call.wanted]


def _in_cpp(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    arrays = call.named(operands)
    given = _INPUTS if call.is_forward else (*_INPUTS, "y", *_D_OUTPUTS)
    results = _OUTPUTS if call.is_forward else _D_INPUTS
    types = dict(zip(call.wanted, _types(*map(jax.typeof, operands), call=call), strict=True))
    absent = np.zeros(0, np.float32)
    shapes = [jax.ShapeDtypeStruct(types.get(name, absent).shape, np.float32) for name in results]
    computed = jax.ffi.ffi_call(target(), shapes)(
        *(arrays.get(name, absent) for name in given),
        backward=not call.is_forward,
        operation=np.int64(OPERATIONS.index(call.operation.name)),
        activation=np.int64(list(FUSED_ACTIVATIONS).index(call.activation)),
        out=np.array(call.operation.out, np.int64),
        down=np.array(call.operation.down, np.int64),
        across=np.array(call.operation.across, np.int64),
    )
    return [computed[results.index(name)] for name in call.wanted]


def _in_jax(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    def layer(inputs: Arrays) -> Arrays:
        x = inputs["x"]
        if "factor" in inputs:
            x = x * inputs["factor"] + inputs["offset"]
        if "addend" in inputs:
            x = x + inputs["addend"]
        x = FUSED_ACTIVATIONS[call.activation](x)
        kernel = [inputs["kernel"]] if "kernel" in inputs else []
        y = call.operation.in_jax(*call.operation.options, x, *kernel)
        sums, squares = (power.sum((1, 2), keepdims=True) for power in (y, y * y))
        return {"y": y, "sums": sums, "squares": squares}

    def of_member(arrays: Arrays) -> list[jax.Array]:
        def marked(prefix: str, like: Arrays) -> Arrays:
            return {name: arrays.get(prefix + name, jnp.zeros_like(like[name])) for name in like}

        inputs = {name: arrays[name] for name in _INPUTS if name in arrays}
        if call.is_forward:
            results = layer(inputs)
        elif call.wanted[0].startswith("t_"):
            results = jax.jvp(layer, (inputs,), (marked("t_", inputs),))[1]
        else:
            outputs, pull_back = jax.vjp(layer, inputs)
            [results] = pull_back(marked("d_", outputs))
        return [results[name.split("_")[-1]] for name in call.wanted]

    return jax.vmap(of_member)(call.named(operands))


def _lower_for_cpu(context: mlir.LoweringRuleContext, *operands: Any, call: _Call) -> Any:
    # An exported function must run where these kernels are not.
    exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(_in_jax if exported else _in_cpp)(context, *operands, call=call)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    if not call.is_forward:
        filled = [ad.instantiate_zeros(tangent) for tangent in tangents]
        return jax.jvp(partial(_in_jax, call=call), list(primals), filled)
    inputs = call.named(primals)
    outputs = call.bind(_layer, inputs)
    moving = {f"t_{name}": t for name, t in call.named(tangents).items() if type(t) is not ad.Zero}
    operands = inputs | {"y": outputs["y"]} | moving
    moved = call.bind(_tangent, operands, [f"t_{name}" for name in _OUTPUTS])
    return list(outputs.values()), list(moved.values())


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call) -> list[Any]:
    """Transposes `_tangent` into one call of the backward kernel."""
    arrays = call.named(operands)
    pairs = zip(_D_OUTPUTS, cotangents, strict=True)
    known = {name: cotangent for name, cotangent in pairs if type(cotangent) is not ad.Zero}
    if not known:
        return [None] * len(operands)
    unknown = [name[2:] for name, array in arrays.items() if ad.is_undefined_primal(array)]
    inputs = {name: arrays[name] for name in _INPUTS if name in arrays}
    # The gradients on the input's side come together or not at all.
    wanted = [name for name in inputs if name != "kernel"] if unknown != ["kernel"] else []
    if "kernel" in unknown:
        wanted.append("kernel")
    if "d_squares" in known:
        known["y"] = arrays["y"]
    gradients = call.bind(_layer, inputs | known, [f"d_{name}" for name in wanted])
    return [gradients[f"d_{name[2:]}"] if name[2:] in unknown else None for name in arrays]


def _transpose_in_jax(cotangents: Sequence[Any], *operands: Any, call: _Call) -> list[Any]:
    """Transposes a `_layer` that is linear in its unknown operands."""
    at = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands]
    _, pull_back = jax.vjp(partial(_in_jax, call=call), *at)
    gradients = pull_back([ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    pairs = zip(operands, gradients, strict=True)
    return [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    # One kernel for all just meets more images.
    shared = call.named(axes).get("kernel") is None and "d_kernel" not in call.wanted
    place = 1 if shared else 0

    def merged(name: str, x: jax.Array, axis: int | None) -> jax.Array:
        return x if name == "kernel" and shared else merge_batch(x, axis, size, place)

    results = _layer.bind(*map(merged, call.given, operands, axes), call=call)
    split = [x.reshape(*x.shape[:place], size, -1, *x.shape[place + 1 :]) for x in results]
    return split, [place] * len(split)


def _batch_in_jax(operands: Sequence[Any], axes: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    return jax.vmap(partial(_in_jax, call=call), tuple(axes))(*operands), [0] * len(call.wanted)


for _primitive in (_layer, _tangent):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_types)
    mlir.register_lowering(_primitive, mlir.lower_fun(_in_jax))
    ad.primitive_jvps[_primitive] = _jvp
_layer.def_impl(_in_cpp)
_tangent.def_impl(_in_jax)
mlir.register_lowering(_layer, _lower_for_cpu, platform="cpu")
ad.primitive_transposes[_layer] = _transpose_in_jax
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_layer] = _batch
batching.primitive_batchers[_tangent] = _batch_in_jax
