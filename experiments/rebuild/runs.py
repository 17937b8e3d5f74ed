"""Picking one setting's runs from a study, and a number from each."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedjax_act.errors import InputError
from fedjax_act.report.intervals import Interval, Value, interval_of
from fedjax_act.report.records import Record, read_records
from fedjax_act.storage import run_folder

Rows = list[list[str]]  # a table, with its header first
Measure = Callable[[Record], float]


@dataclass(frozen=True)
class Scores:
    by_seed: dict[int, Value]

    def __sub__(self, other: "Scores") -> "Scores":
        """Paired by seed."""
        shared = sorted(self.by_seed.keys() & other.by_seed.keys())
        return Scores({seed: self.by_seed[seed].minus(other.by_seed[seed]) for seed in shared})

    @property
    def interval(self) -> Interval:
        return interval_of(self.by_seed.values())

    def text(self, digits: int = 1, signed: bool = False) -> str:
        mean, margin, *_ = self.interval
        text = f"{mean:{'+' * signed}.{digits}f}"
        return text if margin is None else f"{text} ± {margin:.{digits}f}"

    def as_lead(self) -> str:
        """Returns a difference, in bold if its interval leaves out 0."""
        mean, margin, *_ = self.interval
        text = self.text(signed=True)
        is_clear = mean is not None and margin is not None and abs(mean) > margin
        return f"**{text}**" if is_clear else text


class Results:
    def __init__(self, root: Path, only: str = "", judge: str = "server") -> None:
        self._root = root
        self._records, damaged = read_records([root / only], judge=judge)
        if damaged:
            raise InputError(damaged[0])

    def by_clients(self, study: str) -> "Results":
        """Returns one study, whose scores are the means of each run's clients."""
        return Results(self._root, study, judge="clients")

    def started(self, study: str) -> list[Record]:
        """Finished or not."""
        return [run for run in self._records if run.folder.parent == self._root / study]

    def runs(self, study: str, **options: Any) -> list[Record]:
        """One for each seed. No run that matches is left out in silence."""
        folder = self._root / study
        runs = [
            run
            for run in self.started(study)
            if all(getattr(run.config, name) == value for name, value in options.items())
        ]
        if not runs or len({run.config.seed for run in runs}) < len(runs):
            raise InputError(f"{folder} has {len(runs)} runs with {options}, not one a seed.")
        for run in runs:
            if run.status != "finished":
                raise InputError(f"{run.folder} is {run.status}, so it has no result.")
        return runs

    def json(self, name: str) -> Any:
        """A study that has no run folders."""
        return json.loads((self._root / f"{name}.json").read_bytes())

    def scores(self, measure: Measure, study: str, **options: Any) -> Scores:
        """The final and the best score come with what they owe to the test samples."""
        return Scores(
            {
                run.config.seed: Value(
                    measure(run), run.sampling if measure in (best, final) else None
                )
                for run in self.runs(study, **options)
            }
        )


def best(run: Record) -> float:
    return run.results.get("best", 0.0)


def final(run: Record) -> float:
    return run.results.get("final", 0.0)


def picked_rate(run: Record) -> str:
    """Returns a tuned run's learning rate, with a mark if it is the lowest or highest tried."""
    assert run.pick is not None
    return f"{run.config.lr:g}{'†' if run.pick.at_edge else ''}"


def last(metric: str) -> Measure:
    return lambda run: run_folder.read_metrics(run.folder)[-1][metric]


def analysis(run: Record, name: str) -> dict[str, Any]:
    path = run.folder / run_folder.ANALYSIS / f"{name}.json"
    if not path.exists():
        raise InputError(f"{path} is missing. `fedjax-act analyze` writes it.")
    [numbers] = json.loads(path.read_bytes())["runs"]
    return numbers
