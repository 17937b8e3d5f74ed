"""A study as tables of text, for people."""

from collections.abc import Callable

from fedjax_act.config.config import Config
from fedjax_act.config.parts.privacy import describe_account
from fedjax_act.report.axes import ABSENT, LAYERS, rank
from fedjax_act.report.best import best_cells, rivals_of
from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.report.clients import client_tables, undefined_scores
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.formats import Bold, Table
from fedjax_act.report.intervals import interval
from fedjax_act.report.layout import Row, by_axis, by_cell, name_ahead, place_on_axes
from fedjax_act.report.leads import final_leads
from fedjax_act.report.published import is_published_score, nearest_published
from fedjax_act.report.records import Record
from fedjax_act.report.targets import target_tables
from fedjax_act.report.tuning import picks_table
from fedjax_act.report.units import with_unit
from fedjax_act.tasks.scores import CLIENT_STATISTICS, UNSEEN_STATISTICS, Score, capitalized

_Rivals = list[list[Cell]]
_MOST_COLUMNS, _LEAST_FILLED = 5, 0.75
_MAIN_OPTIONS = ("dataset", "model", "algorithm", "act", "norm", "clients", "partition", "rounds")


def text_tables(study: Study, differences: list[Difference], target: float | None) -> list[Table]:
    """Returns the tables that have rows. `target` is in the unit of `metrics.jsonl`."""
    rivals = rivals_of(study, differences)
    tables = [*_scores(study, rivals), *_differences(study, differences)]
    if target is not None:
        tables += target_tables(study, rivals, differences, target)
    tables += picks_table(study), _picked(study, rivals), _across_clients(study, rivals)
    tables.append(_unseen_clients(study, rivals))
    tables += *client_tables(study), _costs(study), _published(study)
    tables += _not_counted(study), _cautions(study), _followers(study), _main_options(study)
    return [table for table in tables if table.rows]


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
        return [by_cell(study, blank, lambda cell: [entry(cell, kind) for kind in marks])]

    across = ([axis for axis in short if axis not in LAYERS] or short)[-1]
    down = study.without(across)
    in_order = sorted(study.cells, key=lambda cell: rank(cell.setting, [across]))
    headings = {cell.setting[across]: study.describe(cell, [across]) for cell in in_order}
    lines = sorted(study.along(across), key=lambda cells: rank(cells[0].setting, down))

    def row(cells: list[Cell], kind: str) -> Row:
        entries = {cell.setting[across]: entry(cell, kind) for cell in cells}
        return [
            *place_on_axes(study, cells[0], down),
            *(entries.get(value, "") for value in headings),
        ]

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

    def figures(each: Difference) -> Row:
        final, best, outcome = each.mean("final"), each.mean("best"), outcomes[each]
        ahead = name_ahead(study, each, outcome)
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
    return by_axis(
        study, differences, Table("Differences", note, header, ends_in_prose=True), figures
    )


def _picked(study: Study, rivals: _Rivals) -> Table:
    mark = _marker(study, rivals, "picked_validation")

    def figures(cell: Cell) -> Row:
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
    return by_cell(study, blank, figures)


def _across_clients(study: Study, rivals: _Rivals) -> Table:
    marks = {kind: _marker(study, rivals, kind) for kind in CLIENT_STATISTICS}
    marks["deviation"] = lambda _, text: text  # Clients that all fail alike have the least.

    def figures(cell: Cell) -> Row:
        if not cell.results("mean"):
            return []
        return [mark(cell, cell.mean(kind).text(study.score)) for kind, mark in marks.items()]

    note = f"Each client's final {with_unit(study.score.of_server)}, on its test samples."
    blank = Table("Across clients", note, ["Mean", "Deviation", "Worst tenth"])
    return by_cell(study, blank, figures)


def _unseen_clients(study: Study, rivals: _Rivals) -> Table:
    marks = {kind: _marker(study, rivals, kind) for kind in UNSEEN_STATISTICS}

    def figures(cell: Cell) -> Row:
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
    return by_cell(study, Table("Unseen clients", note, header, stem="unseen"), figures)


def _costs(study: Study) -> Table:
    def traffic(cell: Cell) -> Row:
        megabytes = [cell.spent("bytes_up"), cell.spent("bytes_down")]
        return [] if None in megabytes else [f"{each:,.2f}" for each in megabytes]

    def traffic_and_privacy(cell: Cell) -> Row:
        row, epsilon = traffic(cell), cell.spent("epsilon")
        if not row:
            return []
        if epsilon is None:
            return [*row, "", "", "not private"]
        return [*row, f"{epsilon:.3g}", f"{cell.config.dp_delta:g}", describe_account(cell.config)]

    note, header = "Over all of a run's rounds and clients.", ["MB up", "MB down"]
    if not any(cell.config.is_private for cell in study.cells):
        return by_cell(study, Table("Traffic", note, header), traffic)
    header += ["Epsilon", "Delta", "Accounted for"]
    blank = Table("Traffic and privacy", note, header, ends_in_prose=True)
    return by_cell(study, blank, traffic_and_privacy)


def _published(study: Study) -> Table:
    def figures(cell: Cell) -> Row:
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
    return by_cell(study, Table("Published", note, header, ends_in_prose=True), figures)


def _not_counted(study: Study) -> Table:
    def row(run: Record, reason: str) -> Row:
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
    rows = [place_on_axes(study, study.cells[0], names)] if names else []
    return Table(
        "The main options of every run", "", list(map(study.show, names)), rows, stem="main options"
    )
