"""The eight activations of the study, by name."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from fedjax_act.errors import check_choice

Activation: TypeAlias = Callable[[jax.Array], jax.Array]


def exact_gelu(x: jax.Array) -> jax.Array:
    """Returns GeLU as PyTorch computes it. JAX's own form takes over twice as long on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


def _gelu(x: jax.Array) -> jax.Array:
    """Computes GELU's tanh form, with sigmoid(2u) for (1 + tanh(u)) / 2, as that rounds better."""
    far = jnp.abs(x) > 10  # There it equals ReLU, and a cube that overflows makes the slope NaN.
    near = jnp.where(far, 0, x)
    gate = jax.nn.sigmoid(math.sqrt(8 / math.pi) * near * (1 + 0.044715 * near**2))
    return jnp.where(far, jax.nn.relu(x), near * gate)


ACTIVATIONS: dict[str, Activation] = {
    "linear": jax.nn.identity,
    "tanh": jnp.tanh,
    "hardtanh": jax.nn.hard_tanh,
    "relu": jax.nn.relu,
    "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=0.01),
    "swish": jax.nn.swish,
    "mish": jax.nn.mish,
    "gelu": _gelu,
}


def activation(name: str) -> Activation:
    """Returns the activation function of this name, to pass to a model as `act`.

    Args:
        name: As for `--act`: "linear", "tanh", "hardtanh" (a clip to [-1, 1]), "relu",
            "leaky_relu" (slope 0.01), "swish", "mish" or "gelu" (the tanh form). Letter case,
            dashes and underscores do not matter.

    Raises:
        InputError: If the name is none of these.

    Example:
        >>> fa.activation("hardtanh")(jnp.array([-2.0, 0.5, 3.0])).tolist()
        [-1.0, 0.5, 1.0]
    """
    return ACTIVATIONS[check_choice("the activation", name, ACTIVATIONS)]
