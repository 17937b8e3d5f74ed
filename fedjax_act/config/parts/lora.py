"""LoRA: which layers get adapters, while the rest of the model is frozen."""

from dataclasses import dataclass

import flax.linen as nn
import jax

from fedjax_act.config import checks
from fedjax_act.config.options import AllOptions, option
from fedjax_act.config.user_code import blamed_on
from fedjax_act.errors import InputError
from fedjax_act.federated.adapters import add_adapters
from fedjax_act.federated.loss import Variables
from fedjax_act.nn.lora import LoRA
from fedjax_act.trees import PyTree


@dataclass(frozen=True, kw_only=True)
class LoRAOptions:
    HEADING = "LoRA"

    lora: int | None = option(
        None,
        checks.whole(0),
        "Freeze the model, and train its head and adapters of this rank. 0: the head alone.",
    )
    lora_alpha: float | None = option(
        None,
        checks.positive,
        "The adapters are scaled by this over their rank. Left out: twice the rank.",
        acts=lambda config: config.lora,
    )
    lora_layers: tuple[str, ...] = option(
        (),
        checks.patterns,
        "The dense layers to adapt, as for --freeze. Left out: query and value, or else all.",
        acts=lambda config: config.lora,
    )

    @property
    def has_frozen_base(self) -> bool:
        return self.lora is not None


def divide(
    config: AllOptions, key: jax.Array, variables: Variables, head: tuple[str, ...]
) -> tuple[PyTree, Variables]:
    """Returns the whole model's frozen parameters, and the variables that a run's state holds."""
    if not config.has_frozen_base:
        return {}, variables
    with blamed_on("--lora", str(config.lora)):
        if not head:
            raise InputError("no Dense, Linear or Conv layer gives the model's outputs.")
        return add_adapters(
            key,
            variables,
            config.lora,
            layers=config.lora_layers,
            whole=["/".join(head)],
            residual=config.method.keeps_residual,
        )


def on_frozen(config: LoRAOptions, network: nn.Module, frozen: PyTree) -> nn.Module:
    """Returns the network that takes the variables of a run's state."""
    if not config.has_frozen_base:
        return network
    if config.lora and config.lora_alpha:
        return LoRA(network, frozen, config.lora_alpha / config.lora)
    return LoRA(network, frozen)
