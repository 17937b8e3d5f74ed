"""Pairing cells that differ in one option, and the differences between them, seed by seed."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedjax_act.config.arguments import ARGUMENTS_OF, read_value
from fedjax_act.config.config import OPTION_CHECKS
from fedjax_act.config.options import flag_of
from fedjax_act.config.parts.rule import ALGORITHMS
from fedjax_act.config.user_code import is_reference
from fedjax_act.errors import InputError, suggestion
from fedjax_act.report.axes import (
    ABSENT,
    FINE_TUNING,
    PLAIN_SCHEDULE,
    Show,
    describe,
    differing,
    option_of,
    rank,
    show_plainly,
    word,
)
from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.report.intervals import Interval, interval, interval_of
from fedjax_act.report.records import SECONDS

# These are compared unasked.
_USUAL_BASELINES = {"act": "relu", "norm": "bn", "algorithm": "fedavg", **PLAIN_SCHEDULE}
_SHORTEST_TIME = 1e-3  # seconds
_OF_ALGORITHMS = {"server_lr", FINE_TUNING}.union(
    *(method.server.options.values() for method in ALGORITHMS.values() if method.server)
)


@dataclass(frozen=True)
class Difference:
    """A difference is a cell minus its baseline, which has another value on the axis."""

    axis: str
    cell: Cell
    baseline: Cell
    # Tables, files and the verdict all ask for these.
    _means: dict[str, Interval] = field(default_factory=dict, init=False, compare=False, repr=False)

    def mean(self, kind: str) -> Interval:
        """Returns the difference in one kind of `Record.results`."""
        if kind not in self._means:
            ours, theirs = self.cell.results(kind), self.baseline.results(kind)
            paired = [ours[seed].minus(theirs[seed]) for seed in ours if seed in theirs]
            self._means[kind] = interval_of(paired)
        return self._means[kind]

    def way_to(self, target: float, unit: str) -> Interval:
        """Returns the difference in the rounds or the seconds to a target."""
        return interval([ours - theirs for ours, theirs in self._ways(target, unit)])

    def log_time_ratio(self, target: float) -> Interval:
        """Returns the logarithm of the cell's seconds to a target over the baseline's.

        A seed with slower clients stretches both times alike, which a ratio cancels.
        """
        pairs = np.maximum(self._ways(target, SECONDS), _SHORTEST_TIME)
        return interval([math.log(ours / theirs) for ours, theirs in pairs])

    @property
    def has_clocks(self) -> bool:
        return self.cell.config.has_clock and self.baseline.config.has_clock

    @property
    def shared_seeds(self) -> int:
        return len(self.cell.runs.keys() & self.baseline.runs.keys())

    @property
    def unpaired(self) -> int:
        """The number of seeds that one side lacks or did not finish."""
        both = self.cell.finished.keys() & self.baseline.finished.keys()
        return len(self.cell.runs.keys() | self.baseline.runs.keys()) - len(both)

    @property
    def confounders(self) -> list[str]:
        """The other options that differ, and act on both."""
        both = (self.cell.acting & self.baseline.acting) - {self.axis}
        return [
            name for name in differing([self.cell.setting, self.baseline.setting]) if name in both
        ]

    def describe_baseline(self, axes: Sequence[str], show: Show = show_plainly) -> str:
        """Returns the baseline's values on the axes where the cell's own do not imply them."""
        ours, theirs = self.cell.setting, self.baseline.setting
        same = {name for name in self.cell.acting if ours[name] == theirs[name]}
        own = self.baseline.acting - same - {self.axis}
        return describe(theirs, [name for name in axes if name in own], show)

    def _ways(self, target: float, unit: str) -> list[tuple[float, float]]:
        ours, theirs = self.cell.ways_to(target, unit), self.baseline.ways_to(target, unit)
        return [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]


def compare(
    study: Study,
    options: Sequence[str] = (),
    baselines: Sequence[str] = (),
    warn: Callable[[str], None] = print,
) -> list[Difference]:
    """Pairs each cell with its baseline, along `options` and those that `baselines` are values of.

    Without `options`, activations, normalisations, algorithms, selections and deadlines are
    compared too.
    """
    named = [_varying_option(study, name) for name in options]
    chosen: dict[str, list[Any]] = {name: [] for name in named}
    for baseline in baselines:
        name, value = _find_baseline(study, named, baseline)
        chosen.setdefault(name, []).append(value)
    unasked = [] if named else [name for name in study.axes if name in _USUAL_BASELINES]
    differences = []
    for axis in dict.fromkeys([*unasked, *chosen]):
        # A run on which the option has no effect has nothing to be compared with.
        cells = [cell for cell in study.cells if axis in cell.acting]
        if axis == "algorithm" and axis not in chosen:  # Centralized training has no federation.
            cells = [cell for cell in cells if not cell.config.method.centralized]
        preferred = [*chosen.get(axis, ()), _USUAL_BASELINES.get(axis, ABSENT)]
        others = _other_axes(study, axis)
        pairs = _pair_along(axis, cells, others, preferred)
        paired = {cell for each in pairs for cell in (each.cell, each.baseline)}
        alone = [cell for cell in cells if cell not in paired]
        if alone and axis in chosen:
            first = describe(alone[0].setting, [axis, *others])
            warn(
                f"{len(alone)} of the settings, such as {first}, "
                f"have no baseline that differs only in {axis}, so they are in no difference."
            )
        differences += [each for each in pairs if study.can_subtract(each.cell, each.baseline)]
    return differences


def _other_axes(study: Study, axis: str) -> list[str]:
    """An option that only follows others stands in for those that it follows."""
    if axis in study.axes:
        return study.without(axis)
    parts = group(study.cells, [axis])
    return [name for name in study.axes if any(len(group(cells, [name])) > 1 for cells in parts)]


def _pair_along(
    axis: str, cells: list[Cell], others: list[str], preferred: list[Any]
) -> list[Difference]:
    """A cell's baseline has the first value before its own, `preferred` first, that has a match."""
    own = [name for name in others if _belongs_to(axis, name)]
    everywhere = [
        name for name in others if name not in own and all(name in cell.acting for cell in cells)
    ]
    rest = [name for name in others if name not in everywhere]
    differences = []
    for rivals in group(cells, everywhere):
        in_order = sorted(rivals, key=lambda cell: rank(cell.setting, [axis]))
        by_value = {part[0].setting[axis]: part for part in group(in_order, [axis])}
        values = [value for value in (*preferred, *by_value) if value in by_value]
        for cell in rivals:
            for value in values[: values.index(cell.setting[axis])]:
                found = _matches(cell, by_value[value], rest)
                if not found:  # A method's own settings may then differ from its baseline's.
                    found = _matches(cell, by_value[value], rest, free=own)
                if found:
                    differences += [Difference(axis, cell, baseline) for baseline in found]
                    break
    return differences


