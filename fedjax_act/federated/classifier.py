"""The adapter from a Linen classifier to the core: its loss and its evaluation.

Batches are dicts of images "x" and labels "y". The model gets uint8 images scaled to [0, 1], and
`train` and `mask` where its `__call__` names them.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions
from fedjax_act.errors import check_whole
from fedjax_act.federated.loss import Loss, LossOutput, Variables
from fedjax_act.nn.inputs import accepted_by, as_float
from fedjax_act.trees import PyTree, count_rows, take_rows


def classifier(model: nn.Module) -> Loss:
    """The model's cross-entropy, as a loss function for `fedavg`."""

    def loss(variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array) -> LossOutput:
        logits, statistics = model.apply(
            variables,
            as_float(batch["x"]),
            rngs={"dropout": key},
            mutable=[name for name in variables if name != "params"],
            **accepted_by(model, train=True, mask=mask),
        )
        losses = _cross_entropy(logits, batch["y"])
        mean = losses.sum(where=mask) / jnp.maximum(mask.sum(), 1)
        return LossOutput(loss=mean, statistics=dict(statistics))

    return loss


def evaluate(
    model: nn.Module, variables: Variables, data: PyTree, *, batch_size: int = 100
) -> dict[str, jax.Array]:
    """The mean "loss" and "accuracy" (0 to 1) over all of `data`, whatever the batch size."""
    size = count_rows("data", data)
    batch_size = min(check_whole("batch_size", batch_size), size)

    def batch_sums(number: jax.Array) -> dict[str, jax.Array]:
        positions, mask = batch_positions(number, batch_size, size)
        batch = take_rows(data, positions)
        arguments = accepted_by(model, train=False, mask=mask)
        logits: Any = model.apply(variables, as_float(batch["x"]), **arguments)
        correct = (jnp.argmax(logits, -1) == batch["y"]) & ~jnp.isnan(logits).any(-1)
        return {
            "loss": _cross_entropy(logits, batch["y"]).sum(where=mask),
            "accuracy": correct.sum(where=mask),
        }

    sums = jax.lax.map(batch_sums, jnp.arange(math.ceil(size / batch_size)))
    return {name: values.sum() / size for name, values in sums.items()}


def _cross_entropy(logits: Any, labels: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, labels))
