"""The compiled functions and the data on the devices, which runs of one structure share."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_act.data.batching import even_size
from fedjax_act.federated.state import State
from fedjax_act.training import past_models
from fedjax_act.training.device import device_memory, is_out_of_memory
from fedjax_act.training.experiment import Experiment, RunInputs
from fedjax_act.training.feeds import DeviceFeed, Feed, PlacedRun, Trained, with_plain_key
from fedjax_act.training.host_feed import HostFeed
from fedjax_act.training.placement import Placement
from fedjax_act.training.programs import compile_program
from fedjax_act.training.scoring import Tested
from fedjax_act.training.tuning import (
    OUT_OF_MEMORY,
    Fit,
    Tuning,
    fit_of,
    shrink,
    wanted_runs,
)
from fedjax_act.trees import PyTree


class CompiledRound:
    """An experiment's start, round and test, compiled.

    Of `runs`, as many share a round as keep the device busy, unless `runs_at_once` says how many.
    If it was left to choose that or the chunk of clients, it shrinks them until the round fits,
    and tells `notify`.

    No state is donated, so that the last finished round can be saved while the next is in flight.
    """

    _retries = True

    def __init__(
        self,
        experiment: Experiment,
        runs: int = 1,
        runs_at_once: int | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._experiment = experiment
        self._notify = notify
        self._placement = Placement(experiment.mesh)
        feed = HostFeed if experiment.tuning.host_feed else DeviceFeed
        self._feed: Feed = feed(experiment, self._placement)
        wanted = runs_at_once or wanted_runs(experiment.config, experiment.cost, experiment.tuning)
        self.runs_at_once = self._feed.most_runs or even_size(runs, wanted)
        self._runs_are_fixed = runs_at_once is not None
        self.compile_seconds = 0.0
        self._initial_state = jax.jit(self._start)
        self._compiled: dict[Any, Any] = {}

    @property
    def tuning(self) -> Tuning:
        return self._experiment.tuning

    def state_shapes(self) -> State:
        """Returns the shapes of `initial_state`."""
        shapes = self._initial_state.eval_shape(*self._start_arguments(self._experiment), None)
        return self._feed.first_stored(jax.eval_shape(with_plain_key, shapes))

    def initial_state(self, experiment: Experiment) -> State:
        """Returns the first state, as NumPy arrays."""
        arguments = *self._start_arguments(experiment), experiment.start.weights
        state = self._compile("start", self._initial_state, *arguments)(*arguments)
        return self._feed.first_stored(self.to_host(state))

    def to_host(self, state: State) -> State:
        """Returns the state as NumPy arrays, with the key as its bits."""
        return past_models.stacked(self._feed.to_host(state))

    def forget_before(self, state: State) -> None:
        """Says that no earlier state of this run will be asked for."""
        self._feed.forget_before(state)

    def fetch(self, tree: PyTree) -> PyTree:
        return self._placement.fetch(tree)

    def to_devices(self, state: State, inputs: RunInputs, rounds: int | None = None) -> PlacedRun:
        """Places a stored state. `rounds` are the run's, if not those of the first experiment."""
        rounds = rounds or self._experiment.config.rounds
        return self._feed.place(past_models.by_version(state), inputs, rounds)

    def compile_round(self, runs: Sequence[PlacedRun]) -> Any:
        """Returns the round, compiled for as many of the runs as fit side by side."""
        round, _ = self._round_and_arguments(runs)
        return round

    def train_round(self, runs: Sequence[PlacedRun]) -> tuple[list[Trained], float]:
        """Returns each run's result, and the seconds that all of them took, without compiling."""
        started = time.perf_counter() - self.compile_seconds
        results: list[Trained] = []
        while rest := runs[len(results) :]:
            try:
                round, arguments = self._round_and_arguments(rest)
                outputs = jax.block_until_ready(round(*arguments))
            except jax.errors.JaxRuntimeError as error:
                if not (is_out_of_memory(error) and self._retries and self._shrink(OUT_OF_MEMORY)):
                    raise
            else:
                trained = self._feed.results(rest, outputs)
                for (before, _), (after, info) in zip(rest, trained, strict=False):
                    after = past_models.after_round(before, after, self.fetch)
                    results.append(Trained(after, info))
        return results, time.perf_counter() - self.compile_seconds - started

    def test(self, state: State, inputs: RunInputs) -> Tested:
        return jax.block_until_ready(self.compile_test(state, inputs)())

    def compile_test(self, state: State, inputs: RunInputs) -> Callable[[], PyTree]:
        """Returns the function that tests this state."""
        state = replace(self._feed.before_test(state), schedule=None, past_models=None)
        run = self._placement.local((state, inputs))
        arguments = *run, self._feed.on_device
        return partial(self._compile("test", jax.jit(self._test), *arguments), *arguments)

    def _round_and_arguments(self, runs: Sequence[PlacedRun]) -> tuple[Any, tuple[Any, ...]]:
        while True:
            arguments = self._arguments(runs)
            known = self._compiled.get(_key("round", arguments))
            if known is not None:
                return known, arguments
            round = jax.jit(self._feed.round_of(self._experiment))
            compiled = self._compile("round", round, *arguments)
            fit = self._agreed(fit_of(compiled, self._feed.data_bytes(arguments), device_memory()))
            if fit.runs >= 1 or not self._shrink(fit):
                return compiled, arguments

    def _arguments(self, runs: Sequence[PlacedRun]) -> tuple[Any, ...]:
        side_by_side = [
            PlacedRun(past_models.for_round(state, self.fetch), inputs)
            for state, inputs in runs[: self.runs_at_once]
        ]
        return self._feed.arguments(side_by_side, self.runs_at_once)

    def _start(self, key: jax.Array, inputs: RunInputs, splits: PyTree, weights: PyTree) -> State:
        train = (splits | self._feed.on_host)["train"]
        return self._experiment.initial_state(key, inputs, train, weights)

    def _test(self, state: State, inputs: RunInputs, splits: PyTree) -> PyTree:
        whole = self._feed.inside_test(state)
        return self._experiment.evaluate(whole, inputs, splits | self._feed.on_host)

    def _agreed(self, fit: Fit) -> Fit:
        """Returns the fit to go by. Among several hosts, it is the tightest."""
        return fit

    def _shrink(self, fit: Fit) -> bool:
        """Trains fewer runs or clients side by side from now on. Returns whether it could."""
        experiment = self._experiment
        free_runs = None if self._runs_are_fixed else self.runs_at_once
        smaller = shrink(experiment.config, self.tuning, experiment.devices, free_runs, fit)
        if smaller is None:
            return False
        tuning, runs = smaller
        self._experiment = replace(experiment, given_tuning=tuning)
        news = f"To fit the memory: --client-chunk={tuning.client_chunk}"
        if runs is not None and runs != self.runs_at_once:
            self.runs_at_once = runs
            news += f" --runs-at-once={runs}"
        # The list is a copy, since another thread may be compiling a start.
        self._compiled = {key: each for key, each in [*self._compiled.items()] if key[0] != "round"}
        self._notify(news)
        return True

    def _start_arguments(self, experiment: Experiment) -> tuple[Any, ...]:
        return jax.random.key(experiment.config.seed), experiment.inputs, self._feed.on_device

    def _compile(self, name: str, jitted: Any, *arguments: Any) -> Any:
        key = _key(name, arguments)
        if key not in self._compiled:
            started = time.perf_counter()
            self._compiled[key] = compile_program(self._experiment, name, jitted, arguments)
            self.compile_seconds += time.perf_counter() - started
        return self._compiled[key]


def _key(name: str, arguments: PyTree) -> tuple[Any, ...]:
    # Where clients' sizes differ, the largest depends on the seed.
    leaves, structure = jax.tree.flatten(arguments)
    return name, structure, tuple(map(jnp.shape, leaves))
