"""Laying a table out, with a row for each setting or for each difference."""

from collections.abc import Callable, Sequence

from fedjax_act.report.cells import Cell, Study
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.formats import Table
from fedjax_act.report.leads import Lead

Row = list[str]
_UNDECIDED = "cannot tell"
_BETWEEN = {
    "act": "between activations",
    "norm": "between normalisations",
    "algorithm": "between algorithms",
    "selection": "between selections",
    "deadline": "between deadlines",
}


def by_cell(study: Study, blank: Table, figures: Callable[[Cell], Row]) -> Table:
    """Fills `blank` with a row for each cell that has figures, after its place on the axes."""
    axes = study.axes or ["act"]
    rows = [
        [*place_on_axes(study, cell, axes), *row] for cell in study.cells if (row := figures(cell))
    ]
    return blank._replace(header=[*map(study.show, axes), *blank.header], rows=rows)


def by_axis(
    study: Study, differences: list[Difference], blank: Table, figures: Callable[[Difference], Row]
) -> list[Table]:
    """Fills a copy of `blank` for each option that is compared, with a row for each difference."""

    def row(each: Difference) -> Row:
        place = [
            study.show(name, each.cell.setting[name]) if name in each.cell.acting else ""
            for name in study.without(each.axis)
        ]
        ours, theirs = (
            study.show(each.axis, cell.setting[each.axis]) for cell in (each.cell, each.baseline)
        )
        return [*place, f"{ours} - {theirs}{_baselines_own(study, each)}", *figures(each)]

    return [
        blank._replace(
            title=f"{blank.title} {_BETWEEN.get(axis, f'along {study.show(axis)}')}",
            stem=f"{blank.stem or blank.title} {axis}",
            header=[*map(study.show, [*study.without(axis), axis]), *blank.header],
            rows=[row(each) for each in differences if each.axis == axis],
        )
        for axis in dict.fromkeys(each.axis for each in differences)
    ]


def _baselines_own(study: Study, each: Difference) -> str:
    own = each.describe_baseline(study.axes, study.show)
    return f" ({own})" if own else ""


def name_ahead(study: Study, each: Difference, lead: Lead) -> str:
    if lead.winner is None:
        return _UNDECIDED
    if lead.winner is each.cell:
        return study.choice(each.cell, each.axis)
    return study.choice(each.baseline, each.axis) + _baselines_own(study, each)


def place_on_axes(study: Study, cell: Cell, names: Sequence[str]) -> Row:
    return [study.show(name, cell.setting[name]) for name in names]
