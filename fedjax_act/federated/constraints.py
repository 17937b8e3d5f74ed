"""Equality constraints by an augmented Lagrangian: `params` descend and `multipliers` ascend."""

from dataclasses import dataclass, field

import jax
import optax
from jax.typing import ArrayLike

from fedjax_act.trees import PyTree


def decayed_ascent(rate: float = 0.01, decay: float = 1.0) -> optax.GradientTransformation:
    """`multiplier += rate * (residual - decay * multiplier)`, as in PN's supplement."""
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate))


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """With residuals h, clients descend on `loss + sum(weight * multiplier * h + rho / 2 * h^2)`.

    `optimizer` moves the multipliers, and starts afresh in each round. It gets -h as its gradient,
    without `weight`. The supplement's literal objective, which diverges, is weight 1 and rho 0.
    """

    weight: ArrayLike = 0.01
    rho: ArrayLike = 0.01
    optimizer: optax.GradientTransformation = field(default_factory=decayed_ascent)


def slopes(constraints: Constraints, multipliers: PyTree, residuals: PyTree) -> PyTree:
    """The objective's derivative by each residual."""
    return jax.tree.map(
        lambda multiplier, h: constraints.weight * multiplier + constraints.rho * h,
        multipliers,
        jax.lax.stop_gradient(residuals),
    )


def ascend(
    constraints: Constraints, multipliers: PyTree, residuals: PyTree, state: optax.OptState
) -> tuple[PyTree, optax.OptState]:
    gradient = optax.tree.scale(-1, residuals)
    updates, state = constraints.optimizer.update(gradient, state, multipliers)
    return optax.apply_updates(multipliers, updates), state
