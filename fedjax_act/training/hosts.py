"""One run over several hosts. Process 0 decides and writes, and tells the others what to compute.

So only process 0 needs the run folder, and no two processes can disagree on when to stop.
"""

import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedjax_act.config.config import Config
from fedjax_act.config.parts.data import load_data
from fedjax_act.config.user_code import UserCode
from fedjax_act.errors import InputError
from fedjax_act.federated.state import State, tables_of
from fedjax_act.storage.client_rows import with_tables
from fedjax_act.training.cluster import Cluster
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.device import visible_mesh
from fedjax_act.training.experiment import Experiment, RunInputs, build_experiment
from fedjax_act.training.feeds import PlacedRun, Trained
from fedjax_act.training.signals import Interrupted, signals_noted
from fedjax_act.training.tuning import Fit, Tuning
from fedjax_act.trees import PyTree

_EXIT = "exit"


class _SharedRound(CompiledRound):
    """Each process has one, and they meet before each step that involves all devices."""

    _retries = False  # The others would be waiting in a collective.

    def __init__(
        self,
        cluster: Cluster,
        experiment: Experiment,
        notify: Callable[[str], None],
        signals: Sequence[int] = (),
    ) -> None:
        self._cluster, self._signals = cluster, signals
        super().__init__(experiment, notify=notify)

    def to_devices(self, state: State, inputs: RunInputs, rounds: int | None = None) -> PlacedRun:
        self._meet()
        leads = self._cluster.number == 0
        ids = getattr(state, "client_ids", None)
        rows = len(self._experiment.inputs.clients.sizes) if ids is None else len(ids)
        past = state.past_models
        versions = 0 if past is None else len(past.versions)
        rows, compact, versions = self._cluster.exchange([rows, ids is not None, versions])[0]
        tables = tables_of(state)
        if not leads:
            tables = _blank_rows(tables, rows)
            state = replace(state, past_models=_blank_rows(past, versions))
            ids = np.zeros(rows, int) if compact else None
        sent = with_tables(state, tables), ids, inputs
        state, ids, inputs = multihost_utils.broadcast_one_to_all(sent, leads)
        return super().to_devices(with_tables(state, tables_of(state), ids), inputs, rounds)

    def train_round(self, runs: Sequence[PlacedRun]) -> tuple[list[Trained], float]:
        self._meet()
        return super().train_round(runs)

    def _agreed(self, fit: Fit) -> Fit:
        return Fit(*min(self._cluster.exchange(fit)))

    def _meet(self) -> None:
        """Waits for the other processes. A signal to any of them stops them all."""
        for signals in self._cluster.exchange([*self._signals]):
            if signals:
                raise Interrupted(signals[0])


class Leader:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def announce(self, config: Config, chosen: Sequence[str]) -> None:
        """Sends the options before the data is loaded, so that all hosts load side by side."""
        order = {"host": socket.gethostname(), "config": asdict(config), "chosen": list(chosen)}
        self._cluster.exchange(order)

    def compiled(self, experiment: Experiment, notify: Callable[[str], None]) -> CompiledRound:
        own = {"checksum": _checksums(experiment), "tuning": asdict(experiment.tuning)}
        for process, reply in enumerate(self._cluster.exchange(own)):
            if reply.get("checksum") != own["checksum"]:
                problem = reply.get("error", "its code or its data differs from process 0's.")
                raise InputError(f"Process {process}: {problem}")
        return _SharedRound(self._cluster, experiment, notify)

    def dismiss(self, exit_code: int) -> None:
        self._cluster.post(_EXIT, exit_code)
        jax.distributed.shutdown()


def follow(cluster: Cluster, code: UserCode, notify: Callable[[str], None]) -> int:
    """Does as process 0 says, and returns its exit code.

    A signal is passed on and not obeyed: to leave before process 0 has saved would abort it.
    """
    failures: list[Exception] = []

    def work() -> None:
        try:
            _train(cluster, code, notify, signals)
        except Interrupted:
            return
        except Exception as error:
            failures.append(error)

    with signals_noted() as signals:
        threading.Thread(target=work, daemon=True).start()
        while not (exit_code := cluster.poll(_EXIT)):
            if failures:
                raise failures[0]
        jax.distributed.shutdown()
    return exit_code[0]


def _blank_rows(tree: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda column: np.zeros((rows, *column.shape[1:]), column.dtype), tree)


def _checksums(experiment: Experiment) -> dict[str, str]:
    return {"data": experiment.data_checksum, **experiment.checksums}


def _train(
    cluster: Cluster, code: UserCode, notify: Callable[[str], None], signals: Sequence[int]
) -> None:
    order: dict[str, Any] = cluster.exchange(None)[0]
    notify(f"Process {cluster.number} follows {order['host']}, which writes the run.")
    try:
        config = Config(**order["config"])
        dataset = load_data(config, code)
        experiment = build_experiment(config, dataset, visible_mesh(), code, chosen=order["chosen"])
    except (InputError, OSError, MemoryError) as error:
        cluster.exchange({"error": str(error)})
        return
    replies = cluster.exchange({"checksum": _checksums(experiment)})
    if any(reply.get("checksum") != _checksums(experiment) for reply in replies):
        return
    experiment = replace(experiment, given_tuning=Tuning(**replies[0]["tuning"]))
    compiled = _SharedRound(cluster, experiment, lambda _: None, signals)
    shapes = compiled.state_shapes()
    shapes = with_tables(shapes, tables_of(shapes))
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    placed = compiled.to_devices(blank, experiment.inputs)
    while True:
        [trained], _ = compiled.train_round([placed])
        placed = placed._replace(state=trained.state)
