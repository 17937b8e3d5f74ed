"""The adapter from a Flax classifier to the core: its loss and its evaluation.

Batches are dicts of images "x" and labels "y". The model gets uint8 images scaled to [0, 1], and
`train` and `mask` where its `__call__` names them. Its convolutions take the tuned path.
"""

import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import mean_over_batches
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.loss import Loss, LossOutput, Variables
from fedjax_act.nn.adapter import Model, apply
from fedjax_act.nn.moments import widened
from fedjax_act.trees import PyTree, count_rows

_TOP = {"accuracy": 1, "top2_accuracy": 2, "top3_accuracy": 3}


def classifier(model: Model) -> Loss:
    """Makes a loss for `fedavg` or `federate` from a Linen or NNX classifier: its cross-entropy.

    Args:
        model: Returns logits, [images, classes]. It gets uint8 images scaled to [0, 1], a key
            for each random stream, the training mode as an argument or a field with a usual
            name, such as `train` or `deterministic`, and `mask` if its `__call__` names that.

    Returns:
        `loss(variables, key, batch, mask)` for batches of images "x" and labels "y". It gives a
        `LossOutput`, with the model's new statistics and its PN residuals. It warns if the model
        has batch statistics and moves none.
    """

    def loss(variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array) -> LossOutput:
        output = training_output(model, variables, key, batch, mask)
        before, after = (
            jax.tree.leaves(each.get("batch_stats")) for each in (variables, output.statistics)
        )
        if before and all(map(operator.is_, before, after)):
            warnings.warn(
                "The model's batch statistics do not move in training. Unless they are meant to "
                "be frozen, give its __call__ an argument `train`.",
                stacklevel=1,
            )
        return output

    return loss


def training_output(
    model: Model, variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array
) -> LossOutput:
    # Flax derives any other stream from "params".
    rngs = {"dropout": key} | {
        name: jax.random.fold_in(key, number) for number, name in enumerate(("noise", "params"))
    }
    mutable = ["residuals", *(variables.keys() - {"params", "multipliers"})]
    logits, written = apply(
        model, variables, batch["x"], train=True, mask=mask, rngs=rngs, mutable=mutable
    )
    statistics = dict(written)
    residuals = statistics.pop("residuals", None)
    if not isinstance(logits, jax.Array):
        raise InputError(f"model must return one array of logits, not a {type(logits).__name__}.")
    mean = mean_cross_entropy(logits, batch["y"], mask)
    return LossOutput(loss=mean, statistics=statistics, residuals=residuals, logits=logits)


def evaluate(
    model: Model, variables: Variables, data: PyTree, *, batch_size: int = 100
) -> dict[str, jax.Array]:
    """Scores a classifier on all of `data`, in evaluation mode.

    Args:
        model: As for `classifier`.
        variables: The model's, such as `state.variables`.
        data: Images "x" and labels "y".
        batch_size: Images at a time. It changes the result only by rounding.

    Returns:
        The mean "loss", "accuracy", "top2_accuracy" and "top3_accuracy". Accuracies are 0 to 1.
    """
    return _over_all(partial(batch_scores, model, variables), data, batch_size)


def evaluate_by_class(
    model: Model, variables: Variables, data: PyTree, *, batch_size: int
) -> tuple[dict[str, jax.Array], jax.Array]:
    """`evaluate`'s scores, and in the same pass each class's accuracy: NaN if it has no image."""

    def batch_means(batch: PyTree, mask: jax.Array) -> PyTree:
        logits = apply(model, variables, batch["x"], mask=mask)
        shares = jax.nn.one_hot(batch["y"], logits.shape[-1]).T * (mask / mask.sum())[None]
        right = _places(logits, batch["y"]) == 0
        return _scores(logits, batch["y"], mask), shares.sum(1, where=right[None]), shares.sum(1)

    scores, right, present = _over_all(batch_means, data, batch_size)
    return scores, right / present


def batch_scores(
    model: Model, variables: Variables, batch: PyTree, mask: jax.Array
) -> dict[str, jax.Array]:
    return _scores(apply(model, variables, batch["x"], mask=mask), batch["y"], mask)


def residuals(model: Model, variables: Variables, data: PyTree, *, batch_size: int = 100) -> PyTree:
    """Measures how far each channel of each PN layer is from its constraints, over all of `data`.

    The arguments are `evaluate`'s.

    Returns:
        For each PN layer, by its name, a "mean" and a "square" of shape [channels]. Both are 0
        where the layer's output is normalised. A model without PN gives an empty dict.
    """

    def batch_means(batch: PyTree, mask: jax.Array) -> PyTree:
        _, written = apply(model, variables, batch["x"], mask=mask, mutable="residuals")
        return written.get("residuals", {})

    return _over_all(batch_means, data, batch_size)


def _over_all(
    batch_means: Callable[[PyTree, jax.Array], PyTree], data: PyTree, batch_size: int
) -> PyTree:
    size = count_rows("data", data)
    batch_size = min(check_whole("batch_size", batch_size), size)
    return mean_over_batches(batch_means, data, size, batch_size, size)


def _scores(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    places = _places(logits, labels)
    means = {name: _mean(places < top, mask) for name, top in _TOP.items()}
    return {"loss": mean_cross_entropy(logits, labels, mask), **means}


def _places(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Of the true classes, from 0. Ties go to the lower class, as in argmax.

    A NaN has no place, and neither has a label that is none of the model's classes.
    """
    is_label = jnp.argsort(-logits) == labels[:, None]
    placed = is_label.any(-1) & ~jnp.isnan(logits).any(-1)
    return jnp.where(placed, jnp.argmax(is_label, axis=-1), jnp.inf)


def _mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    return values.sum(where=mask) / jnp.maximum(mask.sum(), 1)


def mean_cross_entropy(logits: Any, labels: jax.Array, mask: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(widened(logits), labels)
    return _mean(jnp.asarray(losses), mask)
