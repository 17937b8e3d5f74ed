"""The adapter from a task and a Flax model to the loss that the round trains on."""

import operator
import warnings

import jax
import jax.numpy as jnp

from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Loss, LossOutput, Variables, masked_mean
from fedjax_act.nn.adapter import Model
from fedjax_act.nn.features import apply_with_features
from fedjax_act.nn.moments import widened
from fedjax_act.tasks.task import Task
from fedjax_act.trees import PyTree


def task_loss(task: Task, model: Model) -> Loss:
    """Makes a loss for `fedavg` or `federate` from a task and a Linen or NNX model.

    Args:
        task: Turns the model's outputs into each sample's loss.
        model: Returns one array, [samples, outputs]. It gets uint8 images scaled to [0, 1], a key
            for each random stream, the training mode as an argument or a field with a usual
            name, such as `train` or `deterministic`, and `mask` if its `__call__` names that.

    Returns:
        `loss(variables, key, batch, mask)` for batches of samples "x" and labels "y". It gives a
        `LossOutput`, with the model's features, new statistics and PN residuals. It warns if the
        model has batch statistics and moves none.
    """

    def loss(variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array) -> LossOutput:
        output = training_output(task, model, variables, key, batch, mask)
        before = jax.tree.leaves(variables.get("batch_stats"))
        after = jax.tree.leaves(output.statistics.get("batch_stats"))
        if before and all(map(operator.is_, before, after)):
            warnings.warn(
                "The model's batch statistics do not move in training. Unless they are meant to "
                "be frozen, give its __call__ an argument `train`.",
                stacklevel=1,
            )
        return output

    return loss


def training_output(
    task: Task, model: Model, variables: Variables, key: jax.Array, batch: PyTree, mask: jax.Array
) -> LossOutput:
    """Runs the model on a batch in training mode, and returns the task's mean loss."""
    # Flax derives any other stream from "params".
    rngs = {
        "dropout": key,
        "noise": jax.random.fold_in(key, 0),
        "params": jax.random.fold_in(key, 1),
    }
    mutable = ["residuals", *(variables.keys() - {"params", "multipliers"})]
    (outputs, written), features = apply_with_features(
        model, variables, batch["x"], train=True, mask=mask, rngs=rngs, mutable=mutable
    )
    statistics = dict(written)
    residuals = statistics.pop("residuals", None)
    if not isinstance(outputs, jax.Array):
        raise InputError(f"model must return one array of logits, not a {type(outputs).__name__}.")
    weights = task.weights(batch["y"])
    return LossOutput(
        loss=mean_loss(task, outputs, batch["y"], mask),
        statistics=statistics,
        residuals=residuals,
        logits=outputs,
        features=features,
        weight=None if weights is None else jnp.sum(weights, where=mask),
    )


def mean_loss(task: Task, outputs: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the task's mean loss over the samples that `mask` marks."""
    losses = task.loss(widened(outputs), labels)
    if jnp.shape(losses) != mask.shape:
        raise InputError(
            f"the task's loss must return one number for each sample, of shape {mask.shape}, and "
            f"not {jnp.shape(losses)}."
        )
    weights = task.weights(labels)
    if weights is None:
        return masked_mean(losses, mask)
    total = jnp.sum(weights, where=mask)
    return (weights * losses).sum(where=mask) / jnp.where(total > 0, total, 1)
