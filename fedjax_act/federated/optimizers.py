"""Checking and calling the clients' optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fedjax_act.errors import InputError
from fedjax_act.trees import PyTree

_GATHERS = (
    "optax.MultiSteps would lose the gradients that it has gathered when a client's round ends, "
    "and a client with few steps would never learn. Use the optimiser inside it, with a batch "
    "size that many times as large, and today's as the micro-batch size."
)


def check_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        raise InputError(_GATHERS)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"it gives a {type(optimizer).__name__}, not an optax optimiser.")
    return optimizer


def check_starts_afresh(optimizer: optax.GradientTransformation, params: PyTree) -> None:
    """Refuses an optimiser whose state holds gradients that it has yet to apply."""

    def gathers(node: Any) -> bool:
        return isinstance(node, optax.MultiStepsState)

    if any(map(gathers, jax.tree.leaves(jax.eval_shape(optimizer.init, params), gathers))):
        raise InputError(_GATHERS)


def take_step(
    optimizer: optax.GradientTransformation,
    gradient: PyTree,
    state: optax.OptState,
    params: PyTree,
    loss: jax.Array,
    loss_at: Callable[[PyTree], jax.Array],
) -> tuple[PyTree, optax.OptState]:
    """Returns the step and the next state. Polyak's step and line searches need the loss too."""
    update = optax.with_extra_args_support(optimizer).update
    return update(gradient, state, params, value=loss, grad=gradient, value_fn=loss_at)
