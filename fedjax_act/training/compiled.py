"""The compiled functions and the data on the devices, which runs of one structure share."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fedjax_act.data.batching import even_size
from fedjax_act.data.clients import Clients, changed
from fedjax_act.data.feed import OnHost
from fedjax_act.data.tables import aligned
from fedjax_act.federated.algorithm import RoundInfo, State, tables_of
from fedjax_act.storage.client_rows import UNDRAWN, dense, with_tables
from fedjax_act.training.device import device_memory, is_out_of_memory
from fedjax_act.training.experiment import Experiment, RunInputs
from fedjax_act.training.host_feed import FedState, HostFeed
from fedjax_act.training.tuning import (
    OUT_OF_MEMORY,
    Fit,
    Tuning,
    compiler_options,
    fit_of,
    shrink,
    wanted_runs,
)
from fedjax_act.trees import PyTree, take_rows

Lane = tuple[State, RunInputs]  # one run's arguments to a round
_TESTS_SHARE = 0.1  # of the device's memory, up to which a split to test on is there in any case


class CompiledRound:
    """A round runs on all of the mesh, for `lanes` runs at once; the rest, on one local device.

    Of `runs`, as many share a round as keep the device busy, unless `runs_at_once` says how many.
    Lanes and chunks that were chosen so shrink until the round fits, and `notify` is told.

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
        fed, splits = experiment.tuning.host_feed, experiment.dataset.splits
        wanted = wanted_runs(experiment.config, experiment.cost, experiment.tuning)
        self.lanes = 1 if fed else even_size(runs, runs_at_once or wanted)
        self.compile_seconds = 0.0
        self._experiment, self._lanes_fixed, self._notify = experiment, bool(runs_at_once), notify
        self._feed = HostFeed(experiment, self._everywhere, self.fetch) if fed else None
        self._initial_state = jax.jit(self._start)
        self._compiled: dict[Any, Any] = {}
        self._train = None if fed else self._everywhere(splits.pop("train"))
        room = _TESTS_SHARE * (device_memory() or math.inf) if fed else math.inf
        small = [role for role in splits if role != "train" and splits[role]["x"].nbytes < room]
        self._tests = jax.device_put({role: splits.pop(role) for role in small})
        self._on_host = jax.tree.map(OnHost.of, splits)

    @property
    def tuning(self) -> Tuning:
        return self._experiment.tuning

    def state_shapes(self) -> State:
        """Those of `initial_state`."""
        shapes = self._initial_state.eval_shape(*self._start_arguments(self._experiment), None)
        return self._as_first(jax.eval_shape(_with_plain_key, shapes))

    def initial_state(self, experiment: Experiment) -> State:
        """On the host."""
        arguments = *self._start_arguments(experiment), experiment.start.weights
        state = self._compile("start", self._initial_state, *arguments)(*arguments)
        return self._as_first(self.to_host(state))

    def to_host(self, state: State) -> State:
        """NumPy arrays, with the key as its bits."""
        if isinstance(state, FedState):
            return with_tables(self.to_host(with_tables(state, None)), *state.tables.settled())
        return self.fetch(_with_plain_key(state))

    def fetch(self, tree: PyTree) -> PyTree:
        # This wait gives way to signals, and `device_get`'s does not.
        return jax.device_get(jax.block_until_ready(self._local(tree)))

    def to_devices(self, state: State, inputs: RunInputs, rounds: int | None = None) -> Lane:
        """`rounds` are the run's, if not those of the run that this was made for."""
        config = self._experiment.config
        moved = with_tables(state, None) if self._feed else dense(state, config.clients)
        placed, on_devices = self._everywhere((moved, inputs))
        placed = replace(placed, key=jax.random.wrap_key_data(placed.key))
        if self._feed:
            placed = self._feed.start(state, placed, inputs, rounds or config.rounds)
        return placed, on_devices

    def compile_round(self, lanes: Sequence[Lane]) -> Any:
        """For as many of `lanes` as fit side by side."""
        while True:
            arguments, experiment = self._round_arguments(lanes), self._experiment
            if (key := _key("round", arguments)) in self._compiled:
                return self._compiled[key]
            function = (
                experiment.round_of if self._feed else partial(side_by_side, experiment.round)
            )
            compiled = self._compile("round", jax.jit(function), *arguments)
            data = (self._train or arguments[2:] * 2, self._tests)  # The next share is there too.
            data_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(data))
            fit = self._agreed(fit_of(compiled, data_bytes, device_memory()))
            if fit.runs >= 1 or not self._shrink(fit):
                return compiled

    def train_round(self, lanes: Sequence[Lane]) -> tuple[list[tuple[State, RoundInfo]], float]:
        """Each lane's next state and report, on the devices, and the seconds that all took."""
        results, started = [], time.perf_counter() - self.compile_seconds
        while rest := lanes[len(results) :]:
            try:
                round = self.compile_round(rest)
                trained = jax.block_until_ready(round(*self._round_arguments(rest)))
            except jax.errors.JaxRuntimeError as error:
                if not (is_out_of_memory(error) and self._retries and self._shrink(OUT_OF_MEMORY)):
                    raise
                continue
            if self._feed:
                state, info = trained
                trained = [(self._feed.after(rest[0][0], state, info.clients), info)]
            results += trained[: len(rest)]
        return results, time.perf_counter() - self.compile_seconds - started

    def test(self, state: State, inputs: RunInputs) -> dict[str, jax.Array]:
        return jax.block_until_ready(self.compile_test(state, inputs)())

    def compile_test(self, state: State, inputs: RunInputs) -> Callable[[], PyTree]:
        state = self._feed.for_testing(state) if self._feed else state
        arguments = (*self._local((state, inputs, self._train)), self._tests)
        return partial(self._compile("test", jax.jit(self._evaluate), *arguments), *arguments)

    def _start(self, key: jax.Array, inputs: RunInputs, train: PyTree, weights: PyTree) -> State:
        return self._experiment.initial_state(key, inputs, train or self._on_host["train"], weights)

    def _evaluate(self, state: State, inputs: RunInputs, train: PyTree, tests: PyTree) -> PyTree:
        state = self._feed.with_host_tables(state) if self._feed else state
        return self._experiment.evaluate(state, inputs, {"train": train} | tests | self._on_host)

    def _as_first(self, state: State) -> State:
        return with_tables(state, tables_of(state), np.array([UNDRAWN])) if self._feed else state

    def _round_arguments(self, lanes: Sequence[Lane]) -> tuple[Any, ...]:
        if self._feed:
            state, inputs = lanes[0]
            return inputs.hyperparameters, *self._feed.arguments(state)
        return [*lanes, *[lanes[-1]] * self.lanes][: self.lanes], self._train

    def _agreed(self, fit: Fit) -> Fit:
        """Among several hosts, the tightest."""
        return fit

    def _shrink(self, fit: Fit) -> bool:
        experiment, runs = self._experiment, None if self._lanes_fixed else self.lanes
        smaller = shrink(experiment.config, self.tuning, experiment.devices, runs, fit)
        if smaller is None:
            return False
        self._experiment = replace(experiment, given_tuning=smaller[0])
        self.lanes = smaller[1] or self.lanes
        self._compiled = {key: each for key, each in [*self._compiled.items()] if key[0] != "round"}
        runs_too = f" --runs-at-once={self.lanes}" * (runs not in (None, self.lanes))
        self._notify(f"To fit the memory: --client-chunk={self.tuning.client_chunk}{runs_too}")
        return True

    def _start_arguments(self, experiment: Experiment) -> tuple[Any, ...]:
        key = jax.random.key(experiment.config.seed)
        return key, experiment.inputs, self._local(self._train)

    def _compile(self, name: str, jitted: Any, *arguments: Any) -> Any:
        if (key := _key(name, arguments)) not in self._compiled:
            started = time.perf_counter()
            compiled = jitted.lower(*arguments).compile(compiler_options(self.tuning))
            self._compiled[key] = compiled
            self.compile_seconds += time.perf_counter() - started
        return self._compiled[key]

    def _everywhere(self, tree: PyTree) -> PyTree:
        if self._experiment.mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self._experiment.mesh, PartitionSpec())

        # `device_put` would send every host's copy to the others, to compare them.
        def place(leaf: Any) -> jax.Array:
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, sharding, lambda _: array)

        return jax.tree.map(place, tree)

    def _local(self, tree: PyTree) -> PyTree:
        if self._experiment.mesh is None:
            return tree
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def side_by_side(
    round: Callable[..., tuple[State, RoundInfo]], lanes: list[Lane], data: PyTree
) -> list[tuple[State, RoundInfo]]:
    if len(lanes) == 1:
        return [round(*lanes[0], data)]
    stacked = jax.tree.map(_stack, *lanes, is_leaf=lambda node: isinstance(node, Clients))
    results = jax.vmap(round, (0, 0, None))(*stacked, data)
    return [take_rows(results, lane) for lane in range(len(lanes))]


def _stack(*nodes: Any) -> PyTree:
    """Only tables of clients' rows can differ in shape, and padding changes none of their draws."""
    if isinstance(nodes[0], Clients):
        tables = aligned([clients.table for clients in nodes])
        nodes = tuple(changed(each, table=table) for each, table in zip(nodes, tables, strict=True))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *nodes)


def _key(name: str, arguments: PyTree) -> tuple[Any, ...]:
    # Where clients' sizes differ, the largest depends on the seed.
    leaves, structure = jax.tree.flatten(arguments)
    return name, structure, tuple(map(jnp.shape, leaves))


def _with_plain_key(state: State) -> State:
    return replace(state, key=jax.random.key_data(state.key))
