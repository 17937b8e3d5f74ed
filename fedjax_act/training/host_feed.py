"""Feeding a compiled round from the host, where the device cannot hold everything."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_act.data.clients import Cohort
from fedjax_act.data.feed import CohortSamples, OnHost
from fedjax_act.federated.state import State, tables_of
from fedjax_act.storage.client_rows import UNDRAWN, CompactState, with_tables
from fedjax_act.training.client_store import HostTables, Written
from fedjax_act.training.device import device_memory
from fedjax_act.training.experiment import Experiment, RunInputs
from fedjax_act.training.feeds import Feed, PlacedRun, Trained
from fedjax_act.training.placement import Placement
from fedjax_act.trees import PyTree

_TESTS_SHARE = 0.1  # of the device's memory, up to which a split to test on is kept there


class _Share(NamedTuple):
    """One round's cohort, and its samples."""

    ids: np.ndarray
    samples: PyTree
    cohort: Cohort


@dataclass
class _Supply:
    """What one run's rounds have in common, and the shares that are being fetched for them."""

    samples: CohortSamples
    draw: Callable[[int], jax.Array]  # gives the ids of a round's cohort
    fetching: dict[int, Future[_Share]] = field(default_factory=dict)
    placed_round: int = -1
    placed: tuple[Any, ...] = ()  # that round's state, samples and cohort


@dataclass(frozen=True, kw_only=True)
class _FedState(State):
    """A state on the devices, but for its tables."""

    tables: HostTables
    rounds_tried: int
    supply: _Supply


class HostFeed(Feed):
    """Gives the device only a cohort's samples and rows of state. It fetches samples early."""

    most_runs = 1

    def __init__(self, experiment: Experiment, placement: Placement) -> None:
        super().__init__(placement)
        self._experiment = experiment
        self._draw = jax.jit(
            lambda values, key, n: experiment.draw(values, jax.random.wrap_key_data(key), n)
        )
        self._fetcher = ThreadPoolExecutor(1)
        self._tested: HostTables  # those that the compiled test reads
        self.on_device, self.on_host = {}, {}
        room = _TESTS_SHARE * (device_memory() or math.inf)
        trains_in_tests = experiment.traits.adapts or experiment.config.unseen_clients > 0
        for role, split in experiment.dataset.splits.items():
            if (role != "train" or trains_in_tests) and split["x"].nbytes < room:
                self.on_device[role] = jax.device_put(split)
            else:
                self.on_host[role] = jax.tree.map(OnHost.of, split)

    def place(self, state: State, inputs: RunInputs, rounds: int) -> PlacedRun:
        experiment = self._experiment
        draw = partial(self._draw, inputs.hyperparameters, state.key)
        count = experiment.config.clients
        ids = state.client_ids if isinstance(state, CompactState) else np.arange(count)
        tables = HostTables.start(tables_of(state), ids, count, rounds * len(draw(0)))
        train, size = experiment.dataset.train, experiment.config.cohort_size
        samples = CohortSamples(train, inputs.clients, size, experiment.has_padded_cohorts)
        placed = self._placed(with_tables(state, None), inputs)
        fed = _FedState(
            **vars(placed.state),
            tables=tables,
            rounds_tried=int(state.round),
            supply=_Supply(samples, draw),
        )
        return PlacedRun(fed, placed.inputs)

    def round_of(self, experiment: Experiment) -> Callable[..., PyTree]:
        return experiment.round_of

    def arguments(self, runs: Sequence[PlacedRun], width: int) -> tuple[Any, ...]:
        state: Any = runs[0].state
        supply, round = state.supply, state.rounds_tried
        if supply.placed_round != round:
            share = self._next_share(state)
            tables = self._placement.everywhere(state.tables.read(share.ids))
            supply.placed = with_tables(state, tables), share.samples, share.cohort
            supply.placed_round = round
        return runs[0].inputs.hyperparameters, *supply.placed

    def results(self, runs: Sequence[PlacedRun], outputs: PyTree) -> list[Trained]:
        before: Any = runs[0].state
        state, info = outputs
        round = before.rounds_tried + 1
        before.supply.placed_round, before.supply.placed = -1, ()  # Its rows may be large.
        ids, rows = self._placement.fetch((info.clients, tables_of(state)))
        count = int((ids >= 0).sum())  # Padding comes last.
        written = Written(round, ids[:count], jax.tree.map(lambda column: column[:count], rows))
        fed = _FedState(
            **vars(with_tables(state, None)),
            tables=before.tables.after(written),
            rounds_tried=round,
            supply=before.supply,
        )
        return [Trained(fed, info)]

    def data_bytes(self, arguments: tuple[Any, ...]) -> int:
        share = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments[2:]))
        return super().data_bytes(arguments) + 2 * share  # The next round's is there too.

    def first_stored(self, state: State) -> State:
        return with_tables(state, tables_of(state), np.array([UNDRAWN]))

    def to_host(self, state: State) -> State:
        if not isinstance(state, _FedState):
            return super().to_host(state)
        return with_tables(super().to_host(with_tables(state, None)), *state.tables.settled())

    def forget_before(self, state: Any) -> None:
        state.tables.settled()

    def before_test(self, state: Any) -> State:
        self._tested = state.tables
        return with_tables(state, None)

    def inside_test(self, state: State) -> State:
        def read(number: int, clients: np.ndarray) -> np.ndarray:
            known = np.minimum(clients, self._experiment.config.clients - 1)
            column = self._tested.read_column(number, known.ravel())
            return column.reshape(clients.shape + column.shape[1:])

        columns, structure = jax.tree.flatten(self._tested.columns)
        on_host = (
            OnHost(partial(read, number), column.shape, column.dtype)
            for number, column in enumerate(columns)
        )
        return with_tables(state, structure.unflatten(on_host))

    def _next_share(self, state: _FedState) -> _Share:
        supply, round = state.supply, state.rounds_tried
        if state.schedule is not None:  # Its next cohort is known only once this one has trained.
            return self._share(supply, self._placement.local(state.schedule.due).repliers)

        def fetch(round: int) -> _Share:
            return self._share(supply, supply.draw(round))

        share = supply.fetching[round].result() if round in supply.fetching else fetch(round)
        supply.fetching = {round + 1: self._fetcher.submit(fetch, round + 1)}
        return share

    def _share(self, supply: _Supply, drawn: jax.Array) -> _Share:
        ids = np.asarray(drawn)
        samples, cohort = self._placement.everywhere(supply.samples.gather(ids))
        return _Share(ids, samples, cohort)
