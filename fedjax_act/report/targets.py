"""The tables of how long each setting needs to reach a score, in rounds and by the clock."""

import math

from fedjax_act.report.best import best_cells
from fedjax_act.report.cells import Cell, Study
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.formats import Bold, Table
from fedjax_act.report.intervals import Interval, interval
from fedjax_act.report.layout import Row, by_axis, by_cell, name_ahead
from fedjax_act.report.leads import leads_to_target
from fedjax_act.report.records import ROUNDS, SECONDS
from fedjax_act.tasks.scores import Score

_NAMES = {ROUNDS: "rounds", SECONDS: "simulated seconds"}


def target_tables(
    study: Study, rivals: list[list[Cell]], differences: list[Difference], target: float
) -> list[Table]:
    tables = []
    for unit in study.target_units:
        tables.append(_ways(study, rivals, target, unit))
        tables += _savings(study, differences, target, unit)
    return tables


def describe_target(score: Score, target: float) -> str:
    return f"{100 * target:g}%" if score.percent else f"{score.label} {target:g}"


def describe_ratio(logarithm: Interval) -> str:
    """Returns a ratio with its interval, such as "0.50 (0.40 to 0.63)", given its logarithm."""
    if logarithm.mean is None:
        return "no result"
    margin = logarithm.margin or 0
    ratio, low, high = (f"{math.exp(logarithm.mean + step):#.3g}" for step in (0, -margin, margin))
    return ratio if logarithm.margin is None else f"{ratio} ({low} to {high})"


def _ways(study: Study, rivals: list[list[Cell]], target: float, unit: str) -> Table:
    def merit(cell: Cell) -> float | None:
        if unit == SECONDS and not cell.config.has_clock:
            return None
        ways = list(cell.ways_to(target, unit).values())
        return -sum(ways) / len(ways) if len(ways) == len(cell.runs) else -math.inf

    best = {cell for cell in best_cells(rivals, merit) if merit(cell) != -math.inf}

    def figures(cell: Cell) -> Row:
        if merit(cell) is None:
            return []
        way = interval(cell.ways_to(target, unit).values())
        text = way.text() if way.seeds else "not reached"
        return [Bold(text) if cell in best else text, f"{way.seeds} of {len(cell.runs)}"]

    title = f"{_NAMES[unit].capitalize()} to reach {describe_target(study.score, target)}"
    note = (
        f"The first tested round with that {study.score.label}: the mean ± its 95% interval, over "
        "the seeds that reached it. Where some did not, the mean flatters."
    )
    blank = Table(title, note, [unit.capitalize(), "Seeds"], stem=f"{unit} to target")
    return by_cell(study, blank, figures)


def _savings(study: Study, differences: list[Difference], target: float, unit: str) -> list[Table]:
    if unit == SECONDS:
        differences = [each for each in differences if each.has_clocks]
    leads = leads_to_target(study.score, differences, target, unit)
    outcomes = dict(zip(differences, leads, strict=True))

    def figures(each: Difference) -> Row:
        saved = each.way_to(target, unit)
        ratio = [describe_ratio(each.log_time_ratio(target))] if unit == SECONDS else []
        ahead = name_ahead(study, each, outcomes[each])
        return [saved.text(signed=True), *ratio, f"{saved.seeds} of {each.shared_seeds}", ahead]

    title = f"Differences in {_NAMES[unit]} to {describe_target(study.score, target)}"
    note = (
        "Paired over the seeds with which both reached it, with 95% intervals over those. Fewer is "
        "better. A side is ahead only if other test samples could hardly have changed the order."
    )
    header = [unit.capitalize(), "Pairs", "Ahead"]
    if unit == SECONDS:
        header.insert(1, "Ratio")
        note += " The ratio of the times decides, since a seed's slow clients stretch both alike."
    blank = Table(title, note, header, stem=f"differences in {unit}")
    return by_axis(study, differences, blank, figures)
