"""Regression: one number for each sample, learnt by its squared error."""

import copy
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_act.data.strata import NUMBERS
from fedjax_act.tasks.groups import Groups, ratio
from fedjax_act.tasks.task import Chance, Metric, Task, WholeSetMetric

_LUCK = 0.01  # the share of the targets' spread that a model may explain, and have learnt nothing
_ROUNDING = 1e-12  # of a variance, as a share of the mean square


class Regression(Task):
    """The task of predicting one number for each sample, from the model's one output.

    Its loss is the squared error. Its metrics are "rmse", which is its score, "mae" and "r2". In a
    run, the loss gets outputs and labels on the standard scale, so that one learning rate suits any
    unit, and the metrics get them in the target's own unit. A subclass can change the loss.
    """

    labels = NUMBERS
    score = "rmse"

    def outputs(self, classes: int) -> int:
        """Returns 1."""
        return 1

    def loss(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Returns each sample's squared error."""
        return _squared_error(outputs, labels)

    def metrics(self) -> dict[str, Metric]:
        """Returns the root mean square error, the mean absolute error and R squared."""
        return {
            "rmse": Metric(_squared_error, jnp.sqrt, higher_is_better=False, chance=_of_the_mean),
            "mae": Metric(_absolute_error, higher_is_better=False, chance=_of_the_median),
            "r2": WholeSetMetric(_squared_error, combine=_r2, chance=lambda _: Chance(0, _LUCK)),
        }


def on_standard_scale(task: Task, mean: ArrayLike, deviation: ArrayLike) -> Task:
    """Returns a task whose loss gets targets of mean 0 and deviation 1. Its metrics do not."""

    def loss(outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return task.loss((outputs - mean) / deviation, (labels - mean) / deviation)

    scaled = copy.copy(task)
    object.__setattr__(scaled, "loss", loss)  # A user's task may be a frozen dataclass.
    object.__setattr__(scaled, "metrics", task.metrics)
    return scaled


def _squared_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return (outputs[:, 0] - labels) ** 2


def _absolute_error(outputs: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.abs(outputs[:, 0] - labels)


def _r2(squared_errors: np.ndarray, labels: np.ndarray, groups: Groups) -> np.ndarray:
    """It is undefined for a group whose targets are all the same."""
    centred = labels - labels.mean(dtype=float)
    square = groups.means(centred**2)
    variance = square - groups.means(centred) ** 2
    variance = np.where(variance > _ROUNDING * square, variance, 0)
    return 1 - ratio(groups.means(squared_errors), variance)


def _of_the_mean(labels: np.ndarray) -> Chance:
    deviation = float(labels.std(dtype=float))
    return Chance(deviation, limit=deviation * math.sqrt(1 - _LUCK))


def _of_the_median(labels: np.ndarray) -> Chance:
    error = float(np.abs(labels - np.median(labels)).mean(dtype=float))
    return Chance(error, limit=error * math.sqrt(1 - _LUCK))
