"""A study as tables of text, for people."""

import math
from collections.abc import Callable, Sequence

from fedjax_act.config.config import Config
from fedjax_act.config.parts.privacy import describe_account
from fedjax_act.report.axes import ABSENT, LAYERS, rank
from fedjax_act.report.best import best_cells, rivals_of
from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.report.clients import client_tables, undefined_scores
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.formats import Bold, Table
from fedjax_act.report.intervals import interval
from fedjax_act.report.leads import Lead, final_leads, leads_in_rounds
from fedjax_act.report.published import is_published_score, nearest_published
from fedjax_act.report.records import Record
from fedjax_act.report.tuning import picks_table
from fedjax_act.report.units import with_unit
from fedjax_act.tasks.scores import CLIENT_STATISTICS, UNSEEN_STATISTICS, Score, capitalized

_Row = list[str]
_Rivals = list[list[Cell]]
_MOST_COLUMNS, _LEAST_FILLED = 5, 0.75
_MAIN_OPTIONS = ("dataset", "model", "algorithm", "act", "norm", "clients", "partition", "rounds")
_UNDECIDED = "cannot tell"
_BETWEEN = {
    "act": "between activations",
    "norm": "between normalisations",
    "algorithm": "between algorithms",
}


def text_tables(study: Study, differences: list[Difference], target: float | None) -> list[Table]:
    """Returns the tables that have rows. `target` is in the unit of `metrics.jsonl`."""
    rivals = rivals_of(study, differences)
    tables = [*_scores(study, rivals), *_differences(study, differences)]
    if target is not None:
        tables += _rounds_to(study, rivals, target), *_rounds_saved(study, differences, target)
    tables += picks_table(study), _picked(study, rivals), _across_clients(study, rivals)
    tables.append(_unseen_clients(study, rivals))
    tables += *client_tables(study), _costs(study), _published(study)
    tables += _not_counted(study), _cautions(study), _followers(study), _main_options(study)
    return [table for table in tables if table.rows]


def _by_cell(study: Study, blank: Table, figures: Callable[[Cell], _Row]) -> Table:
    """Fills `blank` with a row for each cell that has figures, after its place on the axes."""
    axes = study.axes or ["act"]
    rows = [[*_place(study, cell, axes), *row] for cell in study.cells if (row := figures(cell))]
    return blank._replace(header=[*map(study.show, axes), *blank.header], rows=rows)


def _by_axis(
    study: Study, differences: list[Difference], blank: Table, figures: Callable[[Difference], _Row]
) -> list[Table]:
    """Fills a copy of `blank` for each option that is compared, with a row for each difference."""

    def row(each: Difference) -> _Row:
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


def _marker(study: Study, rivals: _Rivals, kind: str) -> Callable[[Cell, str], str]:
    """Returns a function that makes a cell's text bold if its mean of this kind is the best."""

    def merit(cell: Cell) -> float | None:
        mean = cell.mean(kind).mean
        return None if mean is None else study.score.merit(mean)

    best = best_cells(rivals, merit)
    return lambda cell, text: Bold(text) if cell in best else text


