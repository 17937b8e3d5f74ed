"""The weights that a run starts from, and those of them that LoRA keeps frozen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from fedjax_act.config.assembly import network_of
from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.parts.lora import divide
from fedjax_act.config.trials import model_cost, network_alone, whole_shapes
from fedjax_act.config.user_code import UserCode, blamed_on
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.adapter import initialize
from fedjax_act.nn.kernels.arithmetic import with_compiled_arithmetic
from fedjax_act.storage.fitting import fit_weights
from fedjax_act.storage.weights import read_weights
from fedjax_act.trees import PyTree


class Start(NamedTuple):
    """What `--init` gives: the weights, their checksum, and anything to tell the user of them."""

    weights: PyTree = None
    checksums: Mapping[str, str] = {}
    note: str | None = None


def read_start(config: Config, form: Form, class_names: tuple[str, ...], code: UserCode) -> Start:
    source = config.init
    if source is None:
        return Start()
    network, shapes = network_of(config, form, code), whole_shapes(config, form, code)
    head = model_cost(config, form, code).head
    with blamed_on("--init", source):
        weights = read_weights(source, code)
        variables, note = fit_weights(weights, network, shapes, form, head, class_names)
    news = None if note is None else f"--init {source}: {note}"
    return Start(variables, {"init": weights.checksum}, news)


def whole_model(network: nn.Module, key: jax.Array, form: Form, weights: PyTree) -> Variables:
    """Returns the network's variables: the `weights` of a `Start`, and new ones for the rest."""
    sample = jnp.zeros((1, *form.shape), form.sample_type)
    # JAX's own random bits are the same, but each layer's would be a loop to compile.
    variables = with_compiled_arithmetic(lambda: initialize(network, key, sample))
    return unflatten_dict(flatten_dict(variables) | flatten_dict(weights)) if weights else variables


def frozen_weights(config: Config, form: Form, code: UserCode) -> PyTree:
    """Returns the parameters that LoRA freezes. All of a command's runs share these arrays."""
    if not config.has_frozen_base:
        return {}
    return code.remembered(_frozen, replace(network_alone(config), init=config.init, lora=0), form)


def _frozen(config: Config, form: Form, code: UserCode) -> PyTree:
    key = jax.random.key(0)  # Without --init, they are the same under every seed too.
    variables = read_start(config, form, (), code).weights
    if variables is None:
        variables = jax.jit(lambda: whole_model(network_of(config, form, code), key, form, None))()
    else:  # Its head may be missing, and is not frozen.
        shapes = flatten_dict(whole_shapes(config, form, code))
        variables = unflatten_dict(shapes | flatten_dict(variables))
    frozen, _ = divide(config, key, variables, model_cost(config, form, code).head)
    return jax.device_put(frozen)
