"""Testing a model: the device measures each sample, and the task's metrics follow from that."""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_act.data.batching import batch_positions, holds_tokens, mean_over_batches
from fedjax_act.errors import InputError, check_whole
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.adapter import Model, apply
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.nn.kernels.shared_scan import is_worth_sharing, shared_scan
from fedjax_act.nn.moments import widened
from fedjax_act.tasks.classification import Classification
from fedjax_act.tasks.groups import Groups, bin_sums
from fedjax_act.tasks.task import Metric, Task, WholeSetMetric, metrics_of
from fedjax_act.trees import PyTree, count_rows, take_rows

Measured: TypeAlias = dict[str, PyTree]  # for each metric, a row for each sample


def evaluate(
    model: Model,
    variables: Variables,
    data: PyTree,
    *,
    batch_size: int = 100,
    task: Task | None = None,
) -> dict[str, jax.Array]:
    """Scores a model on all of `data`, in evaluation mode.

    Args:
        model: As for `task_loss`.
        variables: The model's, such as `state.tested`.
        data: Samples "x" and labels "y".
        batch_size: Samples at a time. It changes the result only by rounding.
        task: Defines the metrics. By default it is `Classification()`.

    Returns:
        The mean "loss" and each of the task's metrics, by name. The host computes AUC, F1 and
        balanced accuracy. Under `jit`, that costs nothing if you leave them unused.
    """
    task = Classification() if task is None else task
    measured = measure_all(task, model, variables, data, batch_size)
    values = {}
    for name, metric in metrics_of(task).items():
        if isinstance(metric, WholeSetMetric):
            values[name] = _combine_on_host(metric, measured[name], data["y"])
        else:
            values[name] = finish_mean(name, metric, measured[name])
    return values


def measure_all(
    task: Task, model: Model, variables: Variables, data: PyTree, batch_size: int
) -> Measured:
    """Measures every sample of `data`, a batch at a time."""
    size, batch_size = _sizes(data, batch_size)

    def of_batch(_: None, number: jax.Array) -> tuple[None, Measured]:
        positions, mask = batch_positions(number, batch_size, size)
        return None, measure_batch(task, model, variables, take_rows(data, positions), mask)

    count = -(-size // batch_size)
    if is_worth_sharing(variables, data, size):
        _, batches = shared_scan(of_batch, None, jnp.ones(count, int))
    else:
        _, batches = jax.lax.scan(of_batch, None, jnp.arange(count))
    return jax.tree.map(lambda rows: jax.lax.collapse(rows, 0, 2)[:size], batches)


def measure_batch(
    task: Task, model: Model, variables: Variables, batch: PyTree, mask: jax.Array
) -> Measured:
    """Measures every sample of a batch, its padding too."""
    forward = partial(apply, model, variables, batch["x"], mask=mask)
    # The kernels skip a text's padding.
    outputs = with_compiled_arithmetic(forward) if holds_tokens(batch["x"]) else forward()
    return measure(task, widened(outputs), batch["y"])


def measure(task: Task, outputs: jax.Array, labels: jax.Array) -> Measured:
    """Returns what `measure_batch` does, given the model's outputs."""
    measured = {name: metric.measure(outputs, labels) for name, metric in metrics_of(task).items()}
    for name, rows in measured.items():
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(rows)]
        if not shapes or any(shape[:1] != (len(labels),) for shape in shapes):
            raise InputError(
                f"{name} must give a row for each of a batch's {len(labels)} samples, and not "
                f"their mean or sum. It gave the shapes {shapes}."
            )
    return measured


def finish_mean(name: str, metric: Metric, rows: PyTree) -> jax.Array:
    """Returns a metric that follows from the mean of the samples' rows."""
    value = metric.finish(jax.tree.map(lambda leaf: leaf.sum(axis=0) / len(leaf), rows))
    if not isinstance(value, jax.Array) or value.shape != ():
        raise InputError(
            f"{name} must come to one number, and has the shape "
            f"{jax.tree.map(jnp.shape, value)}. Give its Metric a `finish` that returns one."
        )
    return value


def by_group(
    metrics: Mapping[str, Metric], measured: Measured, labels: np.ndarray, groups: Groups
) -> dict[str, np.ndarray]:
    """Returns each metric for each group, in NumPy. It is NaN for a group without samples."""
    has_samples = bin_sums(groups.ids, groups.weights, groups.count) > 0
    values = {}
    for name, metric in metrics.items():
        if isinstance(metric, WholeSetMetric):
            found = metric.combine(measured[name], labels, groups)
        elif metric.is_plain_mean:
            found = groups.means(measured[name])
        else:
            finish = jax.vmap(metric.finish)
            if groups.weights.ndim > 1:
                finish = jax.vmap(finish)
            found = finish(jax.tree.map(groups.means, measured[name]))
        values[name] = np.where(has_samples, found, np.nan)
    return values


def _combine_on_host(metric: WholeSetMetric, rows: jax.Array, labels: jax.Array) -> jax.Array:
    def combine(rows: jax.Array, labels: jax.Array) -> np.ndarray:
        value = metric.combine(np.asarray(rows), np.asarray(labels), Groups.single(len(labels)))
        return np.asarray(value[0], np.float32)

    result = jax.ShapeDtypeStruct((), jnp.float32)
    rows = jax.lax.stop_gradient(rows)
    return jax.pure_callback(combine, result, rows, labels, vmap_method="sequential")


def residuals(model: Model, variables: Variables, data: PyTree, *, batch_size: int = 100) -> PyTree:
    """Measures how far each channel of each PN layer is from its constraints, over all of `data`.

    The arguments are those of `evaluate`.

    Returns:
        For each PN layer, by its name, a "mean" and a "square" of shape [channels]. Both are 0
        where the layer's output is normalised. A model without PN gives an empty dict.
    """

    def batch_means(batch: PyTree, mask: jax.Array) -> PyTree:
        _, written = apply(model, variables, batch["x"], mask=mask, mutable="residuals")
        return written.get("residuals", {})

    size, batch_size = _sizes(data, batch_size)
    return mean_over_batches(batch_means, data, size, batch_size, most=size)


def _sizes(data: PyTree, batch_size: int) -> tuple[int, int]:
    size = count_rows("data", data)
    return size, min(check_whole("batch_size", batch_size), size)