def _scores(study: Study, rivals: _Rivals) -> list[Table]:
    """One axis goes across, where one is short enough and leaves few gaps."""
    score = study.score
    note = (
        f"{capitalized(with_unit(score))} on the test samples: the mean over finished seeds ± its "
        "95% interval, and in brackets the number of seeds. One seed gives no interval."
    )
    if rivals:
        note += " The best mean among comparable settings is bold, even if its lead may be chance."
    marks = {kind: _marker(study, rivals, kind) for kind in ("final", "best")}

    def entry(cell: Cell, kind: str) -> str:
        return marks[kind](cell, _entry(score, cell, kind))

    short = [axis for axis in study.axes if _fits_across(study, axis)]
    if len(study.axes) < 2 or not short:
        blank = Table(capitalized(score.label), note, ["Final", "Best"], stem=score.name)
        return [_by_cell(study, blank, lambda cell: [entry(cell, kind) for kind in marks])]

    across = ([axis for axis in short if axis not in LAYERS] or short)[-1]
    down = study.without(across)
    in_order = sorted(study.cells, key=lambda cell: rank(cell.setting, [across]))
    headings = {cell.setting[across]: study.describe(cell, [across]) for cell in in_order}
    lines = sorted(study.along(across), key=lambda cells: rank(cells[0].setting, down))

    def row(cells: list[Cell], kind: str) -> _Row:
        entries = {cell.setting[across]: entry(cell, kind) for cell in cells}
        return [*_place(study, cells[0], down), *(entries.get(value, "") for value in headings)]

    header = [*map(study.show, down), *headings.values()]
    return [
        Table(
            f"{kind.title()} {score.label}",
            note,
            header,
            [row(cells, kind) for cells in lines],
            stem=f"{kind} {score.name}",
        )
        for kind in marks
    ]


def _fits_across(study: Study, axis: str) -> bool:
    values = {cell.setting[axis] for cell in study.cells}
    filled = len(study.cells) / (len(values) * len(study.along(axis)))
    return len(values) <= _MOST_COLUMNS and ABSENT not in values and filled >= _LEAST_FILLED


def _entry(score: Score, cell: Cell, kind: str) -> str:
    parts = []
    if cell.finished:
        parts.append(f"{cell.mean(kind).text(score)} ({len(cell.finished)})")
    if cell.at_chance:
        parts.append(f"{cell.at_chance} at chance")
    parts += [f"{count} {status}" for status, count in cell.left_out.items()]
    return ", ".join(parts)


def _differences(study: Study, differences: list[Difference]) -> list[Table]:
    score = study.score
    outcomes = dict(zip(differences, final_leads(score, differences), strict=True))

    def figures(each: Difference) -> _Row:
        final, best, outcome = each.mean("final"), each.mean("best"), outcomes[each]
        ahead = _ahead(study, each, outcome)
        notes = [outcome.objection] if outcome.objection else []
        if each.unpaired:
            notes.append(f"{each.unpaired} unpaired")
        notes += [f"{study.show(name)} differs too" for name in each.confounders]
        leads = [lead.text(score, signed=True) for lead in (final, best)]
        return [*leads, str(final.seeds), ahead, "; ".join(notes)]

    unit = f"Points of {score.label}" if score.percent else f"Differences in {score.label}"
    note = (
        f"{unit}, paired by seed, with 95% intervals that cover the seeds and the choice of test "
        "samples. One side is ahead where the final difference is beyond chance, with allowance "
        f"for the number of comparisons, which is {len(differences):,}."
    )
    if not score.higher_is_better:
        note += " Lower is better."
    header = ["Final", "Best", "Pairs", "Ahead", "Notes"]
    return _by_axis(
        study, differences, Table("Differences", note, header, ends_in_prose=True), figures
    )


def _rounds_to(study: Study, rivals: _Rivals, target: float) -> Table:
    def merit(cell: Cell) -> float:
        rounds = list(cell.rounds_to(target).values())
        return -sum(rounds) / len(rounds) if len(rounds) == len(cell.runs) else -math.inf

    best = {cell for cell in best_cells(rivals, merit) if math.isfinite(merit(cell))}

    def figures(cell: Cell) -> _Row:
        rounds = interval(cell.rounds_to(target).values())
        reached = f"{rounds.seeds} of {len(cell.runs)}"
        text = rounds.text() if rounds.seeds else "not reached"
        return [Bold(text) if cell in best else text, reached]

    title = f"Rounds to reach {_describe_target(study.score, target)}"
    note = (
        f"The first tested round with that {study.score.label}: the mean ± its 95% interval, over "
        "the seeds that reached it. Where some did not, the mean flatters."
    )
    return _by_cell(
        study, Table(title, note, ["Rounds", "Seeds"], stem="rounds to target"), figures
    )


