"""The eight activations of the study, by name."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp

from fedjax_act.errors import check_choice

Activation: TypeAlias = Callable[[jax.Array], jax.Array]

ACTIVATIONS: dict[str, Activation] = {
    "linear": jax.nn.identity,
    "tanh": jnp.tanh,
    "hardtanh": jax.nn.hard_tanh,
    "relu": jax.nn.relu,
    "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=0.01),
    "swish": jax.nn.swish,
    "mish": jax.nn.mish,
    "gelu": partial(jax.nn.gelu, approximate=True),
}


def activation(name: str) -> Activation:
    """The activation that `--act` selects by this name."""
    return ACTIVATIONS[check_choice("the activation", name, ACTIVATIONS)]
