"""What the core asks of a loss function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from fedjax_act.errors import InputError
from fedjax_act.nn.kernels.fusion import accelerated
from fedjax_act.nn.moments import widened
from fedjax_act.trees import PyTree

Variables: TypeAlias = dict[str, PyTree]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LossOutput:
    """What a loss function returns when one number is not enough.

    Attributes:
        loss: The mean over the batch's real samples.
        statistics: New values of collections other than "params", by name, such as
            `{"batch_stats": ...}`.
        residuals: Means that should be 0, shaped like `variables["multipliers"]`.
        logits: A classifier's, [batch, classes], for rules that read them.
        features: The input of the model's last linear layer, [batch, features], likewise.
        weight: What `loss` weighs in a round's `train_loss`, such as the batch's real tokens. By
            default it is the number of real samples.
    """

    loss: jax.Array
    statistics: Variables = field(default_factory=dict)
    residuals: PyTree = None
    logits: jax.Array | None = None
    features: jax.Array | None = None
    weight: jax.Array | None = None


# loss(variables, key, batch, mask); the mask is True for real samples, which come first.
Loss: TypeAlias = Callable[[Variables, jax.Array, PyTree, jax.Array], jax.Array | LossOutput]


def needed_features(reader: str, features: jax.Array | None) -> jax.Array:
    """Returns a model's features, or says that `reader` cannot do without them."""
    if features is None:
        raise InputError(
            f"{reader} needs the model's features, which are the input of its last Dense, Linear "
            "or Conv layer. Call that layer outside transforms such as nn.remat and nn.scan. A "
            "loss of your own returns them as LossOutput.features."
        )
    return features


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the mean over a batch's real samples, or 0 if it has none."""
    return values.sum(where=mask) / jnp.maximum(mask.sum(), 1)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each sample's cross-entropy, in float32 at least."""
    return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(widened(logits), labels))


def call_loss(
    loss: Loss, variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array
) -> LossOutput:
    result = accelerated(loss)(variables, key, batch, mask)
    if isinstance(result, jax.Array) and result.shape == ():
        result = LossOutput(loss=result)
    if not isinstance(result, LossOutput):
        raise InputError(
            "loss must return one number, the mean over the samples that the mask marks, or a "
            f"LossOutput. It returned the shapes {jax.tree.map(jnp.shape, result)}."
        )
    expected, given = (
        jax.tree.map(jnp.shape, tree) for tree in (variables.get("multipliers"), result.residuals)
    )
    if given != expected:
        raise InputError(
            f'loss must return a residual for each of variables["multipliers"], {expected}. '
            f"It returned {given}."
        )
    return result
