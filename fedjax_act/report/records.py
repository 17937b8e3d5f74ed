"""Finding run folders, and reading what a report needs of each."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.config.parts.task import TASKS
from fedjax_act.config.settle import resolve
from fedjax_act.errors import InputError
from fedjax_act.report.intervals import Sampling, Value
from fedjax_act.report.last_tests import EachClient, read_last_test
from fedjax_act.report.units import shown
from fedjax_act.storage import resume, run_folder
from fedjax_act.storage.picks import Pick, read_picks
from fedjax_act.storage.saved_config import SavedConfig
from fedjax_act.storage.stored_run import UNFINISHED, StoredRun, open_run
from fedjax_act.tasks.scores import (
    CLIENT_STATISTICS,
    CLOCK,
    UNSEEN_STATISTICS,
    Score,
    choose_score,
    summarize,
)
from fedjax_act.tasks.task import LOSS

LOSSES = {"train_loss": "Training loss", f"test_{LOSS}": "Test loss"}  # Every task has these.
JUDGES = ("clients", "server")
ROUNDS, SECONDS = "rounds", "seconds"  # in which the way to a target is measured
_COSTS = ("epsilon", "bytes_up", "bytes_down", CLOCK)
_STATUSES = ("finished", "stopped", "paused", "diverged", "interrupted", "failed", UNFINISHED)
_ROUNDING = 1e-7  # Metrics are float32, in which 9 of 10 is less than 0.9.


@dataclass(frozen=True, kw_only=True)
class Record:
    """A record is one run, judged by one score. It keeps arrays, since lines take more memory."""

    folder: Path
    name: str  # its path from the folder that was searched
    config: Config  # resolved
    saved: SavedConfig
    status: str
    reason: str
    at_chance: bool
    class_names: tuple[str, ...]
    score: Score
    # The score in the report's unit: "final", "best", "picked", "picked_validation" and each of
    # CLIENT_STATISTICS and UNSEEN_STATISTICS, as far as the run has them.
    results: dict[str, float]
    picked_round: int | None
    curves: dict[str, np.ndarray]  # the score, losses and costs by round; NaN where not measured
    is_personal: bool  # whether its clients have models of their own
    sampling: Sampling | None  # what its final score owes to the test samples, if that is known
    clients: EachClient | None
    pick: Pick | None = None  # what [tune] chose for it

    @property
    def rounds(self) -> int:
        return len(self.curves["train_loss"])

    def value(self, kind: str) -> Value:
        """Returns one of `results`. Any test of the score is taken to be as exact as the last."""
        is_tested_score = kind in ("final", "best", "picked")
        if is_tested_score or (kind == "mean" and self.score.by_clients):
            return Value(self.results[kind], self.sampling)
        return Value(self.results[kind])

    def way_to(self, target: float, unit: str) -> float | None:
        """Returns the rounds, or the simulated seconds, up to the first test that reaches it."""
        merits = self.score.merit(self.curves[self.score.test_key])
        reached = np.flatnonzero(merits >= self.score.merit(target) - _ROUNDING * abs(target))
        if not len(reached) or (unit == SECONDS and not self.config.has_clock):
            return None
        return int(reached[0]) + 1 if unit == ROUNDS else float(self.spent(CLOCK)[reached[0]])

    def spent(self, cost: str) -> np.ndarray:
        """Returns "epsilon", "clock", or "bytes_up" or "bytes_down" in MB, up to each round."""
        return self.curves[cost].cumsum() / 1e6 if cost.startswith("bytes") else self.curves[cost]


def read_records(
    roots: Sequence[Path], score_name: str | None = None, judge: str | None = None
) -> tuple[list[Record], list[str]]:
    """Returns the runs, and what is wrong with each folder that was passed over.

    A run is judged by the named score if it has that, and otherwise by its own. Unless `judge` is
    one of `JUDGES`, all are judged by their clients if any has personal models.
    """
    opened, damaged, seen = [], [], set()
    by_clients = judge == "clients"
    for root in roots:
        for folder in run_folder.find_runs(root, seen, damaged):
            name = folder.relative_to(root) if len(roots) == 1 and folder != root else folder
            with _passing_over(folder, damaged):
                run = open_run(folder)
                if judge is None and not by_clients:
                    by_clients = run.score.by_clients
                opened.append((run, name.as_posix()))
    records = []
    for run, name in opened:
        with _passing_over(run.folder, damaged):
            # A copy, so that the lines that it reads are freed.
            records.append(_read(replace(run), name, score_name, by_clients))
    if [run.folder for run in records] == list(roots[:1]):  # One trial may be asked for by name.
        return records, damaged
    return _without_trials(records), damaged


@contextmanager
def _passing_over(folder: Path, damaged: list[str]) -> Generator[None]:
    try:
        yield
    except InputError as error:
        damaged.append(str(error))
    except OSError as error:
        damaged.append(f"{error.filename or folder}: {error.strerror}.")


def _without_trials(records: list[Record]) -> list[Record]:
    """Drops the trials of `[tune]` that lost. One stands for a setting that has no pick yet."""
    picks_in = cache(read_picks)
    kept = []
    for run in records:
        folder = run.folder.resolve()
        picks = picks_in(folder.parent)
        if pick := picks.undecided.get(folder.name):
            kept.append(replace(run, pick=pick, status=UNFINISHED, reason="It is being tuned."))
        elif folder.name not in picks.set_aside:
            kept.append(replace(run, pick=picks.by_run.get(folder.name)))
    return kept


def _read(run: StoredRun, name: str, score_name: str | None, by_clients: bool) -> Record:
    resume.check_unedited(run.folder, run.config)
    score = run.score
    if score_name:
        with suppress(InputError):
            score = choose_score(run.saved.scores, score_name)
    score = score._replace(by_clients=by_clients)
    curves = {key: _curve(run, key) for key in (*score.keys, *LOSSES, *_COSTS)}
    if not run.config.has_clock:  # A callback may log something else under that name.
        curves[CLOCK] = np.full(len(run.lines), np.nan)
    elif not (curves[CLOCK] >= 0).all():
        raise InputError(f"{run.folder / run_folder.METRICS} is damaged: it lacks a {CLOCK}.")
    _check_undamaged(run, score.of_server, curves[score.of_server.test_key])

    summary, standing = run.summary or {}, summarize(run.lines, [score], score)
    results = _results(standing, score)
    status, reason = run.status, str(summary.get("reason") or "")
    if status == "finished" and "final" not in results:
        status, reason = "unscored", f"Its last {score.label} is not finite."
        if score.test_key not in run.lines[-1]:
            reason = "It has no clients' scores. --judge=server compares the servers' models."
    sampling, clients = read_last_test(run, score) if status == "finished" else (None, None)
    return Record(
        folder=run.folder,
        name=name,
        config=resolve(run.config),
        saved=run.saved,
        status=status,
        reason=reason,
        at_chance=run.at_chance and status == "finished",
        class_names=tuple(map(str, summary.get("class_names", []))),
        score=score,
        results=results,
        picked_round=standing.get("picked_round"),
        curves=curves,
        is_personal=run.score.by_clients,
        sampling=sampling,
        clients=clients,
    )


def _results(standing: dict[str, Any], score: Score) -> dict[str, float]:
    keys = {
        kind: f"{kind}_{score.name}" for kind in ("final", "best", "picked", "picked_validation")
    }
    keys |= {kind: score.client_key(kind) for kind in CLIENT_STATISTICS + UNSEEN_STATISTICS}
    return {
        kind: shown(score, float(standing[key]))
        for kind, key in keys.items()
        if standing.get(key) is not None
    }


def _curve(run: StoredRun, key: str) -> np.ndarray:
    values = [line.get(key) for line in run.lines]
    if set(map(type, values)) <= {float, int, type(None)}:
        curve = np.array(values, float)
        if not (np.abs(curve) > 1e300).any():
            return curve
    raise InputError(f"{run.folder / run_folder.METRICS} is damaged: it has an impossible {key}.")


def _check_undamaged(run: StoredRun, score: Score, tested: np.ndarray) -> None:
    metrics, lines = run.folder / run_folder.METRICS, run.lines
    # A user's percentage, such as a relative error, may be above 100.
    if run.config.task in TASKS and score.percent and (np.abs(tested) > 1).any():
        raise InputError(f"{metrics} is damaged: {score.test_key} is a share, but goes above 1.")
    if [line.get("round") for line in lines] != list(range(1, len(lines) + 1)):
        raise InputError(f"{metrics} is damaged: its rounds are not 1, 2, 3...")
    class_names = (run.summary or {}).get("class_names", [])
    if run.status not in _STATUSES or not isinstance(class_names, list):
        raise InputError(
            f"{run.folder / run_folder.SUMMARY} is damaged: it is not a run's summary."
        )
    is_whole = len(lines) == run.config.rounds and score.test_key in lines[-1]
    if run.status == "finished" and not is_whole:
        raise InputError(f"{metrics} is damaged: it lacks the last test.")
