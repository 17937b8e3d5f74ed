"""Finding the weights that read flattened maps, which Flax and PyTorch order differently."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import apply
from fedjax_act.nn.kernels.fusion import as_written
from fedjax_act.tracing import Operation, Value, trace
from fedjax_act.trees import PyTree, leaf_paths

Path = tuple[str, ...]
_SAMPLES = 2
_MOVING_AXES = ("transpose", "dot_general")


class Layout(NamedTuple):
    """Where the channels are among an array's values, which no reshaping changes."""

    channels: int
    stride: int  # the values between one channel and the next. It is 1 if they come last.


_UNKNOWN = Layout(0, 0)


def from_torch_order(array: np.ndarray, channels: int) -> np.ndarray:
    """Reorders a first axis that runs channel after channel, so that it runs pixel after pixel."""
    by_channel = array.reshape(channels, len(array) // channels, -1)
    return by_channel.swapaxes(0, 1).reshape(array.shape)


def flattened_readers(
    model: nn.Module, variables: PyTree, sample_shape: tuple[int, ...]
) -> dict[Path, int]:
    """Returns the variables that meet maps which were flattened by pixel, with the maps' channels.

    Those are a dense layer's kernel, or a normalisation's arrays. This follows the traced model, so
    one that moves its channels first by itself has none.
    """
    samples = jax.ShapeDtypeStruct((_SAMPLES, *sample_shape), jnp.float32)
    with as_written(True):
        program = trace(lambda x, variables: apply(model, variables, x), samples, variables)
    x, *leaves = program.inputs
    made_of = {leaf: {path} for leaf, path in zip(leaves, leaf_paths(variables), strict=True)}
    from_samples = {x}
    readers = {}
    layouts = {x: Layout(sample_shape[-1], 1)} if len(sample_shape) > 1 else {}
    for operation in program.operations:
        weights = set().union(*(made_of.get(value, ()) for value in operation.inputs))
        if from_samples.isdisjoint(operation.inputs):
            made_of |= dict.fromkeys(operation.outputs, weights)
            continue
        from_samples.update(operation.outputs)
        if operation.name == "conv_general_dilated":
            [maps] = operation.outputs
            layouts[maps] = _along(maps, operation.params["dimension_numbers"].out_spec[1])
        elif given := [value for value in operation.inputs if value in layouts]:
            source = max(given, key=lambda value: math.prod(value.shape))
            if weights and len(source.shape) == 2 and _is_by_pixel(source, layouts[source]):
                readers |= dict.fromkeys(weights, layouts[source].channels)
            for output in operation.outputs:
                if layout := _follow(operation, source, layouts[source], output, bool(weights)):
                    layouts[output] = layout
    return readers


def _is_by_pixel(row: Value, layout: Layout) -> bool:
    if layout.channels == 1 or layout.channels * layout.stride == row.shape[1]:
        return False
    if layout.stride != 1:
        raise InputError(
            "the order of the model's flattened maps cannot be followed, and PyTorch's is by "
            "channel. Flatten them last of all, as in x.transpose(0, 3, 1, 2).reshape(len(x), -1)."
        )
    return True


def _follow(
    operation: Operation, source: Value, layout: Layout, output: Value, has_weights: bool
) -> Layout | None:
    """Returns the layout of an operation's result, or None if that holds no maps."""
    name, params = operation.name, operation.params
    if name == "dot_general" and has_weights:  # A dense layer's outputs are new channels.
        return _along(output, -1) if len(output.shape) > 2 else None
    if name == "reshape" or (output.shape == source.shape and name not in _MOVING_AXES):
        return layout
    if len(source.shape) == 2:  # A row that is cut or joined keeps its order only by channel.
        keeps_row = len(output.shape) == 2 and output.shape[1] > 1
        by_pixel = layout == _UNKNOWN or _is_by_pixel(source, layout)
        return _UNKNOWN if keeps_row and by_pixel else None
    if len(output.shape) <= 2:  # The pixels have been pooled.
        return None
    axes = range(1, len(source.shape))
    axis = next((each for each in axes if _along(source, each) == layout), None)
    if axis is None:
        return _UNKNOWN
    if name == "transpose":
        return _along(output, params["permutation"].index(axis))
    if name == "broadcast_in_dim":
        return _along(output, params["broadcast_dimensions"][axis])
    if name == "dot_general":
        return _after_product(operation, source, axis)
    if len(output.shape) == len(source.shape):
        return _along(output, axis)
    # Reducing, squeezing and unstacking each have a name of their own for the axes that go.
    removed = np.ravel([params[key] for key in ("axes", "dimensions", "axis") if key in params])
    if len(output.shape) == len(source.shape) - len(removed) and axis not in removed:
        return _along(output, axis - int((removed < axis).sum()))
    return _UNKNOWN


def _after_product(operation: Operation, source: Value, axis: int) -> Layout:
    """Follows an axis into a product, whose axes are the shared ones, then each side's free."""
    summed, shared = operation.params["dimension_numbers"]
    side = operation.inputs.index(source)
    order = [(side, each) for each in shared[side]]
    for number, factor in enumerate(operation.inputs):
        bound = (*summed[number], *shared[number])
        order += [(number, each) for each in range(len(factor.shape)) if each not in bound]
    if (side, axis) not in order:
        return _UNKNOWN
    return _along(operation.outputs[0], order.index((side, axis)))


def _along(maps: Value, axis: int) -> Layout:
    return Layout(maps.shape[axis], math.prod(maps.shape[axis:][1:]))
