"""One run in progress: its state, and what it writes as rounds end."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from fedjax_act.config.stages import epsilon_after
from fedjax_act.errors import InputError
from fedjax_act.federated.algorithm import RoundInfo, State
from fedjax_act.federated.loss import Variables
from fedjax_act.storage import checkpoints, resume, run_folder
from fedjax_act.storage.client_rows import compact, drawn_clients
from fedjax_act.storage.lock import FolderLock
from fedjax_act.storage.partition_file import write_partition
from fedjax_act.storage.saved_config import read_config
from fedjax_act.storage.secret import read_secret, write_secret
from fedjax_act.training.blow_up import lasting_blow_up
from fedjax_act.training.callbacks import Callback, Progress, added_metrics
from fedjax_act.training.compiled import CompiledRound, Lane
from fedjax_act.training.curves import Curves
from fedjax_act.training.device import describe_failure
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.setup_and_summary import Ending, is_at_chance, write_config, write_summary
from fedjax_act.training.signals import signals_deferred
from fedjax_act.training.trackers.flags import trackers_of

Line = dict[str, Any]
_NAMING_CLIENTS = ("clients", "diverged_clients")
_WORK_PER_SAVE = 5  # A state of many gigabytes is saved less often, so that most time trains.


class TrainedRound(NamedTuple):
    """On the devices."""

    state: State
    info: RoundInfo
    scores: dict[str, jax.Array] | None  # if the round was tested
    seconds: float


class Run:
    """Starts from the locked folder's checkpoint, if it has one.

    A round's line is on the disk before its checkpoint, and lines beyond the checkpoint are
    dropped on resuming. So wherever the process dies, each round ends up recorded once.
    """

    lane: Lane

    def __init__(
        self,
        experiment: Experiment,
        compiled: CompiledRound,
        lock: FolderLock,
        *,
        preset: str | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.experiment, self.folder = experiment, lock.folder
        self.status: str | None = None
        self.reason: str | None = None
        self.error: BaseException | None = None
        self._compiled, self._lock, config = compiled, lock, experiment.config
        self._callbacks = [*callbacks, *trackers_of(config, callbacks)]
        self._started: list[Callback] = [Curves(config.title())]
        self._stop_asked, self._blew_up, self._save_seconds = False, False, 0.0
        self._preset, self._tuning = preset, compiled.tuning
        self._compiled_before, self._saved_at = compiled.compile_seconds, time.monotonic()

        # Whatever can refuse the folder comes before the first change to it.
        path = checkpoints.newest(self.folder)
        self._restored = path and checkpoints.restore(path, compiled.state_shapes())
        self.rounds_done = int(self._restored.round) if self._restored else 0
        lines = run_folder.read_metrics(self.folder, self.rounds_done)
        if len(lines) < self.rounds_done:
            raise InputError(
                f"{self.folder / run_folder.METRICS} has fewer rounds than the checkpoint. "
                "Put back a whole copy."
            )
        self._drawn = drawn_clients(self._restored) if self._restored else set()
        self._inputs = experiment.inputs
        if config.has_secret and path:
            secret = {"secret": read_secret(self.folder)}
            self._inputs = self._inputs._replace(
                hyperparameters=self._inputs.hyperparameters | secret
            )
        if path:
            earlier = read_config(self.folder).checksums.items()
            self._earlier_code = {o: each for o, each in earlier if lines or o == "init"}
        else:
            self._earlier_code = {o: [each] for o, each in experiment.start.checksums.items()}
        self._options = resume.fixed_options(config)
        with signals_deferred():
            (self.folder / run_folder.SUMMARY).unlink(missing_ok=True)
            write_config(self.folder, experiment, preset, compiled.tuning, self._earlier_code)
            if config.has_secret and not path:  # Noise that is used twice would cancel.
                write_secret(self.folder, self._inputs.hyperparameters["secret"])
            if not (path and (self.folder / run_folder.PARTITION).exists()):
                clients, dataset = experiment.inputs.clients, experiment.dataset
                write_partition(self.folder, clients, dataset, config.has_natural_clients)
            run_folder.keep_metrics(self.folder, self.rounds_done)

    def start(self) -> None:
        state = self._restored or self._compiled.initial_state(self.experiment)
        inputs, rounds = self._inputs, self.experiment.config.rounds
        self.lane, self._restored = self._compiled.to_devices(state, inputs, rounds), None
        for callback in self._callbacks:
            callback.on_start(self._progress(self.rounds_done, {}))
            self._started.append(callback)
        if self.rounds_done == self.experiment.config.rounds:
            self._finish()

    def record(self, trained: TrainedRound) -> None:
        """Take in the next round. A diverged one is logged, and the state before it is kept."""
        config, round, state = self.experiment.config, self.rounds_done + 1, trained.state
        info, scores, diverged = self._compiled.fetch(
            (trained.info, trained.scores, state.diverged)
        )
        line = _line(round, info, trained.seconds, self.experiment.unsent_bytes(round))
        self._drawn.update(line["clients"])
        if config.is_private:
            line |= {"epsilon": epsilon_after(config, round)}
            line |= {"epsilon_simulated": config.simulates_privacy}
        if config.has_secret:  # The account counts on nobody knowing who took part.
            line = {name: value for name, value in line.items() if name not in _NAMING_CLIENTS}
        reason = None
        if diverged:
            reason = f"In round {round}, {_not_finite(line.get('diverged_clients', []))}."
        elif scores is not None:
            line |= {name: float(score) for name, score in scores.items()}
            # The round in which a private run ends is published, so no sample may decide it.
            if not (math.isfinite(line["test_loss"]) or config.reads_privately):
                reason = f"After round {round}, the test loss was not finite."
        progress = self._progress(round, line, state)
        for hook in [] if reason else ["on_test"] * (scores is not None) + ["on_round"]:
            for callback in self._started:
                line |= added_metrics(getattr(callback, hook)(replace(progress, metrics={**line})))
        line = {name: _strict(value) for name, value in line.items()}
        with signals_deferred():
            if self._tuning != (tuning := self._compiled.tuning):  # It has shrunk to fit.
                write_config(self.folder, self.experiment, self._preset, tuning, self._earlier_code)
                self._tuning = tuning
            run_folder.append_metrics(self.folder, line)
            if reason is None:
                if round in config.keep_rounds:
                    checkpoints.keep(self.folder, self._storable(state), self._options)
                self.lane, self.rounds_done = (state, self.lane[1]), round
        for callback in self._started:
            callback.on_record(replace(progress, metrics={**line}))
        if reason is not None:
            self._end("diverged", reason)
        elif round == config.rounds:
            self._finish()
        elif self._stop_asked:
            self._end("stopped", f"A callback stopped the run after round {round}.")
        elif not config.checkpoint_seconds or time.monotonic() - self._saved_at >= max(
            config.checkpoint_seconds, _WORK_PER_SAVE * self._save_seconds
        ):
            self._save()

    def abort(self, error: BaseException) -> None:
        """Keep as much as can still be written."""
        self.error = error
        if self.status is not None:
            return
        interrupted = isinstance(error, KeyboardInterrupt | SystemExit)
        reason = None if interrupted else describe_failure(error)
        with signals_deferred():
            with suppress(Exception):  # It may be what failed.
                self._save()
            with suppress(OSError):
                self._close("interrupted" if interrupted else "failed", reason)

    def _progress(self, round: int, line: Line, state: State | None = None) -> Progress:
        def fetch_variables() -> Variables:
            return self._compiled.fetch((state or self.lane[0]).tested)

        return Progress(
            round=round,
            metrics=line,
            config=dict(vars(self.experiment.config)),
            folder=self.folder,
            dataset=self.experiment.dataset,
            status=self.status,
            _build_model=lambda: self._model,  # Its standardisation costs a pass over the data.
            _fetch_variables=fetch_variables,
            _stop=lambda: setattr(self, "_stop_asked", True),
        )

    @cached_property
    def _model(self) -> nn.Module:
        return self.experiment.model(self.experiment.inputs.hyperparameters)

    def _finish(self) -> None:
        lines, dataset = run_folder.read_metrics(self.folder), self.experiment.dataset
        at_chance = is_at_chance(lines[-1]["test_accuracy"], dataset.test["y"])
        personal = self.experiment.traits.personal
        reason = lasting_blow_up(lines, len(dataset.class_names), at_chance, personal)
        self._blew_up = reason is not None
        self._end("diverged" if reason else "finished", reason)

    def _end(self, status: str, reason: str | None = None) -> None:
        with signals_deferred():
            self._save()
            self._close(status, reason)

    def _storable(self, state: State) -> State:
        return compact(self._compiled.to_host(state), self._drawn)

    def _save(self) -> None:
        if hasattr(self, "lane"):
            started = time.monotonic()
            with signals_deferred():
                run_folder.sync_metrics(self.folder)
                checkpoints.save(self.folder, self._storable(self.lane[0]), self._options)
            self._saved_at = time.monotonic()
            self._save_seconds = self._saved_at - started

    def _close(self, status: str, reason: str | None) -> None:
        self.status, self.reason = status, reason
        # In the reverse order, and each even if another fails. The summary comes last, because
        # it tells a sweep that nothing is missing.
        with self._lock, ExitStack() as endings:
            compile_seconds = self._compiled.compile_seconds - self._compiled_before
            ending = Ending(status, reason, self._blew_up)
            endings.callback(write_summary, self.folder, self.experiment, ending, compile_seconds)
            for callback in self._started:
                endings.callback(callback.on_end, self._progress(self.rounds_done, {}))


def _line(round: int, info: RoundInfo, seconds: float, unsent_bytes: int) -> Line:
    line = {
        "round": round,
        "clients": info.clients[info.clients >= 0].tolist(),
        "train_loss": float(info.train_loss),
        "images": int(info.samples),
        "seconds": seconds,
        "bytes_up": int(info.senders) * (info.upload_bytes - unsent_bytes),
        "bytes_down": int(info.senders) * (info.download_bytes - unsent_bytes),
        **{name: float(value) for name, value in info.metrics.items()},
    }
    if culprits := info.clients[info.client_diverged].tolist():
        line["diverged_clients"] = culprits
    return line


def _not_finite(clients: list[int]) -> str:
    if not clients:
        return "the server's weights were not finite"
    named = ", ".join(map(str, clients[:10])) + (", ..." if len(clients) > 10 else "")
    return f"the loss or weights of client{'s' * (len(clients) > 1)} {named} were not finite"


def _strict(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
