"""A model's size and work, counted from shapes alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from fedjax_act.nn.adapter import around_layers, initialize
from fedjax_act.nn.features import is_linear
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class Cost:
    parameters: int
    features: int  # one image's outputs of all convolutions and matrix products
    operations: int  # of one image's forward pass, as if convolutions were direct
    head: tuple[str, ...] = ()  # the path of the last convolution or linear layer


def count_cost(
    model: nn.Module, shape: tuple[int, ...], dtype: Any = jnp.float32
) -> tuple[Cost, PyTree]:
    """Returns a model's cost, and the shapes of its variables, which the same trace finds."""
    head = ()

    def note_head(layer: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        nonlocal head
        output = call(*args, **kwargs)
        if is_linear(layer):
            head = layer.path
        return output

    def start() -> PyTree:
        return initialize(model, jax.random.key(0), jnp.zeros((1, *shape), dtype))

    with around_layers(note_head):
        traced, shapes = jax.make_jaxpr(start, return_shape=True)()
    products = list(_products(traced.jaxpr))
    cost = Cost(
        parameters=sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])),
        features=sum(outputs for outputs, _ in products),
        operations=sum(2 * outputs * terms for outputs, terms in products),
        head=head,
    )
    return cost, shapes


def _products(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[tuple[int, int]]:
    """Yields the outputs of each convolution and matrix product, and the terms that each sums."""
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        for body in jaxprs_in_params(params):
            yield from _products(body, repeats * (params["length"] if name == "scan" else 1))
        if name not in ("conv_general_dilated", "dot_general"):
            continue
        atoms: list[Any] = [*equation.invars, *equation.outvars]
        left, right, result = (atom.aval.shape for atom in atoms)
        if name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            terms = math.prod(left[axis] for axis in summed)
        else:
            terms = math.prod(right[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
        yield repeats * math.prod(result), terms
