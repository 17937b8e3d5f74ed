"""A model's size and work, counted from shapes alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fedjax_act.nn.adapter import around_layers, initialize
from fedjax_act.nn.nnx import Trace
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Cost:
    parameters: int
    features: int  # one image's outputs of all convolutions and linear layers
    operations: int  # of one image's forward pass, as if convolutions were direct
    head: tuple[str, ...] = ()  # the path of the last of those layers


def count_cost(model: nn.Module, image_shape: tuple[int, ...]) -> tuple[Cost, PyTree]:
    """Also gives the shapes of the model's variables, which the same trace finds."""
    layers: list[tuple[int, int]] = []
    paths: list[tuple[str, ...]] = [()]

    def count(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if isinstance(layer, nn.Conv | nn.Dense):
            kernel = nn.meta.unbox(layer.get_variable("params", "kernel"))
            layers.append((output.size, math.prod(kernel.shape[:-1])))
            paths.append(layer.path)
        elif isinstance(layer, Trace) and layer.fan_in:
            layers.append((output.size, layer.fan_in))
            paths.append(layer.path)
        return output

    with around_layers(count):
        # A new function each time: a cached trace would call no layer.
        shapes = jax.eval_shape(
            lambda: initialize(model, jax.random.key(0), jnp.zeros((1, *image_shape)))
        )
    cost = Cost(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])),
        features=sum(outputs for outputs, _ in layers),
        operations=sum(2 * outputs * fan_in for outputs, fan_in in layers),
        head=paths[-1],
    )
    return cost, shapes
