"""FedAdam's and FedYogi's server optimisers, from "Adaptive Federated Optimization"."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fedjax_act.trees import PyTree


def server_adam(
    rate: Any = 0.01, b1: ArrayLike = 0.9, b2: ArrayLike = 0.99, eps: ArrayLike = 1e-3
) -> optax.GradientTransformation:
    """Makes FedAdam's optimiser (Reddi et al., 2021), for `fedavg`'s `server_optimizer`.

    For the mean update d, it sets `m = b1 * m + (1 - b1) * d` and `v = b2 * v + (1 - b2) * d^2`,
    and steps by `rate * m / (sqrt(v) + eps)`. At first m is 0 and v is `eps^2`. Unlike
    `optax.adam`, it does not correct the moments' bias, so the paper's rates carry over.

    Args:
        rate: The server's learning rate, or an optax schedule.
        b1: The first moment's decay.
        b2: The second moment's decay.
        eps: The paper's tau, which limits the adaptivity.
    """
    return _adaptive(rate, b1, eps, lambda v, square: v + (1 - b2) * (square - v))


def server_yogi(
    rate: Any = 0.01, b1: ArrayLike = 0.9, b2: ArrayLike = 0.99, eps: ArrayLike = 1e-3
) -> optax.GradientTransformation:
    """Makes FedYogi's optimiser. It is `server_adam` with another second moment.

    That moves by `(1 - b2) * d^2` toward `d^2`, however far away it is.
    """
    return _adaptive(rate, b1, eps, lambda v, square: v + (1 - b2) * square * jnp.sign(square - v))


def _adaptive(
    rate: Any, b1: Any, eps: Any, next_second: Callable[[jax.Array, jax.Array], jax.Array]
) -> optax.GradientTransformation:
    def init(params: PyTree) -> PyTree:
        return {
            "first": optax.tree.zeros_like(params),
            "second": optax.tree.full_like(params, eps**2),
        }

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        first = optax.tree.update_moment(updates, state["first"], b1, 1)
        second = jax.tree.map(lambda v, g: next_second(v, g**2), state["second"], updates)
        direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + eps), first, second)
        return direction, {"first": first, "second": second}

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(rate)
    )
