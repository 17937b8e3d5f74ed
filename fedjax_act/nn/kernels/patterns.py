"""Finding the steps of a network that the compiled layers can take over, in its traced program.

Whoever wrote a normalisation, it comes down to sums over pixels, and then a factor and an offset
for each channel. `recognised` puts operations of these names in the place of the traced ones:

- "activation" applies the function that `name` has in `FUSED_ACTIVATIONS`.
- "by_channel" is the `arithmetic` of maps with an array that does not vary over their pixels.
- "add_maps" adds two maps of one shape.
- "sum_pixels" sums maps, or their squares, over at least all pixels. It may get a mask too.
- "count" counts the entries of a mask that was broadcast to `shape`.

Each gives what the operations that it replaces do, to rounding, and so does its gradient.
"""

import math
from functools import cache
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.nn.kernels.primitive import FUSED_ACTIVATIONS, can_compile
from fedjax_act.nn.kernels.programs import producers, pruned
from fedjax_act.tracing import Operation, Program, Value, trace

# The order of an array's axes that gives [images, *pixels, channels].
Layout: TypeAlias = tuple[int, ...]
CHANNELS_LAST, CHANNELS_FIRST = (0, 1, 2, 3), (0, 2, 3, 1)

_REORDERING = ("reshape", "transpose", "dot_general", "broadcast_in_dim")
# The parameters that decide what an elementwise operation computes, besides its shapes.
_DECISIVE = ("y", "new_dtype", "accuracy")


def recognised(program: Program) -> Program:
    """Returns the program with each pattern as one operation."""
    finder = _Finder(producers(program.operations))
    return pruned(program._replace(operations=list(map(finder.replacement, program.operations))))


def layout_of(spec: tuple[int, ...]) -> Layout:
    """Returns the layout of a convolution's images, from their axes as `lax` lists them."""
    images, channels, *pixels = spec
    return (images, *pixels, channels)


def pool_layout(pool: Operation) -> Layout | None:
    """Returns the layout in which a `reduce_window` is a plain pool of images, if there is one."""
    params = pool.params
    dilations = {*params["base_dilation"], *params["window_dilation"]}
    if len(pool.inputs[0].shape) != 4 or dilations != {1} or np.min(params["padding"]) < 0:
        return None
    moves = list(
        zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
    )
    for layout in (CHANNELS_LAST, CHANNELS_FIRST):
        if moves[layout[0]] == moves[layout[-1]] == (1, 1, (0, 0)):
            return layout
    return None


