"""Rebuilding the model that takes a stored run's variables."""

from collections.abc import Mapping
from typing import Any

from fedjax_act.config.assembly import network_of
from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.parts.data import Scaling
from fedjax_act.config.parts.lora import on_frozen
from fedjax_act.config.user_code import UserCode
from fedjax_act.errors import InputError
from fedjax_act.nn.inputs import Standardized
from fedjax_act.training.first_weights import frozen_weights, read_start


def stored_model(
    config: Config,
    form: Form,
    sample: dict[str, Any],
    checksums: Mapping[str, list[str]],
    code: UserCode,
) -> Standardized:
    """`sample` is the run's recorded "input". Under LoRA, this reads --init's weights again."""
    frozen_then = checksums.get("init", [])[-1:] if config.has_frozen_base else []
    if frozen_then and frozen_then != [read_start(config, form, (), code).checksums.get("init")]:
        raise InputError(
            f"{config.init} has changed since the run froze its weights, which the run does not "
            "keep. Put back the weights that it had then."
        )
    network = on_frozen(config, network_of(config, form, code), frozen_weights(config, form, code))
    return Standardized(network, *(tuple(sample.get(name, ())) for name in Scaling._fields))
