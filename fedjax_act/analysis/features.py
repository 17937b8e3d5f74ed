"""What a model's layers put out, and how the first layer's values are distributed."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.typing import ArrayLike

from fedjax_act.data.batching import batch_positions
from fedjax_act.errors import check_whole
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.adapter import Model, apply
from fedjax_act.nn.kernels.fusion import accelerated
from fedjax_act.nn.nnx import Trace
from fedjax_act.trees import count_rows, take_rows

IMAGES_AT_ONCE = 25


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Distribution:
    """A histogram of a layer's outputs, as `feature_distribution` returns it.

    Attributes:
        edges: The evenly spaced edges of the bins, [bins + 1].
        shares: The share of all values in each bin, [bins]. Values beyond the edges count in the
            outer bins, so the shares sum to 1.
        lowest: The lowest value, a scalar. It may lie beyond the edges.
        highest: The highest value, a scalar. It may lie beyond the edges.
    """

    edges: jax.Array
    shares: jax.Array
    lowest: jax.Array
    highest: jax.Array


def layer_outputs(
    model: Model, variables: Variables, images: jax.Array
) -> OrderedDict[str, jax.Array]:
    """Runs a model in evaluation mode and collects the output of each layer.

    A layer is whatever the model sows in "intermediates". This package's models sow the output of
    each activation. For a model that sows nothing, it is each convolution and linear layer.

    Args:
        model: A Linen or NNX model, as for `classifier`.
        variables: The model's variables, such as `state.variables`.
        images: One batch, [images, height, width, channels]. uint8 is scaled to [0, 1].

    Returns:
        Each layer's output, [images, ...], by name and in the order in which the layers run, and
        then the "logits". A name is the layer's path joined with "/", without a final "_act". The
        later outputs of a layer that runs several times get "#2", "#3" and so on.
    """

    @accelerated  # As `jit` does, it would sort a plain dict.
    def run(**options: Any) -> tuple[jax.Array, dict[Any, Any]]:
        logits, written = apply(model, variables, images, mutable="intermediates", **options)
        return jnp.asarray(logits), OrderedDict(flatten_dict(written.get("intermediates", {})))

    logits, sown = run()
    if not sown:
        _, sown = run(capture_intermediates=_is_linear)
    outputs: OrderedDict[str, jax.Array] = OrderedDict()
    for path, calls in sown.items():
        name = "/".join(part for part in path if part != "__call__").removesuffix("_act")
        for number, output in enumerate(calls):
            outputs[f"{name}#{number + 1}" if number else name] = output
    outputs["logits"] = logits
    return outputs


def feature_distribution(
    model: Model,
    variables: Variables,
    images: jax.Array,
    *,
    bins: int = 100,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
) -> Distribution:
    """Computes the histogram of all the values that a model's first layer puts out.

    The first layer is the first of `layer_outputs`. In this package's models, that is the output
    of the first activation.

    Args:
        model: A Linen or NNX model, as for `classifier`.
        variables: The model's variables.
        images: An array of shape [images, height, width, channels]. It is run in small batches.
        bins: The number of bins, which are of equal width.
        limits: The two outer edges, by default the lowest and the highest value. An upper edge
            that is not above the lower one is replaced by the lower one plus 1.

    Returns:
        An object with the bins' `edges`, [bins + 1], the `shares` of the values in them, [bins],
        and the `lowest` and the `highest` value. Values beyond the edges count in the outer bins.
    """
    count = count_rows("images", images)
    bins = check_whole("bins", bins)
    if limits is None:
        span = feature_distribution(model, variables, images, bins=1, limits=(0, 1))
        limits = span.lowest, span.highest
    low, high = jnp.float32(limits[0]), jnp.float32(limits[1])
    high = jnp.where(high > low, high, low + 1)
    batch_size = min(count, IMAGES_AT_ONCE)

    def one_batch(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        positions, real = batch_positions(number, batch_size, count)
        outputs = layer_outputs(model, variables, take_rows(images, positions))
        values = jnp.float32(next(iter(outputs.values()))).reshape(batch_size, -1)
        places = jnp.clip((values - low) / (high - low) * bins, 0, bins - 1).astype(jnp.int32)
        counts = jnp.bincount(jnp.where(real[:, None], places, bins).ravel(), length=bins + 1)
        return counts[:bins] / values.shape[1], values.min(), values.max()

    batches = math.ceil(count / batch_size)
    shares, lowest, highest = jax.lax.map(one_batch, jnp.arange(batches))
    edges = jnp.linspace(low, high, bins + 1)
    return Distribution(
        edges=edges, shares=shares.sum(0) / count, lowest=lowest.min(), highest=highest.max()
    )


def _is_linear(module: nn.Module, method: str) -> bool:
    if isinstance(module, Trace):
        return method == "__call__" and module.is_linear
    return method == "__call__" and isinstance(module, nn.Conv | nn.Dense)
