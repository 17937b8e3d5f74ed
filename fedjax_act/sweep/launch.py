"""A sweep from start to end, for `fa.run_sweep` and for the command line."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from fedjax_act.config import checks
from fedjax_act.config.config import OPTIONS
from fedjax_act.config.hyperparameters import structure_of
from fedjax_act.config.objects import name_objects
from fedjax_act.config.options import option
from fedjax_act.config.user_code import UserCode
from fedjax_act.data.sources.labels import some
from fedjax_act.errors import InputError, naming_arguments, without_flags
from fedjax_act.nn.kernels.build import CHOICE_VARIABLE, uses_kernels
from fedjax_act.storage import lock, run_folder
from fedjax_act.storage.picks import read_picks, write_picks
from fedjax_act.sweep.contests import Contest, Stage, current_stage, find_contests
from fedjax_act.sweep.estimate import Work, estimate
from fedjax_act.sweep.grid import STARTS, read_sweep
from fedjax_act.sweep.jobs import Failures, Shared, make_groups, train_group
from fedjax_act.sweep.on_ray import import_ray, run_on_ray
from fedjax_act.sweep.outcomes import ENDED, SWEEP_SUMMARY, write_outcomes
from fedjax_act.sweep.plan import PlannedRun, plan_runs
from fedjax_act.sweep.tuning_news import describe_pick, describe_tuning
from fedjax_act.sweep.workers import (
    Hardware,
    Workers,
    WorkerSlot,
    check_sendable,
    find_hardware,
    make_slots,
    usual_workers,
)
from fedjax_act.training.callbacks import Callback, check_callbacks
from fedjax_act.training.curves import draw_curves
from fedjax_act.training.device import device_memory, unused_accelerator
from fedjax_act.training.progress import Messages
from fedjax_act.training.request import Flags, check_keywords
from fedjax_act.training.run_cost import total_cost
from fedjax_act.training.saved_run import SavedRuns
from fedjax_act.training.signals import signals_deferred


@dataclass(frozen=True, kw_only=True)
class SweepFlags(Flags):
    out: str | None = option(
        None, checks.path, "Holds a folder a run. Left out: runs/ and FILE's name."
    )
    resume: bool = option(True, checks.switch, "A sweep always continues what is in --out.")
    workers: int | None = option(
        None,
        checks.whole(most=1024),
        "Processes on a machine; a GPU can be shared. None: by the devices and the runs.",
    )
    runs_at_once: int | None = option(
        None, checks.whole(), "Runs that a worker vmaps. None: by device."
    )
    ray: str | None = option(
        None, checks.text, "Run on this Ray cluster: auto, local or HOST:PORT."
    )


@naming_arguments()
def run_sweep(
    sweep: str | os.PathLike[str] | Mapping[str, Any],
    *,
    callbacks: Iterable[Callback | Callable[..., Any]] = (),
    quiet: bool = False,
    **options: Any,
) -> SavedRuns:
    """Trains every run of a grid that its folder lacks, as `fedjax-act sweep` does.

    The runs train in this process, unless `workers` or `ray` is given. Then objects and
    callbacks are copied to the workers, and what a callback collects stays there.

    Args:
        sweep: A sweep file, or a dict of the same shape: `{"base": {"preset": "quick"},
            "grid": {"seed": [0, 1, 2]}, "tune": {"lr": [0.01, 0.03, 0.1]}}`. Its values may be
            the objects that `run` takes.
        callbacks: As for `run`. They see every run.
        quiet: Print nothing.
        **options: Any flag of `fedjax-act sweep`, with underscores, such as `out="runs/grid"` or
            `workers=2`. A run's option replaces the sweep's values of it.

    Returns:
        The grid's runs, in its order. Those that diverged are among them, with a warning. The
        trials that lost in "tune" are not. After `dry_run=True` there are none.

    Raises:
        InputError: Some run could not start. Nothing has been written.
        RuntimeError: Some runs failed, after the others were done. The same call tries them again.
    """
    if not isinstance(sweep, str | os.PathLike | Mapping):
        raise InputError(f"sweep must be a file's path or a dict, not {sweep!r}.")
    source = sweep if isinstance(sweep, Mapping) else Path(sweep).expanduser()
    messages, code, watchers = Messages.for_library(quiet), UserCode(), check_callbacks(callbacks)
    given = check_keywords(SweepFlags, name_objects(options, code))
    in_process = not given.keys() & {"workers", "ray"}
    out, outcomes = launch_sweep(source, given, code, watchers, messages, in_process=in_process)
    if failed := [outcome for outcome in outcomes if outcome["status"] not in ENDED]:
        raise RuntimeError(without_flags("\n".join(troubles(failed))))
    for news in troubles(outcomes):
        messages.warn(news)
    return SavedRuns([out / outcome["folder"] for outcome in outcomes], code.objects)


def launch_sweep(
    source: Path | Mapping[str, Any],
    given: dict[str, Any],
    code: UserCode,
    callbacks: Sequence[Callback],
    messages: Messages,
    *,
    in_process: bool,
) -> tuple[Path, list[dict[str, Any]]]:
    """Trains a sweep, and returns its folder and the runs of `sweep.json`.

    `given` holds the checked values of those `SweepFlags` that the user gave.
    """
    if not given.get("resume", True):
        raise InputError("A sweep never overwrites a run. To start afresh, name a new --out.")
    say, address, workers = messages.say, given.get("ray"), given.get("workers")
    options = {name: given[name] for name in (*OPTIONS, *STARTS) if name in given}
    points = read_sweep(source, options, code)
    usual = Path("runs", source.stem if isinstance(source, Path) else "sweep")
    out = Path(given.get("out") or usual).expanduser()
    lock.check_writable(out)
    if (out / run_folder.CONFIG).exists():
        raise InputError(f"--out {out} is one run's folder. Name a folder for the whole sweep.")
    slots, hardware = [WorkerSlot({})], None
    if address:
        import_ray()
    else:
        if in_process:
            hardware = Hardware(jax.default_backend(), 1, device_memory())
        else:
            hardware = find_hardware()
        slots = make_slots(hardware, workers)
        if warning := unused_accelerator(hardware.platform):
            messages.warn(warning)
    if not in_process:
        for name, value in (*code.objects.items(), ("A callback", callbacks)):
            check_sendable(name, value)

    insists = given.get("allow_changed_code", False)
    started, memory = time.perf_counter(), hardware.memory if hardware else None
    contests = find_contests(plan_runs(points, out, memory, messages, code, insists))
    picks, stage = read_picks(out), current_stage(contests)
    missing = [*stage.expected, *(run for run in stage.results if not run.ended)]
    if hardware and not in_process and workers is None:
        slots = make_slots(hardware, usual_workers(hardware, missing))
    for news in describe_tuning(contests):
        say(news)
    say(_describe(contests, stage, missing, out))
    if given.get("dry_run"):
        if missing:
            restarts = sum(contest.restarts for contest in contests if contest.stage().trials)
            planning = time.perf_counter() - started
            processes = 0 if in_process else 1 if address else len(slots)
            _estimate(Work(missing, restarts, planning, processes), say)
        return out, []

    # Settled here, so that the workers neither each build the kernels nor each say why not.
    if missing and not address and not slots[0].accelerated and not uses_kernels():
        slots = [slot._replace(environment={CHOICE_VARIABLE: "jax"}) for slot in slots]
    shared = Shared(given.get("runs_at_once"), code, callbacks, say, insists)
    failures: Failures = {}
    pool = Workers(slots, shared)

    def train(runs: list[PlannedRun]) -> None:
        if address:
            failures.update(run_on_ray(runs, address, workers, shared))
        elif in_process:
            for group in make_groups(runs, 1, shared):
                failures.update(train_group(group, accelerated=False))
        else:
            failures.update(pool.train(make_groups(runs, len(slots), shared)))

    with lock.lock_folder(out), pool:
        tried: set[tuple[Path, int | None]] = set()
        try:
            while True:
                if stage.picks or picks.set_aside:
                    results = {run.folder.name for run in stage.results}
                    write_picks(out, picks.updated(stage.picks, results))
                due = [*stage.trials, *(run for run in stage.results if not run.ended)]
                due = [run for run in due if (run.folder, run.pause_at) not in tried]
                if not due:
                    break
                tried |= {(run.folder, run.pause_at) for run in due}
                train(due)
                stage = current_stage(contests)
        except BaseException:
            with signals_deferred(), suppress(OSError):
                write_outcomes(out, [*stage.results, *stage.trials], failures)
            raise
        # A trial is left waiting only if it failed, and then its setting has no pick.
        outcomes = write_outcomes(out, [*stage.results, *stage.trials], failures)
        winners = {pick.winner for pick in stage.picks}
        for run in stage.results:
            if run.folder.name in winners:  # As a trial, it drew none.
                draw_curves(run.folder, run.experiment)
    for pick in stage.picks:
        say(describe_pick(pick))
    counts = Counter(outcome["status"] for outcome in outcomes)
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if guessing := [outcome["folder"] for outcome in outcomes if outcome["at_chance"]]:
        say(f"Ended at chance: {some(guessing, 10)}.")
    say(f"{tally}. See {out / SWEEP_SUMMARY}")
    return out, outcomes


def troubles(outcomes: list[dict[str, Any]]) -> list[str]:
    """Returns a line for each run that neither finished nor was stopped."""
    return [
        f"{each['folder']} {each['status']}. {each['reason'] or ''}".strip()
        for each in outcomes
        if each["status"] not in ("finished", "stopped")
    ]


def _describe(contests: list[Contest], stage: Stage, missing: list[PlannedRun], out: Path) -> str:
    runs = [run for contest in contests for run in contest.candidates[0]]
    done = sum(run.ended for run in stage.results)
    compilations = len({structure_of(run.experiment.config) for run in missing})
    starts = dict.fromkeys(f"preset {run.preset}" if run.preset else "a config" for run in runs)
    return (
        f"{_count(len(runs), 'run')} in {out}, {done:,} of them done. "
        f"Options that are not given come from {' or '.join(starts)}.\n"
        f"To do: {_count(len(missing), 'run')} in {_count(compilations, 'compilation')}: "
        f"{total_cost([run.cost for run in missing]).describe()}."
    )


def _estimate(work: Work, say: Callable[[str], None]) -> None:
    say("Timing the heaviest kind of run for a few seconds.")
    result = estimate(work)
    minutes = result.seconds / 60
    length = f"{minutes:.{1 if minutes >= 1 else 2}f} minutes"
    if minutes >= 120:
        length = f"{minutes / 60:,.1f} hours"
    several = jax.default_backend() != "cpu" and work.workers > 1
    say(
        f"{result.measured.title()}: {result.images_per_second:,.0f} samples a second.\n"
        f"About {length} on one {jax.devices()[0].device_kind}"
        + (f", to be shared by {work.workers} workers." if several else ".")
    )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