class _Finder:
    """Goes through a program in order, and keeps track of which values are feature maps."""

    def __init__(self, made_by: dict[Value, Operation]) -> None:
        self.made_by = made_by
        self.layouts: dict[Value, Layout] = {}

    def replacement(self, operation: Operation) -> Operation:
        self._note_maps(operation)
        if operation.name == "reduce_sum":
            return self._sum_of_pixels(operation) or self._count(operation) or operation
        if len(operation.outputs) == 1 and operation.outputs[0] in self.layouts:
            return self._activation(operation) or self._arithmetic(operation) or operation
        return operation

    def _note_maps(self, operation: Operation) -> None:
        """Takes what descends from a convolution for maps. A wrong guess would only cost time."""
        if operation.name == "conv_general_dilated":
            layout = layout_of(operation.params["dimension_numbers"].out_spec)
        elif operation.name in _REORDERING:
            return
        else:
            known = (self.layouts[value] for value in operation.inputs if value in self.layouts)
            layout = next(known, None)
        if layout in (CHANNELS_LAST, CHANNELS_FIRST):
            self.layouts |= dict.fromkeys(filter(can_compile, operation.outputs), layout)

    def _activation(self, operation: Operation) -> Operation | None:
        [y] = operation.outputs
        for name, pattern, made_by in _activation_patterns():
            found: list[Value] = []
            matches = self._matches(y, pattern, made_by, found)
            if matches and len(set(found)) == 1 and found[0] in self.layouts:
                params = {"name": name, "layout": self.layouts[found[0]]}
                return Operation("activation", params, found[:1], [y])
        return None

    def _matches(
        self, value: Value, pattern: Value, made_by: dict[Value, Operation], found: list[Value]
    ) -> bool:
        """Returns whether `value` is computed as `pattern` is. `found` gets its arguments."""
        if (number := _number(pattern, made_by)) is not None:
            return _number(value, self.made_by) == number
        if pattern not in made_by:
            found.append(value)
            return True
        if value not in self.made_by or _kind(self.made_by[value]) != _kind(made_by[pattern]):
            return False
        pairs = zip(self.made_by[value].inputs, made_by[pattern].inputs, strict=True)
        return all(self._matches(*pair, made_by, found) for pair in pairs)

    def _arithmetic(self, operation: Operation) -> Operation | None:
        if operation.name not in ("add", "mul", "sub", "div"):
            return None
        [y], orders = operation.outputs, [operation.inputs]
        if operation.name in ("add", "mul"):
            orders.append(operation.inputs[::-1])
        for x, other in orders:
            if x not in self.layouts or x.shape != y.shape or other.dtype != x.dtype:
                continue
            layout = self.layouts[x]
            if operation.name == "add" and other in self.layouts and other.shape == y.shape:
                return Operation("add_maps", {"layout": layout}, [x, other], [y])
            other = self._before_broadcast(other)
            if _is_constant_along(other, layout[1:3]):
                params = {"arithmetic": operation.name, "layout": layout}
                return Operation("by_channel", params, [x, other], [y])
        return None

    def _sum_of_pixels(self, operation: Operation) -> Operation | None:
        [x], axes = operation.inputs, operation.params["axes"]
        view, masks, squared = x.shape, [], False
        select = self.made_by.get(x)
        if select and select.name == "select_n" and select.inputs[0].dtype == bool:
            mask, otherwise, x = select.inputs
            if _number(otherwise, self.made_by) != 0:
                return None
            masks = [self._before_broadcast(mask)]
        while source := self.made_by.get(x):
            if not squared and _is_square(source):
                squared = True
            elif source.name != "reshape" or source.params["dimensions"] is not None:
                break
            x = source.inputs[0]
        if x not in self.layouts:
            return None
        pixels = _pixel_axes(view, x.shape, self.layouts[x])
        if pixels is None or not set(pixels) <= set(axes):
            return None
        if not all(_is_constant_along(mask, pixels) for mask in masks):
            return None
        shape = tuple(1 if axis in pixels else size for axis, size in enumerate(view))
        params = {"squared": squared, "shape": shape, "axes": axes, "layout": self.layouts[x]}
        return Operation("sum_pixels", params, [x, *masks], operation.outputs)

    def _count(self, operation: Operation) -> Operation | None:
        [summed] = operation.inputs
        mask = summed
        while mask in self.made_by and self.made_by[mask].name == "convert_element_type":
            [mask] = self.made_by[mask].inputs
        mask = self._before_broadcast(mask)
        if mask.dtype != bool or not can_compile(summed) or mask.shape in ((), summed.shape):
            return None
        params = {"shape": summed.shape, "axes": operation.params["axes"]}
        return Operation("count", params, [mask], operation.outputs)

    def _before_broadcast(self, value: Value) -> Value:
        """Returns the scalar, or the array of as many axes, of which `value` is only repeats."""
        while (source := self.made_by.get(value)) and source.name == "broadcast_in_dim":
            if len(source.inputs[0].shape) not in (0, len(value.shape)):
                break
            value = source.inputs[0]
        return value


@cache
def _activation_patterns() -> list[tuple[str, Value, dict[Value, Operation]]]:
    """Returns each fused activation's name, its traced result, and how that was computed."""
    forms = [*FUSED_ACTIVATIONS.items(), ("gelu", jax.nn.gelu)]
    x = jax.ShapeDtypeStruct((2, 2, 2, 2), jnp.float32)
    programs = [(name, trace(function, x)) for name, function in forms if name != "linear"]
    return [(name, each.outputs[0], producers(each.operations)) for name, each in programs]


def _kind(operation: Operation) -> tuple[Any, ...]:
    """Returns what two elementwise operations share if they are the same function."""
    params = operation.params
    kind = (operation.name, len(operation.inputs), *(params.get(name) for name in _DECISIVE))
    if operation.name != "custom_jvp_call":
        return kind
    # The body tells JAX's own ReLU from one that a user has wrapped in another gradient.
    body = params["call_jaxpr"].jaxpr
    return (*kind, body.debug_info.func_src_info, [each.primitive for each in body.eqns])


def _number(value: Value, made_by: dict[Value, Operation]) -> np.float32 | None:
    """Returns the number that fills an array, if the program states it."""
    while source := made_by.get(value):
        is_widened = source.name == "convert_element_type" and value.dtype == jnp.float32
        if not (is_widened or source.name == "broadcast_in_dim"):
            return None
        value = source.inputs[0]
    return np.float32(value.constant) if value.is_literal and value.shape == () else None


def _is_square(operation: Operation) -> bool:
    if operation.name == "mul":
        return operation.inputs[0] is operation.inputs[1]
    return operation.name == "square" or _kind(operation)[:3] == ("integer_pow", 1, 2)


def _is_constant_along(value: Value, axes: tuple[int, ...]) -> bool:
    return value.shape == () or all(value.shape[axis] == 1 for axis in axes)


def _pixel_axes(
    view: tuple[int, ...], shape: tuple[int, ...], layout: Layout
) -> tuple[int, ...] | None:
    """Returns the axes that the pixels of maps have once reshaped, unless they share one."""
    before = math.prod(shape[: layout[1]])
    pixels = shape[layout[1]] * shape[layout[2]]
    axes = tuple(
        axis
        for axis in range(len(view))
        if before <= math.prod(view[:axis]) < math.prod(view[: axis + 1]) <= before * pixels
    )
    return axes if math.prod(view[axis] for axis in axes) == pixels else None
