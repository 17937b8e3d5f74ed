"""Finding the weights that read flattened maps, which Flax and PyTorch order differently."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.errors import InputError
from fedjax_act.nn.adapter import apply
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.conv.native.build import kernel_choice
from fedjax_act.tracing import Operation, Value, trace
from fedjax_act.trees import PyTree, leaf_paths

Path = tuple[str, ...]
_SAMPLES = 2


class Flattened(NamedTuple):
    """Maps that have become one row for each sample, pixel after pixel."""

    pixels: int
    channels: int

    def from_torch(self, array: np.ndarray) -> np.ndarray:
        """Reorders an array whose first axis runs over such a row, channel after channel."""
        by_channel = array.reshape(self.channels, self.pixels, -1)
        return by_channel.swapaxes(0, 1).reshape(array.shape)


def flattened_readers(
    model: nn.Module, variables: PyTree, sample_shape: tuple[int, ...]
) -> dict[Path, Flattened]:
    """Returns the variables that meet flattened maps: a kernel, or a normalisation's arrays.

    It follows the traced model, so one that moves its channels first by itself has none.
    """
    samples = jax.ShapeDtypeStruct((_SAMPLES, *sample_shape), jnp.float32)
    with kernel_choice("jax"), convolution_method("grouped"):
        program = trace(lambda x, variables: apply(model, variables, x), samples, variables)
    x, *leaves = program.inputs
    made_of = {leaf: {path} for leaf, path in zip(leaves, leaf_paths(variables), strict=True)}
    from_samples, rows, readers = {x}, {}, {}
    channel_axes = {x: -1} if len(sample_shape) > 1 else {}  # of maps, counted from the end
    for operation in program.operations:
        weights = set().union(*(made_of.get(value, ()) for value in operation.inputs))
        if from_samples.isdisjoint(operation.inputs):
            made_of |= dict.fromkeys(operation.outputs, weights)
            continue
        from_samples.update(operation.outputs)
        if row := next((value for value in operation.inputs if value in rows), None):
            readers |= dict.fromkeys(weights, rows[row])
            rows |= dict.fromkeys(_still_rows(operation, row), rows[row])
        elif flattened := _flattens(operation, channel_axes):
            rows[operation.outputs[0]] = flattened
        elif (axis := _channel_axis(operation, channel_axes)) is not None:
            maps = (value for value in operation.outputs if len(value.shape) > 2)
            channel_axes |= dict.fromkeys(maps, axis)
    return readers


def _flattens(operation: Operation, channel_axes: dict[Value, int]) -> Flattened | None:
    if operation.name != "reshape" or channel_axes.get(maps := operation.inputs[0]) != -1:
        return None
    flattened = Flattened(math.prod(maps.shape[1:-1]), maps.shape[-1])
    is_row = operation.outputs[0].shape == (_SAMPLES, math.prod(flattened))
    return flattened if is_row and min(flattened) > 1 else None


def _still_rows(operation: Operation, row: Value) -> list[Value]:
    """Returns the results that keep the row's order, as an activation's does."""
    if operation.name in ("concatenate", "slice", "split", "gather"):
        raise InputError(
            "the model cuts or joins its flattened maps, which PyTorch orders by channel and Flax "
            "by pixel. Flatten them as PyTorch does: x.transpose(0, 3, 1, 2).reshape(len(x), -1)."
        )
    if operation.name == "dot_general":
        return []
    return [value for value in operation.outputs if value.shape == row.shape]


def _channel_axis(operation: Operation, channel_axes: dict[Value, int]) -> int | None:
    """Returns where the channels of an operation's result are, or None if it holds no maps."""
    if operation.name == "conv_general_dilated":
        axes = operation.params["dimension_numbers"].out_spec
        return axes[1] - len(axes)
    maps = [value for value in operation.inputs if value in channel_axes]
    if not maps:
        return None
    if operation.name == "transpose":
        order = list(operation.params["permutation"])
        return order.index(channel_axes[maps[0]] + len(order)) - len(order)
    return channel_axes[maps[0]]
