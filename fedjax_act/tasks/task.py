"""A task says how a model's outputs become a loss, and which metrics judge the model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.data.strata import CLASSES, LabelKind
from fedjax_act.errors import InputError
from fedjax_act.tasks.groups import Groups
from fedjax_act.trees import PyTree

LOSS = "loss"  # the name of the metric that every task has
_TAKEN_NAMES = (LOSS, "round")  # A summary has "picked_round" beside each "picked_NAME".


class Chance(NamedTuple):
    """What a metric gives to a model that has learnt nothing from the samples."""

    expected: float
    limit: float  # the best value that luck alone explains


def _itself(mean: PyTree) -> jax.Array:
    return mean


@dataclass(frozen=True)
class Metric:
    """A metric is one number that judges a model on a set of samples.

    It is computed from sums over the samples. So batches, classes and clients add up exactly,
    also for a metric that is no mean, such as a root mean square or a precision. A test holds the
    rows of all its samples in memory, so keep a row small.

    Attributes:
        measure: `measure(outputs, labels)` returns what each sample of a batch adds to the sums:
            an array with one row for each sample, or a pytree of such arrays.
        finish: Gets the mean of those rows over all samples, and returns the metric. By default
            the mean itself is the metric.
        higher_is_better: Says whether a higher value means a better model.
        percent: Says whether the value is a share, which messages and reports show in per cent.
        chance: Gets the test labels, and returns the value that guessing reaches and the best
            value that luck explains. If the run's score does no better, a run ended at chance.

    Example:
        >>> squares = lambda outputs, labels: (outputs[:, 0] - labels) ** 2
        >>> rmse = fa.Metric(squares, finish=jnp.sqrt, higher_is_better=False)
    """

    measure: Callable[[jax.Array, jax.Array], PyTree]
    finish: Callable[[PyTree], jax.Array] = _itself
    higher_is_better: bool = True
    percent: bool = False
    chance: Callable[[np.ndarray], tuple[float, float]] | None = None

    @property
    def is_plain_mean(self) -> bool:
        """Whether the metric is the mean of one number for each sample."""
        return self.finish is _itself


@dataclass(frozen=True, kw_only=True)
class WholeSetMetric(Metric):
    """A metric that needs every sample's row, and not only their mean, as a ranking does.

    Attributes:
        combine: Gets the rows of `measure`, the labels and the samples' groups, all in NumPy, and
            returns the metric of each group.
    """

    combine: Callable[[np.ndarray, np.ndarray, Groups], np.ndarray]

    @property
    def is_plain_mean(self) -> bool:
        return False


class Task:
    """A task is what a run learns. A subclass defines `loss`, and usually `metrics` and `score`.

    `loss` and the metrics are traced by JAX, so they are pure. They get a whole batch, padding
    included, and return a row for each sample. The padding is left out afterwards.

    Attributes:
        score: The name of the metric that judges a run, unless `--score` names another.
        labels: What a run reads the data's labels as: "classes", "numbers" or the next "tokens".
    """

    score: str = LOSS
    labels: LabelKind = CLASSES

    def outputs(self, classes: int) -> int:
        """Returns how many numbers the model gives for a sample, on data with so many classes."""
        return classes

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each sample's loss, [batch], from `outputs`, [batch, outputs], and `labels`."""
        raise InputError(f"{type(self).__name__} must define loss(self, outputs, labels).")

    def weights(self, labels: jax.Array) -> jax.Array | None:
        """Returns each sample's weight in the mean loss, [batch], or None if all weigh the same."""
        return None

    def metrics(self) -> Mapping[str, Metric]:
        """Returns the task's metrics by name. The mean loss is added to them, as "loss"."""
        return {}


def weighted_mean(
    measure: Callable[[jax.Array, jax.Array], jax.Array],
    weights: Callable[[jax.Array], Any],
    finish: Callable[[jax.Array], jax.Array] = _itself,
    **traits: Any,
) -> Metric:
    """Returns the metric that `finish` makes of the mean of `measure`, by the labels' `weights`."""

    def terms(outputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = weights(labels)
        own = jnp.ones(len(labels)) if own is None else jnp.asarray(own, jnp.float32)
        return own * measure(outputs, labels), own

    return Metric(terms, lambda means: finish(means[0] / means[1]), **traits)


def chance_of(metric: Metric, labels: np.ndarray) -> Chance | None:
    """Returns what guessing gives on these labels, or None if the metric does not say."""
    if metric.chance is None:
        return None
    given = metric.chance(labels)
    if np.shape(given) != (2,):
        raise InputError(f"a metric's chance must return two numbers, not {given!r}.")
    return Chance(*map(float, given))


def metrics_of(task: Task) -> dict[str, Metric]:
    """Returns the task's mean loss and its own metrics, by name."""
    own = task.metrics()
    if not isinstance(own, Mapping):
        raise InputError(f"metrics() must return a dict of fedjax_act.Metric, not {own!r}.")
    for name, metric in own.items():
        if name in _TAKEN_NAMES or not re.fullmatch(r"[a-z][a-z0-9_]*", str(name)):
            raise InputError(
                f"a metric cannot be called {name!r}. Use small letters, digits and underscores, "
                f"and another name than {' or '.join(_TAKEN_NAMES)}."
            )
        if not isinstance(metric, Metric):
            raise InputError(f"the metric {name!r} must be a fedjax_act.Metric, not {metric!r}.")
    if type(task).weights is Task.weights:
        return {LOSS: Metric(task.loss, higher_is_better=False), **own}
    return {LOSS: weighted_mean(task.loss, task.weights, higher_is_better=False), **own}
