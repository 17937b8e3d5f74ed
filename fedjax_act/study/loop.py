"""The round loop: compile once, then train, test and record until the run ends."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedjax_act.federated.algorithm import RoundInfo
from fedjax_act.study import run_folder
from fedjax_act.study.experiment import Experiment
from fedjax_act.study.signals import signals_deferred


@dataclass
class _Totals:
    compile_seconds: float = 0.0
    training_seconds: float = 0.0
    images: int = 0


class CompiledRun:
    """An experiment's data and state on the device, with its round and test compiled."""

    def __init__(self, experiment: Experiment) -> None:
        self._train, self._clients, self._test = jax.device_put(
            (experiment.dataset.train, experiment.clients, experiment.dataset.test)
        )
        key = jax.random.key(experiment.config.seed)
        self.state = jax.jit(experiment.initial_state)(key, self._train, self._clients)
        round = jax.jit(experiment.round, donate_argnums=0)
        self._round = round.lower(self.state, self._train, self._clients).compile()
        evaluate = jax.jit(experiment.evaluate)
        self._evaluate = evaluate.lower(self.state, self._train, self._test).compile()
        jax.block_until_ready(self.state)

    def train_round(self) -> RoundInfo:
        self.state, info = self._round(self.state, self._train, self._clients)
        return _to_host(info)

    def test(self) -> dict[str, float]:
        metrics = _to_host(self._evaluate(self.state, self._train, self._test))
        return {name: float(value) for name, value in metrics.items()}


def run_rounds(
    experiment: Experiment,
    folder: Path,
    on_round: Callable[[dict[str, Any]], None],
    preset: str | None = None,
) -> dict[str, Any]:
    """Run into `folder` and return the summary, which is written however the run ends."""
    totals = _Totals()
    try:
        with signals_deferred():
            run_folder.write_setup(folder, experiment, preset)
        reason = _loop(experiment, folder, totals, on_round)
    except KeyboardInterrupt:
        _summarize(experiment, folder, totals, "interrupted", None)
        raise
    except Exception as error:
        _summarize(experiment, folder, totals, "failed", f"{type(error).__name__}: {error}")
        raise
    return _summarize(experiment, folder, totals, "diverged" if reason else "finished", reason)


def _loop(
    experiment: Experiment,
    folder: Path,
    totals: _Totals,
    on_round: Callable[[dict[str, Any]], None],
) -> str | None:
    """Returns why the run diverged, if it did."""
    config = experiment.config
    started = time.perf_counter()
    run = CompiledRun(experiment)
    totals.compile_seconds = time.perf_counter() - started

    for round in range(1, config.rounds + 1):
        started = time.perf_counter()
        info = run.train_round()
        seconds = time.perf_counter() - started
        totals.training_seconds += seconds
        totals.images += int(info.samples)
        line = {
            "round": round,
            "clients": info.clients.tolist(),
            "train_loss": float(info.train_loss),
            "seconds": seconds,
        }
        if culprits := np.asarray(info.clients)[info.client_diverged].tolist():
            line["diverged_clients"] = culprits

        reason = None
        if run.state.diverged:
            reason = f"In round {round}, {_not_finite(culprits)}."
        elif round % config.eval_every == 0 or round == config.rounds:
            line |= run.test()
            if not math.isfinite(line["test_loss"]):
                reason = f"After round {round}, the test loss was not finite."
        line = {name: _strict(value) for name, value in line.items()}
        run_folder.append_metrics(folder, line)
        on_round(line)
        if reason:
            return reason
    return None


def _summarize(
    experiment: Experiment, folder: Path, totals: _Totals, status: str, reason: str | None
) -> dict[str, Any]:
    with signals_deferred():
        # From the file, so that the two agree wherever an interruption fell.
        lines = run_folder.read_metrics(folder)
        accuracies = [line["test_accuracy"] for line in lines if "test_accuracy" in line]
        summary = {
            "status": status,
            "reason": reason,
            "rounds": len(lines),
            "final_accuracy": accuracies[-1] if accuracies else None,
            "best_accuracy": max(accuracies, default=None),
            "class_names": experiment.dataset.class_names,
            "devices_used": 1,
            "images_per_second": totals.images / totals.training_seconds if lines else None,
            "compile_seconds": totals.compile_seconds,
        }
        run_folder.write_json(folder / run_folder.SUMMARY, summary)
    return summary


def _not_finite(clients: list[int]) -> str:
    if not clients:
        return "the server's weights were not finite"
    named = ", ".join(map(str, clients[:10])) + (", ..." if len(clients) > 10 else "")
    return f"the loss or weights of client{'s' * (len(clients) > 1)} {named} were not finite"


def _strict(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _to_host(tree: Any) -> Any:
    # A CPU round can take minutes. This wait gives way to signals, and `device_get`'s does not.
    return jax.device_get(jax.block_until_ready(tree))
