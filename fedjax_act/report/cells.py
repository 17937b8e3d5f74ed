"""Runs gathered into cells, each one setting over its seeds."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fedjax_act.config.config import Config
from fedjax_act.config.effects import options_without_effect
from fedjax_act.errors import InputError
from fedjax_act.report.axes import (
    ABSENT,
    FINE_TUNING,
    LAYERS,
    Setting,
    describe,
    differing,
    find_axes,
    rank,
    settings_of,
    show_plainly,
    word,
)
from fedjax_act.report.code_versions import mark_versions
from fedjax_act.report.intervals import Interval, Value, interval, interval_of
from fedjax_act.report.records import ROUNDS, SECONDS, Record
from fedjax_act.tasks.scores import Score, choose_score
from fedjax_act.tasks.task import LOSS
from fedjax_act.version import describe_versions


@dataclass(frozen=True, eq=False)
class Cell:
    setting: Setting
    runs: dict[int, Record]  # by seed

    @property
    def config(self) -> Config:
        return next(iter(self.runs.values())).config

    @cached_property
    def acting(self) -> set[str]:
        """The options of its setting that have an effect."""
        present = {name for name, value in self.setting.items() if value != ABSENT}
        if not self.setting[FINE_TUNING]:  # So only the settings that fine-tune are labelled by it.
            present.discard(FINE_TUNING)
        return present - options_without_effect(self.config)

    @cached_property
    def finished(self) -> dict[int, Record]:
        return {seed: run for seed, run in self.runs.items() if run.status == "finished"}

    @property
    def left_out(self) -> Counter[str]:
        """The number of runs that are in no mean, by status."""
        return Counter(run.status for run in self.runs.values() if run.status != "finished")

    @property
    def at_chance(self) -> int:
        """The number of finished runs that did no better than guessing. They are in the means."""
        return sum(run.at_chance for run in self.runs.values())

    @property
    def has_diverged(self) -> bool:
        """Whether a seed diverged or blew up. The mean of the others then flatters it."""
        return self.left_out["diverged"] > 0

    def results(self, kind: str) -> dict[int, Value]:
        """Returns one kind of `Record.results` by seed, for the finished runs that have it."""
        return {seed: run.value(kind) for seed, run in self.finished.items() if kind in run.results}

    def mean(self, kind: str) -> Interval:
        return interval_of(self.results(kind).values())

    def ways_to(self, target: float, unit: str) -> dict[int, float]:
        """Returns `Record.way_to` by seed, for the runs that reached it, however they ended."""
        ways = {seed: run.way_to(target, unit) for seed, run in self.runs.items()}
        return {seed: way for seed, way in ways.items() if way is not None}

    def spent(self, cost: str) -> float | None:
        """Returns the mean cost of a whole finished run, if all of them logged it."""
        mean = interval([run.spent(cost)[-1] for run in self.finished.values()]).mean
        return None if mean is None or math.isnan(mean) else mean


@dataclass(frozen=True, kw_only=True)
class Study:
    """A study is all the runs of one report, with the score that judges them."""

    score: Score
    cells: list[Cell]
    axes: list[str]
    followers: list[str]  # options that vary, but only along with the axes
    repeats: list[Record]  # of a setting and seed that another run has, so no new evidence
    damaged: list[str]
    cautions: list[str]  # reasons for which its runs may not be comparable
    names: Mapping[tuple[str, ...], str] = field(default_factory=dict)  # by (option[, value])

    def show(self, option: str, *value: Any) -> str:
        """Returns what people read for an option, or for its value if one is given.

        That is the user's name for it, where there is one. `score.label` is the score's.
        """
        return self.names.get((option, *map(word, value)), show_plainly(option, *value))

    def describe(self, cell: Cell, options: Sequence[str]) -> str:
        """Returns the cell's values of these options, as a phrase such as "tanh, alpha 0.1"."""
        return describe(cell.setting, options, self.show)

    def choice(self, cell: Cell, option: str) -> str:
        """Returns a phrase such as "norm=none", since a bare "none" would read as "nobody"."""
        value = word(cell.setting[option])
        return self.names.get((option, value), f"{self.show(option)}={value}")

    @property
    def runs(self) -> list[Record]:
        return [run for cell in self.cells for run in cell.runs.values()]

    @property
    def target_units(self) -> list[str]:
        """What the way to a target is measured in. Seconds come first, if any run has a clock."""
        return [SECONDS, ROUNDS] if any(cell.config.has_clock for cell in self.cells) else [ROUNDS]

    @property
    def shared(self) -> Setting:
        """The options that have one value in all runs."""
        varying = (*self.axes, *self.followers)
        return {name: value for name, value in self.cells[0].setting.items() if name not in varying}

    def along(self, axis: str) -> list[list[Cell]]:
        """Returns the groups of cells that differ only in this axis."""
        return group(self.cells, self.without(axis))

    def without(self, *axes: str) -> list[str]:
        return [name for name in self.axes if name not in axes]

    def can_subtract(self, cell: Cell, other: Cell) -> bool:
        """Returns whether the score means the same in both. Each task has a loss of its own."""
        return self.score.name != LOSS or cell.setting["task"] == other.setting["task"]


