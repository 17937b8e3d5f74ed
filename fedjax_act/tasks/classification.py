"""Classification: the cross-entropy of logits, judged by accuracy."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.federated.loss import Loss, cross_entropy
from fedjax_act.nn.adapter import Model
from fedjax_act.tasks import class_means
from fedjax_act.tasks.objective import task_loss
from fedjax_act.tasks.task import Chance, Metric, Task, WholeSetMetric


class Classification(Task):
    """The task of choosing one class for each sample, from one logit for each class.

    Its loss is the cross-entropy. Its metrics are "accuracy", which is its score,
    "top2_accuracy", "top3_accuracy", "balanced_accuracy", "f1" and "auc". The last three equal
    scikit-learn's, with `average="macro"` and `multi_class="ovr"`. A subclass can add metrics or
    change the loss.
    """

    score = "accuracy"

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each sample's cross-entropy."""
        return cross_entropy(outputs, labels)

    def metrics(self) -> dict[str, Metric]:
        """Returns the accuracies, and the metrics that count each class equally."""
        return {
            "accuracy": Metric(partial(is_among_top, 1), percent=True, chance=commonest_class),
            "top2_accuracy": Metric(partial(is_among_top, 2), percent=True),
            "top3_accuracy": Metric(partial(is_among_top, 3), percent=True),
            "balanced_accuracy": WholeSetMetric(
                _predicted, combine=class_means.balanced_accuracy, percent=True, chance=_any_class
            ),
            "f1": WholeSetMetric(_predicted, combine=class_means.macro_f1, percent=True),
            "auc": WholeSetMetric(
                _logits, combine=class_means.auc, percent=True, chance=_any_order
            ),
        }


def classifier(model: Model) -> Loss:
    """Makes a loss for `fedavg` or `federate` from a Linen or NNX classifier: its cross-entropy.

    It is `task_loss(Classification(), model)`, for a model that returns logits.
    """
    return task_loss(Classification(), model)


def is_among_top(count: int, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Ties go to the lower class, as in argmax. A sample with a NaN among its logits is wrong."""
    classes, label = jnp.arange(logits.shape[-1])[None], labels[:, None]
    # The logit of each sample's own label, or NaN if the model lacks that class.
    own = jnp.take_along_axis(logits, label, axis=-1, wrap_negative_indices=False)
    ahead = (logits > own) | ((logits == own) & (classes < label))
    return (ahead.sum(-1) < count) & ~(jnp.isnan(logits) | jnp.isnan(own)).any(-1)


def _predicted(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """A sample with a NaN among its logits gets a wrong class."""
    wrong = (labels + 1) % logits.shape[-1]
    return jnp.where(jnp.isnan(logits).any(-1), wrong, logits.argmax(-1))


def _logits(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logits


def commonest_class(labels: np.ndarray) -> Chance:
    """Returns the accuracy of always guessing the commonest of the labels."""
    share = float(np.bincount(labels).max() / len(labels))
    return _within_luck(share, share * (1 - share) / len(labels))


def _any_class(labels: np.ndarray) -> Chance:
    """Returns the balanced accuracy of guessing one of the labels' classes at random."""
    counts = np.unique_counts(labels).counts
    share = 1 / len(counts)
    return _within_luck(share, share * (1 - share) * float((1 / counts).sum()) / len(counts) ** 2)


def _any_order(labels: np.ndarray) -> Chance:
    """Returns the AUC of a random order, whose variance is that of Mann and Whitney's U."""
    counts = np.unique_counts(labels).counts
    if len(counts) == 1:  # The AUC is undefined.
        return Chance(0.5, limit=-math.inf)
    variances = (len(labels) + 1) / (12 * counts * (len(labels) - counts))
    return _within_luck(0.5, float(variances.mean()) / (len(counts) - 1))


def _within_luck(expected: float, variance: float) -> Chance:
    if expected == 1:  # No model could do better, so none is blamed for it.
        return Chance(expected, limit=-math.inf)
    # Two standard errors, but no more than a small test split leaves room for.
    return Chance(expected, limit=expected + min(2 * math.sqrt(variance), (1 - expected) / 4))
