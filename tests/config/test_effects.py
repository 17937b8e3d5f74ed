"""Every option acts, or is said not to. A new option or registry entry is covered as it is."""

import hashlib
import re
from dataclasses import fields, replace
from functools import cache

import jax
import numpy as np
import pytest
from jax._src.interpreters.partial_eval import dce_jaxpr

import fedjax_act as fa
from fedjax_act.config.config import NEUTRAL_OPTIONS, OPTION_CHECKS, OPTIONS, Config
from fedjax_act.config.effects import idle_flags
from fedjax_act.config.hyperparameters import structure_of
from fedjax_act.config.options import flag_of
from fedjax_act.config.parts.clients import PARTITIONS
from fedjax_act.config.parts.data import load_data
from fedjax_act.config.parts.optimizer import OPTIMIZERS, SCHEDULES
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.config.parts.schedule import SELECTIONS
from fedjax_act.config.parts.uploads import ATTACKS, ROBUST_RULES
from fedjax_act.config.user_code import UserCode
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.training.experiment import build_experiment

RANDOM, CODE = np.random.default_rng(0), UserCode()
ARRAYS = {"x": RANDOM.integers(256, size=(90, 4, 4, 1)), "y": np.arange(90) % 3}
CODE.objects["data"] = fa.load_dataset(ARRAYS | {"client": np.arange(90) % 7}, notify=len)
BASE = Config(
    dataset="data", model="mlp", width=4, clients=6, participation=0.5, crop_padding=1, alpha=1
)
BASE = replace(BASE, rounds=3, lr_milestones=(1,), batch_size=4)
# Where the next value of its type would not do.
OTHER_VALUES = {
    "task": "tests.tasks.own_tasks:Ordinal",
    "model": "convnet3",
    "model_args": {"depth": 1},
    "dataset": "digits",
    "min_client_size": 11,
    "algorithm_args": None,
    "norm": "gn",
    "layout": "class",
    "sample_shape": "4x4",
    "header": False,
    "input_columns": ("x",),
    "categories": ("x",),
    "positive": ("1",),
    **dict.fromkeys(("label_column", "client_column", "split_column", "init"), "none such"),
    **dict.fromkeys(("freeze", "lora_layers"), ("dense1",)),
    "text_column": "none such",
    "tokenizer": "bytes",
    "target_scale": (0, 2),
    "classes": ("2", "1", "0"),
    "input_range": (0, 100),
    **dict.fromkeys(("input_mean", "input_deviation"), (0.37,)),
    "flip": True,
    "pn_form": "literal",
    "dp_delta": 0.01,
    "timing": "lognormal:0.3",
    **dict.fromkeys(("candidates", "concurrency"), 5),
    "holdout_seed": None,  # It chooses the samples, and has tests of its own.
}
# These act between the rounds, and have tests of their own.
LOOP = {"rounds", "eval_every", "fine_tune_epochs", "fine_tune_lr"}
REGISTRIES = {
    each.chooser: each
    for each in (ALGORITHMS, OPTIMIZERS, SCHEDULES, PARTITIONS, ATTACKS, ROBUST_RULES, SELECTIONS)
}
OWNED = {
    chooser: {name for entry in registry.values() for name in entry.options.values()} - LOOP
    for chooser, registry in REGISTRIES.items()
}
LAYERS = [name for name in OPTIONS if re.match("pn_|noise|multiplier|population|gn_|fixbn", name)]
NEEDS = {"fedbn": {"norm": "gn"}} | {name: {"lora": 2} for name in ALGORITHMS if "lora" in name}
CASES = [
    ({}, set(OPTIONS) - LOOP - set(NEUTRAL_OPTIONS)),
    *(
        (
            {chooser: name, **NEEDS.get(name, {})},
            {*owned, f"{chooser}_args"},
        )
        for chooser, owned in OWNED.items()
        for name in REGISTRIES[chooser]
    ),
    ({"norm": "npn"}, LAYERS),
    ({"norm": "pn", "pn_form": "scaled"}, LAYERS),
    *(({"norm": norm}, LAYERS) for norm in ("gn", "gn_ws")),
    ({"norm": "fixbn", "rounds": 8}, ["fixbn_round"]),
    ({"act": "gelu"}, ["gelu"]),
    ({"timing": "lognormal:1", "deadline": 2}, ["timing", "deadline", "late"]),
    ({"algorithm": "fedbuff", "concurrency": 4}, ["participation", "buffer"]),
    ({"algorithm": "fedasync"}, ["participation", "concurrency", "buffer"]),
    ({"algorithm": "centralized"}, ["timing", "selection", "deadline", "failure_rate"]),
    ({"lora": 2}, ["lora_alpha", "lora_layers"]),
    ({"model": "linear", "act": "gelu", "norm": "npn"}, ["act", "gelu", "norm", "width", "noise"]),
    ({"model": "resnet20", "act": "tanh", "norm": "none"}, ["resnet_act"]),
    ({"local_steps": 2, "momentum": 0}, ["local_epochs", "keep_momentum"]),
    ({"lr_milestones": ()}, ["lr_decay"]),
    ({"partition": "natural"}, ["clients"]),
    ({"algorithm": "centralized"}, ["clients", "participation", "partition", "alpha", "server_lr"]),
]


