"""Feeding a compiled round from the host, where the device cannot hold everything."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_act.data.clients import Cohort
from fedjax_act.data.feed import CohortFeed, OnHost
from fedjax_act.federated.algorithm import State, tables_of
from fedjax_act.storage.client_rows import CompactState, with_tables
from fedjax_act.training.client_store import HostTables, Written
from fedjax_act.training.experiment import Experiment, RunInputs
from fedjax_act.trees import PyTree


class _Share(NamedTuple):
    """What one round needs. Its rows of state are on the host, as of the round before."""

    ids: np.ndarray
    samples: PyTree
    cohort: Cohort
    rows: PyTree


@dataclass
class _Ahead:
    """What one run's rounds have in common: its feed, and the shares that are being fetched."""

    feed: CohortFeed
    draw: Callable[[int], jax.Array]  # gives a round's cohort
    fetching: dict[int, Future[_Share]] = field(default_factory=dict)
    latest: tuple[int, Any] = (-1, None)


@dataclass(frozen=True, kw_only=True)
class FedState(State):
    """A state on the devices, but for its tables."""

    tables: HostTables
    rounds_tried: int
    ahead: _Ahead


class HostFeed:
    """Turns a run's state into the arguments of a round on its cohort alone, and back.

    `place` puts arrays on the devices, and `fetch` gets them.
    """

    def __init__(
        self, experiment: Experiment, place: Callable[..., PyTree], fetch: Callable[..., PyTree]
    ) -> None:
        self._experiment, self._place, self._fetch = experiment, place, fetch
        self._draw = jax.jit(
            lambda values, key, n: experiment.draw(values, jax.random.wrap_key_data(key), n)
        )
        self._fetcher, self._tested = ThreadPoolExecutor(1), []

    def start(self, host: State, placed: State, inputs: RunInputs, rounds: int) -> FedState:
        """`placed` is `host` on the devices, without its tables."""
        clients, draw = inputs.clients, partial(self._draw, inputs.hyperparameters, host.key)
        count, size = len(clients.sizes), self._experiment.config.cohort_size
        room = len(draw(0))
        ids = host.client_ids if isinstance(host, CompactState) else np.arange(count)
        tables = HostTables.start(tables_of(host), ids, count, rounds * room)
        feed = CohortFeed(
            self._experiment.dataset.train, clients, size, self._experiment.config.is_private
        )
        ahead = _Ahead(feed, draw)
        return FedState(**vars(placed), tables=tables, rounds_tried=int(host.round), ahead=ahead)

    def arguments(self, state: Any) -> tuple[State, PyTree, Cohort]:
        """The state with its cohort's rows, their samples, and the cohort. Fetches the next."""
        ahead, round = state.ahead, state.rounds_tried
        if ahead.latest[0] != round:
            share = ahead.fetching.pop(round).result() if round in ahead.fetching else None
            ids, samples, cohort, rows = share or self._share(state, round)
            ahead.fetching = {round + 1: self._fetcher.submit(self._share, state, round + 1)}
            tables = self._place(state.tables.refresh(ids, rows))
            ahead.latest = round, (with_tables(state, tables), samples, cohort)
        return ahead.latest[1]

    def after(self, before: Any, trained: State, ids: jax.Array) -> FedState:
        round = before.rounds_tried + 1
        ids, kept = self._fetch((ids, tables_of(trained)))
        count = int((ids >= 0).sum())  # Padding comes last.
        tables = before.tables.after(
            Written(round, *jax.tree.map(lambda a: a[:count], (ids, kept)))
        )
        bare = with_tables(trained, None)
        return FedState(**vars(bare), tables=tables, rounds_tried=round, ahead=before.ahead)

    def for_testing(self, state: Any) -> State:
        """Without tables. A compiled test reads those of the last state that came through here."""
        self._tested[:] = [state.tables]
        return with_tables(state, None)

    def with_host_tables(self, state: State) -> State:
        """Inside a compiled test."""

        def read(number: int, clients: np.ndarray) -> np.ndarray:
            flat = np.minimum(clients, self._experiment.config.clients - 1).ravel()
            column = self._tested[0].read_column(number, flat)
            return column.reshape(clients.shape + column.shape[1:])

        columns, structure = jax.tree.flatten(self._tested[0].columns)
        on_host = (
            OnHost(partial(read, number), column.shape, column.dtype)
            for number, column in enumerate(columns)
        )
        return with_tables(state, structure.unflatten(on_host))

    def _share(self, state: FedState, round: int) -> _Share:
        ids = np.asarray(state.ahead.draw(round))
        samples, cohort = self._place(state.ahead.feed.gather(ids))
        return _Share(ids, samples, cohort, state.tables.read(ids))
