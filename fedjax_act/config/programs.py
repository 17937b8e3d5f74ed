"""Digests of the programs that a user's code traces to, by which an edit to it is noticed.

Whatever changes a result changes the program or one of its constants, wherever the edit was made:
in a helper, a global, a library or a file that the code reads.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax

from fedjax_act.config.assembly import network_of, resolve_parts
from fedjax_act.config.config import Config
from fedjax_act.config.fingerprint import digest, source_folders
from fedjax_act.config.form import Form
from fedjax_act.config.parts.task import USUAL_TASKS, resolve_task
from fedjax_act.config.parts.uploads import NONE
from fedjax_act.config.schedule_trial import SCHEDULE_PARTS, schedule_alone, trial_plan
from fedjax_act.config.trials import (
    METHOD_PARTS,
    method_alone,
    model_shapes,
    network_alone,
    score_trial_batch,
    trial_batch,
    trial_round,
)
from fedjax_act.config.user_code import UserCode, blamed_on, is_reference
from fedjax_act.lowered import lower_whole
from fedjax_act.nn.adapter import apply, initialize
from fedjax_act.nn.conv.dispatch import convolution_method
from fedjax_act.nn.kernels.build import kernel_choice
from fedjax_act.tasks.objective import training_output
from fedjax_act.trees import PyTree
from fedjax_act.version import versions

# Each program, with the options whose code it checks.
PROGRAMS = {
    "scoring": ("task",),
    "network": ("model", "act"),
    "round": METHOD_PARTS,
    "schedule": SCHEDULE_PARTS,
}


def users_parts(config: Config, program: str) -> list[str]:
    """Returns the options of a program that name a user's code."""
    return [option for option in PROGRAMS[program] if is_reference(getattr(config, option))]


def program_checksums(
    config: Config, form: Form, code: UserCode, programs: Iterable[str] = PROGRAMS
) -> dict[str, str]:
    """Returns the checksum of each of these programs that has any of a user's code."""
    tracers = {"scoring": _scoring, "network": _network, "round": _round, "schedule": _schedule}
    return {
        program: code.remembered(tracers[program], options_seen(config, program), form)
        for program in programs
        if users_parts(config, program)
    }


def options_seen(config: Config, program: str) -> Config:
    """Returns a config with only the options under which a program is traced."""
    if program == "scoring":
        return Config(task=config.task)
    if program == "network":
        return network_alone(config)
    if program == "schedule":
        return schedule_alone(config)
    # A built-in robust rule is traced differently for each kind of device.
    return method_alone(config if is_reference(config.robust) else replace(config, robust=NONE))


def tracer_of(checksum: str) -> str:
    """Returns the part that stands for the libraries. Where it differs, so may any program."""
    return checksum.partition("-")[2]


def program_of(checksum: str) -> str:
    return checksum.partition("-")[0]


def _scoring(config: Config, form: Form, code: UserCode) -> str:
    task = resolve_task(config.task, form.classes, code)

    def score(outputs: jax.Array, labels: jax.Array) -> PyTree:
        return score_trial_batch(task, outputs, labels)

    return _checksum(_found(config, "scoring", code), score, *trial_batch(form))


def _network(config: Config, form: Form, code: UserCode) -> str:
    model = network_of(config, form, code)

    def start_train_and_test(key: jax.Array, variables: PyTree, batch: PyTree, mask: Any) -> PyTree:
        def train(params: PyTree) -> tuple[jax.Array, PyTree]:
            moved = {**variables, "params": params}
            # Any loss shows the network's gradient. The run's own task has its own program.
            output = training_output(USUAL_TASKS[form.labels](), model, moved, key, batch, mask)
            return output.loss, output

        trained = jax.grad(train, has_aux=True)(variables["params"])
        return initialize(model, key, batch["x"]), trained, apply(model, variables, batch["x"])

    key = jax.eval_shape(jax.random.key, 0)
    batch = form.blank_batch(config.batch_size)
    mask = jax.ShapeDtypeStruct((config.batch_size,), bool)
    with blamed_on("--model", config.model):
        variables = model_shapes(config, form, code)
        parts = _found(config, "network", code)
        return _checksum(parts, start_train_and_test, key, variables, batch, mask)


def _round(config: Config, form: Form, code: UserCode) -> str:
    trial = trial_round(resolve_parts(config, form, code), code)

    def start_and_train(variables: PyTree, state: PyTree, data: PyTree) -> PyTree:
        return trial.start(variables), trial.train(state, data)

    variables = model_shapes(config, form, code)
    state = jax.eval_shape(trial.start, variables)
    data = form.blank_batch(config.batch_size)
    return _checksum(_found(config, "round", code), start_and_train, variables, state, data)


def _schedule(config: Config, form: Form, code: UserCode) -> str:
    plan, shapes = trial_plan(config, code)
    return _checksum(_found(config, "schedule", code), plan, *shapes)


def _checksum(parts: list[Any], function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Traces in one fixed way, so that the result is the same on every machine."""
    with (
        kernel_choice("jax"),
        convolution_method("grouped"),
        jax.default_matmul_precision("default"),
    ):
        traced = jax.jit(function).trace(*arguments)
        program = lower_whole(traced, ("cpu",)).as_text()
    files = []
    # A program does not show what a callback into Python returns, so any edit nearby counts.
    if "python_cpu_callback" in program and re.search(r"(pure|io)_callback", str(traced.jaxpr)):
        files = [file for folder in source_folders(parts) for file in folder.glob("*.py")]
    return f"{digest(program, sorted(file.read_bytes() for file in files))}-{_tracer()}"


def _found(config: Config, program: str, code: UserCode) -> list[Any]:
    return [code.find(option, getattr(config, option)) for option in users_parts(config, program)]


@cache
def _tracer() -> str:
    package = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(versions(), [file.read_bytes() for file in package])[:6]