def other_value(config, name):
    value = getattr(config, name)
    if name == "algorithm_args":
        return dict.fromkeys(config.method.traced, 0.37) or None
    if name == "noise_draw":
        return "batch" if config.norm == "npn" else "image"
    if name in OTHER_VALUES or isinstance(value, bool):
        return OTHER_VALUES.get(name, not value)
    [declared] = [each for each in fields(Config) if each.name == name]
    words = re.findall(r"[\w-]+", declared.metadata["help"].partition(":")[2])
    numbers = [value + 2] if type(value) is int else [0.37, 3]
    for candidate in words if isinstance(value, str) else numbers:
        try:
            if (checked := OPTION_CHECKS[name](name, candidate)) != value:
                return checked
        except fa.InputError:
            continue
    pytest.fail(f"Give {name} a line in OTHER_VALUES.")


def experiment_of(config):
    return build_experiment(config, load_data(config, CODE), code=CODE)


@cache
def program(structure):
    """What the start and a round compute, and which of the run's inputs they read."""
    experiment = experiment_of(structure)

    def start_and_round(inputs):
        data = experiment.dataset.train
        return experiment.round(
            experiment.initial_state(jax.random.key(0), inputs, data), inputs, data
        )

    with kernel_choice("jax"), jax.default_matmul_precision("default"):
        traced = jax.make_jaxpr(start_and_round)(experiment.inputs)
    live, read = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
    return re.sub(r"0x\w+", "", str(live)), digest(traced.consts), read


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()


def behaviour(config):
    experiment = experiment_of(config)
    text, constants, read = program(replace(structure_of(experiment.config), alpha=BASE.alpha))
    inputs = jax.tree.leaves(experiment.inputs)
    constants = constants, experiment.start.checksums
    return text, constants, digest(leaf for leaf, used in zip(inputs, read, strict=True) if used)


@pytest.mark.parametrize(("context", "names"), CASES, ids=[str(each) for each, _ in CASES])
def test_an_option_changes_the_run_unless_the_run_says_otherwise(context, names):
    before, wrong = replace(BASE, **context), []
    for name in sorted({*names} & {*OPTIONS}):
        if (value := other_value(before, name)) is None:
            continue
        if name == "min_client_size":  # A floor acts only once it is reached, if only by refusing.
            value = 13 if before.partition not in ("class-dirichlet", "quantity") else value
        try:
            after = replace(before, **{name: value})
            said = flag_of(name) in idle_flags(after, experiment_of(after).config, [name], 0)
            acts = behaviour(after) != behaviour(before)
        except fa.InputError:
            said, acts = False, True
        if acts == said:
            wrong.append(
                f"{name} {'acts, and is said not to' if acts else 'is ignored in silence'}"
            )
    assert wrong == []


def test_a_sweep_repeats_no_run_for_an_option_without_effect(stripes, tmp_path, capsys):
    base = {"preset": "quick", "dataset": stripes, "model": "mlp", "rounds": 1, "gn_groups": 2}
    grid = {"algorithm": ["fedavg", "fedprox"], "prox_mu": [0.1, 5]}
    runs = fa.run_sweep({"base": base, "grid": grid}, out=tmp_path)
    assert [folder.name for folder in runs.folders] == [
        "algorithm=fedavg",
        *(f"algorithm=fedprox,prox_mu={mu}" for mu in (0.1, 5.0)),
    ]
    assert "Without effect on any of the runs: gn_groups." in capsys.readouterr().out
    fa.run_sweep({"base": base, "grid": grid}, out=tmp_path, prox_mu=5)
    assert "2 of them done" in capsys.readouterr().out
