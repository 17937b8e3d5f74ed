"""The clients' optimisers that `--optimizer` names, and the schedules of `--lr-schedule`."""

from typing import Any

import jax.numpy as jnp
import optax

from fedjax_act.config.registry import Entry
from fedjax_act.nn.population import decay_mask


def with_weight_decay(
    optimizer: optax.GradientTransformation, weight_decay: Any
) -> optax.GradientTransformation:
    """The decay joins the gradient, as in PyTorch's SGD and Adam."""
    return optax.chain(optax.add_decayed_weights(weight_decay, decay_mask), optimizer)


def _sgd(rate: Any, weight_decay: Any, momentum: Any) -> optax.GradientTransformation:
    absent = type(momentum) is float and momentum == 0  # It then costs no copy of the weights.
    return with_weight_decay(optax.sgd(rate, None if absent else momentum), weight_decay)


def _adam(rate: Any, weight_decay: Any, b1: Any) -> optax.GradientTransformation:
    return with_weight_decay(optax.adam(rate, b1), weight_decay)


def _adamw(rate: Any, weight_decay: Any, b1: Any) -> optax.GradientTransformation:
    return optax.adamw(rate, b1, weight_decay=weight_decay, mask=decay_mask)


# Each gets the round's rate and the weight decay.
OPTIMIZERS = {
    "sgd": Entry(_sgd, momentum="momentum"),
    "adam": Entry(_adam, b1="momentum"),
    "adamw": Entry(_adamw, b1="momentum"),
}


# A preset's rate is for SGD. These blow up under it, and start from their paper's instead.
USUAL_RATES = dict.fromkeys(("adam", "adamw", "optax:adam", "optax:adamw"), 0.001)


def _step(milestones: tuple[int, ...], decay: Any) -> optax.Schedule:
    # `piecewise_constant_schedule` cannot take a traced decay.
    factors = [1.0, *(decay ** jnp.int32(count + 1) for count in range(len(milestones)))]
    return optax.join_schedules([*map(optax.constant_schedule, factors)], milestones)


def _cosine(rounds: int, warmup: int) -> optax.Schedule:
    decay = optax.cosine_decay_schedule(1.0, max(1, rounds - warmup))
    return optax.join_schedules([optax.constant_schedule(1.0), decay], [warmup])


# Each makes a function from the number of rounds done to the rate's factor.
SCHEDULES = {
    "step": Entry(_step, milestones="lr_milestones", decay="lr_decay"),
    "cosine": Entry(_cosine, rounds="rounds", warmup="warmup_rounds"),
    "constant": Entry(lambda: optax.constant_schedule(1.0)),
}


def warmup_schedule(rounds: int) -> optax.Schedule:
    """Round r of them has r / rounds of the rate, so the first is not wasted on a rate of 0."""
    if rounds < 2:
        return optax.constant_schedule(1.0)
    return optax.linear_schedule(1 / rounds, 1.0, rounds - 1)