def _rounds_saved(study: Study, differences: list[Difference], target: float) -> list[Table]:
    leads = leads_in_rounds(study.score, differences, target)
    outcomes = dict(zip(differences, leads, strict=True))

    def figures(each: Difference) -> _Row:
        rounds = each.rounds_to(target)
        seeds = len(each.cell.runs.keys() & each.baseline.runs.keys())
        ahead = _ahead(study, each, outcomes[each])
        return [rounds.text(signed=True), f"{rounds.seeds} of {seeds}", ahead]

    title = f"Differences in rounds to {_describe_target(study.score, target)}"
    note = (
        "Paired over the seeds with which both reached it, with 95% intervals over those. Fewer is "
        "better. A side is ahead only if other test samples could hardly have changed the order."
    )
    blank = Table(title, note, ["Rounds", "Pairs", "Ahead"], stem="differences in rounds")
    return _by_axis(study, differences, blank, figures)


def _describe_target(score: Score, target: float) -> str:
    return f"{100 * target:g}%" if score.percent else f"{score.label} {target:g}"


def _baselines_own(study: Study, each: Difference) -> str:
    own = each.describe_baseline(study.axes, study.show)
    return f" ({own})" if own else ""


def _ahead(study: Study, each: Difference, lead: Lead) -> str:
    if lead.winner is None:
        return _UNDECIDED
    if lead.winner is each.cell:
        return study.choice(each.cell, each.axis)
    return study.choice(each.baseline, each.axis) + _baselines_own(study, each)


def _picked(study: Study, rivals: _Rivals) -> Table:
    mark = _marker(study, rivals, "picked_validation")

    def figures(cell: Cell) -> _Row:
        validation, test = cell.mean("picked_validation"), cell.mean("picked")
        if not validation.seeds:
            return []
        chosen_by = mark(cell, validation.text(study.score))
        return [chosen_by, test.text(study.score), str(validation.seeds)]

    note = (
        f"{capitalized(with_unit(study.score))} at each run's best round on the validation split. "
        "Choose settings by the first column, and report the second."
    )
    blank = Table(
        "At the round that validation picks", note, ["Validation", "Test", "Seeds"], stem="picked"
    )
    return _by_cell(study, blank, figures)


def _across_clients(study: Study, rivals: _Rivals) -> Table:
    marks = {kind: _marker(study, rivals, kind) for kind in CLIENT_STATISTICS}
    marks["deviation"] = lambda _, text: text  # Clients that all fail alike have the least.

    def figures(cell: Cell) -> _Row:
        if not cell.results("mean"):
            return []
        return [mark(cell, cell.mean(kind).text(study.score)) for kind, mark in marks.items()]

    note = f"Each client's final {with_unit(study.score.of_server)}, on its test samples."
    blank = Table("Across clients", note, ["Mean", "Deviation", "Worst tenth"])
    return _by_cell(study, blank, figures)


def _unseen_clients(study: Study, rivals: _Rivals) -> Table:
    marks = {kind: _marker(study, rivals, kind) for kind in UNSEEN_STATISTICS}

    def figures(cell: Cell) -> _Row:
        if not cell.results("unseen"):
            return []
        return [
            mark(cell, cell.mean(kind).text(study.score)) if cell.results(kind) else ""
            for kind, mark in marks.items()
        ]

    note = (
        f"The mean final {with_unit(study.score.of_server)} of the clients that never trained. "
        "To adapt, they train as in one round without sending anything, and then fine-tune."
    )
    header = ["With the server's model", "Adapted"]
    return _by_cell(study, Table("Unseen clients", note, header, stem="unseen"), figures)


