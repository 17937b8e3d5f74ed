"""Naming the objects that Python passes as options, since a config holds only text and numbers."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import cloudpickle
import flax.linen as nn
import optax

from fedjax_act.config.arguments import check_arguments, parameters_of
from fedjax_act.config.fingerprint import digest, fingerprint
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.config.parts.schedule import SELECTIONS
from fedjax_act.config.parts.task import TASKS
from fedjax_act.config.user_code import UNNAMED, UserCode
from fedjax_act.data.sources.in_memory import hold
from fedjax_act.errors import InputError
from fedjax_act.federated.rule import Rule
from fedjax_act.federated.selection import Selection
from fedjax_act.federated.transforms.transform import Aggregator, Attack, Transform
from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.tasks.task import Task

OWN_RATE = (
    "lr would change nothing: a ready-made optimiser has its own rate. Leave lr out, or pass a "
    "function of the rate, such as optimizer=optax.adam."
)
# Besides a class or a function, each of these options takes:
_INSTANCES = {
    "task": Task,
    "act": (),
    "model": nn.Module,
    "algorithm": Rule,
    "optimizer": optax.GradientTransformation | optax.MultiSteps,
    "attack": Attack,
    "robust": Aggregator,
    "compression": Transform,
    "timing": (),
    "selection": Selection,
}


def name_object(option: str, value: Any, code: UserCode) -> dict[str, Any]:
    """Returns the options that stand for `value`, which `code` can find from then on."""
    if option not in (*_INSTANCES, "dataset") or isinstance(value, str | int | float | None):
        return {option: value}
    if option == "dataset":
        if hasattr(value, "__fspath__"):
            return {option: value}
        name, held = hold(value)
        code.objects[name] = held
        return {option: name}
    if not (callable(value) or isinstance(value, _INSTANCES[option])):
        return {option: value}  # The option's own check refuses it.
    if isinstance(value, Rule | Task | Selection):
        arguments = _arguments_that_remake(value)
        if isinstance(value, Rule) and arguments is not None:
            return name_object(option, type(value), code) | {"algorithm_args": arguments}
        if arguments == {}:
            return name_object(option, type(value), code)
    if known := _built_in_name(option, value):
        return {option: known}
    reference = _importable_name(value) or _unused_name(value, code)
    code.objects[reference] = value
    return {option: reference}


def name_objects(given: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    named = dict(given)
    for option, value in given.items():
        found = name_object(option, value, code)
        if option == "algorithm" and "algorithm_args" in found:
            more = check_arguments("algorithm_args", given.get("algorithm_args", {}))
            found["algorithm_args"] |= more
        if option != "algorithm_args":
            named |= found
    if "lr" in given and isinstance(given.get("optimizer"), optax.GradientTransformation):
        raise InputError(OWN_RATE)
    return named


def _unused_name(value: Any, code: UserCode) -> str:
    """Returns a name that no other object has, even one that differs only in what it calls."""
    mark = fingerprint(value)
    while (name := f"{UNNAMED}:{_label(value)}_{mark[:8]}") in code.objects:
        if _are_alike(code.objects[name], value):
            break
        mark = digest(mark)
    return name


def _are_alike(first: Any, second: Any) -> bool:
    if first is second or isinstance(first, type):  # Each new class has a pickle of its own.
        return True
    with suppress(Exception):  # A user's object may fail in any way.
        return cloudpickle.dumps(first) == cloudpickle.dumps(second)
    return False


def _built_in_name(option: str, value: Any) -> str | None:
    rules = {name: method.rule.factory for name, method in ALGORITHMS.items()}
    tasks = {name: entry.factory for name, entry in TASKS.items()}
    selections = {name: entry.factory for name, entry in SELECTIONS.items()}
    known = {"act": ACTIVATIONS, "algorithm": rules, "task": tasks, "selection": selections}
    return next((name for name, each in known.get(option, {}).items() if each is value), None)


def _arguments_that_remake(rule: Rule | Task | Selection) -> dict[str, Any] | None:
    """Returns the plain arguments from which the command line can make it again, if any do."""
    with suppress(Exception):  # A user's constructor may fail in any way.
        given = {name: getattr(rule, name) for name in parameters_of(type(rule))}
        arguments = check_arguments("algorithm", given)
        if fingerprint(type(rule)(**arguments)) == fingerprint(rule):
            return {name: value for name, value in arguments.items() if _was_set(rule, name, value)}
    return None


def _was_set(rule: Rule | Task | Selection, name: str, value: Any) -> bool:
    return value is not None or parameters_of(type(rule))[name].default is not None


def _importable_name(value: Any) -> str | None:
    """Returns the shortest such name, so that `optax.adam` is not named by a private module."""
    parts = str(getattr(value, "__module__", "")).split(".")
    name = getattr(value, "__qualname__", "")
    for length in range(1, len(parts) + 1):
        with suppress(KeyError, AttributeError):
            module = ".".join(parts[:length])
            if reduce(getattr, name.split("."), sys.modules[module]) is value:
                return f"{module}:{name}"
    return None


def _label(value: Any) -> str:
    if isinstance(value, optax.GradientTransformation):
        return "optimizer"
    return re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
