"""One run in progress: its state, and what it writes as rounds end."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn

from fedjax_act.config.hyperparameters import hyperparameters_of
from fedjax_act.config.parts.norm import has_frozen_statistics
from fedjax_act.config.parts.privacy import epsilon_after
from fedjax_act.data.tokenizer import TOKENIZER
from fedjax_act.errors import InputError
from fedjax_act.federated.loss import Variables
from fedjax_act.federated.state import RoundInfo, State
from fedjax_act.storage import checkpoints, resume, run_folder
from fedjax_act.storage.client_rows import compact, drawn_clients
from fedjax_act.storage.lock import FolderLock
from fedjax_act.storage.partition_file import write_partition
from fedjax_act.storage.saved_config import read_config
from fedjax_act.storage.secret import read_secret, write_secret
from fedjax_act.tasks.scores import Line
from fedjax_act.tasks.task import LOSS
from fedjax_act.training.callbacks import Callback, Progress, added_metrics
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.curves import Curves
from fedjax_act.training.device import describe_failure
from fedjax_act.training.experiment import Experiment
from fedjax_act.training.feeds import PlacedRun
from fedjax_act.training.last_test import describe_last_test
from fedjax_act.training.round_lines import check_not_logged, training_line
from fedjax_act.training.scoring import Tested
from fedjax_act.training.setup_and_summary import Ending, judge_ending, write_config, write_summary
from fedjax_act.training.signals import signals_deferred
from fedjax_act.training.trackers.flags import trackers_of

_NAMING_CLIENTS = ("clients", "diverged_clients")
_WORK_PER_SAVE = 5  # A state of many gigabytes is saved less often, so that most time trains.


class TrainedRound(NamedTuple):
    """What the devices hand over of one round."""

    state: State
    info: RoundInfo
    tests: Tested | None  # None if the round was not tested
    seconds: float


class Run:
    """A run that is training. It starts from the locked folder's checkpoint, if that has one.

    A round's line is on the disk before its checkpoint, and lines beyond the checkpoint are
    dropped on resuming. So wherever the process dies, each round ends up recorded once.
    """

    def __init__(
        self,
        experiment: Experiment,
        compiled: CompiledRound,
        lock: FolderLock,
        *,
        preset: str | None = None,
        callbacks: Sequence[Callback] = (),
        pause_at: int | None = None,
        draws_curves: bool = True,
    ) -> None:
        config = experiment.config
        self.experiment = experiment
        self.folder = lock.folder
        self.placed: PlacedRun | None = None  # as of the last recorded round, once it has started
        self.pause_at = pause_at  # the round after which it is put aside, to be continued later
        self.status: str | None = None
        self.error: BaseException | None = None
        self._compiled = compiled
        self._lock = lock
        self._preset = preset
        self._callbacks = [*callbacks, *trackers_of(config, callbacks)]
        self._started: list[Callback] = [Curves(experiment)] if draws_curves else []
        self._stop_asked = False
        self._compile_seconds_before = compiled.compile_seconds
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._options = resume.fixed_options(config)

        # Whatever can refuse the folder comes before the first change to it.
        self.rounds_done = 0
        self._inputs = experiment.inputs
        self._restored: State | None = None
        self._drawn: set[int] = set()
        checkpoint = checkpoints.newest(self.folder)
        if checkpoint:
            self._restore(checkpoint)
        else:
            self._earlier_code = {name: [each] for name, each in experiment.start.checksums.items()}
        with signals_deferred():
            (self.folder / run_folder.SUMMARY).unlink(missing_ok=True)
            self._write_config()
            if config.has_secret and not checkpoint:  # Noise that is used twice would cancel.
                write_secret(self.folder, self._inputs.hyperparameters["secret"])
            if not (checkpoint and (self.folder / run_folder.PARTITION).exists()):
                clients, dataset = experiment.clients, experiment.dataset
                write_partition(self.folder, clients, dataset, config.has_natural_clients)
            if tokenizer := experiment.dataset.tokenizer:
                run_folder.write_atomically(self.folder / TOKENIZER, tokenizer.saved.encode())
            run_folder.keep_metrics(self.folder, self.rounds_done)
            if self.rounds_done < config.rounds:
                (self.folder / run_folder.LAST_TEST).unlink(missing_ok=True)

    def start(self) -> None:
        rounds = self.experiment.config.rounds
        state = self._restored or self._compiled.initial_state(self.experiment)
        self.placed = self._compiled.to_devices(state, self._inputs, rounds)
        self._restored = None  # It may be large.
        for callback in self._callbacks:
            callback.on_start(self._progress(self.rounds_done, {}))
            self._started.append(callback)
        if self.rounds_done == rounds:
            self._finish()

    def record(self, trained: TrainedRound) -> None:
        """Takes in the next round. A diverged one is logged, and the state before it is kept."""
        assert self.placed is not None
        config, state = self.experiment.config, trained.state
        round = self.rounds_done + 1
        line, divergence = self._line_of(round, trained)
        progress = self._progress(round, line, state)
        if divergence is None:
            line |= self._ask_callbacks(progress, was_tested=trained.tests is not None)
        line = {name: _strict(value) for name, value in line.items()}
        with signals_deferred():
            if self._written_tuning != self._compiled.tuning:  # It has shrunk to fit.
                self._write_config()
            run_folder.append_metrics(self.folder, line)
            if divergence is None:
                if round in config.keep_rounds:
                    checkpoints.keep(self.folder, self._storable(state), self._options)
                self.placed = self.placed._replace(state=state)
                self.rounds_done = round
                self._compiled.forget_before(state)
        for callback in self._started:
            callback.on_record(replace(progress, metrics={**line}))
        if divergence is not None:
            self._end(Ending("diverged", divergence))
        elif round == config.rounds:
            self._finish()
        elif self._stop_asked:
            self._end(Ending("stopped", f"A callback stopped the run after round {round}."))
        elif round == self.pause_at:
            self._end(Ending("paused", f"It is a trial of [tune], judged after round {round}."))
        elif self._is_time_to_save():
            self._save()

    def abort(self, error: BaseException) -> None:
        """Keeps as much as can still be written."""
        self.error = error
        if self.status is not None:
            return
        if isinstance(error, KeyboardInterrupt | SystemExit):
            ending = Ending("interrupted")
        else:
            ending = Ending("failed", describe_failure(error))
        with signals_deferred():
            with suppress(Exception):  # It may be what failed.
                self._save()
            with suppress(OSError):
                self._close(ending)

    def _restore(self, checkpoint: Path) -> None:
        self._restored = checkpoints.restore(checkpoint, self._compiled.state_shapes())
        self.rounds_done = int(self._restored.round)
        if len(run_folder.read_metrics(self.folder, self.rounds_done)) < self.rounds_done:
            raise InputError(
                f"{self.folder / run_folder.METRICS} has fewer rounds than the checkpoint. "
                "Put back a whole copy."
            )
        self._drawn = drawn_clients(self._restored)
        if self.experiment.config.has_secret:
            values = self._inputs.hyperparameters | {"secret": read_secret(self.folder)}
            self._inputs = self._inputs._replace(hyperparameters=values)
        self._earlier_code = read_config(self.folder).checksums
        if self.rounds_done == 0:  # No code has trained it yet.
            self._earlier_code = {n: each for n, each in self._earlier_code.items() if n == "init"}

    def _write_config(self) -> None:
        tuning = self._compiled.tuning
        write_config(self.folder, self.experiment, self._preset, tuning, self._earlier_code)
        self._written_tuning = tuning

    def _line_of(self, round: int, trained: TrainedRound) -> tuple[Line, str | None]:
        """Returns the round's line of metrics, and why the run has diverged, if it has.

        It keeps the details of the last test, which are thus on the disk before its checkpoint.
        """
        config = self.experiment.config
        on_devices = trained.info, trained.tests, trained.state.diverged
        info, tests, diverged = self._compiled.fetch(on_devices)
        frozen = has_frozen_statistics(config, round)
        unsent_bytes = self.experiment.traits.statistics_bytes if frozen else (0, 0)
        line = training_line(config, round, info, trained.seconds, unsent_bytes)
        self._drawn.update(line["clients"])
        if config.is_private:
            line["epsilon"] = epsilon_after(config, round)
            line["epsilon_simulated"] = config.simulates_privacy
        if config.has_secret:  # The account counts on nobody knowing who took part.
            line = {name: value for name, value in line.items() if name not in _NAMING_CLIENTS}
        if diverged:
            return line, f"In round {round}, {_not_finite(line.get('diverged_clients', []))}."
        if tests is not None:
            scoring = self.experiment.scoring(tests)
            line |= scoring.line()
            # The round in which a private run ends is published, so no sample may decide it.
            loss = line[self.experiment.judged(LOSS).test_key]
            if not (math.isfinite(loss) or config.reads_privately):
                return line, f"After round {round}, the test loss was not finite."
            if round == config.rounds:
                last_test = describe_last_test(self.experiment, scoring, round)
                run_folder.write_json(self.folder / run_folder.LAST_TEST, last_test, indent=None)
        return line, None

    def _ask_callbacks(self, progress: Progress, was_tested: bool) -> Line:
        """Returns the metrics that the callbacks add. Each sees those of the ones before it."""
        hooks = [callback.on_round for callback in self._started]
        if was_tested:
            hooks = [callback.on_test for callback in self._started] + hooks
        added: Line = {}
        for hook in hooks:
            returned = hook(replace(progress, metrics=progress.metrics | added))
            added |= added_metrics(returned, self.experiment.scores.values())
        check_not_logged(self.experiment.config, added)
        return added

    def _progress(self, round: int, line: Line, state: State | None = None) -> Progress:
        def fetch_variables() -> Variables:
            assert self.placed is not None
            return self._compiled.fetch((state or self.placed.state).tested)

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
        return self.experiment.model(hyperparameters_of(self.experiment.config))

    def _finish(self) -> None:
        self._end(judge_ending(self.experiment, run_folder.read_metrics(self.folder)))

    def _end(self, ending: Ending) -> None:
        with signals_deferred():
            self._save()
            self._close(ending)

    def _storable(self, state: State) -> State:
        return compact(self._compiled.to_host(state), self._drawn)

    def _is_time_to_save(self) -> bool:
        wanted = self.experiment.config.checkpoint_seconds
        if wanted == 0:
            return True
        return time.monotonic() - self._saved_at >= max(wanted, _WORK_PER_SAVE * self._save_seconds)

    def _save(self) -> None:
        if self.placed is None:
            return
        started = time.monotonic()
        with signals_deferred():
            run_folder.sync_metrics(self.folder)
            checkpoints.save(self.folder, self._storable(self.placed.state), self._options)
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started

    def _close(self, ending: Ending) -> None:
        self.status = ending.status
        # In the reverse order, and each even if another fails. The summary comes last, because
        # it tells a sweep that nothing is missing.
        with self._lock, ExitStack() as endings:
            compile_seconds = self._compiled.compile_seconds - self._compile_seconds_before
            endings.callback(write_summary, self.folder, self.experiment, ending, compile_seconds)
            for callback in self._started:
                endings.callback(callback.on_end, self._progress(self.rounds_done, {}))


def _not_finite(clients: list[int]) -> str:
    if not clients:
        return "the server's weights were not finite"
    if len(clients) == 1:
        return f"the loss or weights of client {clients[0]} were not finite"
    named = ", ".join(map(str, clients[:10]))
    if len(clients) > 10:
        named += ", ..."
    return f"the loss or weights of clients {named} were not finite"


def _strict(value: Any) -> Any:
    """Returns the value as strict JSON can hold it."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