def group(cells: Iterable[Cell], names: Sequence[str]) -> list[list[Cell]]:
    """Returns the groups of cells that agree on the named options."""
    groups = defaultdict(list)
    for cell in cells:
        groups[tuple(cell.setting[name] for name in names)].append(cell)
    return list(groups.values())


def gather(found: list[Record], damaged: list[str], score_name: str | None = None) -> Study:
    """Makes the study of what `read_records` found with the same `score_name`."""
    score = _common_score(found, score_name)
    records = [run for run in found if run.score == score]
    data_names = _data_names(records)
    # Of the runs with one setting and seed, the one that got furthest counts.
    records.sort(key=lambda run: (run.status != "finished", -run.rounds))
    settings = settings_of([run.config for run in records])
    for run, setting in zip(records, settings, strict=True):
        setting["dataset"] = data_names[_data_of(run)]
    cautions = mark_versions(records, settings)
    for run, setting in zip(records, settings, strict=True):
        if run.pick:  # A setting is one cell, whichever values its seeds picked.
            setting |= {name: "tuned" for name in run.pick.varies if name in setting}
    if versions := describe_versions([run.saved.versions for run in records]):
        cautions.append(f"The runs were trained under different versions: {versions}.")
    cautions += _cautions_on_score(score, found, settings)

    if blind := [run for run in records if run.status == "finished" and run.sampling is None]:
        cautions.append(
            f"Nothing tells how much {score.label} depends on the test samples in {len(blind):,} "
            f"of the runs, such as {blind[0].name}. Their intervals cover only the seeds, so no "
            "lead is called where they take part."
        )

    by_setting, repeats = {}, []
    for run, setting in zip(records, settings, strict=True):
        cell = by_setting.setdefault(tuple(setting.values()), Cell(setting, {}))
        if run.config.seed in cell.runs:
            repeats.append(run)
        else:
            cell.runs[run.config.seed] = run
    distinct = [cell.setting for cell in by_setting.values()]
    # Activations and normalisations change fastest, so that rows to compare are neighbours.
    axes = sorted(find_axes(distinct), key=lambda name: name in LAYERS)
    return Study(
        score=score,
        cells=sorted(by_setting.values(), key=lambda cell: rank(cell.setting, axes)),
        axes=axes,
        followers=[name for name in differing(distinct) if name not in axes],
        repeats=repeats,
        damaged=damaged,
        cautions=cautions,
    )


def _common_score(records: list[Record], name: str | None) -> Score:
    examples = {run.score: run.name for run in records}
    if name:
        known = {key: score for run in records for key, score in run.saved.scores.items()}
        name = choose_score(known, name).name
        examples = {score: run for score, run in examples.items() if score.name == name}
    if len(examples) == 1:
        return next(iter(examples))
    listed = " and ".join(f"{score.name} (as in {run})" for score, run in examples.items())
    if len({score.name for score in examples}) > 1:
        raise InputError(f"The runs are judged by {listed}. Choose one with --score.")
    raise InputError(
        f"{listed} differ in direction or unit. Report on each task's runs by themselves, or "
        "choose another --score."
    )


def _cautions_on_score(score: Score, found: list[Record], settings: Sequence[Setting]) -> list[str]:
    cautions = []
    if lacking := [run.name for run in found if run.score != score]:
        cautions.append(
            f"Runs whose task has no {score.label} are left out: {len(lacking):,}, "
            f"such as {lacking[0]}."
        )
    if "task" in differing(settings):
        if score.name == LOSS:
            cautions.append("Each task has a loss of its own, so none is subtracted from another.")
        else:
            cautions.append(
                f"The tasks differ, and {score.label} is taken to mean the same in all."
            )
    return cautions


def _data_of(run: Record) -> str:
    return str(run.saved.data_checksum or run.config.dataset)


def _data_names(records: list[Record]) -> dict[str, str]:
    """Data is known by its checksum: a moved file is the same, and a changed one is not."""
    names: dict[str, str] = {}
    for run in records:
        if _data_of(run) not in names:
            name = Path(run.config.dataset).name
            numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
            names[_data_of(run)] = next(each for each in numbered if each not in names.values())
    return names
