"""Running anyone's JAX code with fast convolutions and pools, and with the steps between fused.

The code is traced, and `patterns.py` finds its normalisations and activations. Those are not
computed at once. They are noted in a recipe, which the next compiled layer applies as it reads its
input. In turn a layer gives the sums that the next normalisation needs. Whatever is unknown here
runs as it was written.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, get_opaque_trace_state

from fedjax_act.nn import pooling
from fedjax_act.nn.conv import dispatch
from fedjax_act.nn.kernels import primitive
from fedjax_act.nn.kernels.patterns import Layout, layout_of, pool_layout, recognised
from fedjax_act.nn.kernels.primitive import can_compile, compiled_layer
from fedjax_act.nn.kernels.programs import mentions, reinterpreted, run, with_bodies
from fedjax_act.tracing import Operation, Program, Value

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_LAYERS = ("conv_general_dilated", "reduce_window_max", "reduce_window_sum")

# Inside `with as_written(True)`, no operation is replaced. That suits a trace which is only read.
as_written = jax.make_user_context(False)
_outer_trace: ContextVar[Any] = ContextVar("accelerated_trace", default=None)


def accelerated(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Returns a function that computes the same, with the fastest layers that the device has.

    Every loss that you give to an algorithm gets this, and so does the model in `evaluate`. Use it
    where your own code calls a model elsewhere, and apply `jax.grad` and `jax.vmap` to the result.

    Args:
        function: Any pure function that JAX can trace, such as a Flax model's `apply`.
    """

    @wraps(function, updated=())
    def fast(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return _fused(partial(function, *args, **kwargs))

    return fast


def _fused(function: Callable[[], _Result]) -> _Result:
    is_covered = _outer_trace.get() == get_opaque_trace_state()
    if is_covered or as_written.value or jax.config.values["jax_disable_jit"]:
        return function()

    def covered() -> _Result:
        token = _outer_trace.set(get_opaque_trace_state())
        try:
            return function()
        finally:
            _outer_trace.reset(token)

    return reinterpreted(covered, _interpret, _takes_images)


def _takes_images(call: JaxprEqn) -> bool:
    return any(can_compile(variable.aval) for variable in call.invars)


def _interpret(program: Program) -> list[Any]:
    program = recognised(program)
    interpreter = _Interpreter(program)
    for operation in program.operations:
        interpreter.step(operation)
    return list(map(interpreter.array, program.outputs))


@dataclass(frozen=True)
class _Recipe:
    """Maps as `activation(x * factor + offset + addend)`, with all of those channels last.

    Attributes:
        layout: That of the maps in the traced program.
        sums: Those of x and of its square over the pixels, if a layer has given them.
        is_centred: Whether a mean may have been subtracted. Its author then wants a variance that
            is free of cancellation, which `sums` cannot give.
    """

    x: jax.Array
    layout: Layout
    sums: tuple[jax.Array, jax.Array] | None = None
    factor: Any = None
    offset: Any = None
    addend: jax.Array | None = None
    activation: str = "linear"
    is_centred: bool = False

    @property
    def is_affine(self) -> bool:
        return self.addend is None and self.activation == "linear"

    @property
    def is_stored(self) -> bool:
        return self.is_affine and self.factor is None and self.offset is None

    def through(self, operation: primitive.Operation, kernel: Any = None) -> "_Recipe":
        """Returns the output of a compiled layer that reads these maps."""
        inputs = {"x": self.x, "addend": self.addend, "kernel": kernel}
        if self.factor is not None or self.offset is not None:
            shape = (len(self.x), 1, 1, self.x.shape[-1])
            for name, values, neutral in (("factor", self.factor, 1), ("offset", self.offset, 0)):
                inputs[name] = jnp.full(shape, neutral if values is None else values, jnp.float32)
        given = {name: array for name, array in inputs.items() if array is not None}
        y, sums, squares = compiled_layer(operation, self.activation, given)
        return _Recipe(y, self.layout, (sums, squares))

    def copied(self) -> "_Recipe":
        """Computes the maps in one compiled pass, which also gives their sums."""
        copy = primitive.Operation(name="identity", out=self.x.shape[1:], in_jax=jnp.asarray)
        return self.through(copy)

    def times(self, by: Any) -> "_Recipe":
        factor = by if self.factor is None else self.factor * by
        return replace(
            self, factor=factor, offset=None if self.offset is None else self.offset * by
        )

    def plus(self, shift: Any) -> "_Recipe":
        return replace(self, offset=shift if self.offset is None else self.offset + shift)

    def sum(self, squared: bool) -> jax.Array:
        """Returns the sum over the pixels of affine maps, or of their squares, from those of x."""
        assert self.sums is not None
        total, squares = self.sums
        if self.factor is not None:
            total, squares = total * self.factor, squares * self.factor**2
        if self.offset is None:
            return squares if squared else total
        shifted = total + math.prod(self.x.shape[1:3]) * self.offset
        return squares + self.offset * (total + shifted) if squared else shifted


class _Interpreter:
    """Runs a recognised program. A value is held as an array or, if it is maps, as a recipe."""

    def __init__(self, program: Program) -> None:
        self.held: dict[Value, Any] = {}
        # The program's outputs are no readers, since the caller may well drop them.
        self.readers = Counter(value for each in program.operations for value in set(each.inputs))
        # Each returns the operation's result, or None to have it run as it was traced.
        self.handlers: dict[str, Callable[[Operation], Any]] = {
            "conv_general_dilated": self._convolution,
            "reduce_window_max": self._max_pool,
            "reduce_window_sum": self._sum_pool,
            "activation": self._activation,
            "by_channel": self._by_channel,
            "add_maps": self._add_maps,
            "sum_pixels": self._sum_pixels,
            "count": self._count,
        }

    def step(self, operation: Operation) -> None:
        handler = self.handlers.get(operation.name)
        result = handler(operation) if handler else None
        if result is None:
            if operation.equation is not None and mentions(operation.equation, _LAYERS):
                operation = with_bodies(operation, _fused)
            results = run(operation, list(map(self.array, operation.inputs)))
            self.held.update(zip(operation.outputs, results, strict=True))
            return
        [output] = operation.outputs
        # Each reader would repeat the work, and would have a gradient of its own for the addend.
        if isinstance(result, _Recipe) and not result.is_affine and self.readers[output] > 1:
            result = result.copied()
        self.held[output] = result

    def array(self, value: Value) -> Any:
        held = self.held.get(value, value.constant)
        if not isinstance(held, _Recipe):
            return held
        return _transposed_back(self._stored(value, held.layout).x, held.layout)

    def _recipe(self, value: Value, layout: Layout) -> _Recipe:
        held = self.held.get(value)
        if isinstance(held, _Recipe) and held.layout == layout:
            return held
        return _Recipe(jnp.transpose(self.array(value), layout), layout)

    def _stored(self, value: Value, layout: Layout) -> _Recipe:
        recipe = self._recipe(value, layout)
        if not recipe.is_stored:
            recipe = self.held[value] = recipe.copied()
        return recipe

    def _affine(self, value: Value, layout: Layout) -> _Recipe:
        recipe = self._recipe(value, layout)
        return recipe if recipe.is_affine else self._stored(value, layout)

    def _convolution(self, operation: Operation) -> Any:
        [x, kernel], [y] = operation.inputs, operation.outputs
        convolution = dispatch.convolution_of(operation)
        if convolution is None:
            return None
        reads, (outputs, inputs, *window), writes = operation.params["dimension_numbers"]
        layout, y_layout = layout_of(reads), layout_of(writes)
        weights = jnp.transpose(self.array(kernel), (*window, inputs, outputs))
        out = tuple(y.shape[axis] for axis in y_layout[1:])
        if can_compile(x) and (compiled := dispatch.as_operation(convolution, weights.shape, out)):
            return replace(self._recipe(x, layout).through(compiled, weights), layout=y_layout)
        convolved = dispatch.convolve(convolution, self._stored(x, layout).x, weights)
        return _transposed_back(convolved, y_layout)

    def _max_pool(self, operation: Operation) -> Any:
        [x], layout = operation.inputs, pool_layout(operation)
        if layout is None or (window := pooling.window_of(operation, layout)) is None:
            return None
        if can_compile(x):
            return self._recipe(x, layout).through(window.as_max_pool())
        if not window.is_small:
            return None
        return _transposed_back(window.largest(self._stored(x, layout).x), layout)

    def _sum_pool(self, operation: Operation) -> Any:
        [x], layout = operation.inputs, pool_layout(operation)
        if layout is None or not can_compile(x):
            return None
        if (window := pooling.window_of(operation, layout)) is None:
            return None
        ones = jnp.ones((*window.size, 1, window.out[-1]), jnp.float32)
        return self._recipe(x, layout).through(window.as_sum_pool(), ones)

    def _activation(self, operation: Operation) -> _Recipe:
        [x], layout = operation.inputs, operation.params["layout"]
        recipe = self._recipe(x, layout)
        if recipe.activation != "linear":
            recipe = self._stored(x, layout)
        return replace(recipe, activation=operation.params["name"])

    def _by_channel(self, operation: Operation) -> Any:
        [x, other], layout = operation.inputs, operation.params["layout"]
        recipe, arithmetic = self._affine(x, layout), operation.params["arithmetic"]
        values = self.array(other)
        if other.shape:
            values = jnp.transpose(values, layout)
        elif recipe.is_stored:  # XLA fuses this with what follows, as with dropout's mask.
            return getattr(jax.lax, arithmetic)(self.array(x), values)
        if arithmetic == "sub":
            return replace(recipe.plus(-values), is_centred=True)
        if arithmetic == "add":
            return recipe.plus(values)
        return recipe.times(values if arithmetic == "mul" else jnp.reciprocal(values))

    def _add_maps(self, operation: Operation) -> _Recipe:
        [x, addend], layout = operation.inputs, operation.params["layout"]
        # Only one of the two can be rescaled on the way in, so it should be one that needs it.
        if self._affine(x, layout).is_stored or self.readers[x] > self.readers[addend]:
            x, addend = addend, x
        return replace(self._affine(x, layout), addend=self._stored(addend, layout).x)

    def _sum_pixels(self, operation: Operation) -> jax.Array:
        [x, *masks], params = operation.inputs, operation.params
        recipe = self._recipe(x, params["layout"])
        if recipe.sums is None or recipe.is_centred or not recipe.is_affine:
            recipe = self.held[x] = recipe.copied()
        # Without the pixels, both layouts hold their values in the same order.
        sums = recipe.sum(params["squared"]).reshape(params["shape"])
        for mask in masks:
            sums = jnp.where(self.array(mask), sums, 0)
        return sums.sum(params["axes"])

    def _count(self, operation: Operation) -> jax.Array:
        [mask], [count] = operation.inputs, operation.outputs
        shape, axes = operation.params["shape"], operation.params["axes"]
        repeats = math.prod(shape[axis] // mask.shape[axis] for axis in axes)
        counted = jnp.sum(self.array(mask), axes, dtype=count.dtype)
        return jnp.broadcast_to(repeats * counted, count.shape)


def _transposed_back(x: jax.Array, layout: Layout) -> jax.Array:
    return jnp.transpose(x, np.argsort(layout).tolist())
