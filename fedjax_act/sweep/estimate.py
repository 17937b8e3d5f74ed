"""A sweep's time, from a few seconds of its heaviest kind of run."""

import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import loky
import numpy as np

from fedjax_act.config.config import RECORDING_OPTIONS, Config
from fedjax_act.config.hyperparameters import structure_of
from fedjax_act.storage import lock
from fedjax_act.sweep.plan import PlannedRun
from fedjax_act.sweep.workers import is_tiny
from fedjax_act.training.active_run import Run
from fedjax_act.training.compilation_cache import kept_compilations
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.feeds import PlacedRun
from fedjax_act.training.loop import train
from fedjax_act.training.run_cost import count_run_cost

_ENOUGH_SECONDS = 1.5
_IMPORT_SECONDS = 1.5  # of a new process


class Work(NamedTuple):
    runs: list[PlannedRun]
    restarts: int  # of trials, from their checkpoints
    planning_seconds: float
    workers: int  # 0 if the runs train in this process


class Estimate(NamedTuple):
    measured: Config
    images_per_second: float
    seconds: float  # on one accelerator, or on all of a CPU


class _Pace(NamedTuple):
    """What a run takes besides the work that grows with its images."""

    round_seconds: float
    run_seconds: float = 0  # for its first state, its checkpoint and its other files
    first_run_seconds: float = 0  # more than that, for what a process imports


@kept_compilations()
def estimate(work: Work) -> Estimate:
    """Times one kind of run. The others, and testing, are taken to do as much in a second."""
    runs = work.runs
    structures = [structure_of(run.experiment.config) for run in runs]
    operations: Counter[Config] = Counter()
    for structure, run in zip(structures, runs, strict=True):
        operations[structure] += run.cost.operations
    [(heaviest, _)] = operations.most_common(1)
    planned = runs[structures.index(heaviest)]
    experiment = replace(planned.experiment)  # Without the tuning, which was not for this device.

    compiled = CompiledRound(experiment)
    images_per_second, idle = _time_training(compiled, experiment)
    passes = planned.cost.relative_work
    operations_per_second = 3 * passes * experiment.cost.operations * images_per_second
    computing = planned.cost.operations / _rounds_of(planned) / operations_per_second
    pace = _Pace(idle)
    if computing + idle < _ENOUGH_SECONDS / 2:  # The host's work counts, and is quick to time.
        rounds = min(experiment.config.rounds, int(_ENOUGH_SECONDS / (computing + idle)))
        pace = _time_whole_runs(compiled, experiment, max(2, rounds))
        pace = pace._replace(round_seconds=pace.round_seconds - computing)

    training = (
        operations.total() / operations_per_second
        + sum(map(_rounds_of, runs)) * pace.round_seconds
        + (len(runs) + work.restarts) * pace.run_seconds
    )
    compiling = (len(operations) - 1) * compiled.compile_seconds  # This kind is now in the cache.
    starting = work.planning_seconds + pace.first_run_seconds
    if work.workers:  # Each worker imports and loads what the command did.
        starting += 2 * _IMPORT_SECONDS + min(work.planning_seconds, _IMPORT_SECONDS)
    has_idle_cores = jax.default_backend() == "cpu" and all(map(is_tiny, runs))
    side_by_side = max(1, min(work.workers, loky.cpu_count())) if has_idle_cores else 1
    seconds = starting + compiling + training / side_by_side
    return Estimate(experiment.config, images_per_second, seconds)


def _rounds_of(run: PlannedRun) -> int:
    return run.pause_at or run.experiment.config.rounds


def _time_training(compiled: CompiledRound, experiment: Experiment) -> tuple[float, float]:
    """Returns the images that train in a second, and the seconds of a round without any."""
    state, inputs = compiled.to_devices(compiled.initial_state(experiment), experiment.inputs)
    config, sizes = experiment.config, np.asarray(inputs.clients.sizes)
    drawn = np.asarray(experiment.next_clients(inputs.hyperparameters, state))
    cohort = drawn[drawn >= 0]

    def time_round(clients: int, most_samples: int) -> tuple[int, float]:
        """Times the run's own compiled round, with most of its cohort's data taken away."""
        cut = np.zeros_like(sizes)
        cut[cohort[:clients]] = np.minimum(sizes[cohort[:clients]], most_samples)
        smaller = inputs._replace(clients=replace(inputs.clients, sizes=cut))
        [trained], seconds = compiled.train_round([PlacedRun(state, smaller)])
        return int(trained.info.samples), seconds

    idle = min(time_round(0, 0)[1] for _ in range(2))
    clients, most_samples = compiled.tuning.client_chunk, config.batch_size
    # A GPU's round may take as long with less data, and a fed or private one has other clients.
    if jax.default_backend() != "cpu" or compiled.tuning.host_feed or config.is_private:
        idle, clients, most_samples = 0, len(cohort), int(sizes.max())
    while True:
        images, seconds = time_round(clients, most_samples)
        if seconds > _ENOUGH_SECONDS or (clients >= len(cohort) and most_samples >= sizes.max()):
            break
        if most_samples < sizes.max():
            most_samples *= 2
        else:
            clients *= 2
    idle = min(idle, seconds / 2)
    if not images:  # A private or a scheduled round may have no reply. It stands for a usual one.
        images = count_run_cost(experiment).training_images / config.rounds
    return images / (seconds - idle), idle


def _time_whole_runs(compiled: CompiledRound, experiment: Experiment, rounds: int) -> _Pace:
    """Trains runs of one round and of several in a temporary folder, and tells no tracker."""
    unrecorded = {name: getattr(Config, name) for name in RECORDING_OPTIONS}

    def time_run(rounds: int) -> tuple[int, float]:
        config = replace(experiment.config, rounds=rounds, **unrecorded)
        shorter = replace(experiment, parts=replace(experiment.parts, config=config))
        with tempfile.TemporaryDirectory() as folder, lock.lock_folder(Path(folder)) as locked:
            started = time.perf_counter() - compiled.compile_seconds
            train(compiled, [run := Run(shorter, compiled, locked)])
            if run.error is not None:
                raise run.error
            return run.rounds_done, time.perf_counter() - compiled.compile_seconds - started

    _, first = time_run(1)
    short, per_round = [], []
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    while not short or time.perf_counter() < deadline:
        short.append(time_run(1)[1])
        done, seconds = time_run(rounds)  # It may diverge before its end.
        per_round.append(max(0, seconds - short[-1]) / max(1, done - 1))
    one_round, each_round = statistics.median(short), statistics.median(per_round)
    return _Pace(each_round, max(0, one_round - each_round), max(0, first - one_round))
