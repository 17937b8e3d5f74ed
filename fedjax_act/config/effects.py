"""Which options have no effect on a run."""

from collections.abc import Iterable
from dataclasses import replace

from fedjax_act.config.optimizers import OPTIMIZERS
from fedjax_act.config.options import OPTIONS, REGISTRIES, Config, flag_of
from fedjax_act.config.stages import NONE
from fedjax_act.data.sources.registry import SOURCE_OPTIONS
from fedjax_act.nn.models.registry import MODELS
from fedjax_act.nn.models.resnet import ResNet

# A registry's entry may read these, but they act on every run.
_ALWAYS = ("rounds", "warmup_rounds")
_PN = tuple(name for name in OPTIONS if name.startswith(("pn_", "multiplier_")))
_NOISE = ("noise", "noise_mode", "noise_draw")
_FEDERATION = ("alpha", "min_client_size", "aggregation")


def options_without_effect(config: Config) -> set[str]:
    """Those that belong to an algorithm, layer or the like that this run does not have."""
    owned, used = set(), set(_ALWAYS)
    for option, registry in REGISTRIES.items():
        for name, entry in registry.items():
            (used if name == getattr(config, option) else owned).update(entry.options.values())
    is_resnet = config.model in MODELS and issubclass(MODELS[config.model].family, ResNet)
    own_scaling = config.input_mean or (config.model in MODELS and MODELS[config.model].scaling)
    acts = {
        **dict.fromkeys(_PN, config.uses_pn),
        **dict.fromkeys(_FEDERATION, not config.method.centralized),
        **dict.fromkeys(_NOISE, config.norm == "npn" and config.noise_variance),
        "noise_variance": config.norm == "npn",
        "population_lr": config.projects,
        "gn_groups": config.norm in ("gn", "gn_ws"),
        "fixbn_round": config.norm == "fixbn",
        "gelu": config.act == "gelu",
        "resnet_act": is_resnet and config.act != "relu",
        "deviations": config.standardize and config.source.released_deviations and not own_scaling,
        "local_epochs": config.local_steps is None,
        "lr_decay": config.lr_milestones,
        **dict.fromkeys(("dp_delta", "dp_noise_cohort", "dp_seed"), config.is_private),
        "public_data": config.is_private and not config.source.is_public,
        **dict.fromkeys(("input_mean", "input_deviation"), config.standardize),
        "dp_population": config.is_private and config.dp_noise_cohort,
        "drop_diverged": not config.is_private and config.robust == NONE,  # Those always drop.
        "attackers": config.attack != NONE,
        "bucket_size": config.robust != NONE,
        "error_feedback": config.compression != NONE,
        "momentum": config.optimizer in OPTIMIZERS,
        "keep_momentum": config.optimizer != "sgd" or config.momentum,
    }
    return (owned - used) | {name for name, does in acts.items() if not does}


def acting_part(config: Config) -> Config:
    """Equal for configs that differ only in options without effect."""
    return replace(config, **{n: getattr(Config, n) for n in options_without_effect(config)})


def idle_flags(asked: Config, settled: Config, given: Iterable[str], rounds_done: int) -> list[str]:
    """The flags that were given, and that the run ignores in whole or in part.

    `asked` is the config before the algorithm or the data overruled any of it.
    """
    idle = options_without_effect(settled) | (set(SOURCE_OPTIONS) - set(settled.source.options))
    out_of_reach = {
        "lr_milestones": [n for n in settled.lr_milestones if n >= settled.rounds],
        "keep_rounds": [n for n in settled.keep_rounds if not rounds_done < n <= settled.rounds],
    }
    if settled.norm == "fixbn" and (settled.fixbn_round or 0) >= settled.rounds:
        out_of_reach["fixbn_round"] = [settled.fixbn_round or 0]
    flags = []
    for name in given:
        before, after = getattr(asked, name), getattr(settled, name)
        if name in idle or (before != after and isinstance(before, str | int | float)):
            flags.append(flag_of(name))
        elif rounds := out_of_reach.get(name):
            left = f"rounds {rounds_done + 1} to {settled.rounds}"
            flags.append(f"{flag_of(name)} {' '.join(map(str, rounds))} (it trains {left})")
    return flags
