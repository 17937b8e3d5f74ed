"""The options that a compiled round takes as arguments, and those that it is compiled for."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fedjax_act.config.config import Config, options_with
from fedjax_act.config.options import Role, Values
from fedjax_act.config.parts.clients import seen_and_unseen
from fedjax_act.config.parts.uploads import NONE, attacker_count
from fedjax_act.federated.transforms.attacks import draw_attackers

# By the options' names. The rule's traced arguments are a dict under "algorithm_args", and
# who attacks is under "attacker_ids". With unseen clients, there are "seen_ids" and "unseen_ids".
# A run adds its "scaling", a private one its "secret", and one with LoRA its "frozen" weights.
# One with a schedule adds the "client_sizes", and any "speeds" and "availability".
Hyperparameters: TypeAlias = dict[str, Any]

TRACED_OPTIONS = options_with(Role.TRACED)
# Where one of these is 0 or None, the round lacks what it controls, and so compiles apart.
_ABSENT_AT_ZERO = ("momentum", "clip_norm", "failure_rate")
_ABSENT_AT_NONE = (
    *("dp_noise", "dp_clip", "attack_scale", "robust_radius"),
    *("fine_tune_lr", "deadline"),
)
_NOT_COMPILED = options_with(Role.TRACED, Role.HOST, Role.RECORDING)
PRESENT = 0.5  # stands for any value but 0


def hyperparameters_of(config: Config) -> Hyperparameters:
    values: Hyperparameters = {}
    for name in TRACED_OPTIONS:
        value = getattr(config, name)
        if value or name not in (*_ABSENT_AT_ZERO, *_ABSENT_AT_NONE):
            values[name] = np.float32(value or 0)
    arguments = _traced_arguments(config)
    values["algorithm_args"] = {name: np.float32(value) for name, value in arguments.items()}
    if config.attack != NONE:
        attackers = draw_attackers(config.seed, config.seen_clients, attacker_count(config))
        values["attacker_ids"] = attackers
    if config.unseen_clients:
        values["seen_ids"], values["unseen_ids"] = seen_and_unseen(config)
        if config.attack != NONE:
            values["attacker_ids"] = values["seen_ids"][values["attacker_ids"]]
    return values


def option_values(config: Config, hyperparameters: Hyperparameters) -> Values:
    """Returns every option by name, with the traced ones in place of the config's own."""
    arguments = {**config.algorithm_args, **hyperparameters["algorithm_args"]}
    return vars(config) | hyperparameters | {"algorithm_args": arguments}


def structure_of(config: Config) -> Config:
    """Returns a config that is equal for runs that can share one compilation."""
    blank = {name: getattr(Config, name) for name in _NOT_COMPILED}
    blank |= {name: PRESENT if getattr(config, name) else 0 for name in _ABSENT_AT_ZERO}
    blank |= {name: PRESENT for name in _ABSENT_AT_NONE if getattr(config, name)}
    if config.schedule_spans_run:
        del blank["rounds"]
    if config.has_frozen_base:  # Runs side by side share it.
        del blank["init"]
    traced = _traced_arguments(config)
    arguments = {name: v for name, v in config.algorithm_args.items() if name not in traced}
    return replace(config, algorithm_args=arguments, **blank)


def _traced_arguments(config: Config) -> dict[str, Any]:
    """Returns the floats of a built-in rule. Those of a user's are not traced: it may branch."""
    return {name: v for name, v in config.algorithm_args.items() if name in config.method.traced}
