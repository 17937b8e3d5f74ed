"""The options that a compiled round takes as arguments, and those that it is compiled for."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fedjax_act.config.options import Config, Role, options_with
from fedjax_act.config.stages import NONE, attacker_count
from fedjax_act.federated.transforms.attacks import draw_attackers

# By the options' names. The rule's traced arguments are a dict under "algorithm_args", and
# who attacks is under "attacker_ids". A private run adds its "secret".
Hyperparameters: TypeAlias = dict[str, Any]

TRACED_OPTIONS = options_with(Role.TRACED)
_ABSENT_AT_ZERO = ("momentum", "clip_norm")  # from the optimiser, which then compiles apart
_ABSENT_AT_NONE = ("dp_noise", "dp_clip", "attack_scale", "robust_radius")
_NOT_COMPILED = options_with(Role.TRACED, Role.HOST, Role.RECORDING)


def hyperparameters_of(config: Config) -> Hyperparameters:
    present = [
        n
        for n in TRACED_OPTIONS
        if getattr(config, n) or n not in (*_ABSENT_AT_ZERO, *_ABSENT_AT_NONE)
    ]
    values = {name: np.float32(getattr(config, name) or 0) for name in present}
    arguments = {name: np.float32(value) for name, value in _traced_arguments(config).items()}
    attackers = {}
    if config.attack != NONE:
        attackers["attacker_ids"] = draw_attackers(
            config.seed, config.clients, attacker_count(config)
        )
    return {**values, **attackers, "algorithm_args": arguments}


def option_values(config: Config, hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Every option by name, with the traced ones in place of the config's own."""
    arguments = {**config.algorithm_args, **hyperparameters["algorithm_args"]}
    return vars(config) | hyperparameters | {"algorithm_args": arguments}


def structure_of(config: Config) -> Config:
    """A config that is equal for runs that can share one compilation."""
    blank = {name: getattr(Config, name) for name in _NOT_COMPILED}
    blank |= {name: 0.5 * bool(getattr(config, name)) for name in _ABSENT_AT_ZERO}
    blank |= {name: 0.5 for name in _ABSENT_AT_NONE if getattr(config, name)}
    if config.schedule_spans_run:
        del blank["rounds"]
    traced = _traced_arguments(config)
    arguments = {name: v for name, v in config.algorithm_args.items() if name not in traced}
    return replace(config, algorithm_args=arguments, **blank)


def _traced_arguments(config: Config) -> dict[str, Any]:
    """A user's rule gets plain numbers, since it may branch on them."""
    return {name: v for name, v in config.algorithm_args.items() if name in config.method.traced}