def _belongs_to(axis: str, name: str) -> bool:
    of_algorithm = axis == "algorithm" and name in _OF_ALGORITHMS
    return of_algorithm or option_of(name) == ARGUMENTS_OF.get(axis)


def _matches(
    cell: Cell, candidates: list[Cell], axes: list[str], free: Collection[str] = ()
) -> list[Cell]:
    """Returns those that agree with `cell` on each of `axes` that acts on both and is not `free`.

    Of several that differ only in options without effect, it takes the nearest.
    """

    def disagreeing(other: Cell) -> set[str]:
        return {name for name in axes if other.setting[name] != cell.setting[name]}

    nearest: dict[Any, Cell] = {}
    for other in sorted(candidates, key=lambda other: len(disagreeing(other))):
        if (disagreeing(other) & cell.acting & other.acting).issubset(free):
            acting_values = tuple(other.setting[name] for name in axes if name in other.acting)
            nearest.setdefault(acting_values, other)
    return [other for other in candidates if other in nearest.values()]


def _varying_option(study: Study, given: str) -> str:
    """An argument may go by its own name, where no option that varies has it."""
    option, dot, argument = given.strip().lstrip("-").partition(".")
    name = option.lower().replace("-", "_") + dot + argument
    varying = [*study.axes, *study.followers]
    if name in varying:
        return name
    found = [each for each in varying if each.endswith(f".{option}") or option_of(each) == name]
    if len(found) != 1:
        hint = "" if name in OPTION_CHECKS else suggestion(name, varying)
        raise InputError(
            f"--compare is {given}, which is not one option that varies among these runs.{hint} "
            f"Those that do: {', '.join(varying) or 'none'}."
        )
    return found[0]


def _find_baseline(study: Study, named: list[str], given: str) -> tuple[str, Any]:
    """Returns the option that has this value, and the value. `OPTION=VALUE` names the option."""
    option, equals, text = given.partition("=")
    if equals and option.replace("-", "_").replace(".", "_").isidentifier():
        searches = [[_varying_option(study, option)]]
    else:
        text = given
        searches = [named, study.axes, study.followers, list(_USUAL_BASELINES)]
    for names in searches:
        found = {
            name: value
            for name in names
            for value in {cell.setting[name] for cell in study.cells}
            if _spells(text, name, value)
        }
        if len(found) > 1:
            choices = " or ".join(f"--baseline={name}={text}" for name in found)
            raise InputError(f"--baseline={text} is a value of several options. Write {choices}.")
        if found:
            return found.popitem()
    words = [word(cell.setting[name]) for name in study.axes for cell in study.cells]
    raise InputError(f"--baseline is {given}, but no run has that.{suggestion(text, words)}")


def _spells(text: str, name: str, value: Any) -> bool:
    if text.casefold() == word(value).casefold():
        return True
    if isinstance(value, str) and is_reference(value):  # A user's class may go by its name alone.
        return text in (value.rpartition(":")[2], value.partition(" (")[0])
    with suppress(InputError):
        typed = read_value(text)
        if name in OPTION_CHECKS:
            typed = OPTION_CHECKS[name](flag_of(name), typed)
        return typed == value
    return False
