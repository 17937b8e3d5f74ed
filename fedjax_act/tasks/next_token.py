"""Next-token prediction: a classification at each position of a text that is not padding."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.data.strata import TOKENS
from fedjax_act.data.tokenizer import PADDING
from fedjax_act.federated.loss import cross_entropy
from fedjax_act.tasks.classification import commonest_class, is_among_top
from fedjax_act.tasks.task import Chance, Metric, Task, weighted_mean


class NextToken(Task):
    """The task of predicting each token of a text from those before it.

    The outputs are logits, [batch, tokens, vocabulary], and the labels are [batch, tokens], with
    -1 for padding. Its loss is the cross-entropy. Its metrics are "accuracy", which is its score,
    and "perplexity". Each real token counts once in all three, however the texts are batched.
    """

    labels = TOKENS
    score = "accuracy"

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each sample's mean cross-entropy over its real tokens."""
        return _over_tokens(cross_entropy, outputs, labels)

    def weights(self, labels: jax.Array) -> jax.Array:
        """Returns each sample's number of real tokens."""
        return _count(labels)

    def metrics(self) -> dict[str, Metric]:
        """Returns the accuracy and the perplexity."""
        accuracy = partial(_over_tokens, partial(is_among_top, 1))
        entropy = partial(_over_tokens, cross_entropy)
        return {
            "accuracy": weighted_mean(accuracy, _count, percent=True, chance=_commonest_token),
            "perplexity": weighted_mean(
                entropy, _count, jnp.exp, higher_is_better=False, chance=_by_frequency
            ),
        }


def _count(labels: jax.Array) -> jax.Array:
    return (labels != PADDING).sum(axis=1)


def _over_tokens(
    measure: Callable[[jax.Array, jax.Array], jax.Array], logits: jax.Array, labels: jax.Array
) -> jax.Array:
    """Returns each sample's mean of what `measure` gives for a real token."""
    values = measure(jax.lax.collapse(logits, 0, 2), jnp.maximum(labels, 0).ravel())
    sums = values.reshape(labels.shape).sum(axis=1, where=labels != PADDING)
    return sums / jnp.maximum(_count(labels), 1)


def _commonest_token(labels: np.ndarray) -> Chance:
    return commonest_class(labels[labels != PADDING])


def _by_frequency(labels: np.ndarray) -> Chance:
    """Returns the perplexity of a model that knows how common each token is, and nothing else."""
    counts = np.unique_counts(labels[labels != PADDING]).counts
    shares = counts / counts.sum()
    perplexity = float(np.exp(-(shares * np.log(shares)).sum()))
    return Chance(perplexity, limit=perplexity)