def _costs(study: Study) -> Table:
    def traffic(cell: Cell) -> _Row:
        megabytes = [cell.spent("bytes_up"), cell.spent("bytes_down")]
        return [] if None in megabytes else [f"{each:,.2f}" for each in megabytes]

    def traffic_and_privacy(cell: Cell) -> _Row:
        row, epsilon = traffic(cell), cell.spent("epsilon")
        if not row:
            return []
        if epsilon is None:
            return [*row, "", "", "not private"]
        return [*row, f"{epsilon:.3g}", f"{cell.config.dp_delta:g}", describe_account(cell.config)]

    note, header = "Over all of a run's rounds and clients.", ["MB up", "MB down"]
    if not any(cell.config.is_private for cell in study.cells):
        return _by_cell(study, Table("Traffic", note, header), traffic)
    header += ["Epsilon", "Delta", "Accounted for"]
    blank = Table("Traffic and privacy", note, header, ends_in_prose=True)
    return _by_cell(study, blank, traffic_and_privacy)


def _published(study: Study) -> Table:
    def figures(cell: Cell) -> _Row:
        if study.score.by_clients or not is_published_score(cell.config.task, study.score.name):
            return []
        match = nearest_published(cell.setting)
        if match is None:
            return []
        ours = _entry(study.score, cell, "best")
        if match.differences:
            return [ours, "not comparable", "; ".join(match.differences)]
        return [ours, match.published.figures(), match.published.unknown]

    note = (
        'From "Revisiting the Activation Function for Federated Image Classification", whose '
        'federated figures are the best round of one run, and the supplement to "Population '
        'Normalization for Federated Learning". A figure is given only where the settings match.'
    )
    header = ["Our best", "Published", "What differs"]
    return _by_cell(study, Table("Published", note, header, ends_in_prose=True), figures)


def _not_counted(study: Study) -> Table:
    def row(run: Record, reason: str) -> _Row:
        last = interval([run.results["final"]]).text(study.score) if "final" in run.results else ""
        return [run.name, run.status, f"{run.rounds} of {run.config.rounds}", last, reason]

    rows = [row(run, run.reason) for run in study.runs if run.status != "finished"]
    rows += [row(run, "Another run has the same setting and seed.") for run in study.repeats]
    rows += [["", "damaged", "", "", problem] for problem in study.damaged]
    header = ["Run", "Status", "Rounds", f"Last {study.score.label}", "Why"]
    return Table("Runs that are in no mean", "", header, rows, ends_in_prose=True)


def _cautions(study: Study) -> Table:
    rows = [[caution] for caution in (*study.cautions, *undefined_scores(study))]
    rows += [
        [f"{run.name} ended at chance, and is in its mean."] for run in study.runs if run.at_chance
    ]
    return Table("Read with care", "", ["Why"], rows, ends_in_prose=True)


def _followers(study: Study) -> Table:
    def explain(name: str) -> str:
        for axis in study.axes:
            parts = group(study.cells, [axis])
            if all(len(group(cells, [name])) == 1 for cells in parts):
                return "; ".join(
                    f"{study.show(name, first.setting[name])} with {study.describe(first, [axis])}"
                    for first, *_ in parts
                    if first.setting[name] != ABSENT
                )
        values = (study.show(name, cell.setting[name]) for cell in study.cells)
        return ", ".join(dict.fromkeys(values))

    title = "Options that vary along with the axes"
    rows = [[study.show(name), explain(name)] for name in study.followers]
    return Table(title, "", ["Option", "Values"], rows, ends_in_prose=True)


def _main_options(study: Study) -> Table:
    names = [name for name in _MAIN_OPTIONS if name in study.shared]
    if study.shared.get("task", Config.task) != Config.task:
        names.insert(0, "task")
    rows = [_place(study, study.cells[0], names)] if names else []
    return Table(
        "The main options of every run", "", list(map(study.show, names)), rows, stem="main options"
    )


def _place(study: Study, cell: Cell, names: Sequence[str]) -> _Row:
    return [study.show(name, cell.setting[name]) for name in names]
