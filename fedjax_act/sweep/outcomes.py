"""A sweep's summary: how each of its runs stands."""

from pathlib import Path
from typing import Any

from fedjax_act.errors import InputError
from fedjax_act.storage import run_folder
from fedjax_act.sweep.plan import PlannedRun
from fedjax_act.sweep.task import Failures

SWEEP_SUMMARY = "sweep.json"
ENDED = ("finished", "stopped", "diverged")  # the statuses of runs that are not tried again


def write_outcomes(out: Path, runs: list[PlannedRun], failures: Failures) -> list[dict[str, Any]]:
    outcomes = [_outcome(run, failures.get(run.folder)) for run in runs]
    record = {"format_version": run_folder.FORMAT_VERSION, "runs": outcomes}
    run_folder.write_json(out / SWEEP_SUMMARY, record)
    return outcomes


def _outcome(run: PlannedRun, failure: str | None) -> dict[str, Any]:
    try:
        summary = run_folder.read_summary(run.folder) or {}
    except InputError as error:
        summary, failure = {}, str(error)
    status, reason = summary.get("status", "unfinished"), summary.get("reason")
    if status == "finished" and summary.get("rounds") != run.experiment.config.rounds:
        status = "unfinished"  # It has yet to be extended.
    # A dead worker's whole task fails, but some of its runs may have ended before.
    if failure is not None and status not in ENDED:
        status, reason = "failed", failure
    return {
        "folder": run.folder.name,
        "status": status,
        "reason": reason,
        "final_accuracy": summary.get("final_accuracy"),
        "best_accuracy": summary.get("best_accuracy"),
        "at_chance": run_folder.ended_at_chance(summary),
    }
