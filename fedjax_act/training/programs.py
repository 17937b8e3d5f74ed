"""Compiling one of a run's programs, unless an equal one has been compiled or traced before."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from fedjax_act.config.hyperparameters import structure_of
from fedjax_act.config.user_code import CODE_OPTIONS, UserCode, is_reference
from fedjax_act.nn.kernels.build import uses_kernels
from fedjax_act.nn.kernels.scan_workers import load_workers
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.trace_cache import kept_trace
from fedjax_act.training.traces import call_trace, make_trace
from fedjax_act.training.tuning import compiler_options
from fedjax_act.trees import PyTree

_MOST_IN_MEMORY = 64
_READ_VARIABLES = ("FEDJAX_ACT_", "JAX_", "XLA_", "FLAX_", "CXX")  # the starts of their names


def compile_program(
    experiment: Experiment, name: str, jitted: Any, arguments: Sequence[PyTree]
) -> jax.stages.Compiled:
    """Compiles a function that depends on nothing but what `identity_of` covers."""
    options = compiler_options(experiment.tuning)
    if experiment.tuning.host_feed or jax.process_count() > 1:  # It belongs to one feed or cluster.
        return jitted.lower(*arguments).compile(options)
    identity = identity_of(experiment, name, arguments)
    known = experiment.code.remembered(_compiled_programs)
    compiled = known.pop(identity, None)
    if compiled is None:
        is_built_in = not any(is_reference(getattr(experiment.config, o)) for o in CODE_OPTIONS)
        if is_built_in and experiment.mesh is None:
            # Also where no trace is kept, so that XLA gets the same program, and rounds alike.
            trace = kept_trace(identity, partial(make_trace, jitted.__wrapped__, arguments))
            jitted = jax.jit(partial(call_trace, trace))
        lowered = jitted.lower(*arguments)
        load_workers(lowered)
        compiled = lowered.compile(options)
    known[identity] = compiled
    if len(known) > _MOST_IN_MEMORY:
        known.popitem(last=False)
    return compiled


def identity_of(experiment: Experiment, name: str, arguments: Sequence[PyTree]) -> str:
    """Describes all but the code that a program depends on. The data enters only as arguments."""
    leaves, structure = jax.tree.flatten(arguments)
    run = (
        *(vars(structure_of(experiment.config)), experiment.parts.form, experiment.tuning),
        *(experiment.cost, experiment.traits, list(experiment.dataset.splits), experiment.mesh),
    )
    shapes = [(jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves]
    return repr((name, run, structure, shapes, _surroundings()))


def _surroundings() -> tuple[Any, ...]:
    devices = [(each.device_kind, each.client.platform_version) for each in jax.devices()]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_READ_VARIABLES))
    # `uses_kernels` also loads them, which a program that is not traced would leave undone.
    return devices, cores, uses_kernels(), variables, sorted(jax.config.values.items())


def _compiled_programs(code: UserCode) -> OrderedDict[str, jax.stages.Compiled]:
    """Returns the programs of one command, with the one that was used last at the end."""
    return OrderedDict()
