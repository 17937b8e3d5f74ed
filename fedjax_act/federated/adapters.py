"""Dividing a model's variables into frozen weights, and LoRA's adapters with what else trains."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.layers import Path, covered, head_patterns
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.lora import LORA_A, LORA_B, RESIDUAL, products
from fedjax_act.nn.models.initializers import torch_uniform
from fedjax_act.trees import PyTree

# The kernels of Flax's attention have an axis for the heads. These many axes are their input.
_INPUT_AXES = {"query": 1, "key": 1, "value": 1, "out": 2}


def add_adapters(
    key: jax.Array,
    variables: Variables,
    rank: int,
    *,
    layers: Sequence[str] = (),
    whole: Sequence[str] | None = None,
    residual: bool = False,
) -> tuple[PyTree, Variables]:
    """Returns the frozen parameters and the variables that train, both for `LoRA`.

    A starts as a linear layer does in PyTorch, and B at 0, so the model is unchanged at first.

    Args:
        key: Decides the first A.
        variables: The model's own, with its pretrained weights.
        rank: The adapters' rank. With 0 there are none.
        layers: Patterns of the dense layers to adapt, as for `freeze`. By default they are
            attention's "query" and "value" layers or, in a model without those, all.
        whole: Patterns of the layers that train whole. By default it is the head, as for `FedPer`.
        residual: Adds what `FedExLoRA` needs, which is a matrix for each adapted layer.
    """
    params: dict[Any, Any] = flatten_dict(variables["params"])
    trains = covered(params, head_patterns(None, variables) if whole is None else whole)
    frozen = {path: leaf for path, leaf in params.items() if path not in trains}
    trained = {path: leaf for path, leaf in params.items() if path in trains}
    adapted = _choose(frozen, layers) if check_whole("rank", rank, 0) else {}
    for number, (path, (inputs, outputs)) in enumerate(adapted.items()):
        draw = torch_uniform(inputs)
        trained[*path[:-1], LORA_A] = draw(jax.random.fold_in(key, number), (inputs, rank))
        trained[*path[:-1], LORA_B] = jnp.zeros((rank, outputs), jnp.float32)
    variables = {**variables, "params": unflatten_dict(trained)}
    if residual:
        variables[RESIDUAL] = products(variables["params"])
    return unflatten_dict(frozen), variables


def _choose(frozen: dict[Path, Any], patterns: Sequence[str]) -> dict[Path, tuple[int, int]]:
    """Returns the kernels that get adapters, each with its numbers of inputs and outputs."""
    dense = {path: sides for path in sorted(frozen) if (sides := _sides(path, frozen[path].shape))}
    if not dense:
        raise InputError("the model has no dense layer but its head, so there is none to adapt.")
    if not patterns:
        chosen = [path for path in dense if path[-2].endswith(("query", "value"))] or dense
    elif not (chosen := covered(dense, patterns)):
        raise InputError(f"no dense layer is left by {' '.join(patterns)}, in which ! omits one.")
    return {path: sides for path, sides in dense.items() if path in chosen}


def _sides(path: Path, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Returns a dense layer's numbers of inputs and outputs, or None for any other array."""
    if len(path) < 2 or path[-1] != "kernel":
        return None
    axes = {2: 1, 3: _INPUT_AXES.get(path[-2])}.get(len(shape))
    return None if axes is None else (math.prod(shape[:axes]), math.prod(shape[axes:]))
