"""What the core asks of a loss function, and its gradient on one batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from fedjax_act.data.batching import batch_positions, count_batches
from fedjax_act.errors import InputError
from fedjax_act.trees import PyTree, take_rows

Variables: TypeAlias = dict[str, PyTree]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LossOutput:
    """What a loss function returns when a number is not enough."""

    loss: jax.Array  # the mean over the batch's real samples
    statistics: Variables = field(default_factory=dict)  # new values of collections, by name


# loss(variables, key, batch, mask); the mask is True for real samples, which come first.
Loss: TypeAlias = Callable[[Variables, jax.Array, PyTree, jax.Array], jax.Array | LossOutput]


def loss_and_gradient(
    loss: Loss,
    variables: Variables,
    key: jax.Array,
    batch: PyTree,
    mask: jax.Array,
    micro_batch_size: int | None,
) -> tuple[LossOutput, PyTree]:
    """The loss of a batch and its gradient for `params`, in micro-batches if asked."""

    def differentiate(batch: PyTree, mask: jax.Array) -> tuple[LossOutput, PyTree]:
        def objective(params: PyTree) -> tuple[jax.Array, LossOutput]:
            output = _as_output(loss({**variables, "params": params}, key, batch, mask))
            return output.loss, output

        gradient, output = jax.grad(objective, has_aux=True)(variables["params"])
        return output, gradient

    if micro_batch_size is None or micro_batch_size >= len(mask):
        return differentiate(batch, mask)
    size = mask.sum()

    def accumulate(number: jax.Array, total: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        positions, real = batch_positions(number, micro_batch_size, size)
        output, gradient = differentiate(take_rows(batch, positions), real)
        if jax.tree.leaves(output.statistics):
            raise InputError(
                f"micro_batch_size would change this loss, which updates "
                f"{', '.join(output.statistics)} from the whole batch. Leave it out."
            )
        return optax.tree.add_scale(total, real.sum() / size, (output.loss, gradient))

    zeros = (jnp.zeros(()), optax.tree.zeros_like(variables["params"]))
    mean, gradient = jax.lax.fori_loop(0, count_batches(size, micro_batch_size), accumulate, zeros)
    return LossOutput(loss=mean), gradient


def _as_output(result: object) -> LossOutput:
    if isinstance(result, LossOutput):
        return result
    if isinstance(result, jax.Array) and result.shape == ():
        return LossOutput(loss=result)
    raise InputError(
        "loss must return one number, the mean over the samples that the mask marks, or a "
        f"LossOutput. It returned the shapes {jax.tree.map(jnp.shape, result)}."
    )
