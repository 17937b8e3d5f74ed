"""A study as CSV files, for programs. Columns that only some reports have come last."""

from typing import Any

from fedjax_act.report.axes import word
from fedjax_act.report.cells import Cell, Study
from fedjax_act.report.clients import client_rows
from fedjax_act.report.comparisons import Difference
from fedjax_act.report.formats import to_csv
from fedjax_act.report.intervals import Interval, interval
from fedjax_act.report.leads import Lead, final_leads
from fedjax_act.report.records import ROUNDS, SECONDS
from fedjax_act.report.tuning import tuning_columns
from fedjax_act.tasks.classification import Classification

_Row = dict[str, Any]  # by column
_PICKED = ("picked_validation", "picked")
_INTERVALS = ["final_mean", "final_margin95", "best_mean", "best_margin95"]
_PARTS = ("mean", "margin95", "seeds")


def csv_files(study: Study, differences: list[Difference], target: float | None) -> dict[str, str]:
    """Returns the text of each file, by its name."""
    of_cells = [*study.axes, *_INTERVALS, "seeds", "diverged", "unfinished"]
    of_differences = [*study.axes, "compared", "baseline", *_INTERVALS]
    of_differences += ["pairs", "unpaired", "also_differs"]
    of_runs = ["folder", *study.axes, "seed", "status", "rounds_done", "final", "best"]
    if any(each.describe_baseline(study.axes) for each in differences):
        of_differences.append("baseline_settings")
    if target is not None:
        ways = [f"{unit}_to_target" for unit in reversed(study.target_units)]
        of_cells += [f"{way}_{part}" for way in ways for part in _PARTS]
        of_differences += [f"{way}_{part}" for way in ways for part in _PARTS]
        if SECONDS in study.target_units:
            of_differences += [f"log_time_ratio_{part}" for part in _PARTS]
        of_runs += ways
    if any(run.at_chance for run in study.runs):
        of_cells.append("at_chance")
        of_runs.append("at_chance")
    if any(cell.config.is_private for cell in study.cells):
        of_cells += ["epsilon", "epsilon_simulated"]
    if any(run.picked_round for run in study.runs):
        of_cells += [f"{kind}_{part}" for kind in _PICKED for part in ("mean", "margin95")]
        of_runs += ["picked_round", *_PICKED]
    of_runs += sorted({name for run in study.runs for name in tuning_columns(run)})

    cells = [_cell_row(cell, target) for cell in study.cells]
    leads = final_leads(study.score, differences)
    pairs = [
        _difference_row(each, lead, study.axes, target)
        for each, lead in zip(differences, leads, strict=True)
    ]
    clients = list(client_rows(study))
    of_clients = [*study.axes, "seed", "client", *(name for row in clients for name in row)]
    runs = [_run_row(cell, seed, target) for cell in study.cells for seed in sorted(cell.runs)]
    return {
        "report.csv": _text(study, of_cells, cells),
        "report-differences.csv": _text(study, [*of_differences, "p_value", "ahead"], pairs),
        "report-runs.csv": _text(study, of_runs, runs),
        "report-clients.csv": _csv(list(dict.fromkeys(of_clients)), clients),
    }


def _text(study: Study, columns: list[str], rows: list[_Row]) -> str:
    if study.score.name != Classification.score:
        columns = [*columns, "score"]
        rows = [row | {"score": study.score.name} for row in rows]
    if study.score.by_clients:
        columns = [*columns, "judge"]
        rows = [row | {"judge": "clients"} for row in rows]
    return _csv(columns, rows)


def _csv(columns: list[str], rows: list[_Row]) -> str:
    return to_csv(columns, [[_plain(row.get(name)) for name in columns] for row in rows])


def _cell_row(cell: Cell, target: float | None) -> _Row:
    row = {
        **cell.setting,
        "seeds": len(cell.finished),
        "diverged": cell.left_out["diverged"],
        "unfinished": cell.left_out.total() - cell.left_out["diverged"],
        "at_chance": cell.at_chance,
        "epsilon": cell.spent("epsilon"),
        "epsilon_simulated": int(cell.config.simulates_privacy),
    }
    for kind in ("final", "best", *_PICKED):
        row |= _columns(kind, cell.mean(kind))
    if target is not None:
        for unit in (ROUNDS, SECONDS):
            row |= _columns(f"{unit}_to_target", interval(cell.ways_to(target, unit).values()))
    return row


def _difference_row(each: Difference, lead: Lead, axes: list[str], target: float | None) -> _Row:
    final = each.mean("final")
    row = {
        **each.cell.setting,
        **_columns("final", final),
        **_columns("best", each.mean("best")),
        "compared": each.axis,
        "baseline": each.baseline.setting[each.axis],
        "pairs": final.seeds,
        "p_value": final.p_value,
        "ahead": lead.winner.setting[each.axis] if lead.winner else None,
        "unpaired": each.unpaired,
        "also_differs": " ".join(each.confounders),
        "baseline_settings": each.describe_baseline(axes),
    }
    if target is not None:
        for unit in (ROUNDS, SECONDS):
            row |= _columns(f"{unit}_to_target", each.way_to(target, unit))
        row |= _columns("log_time_ratio", each.log_time_ratio(target))
    return row


def _run_row(cell: Cell, seed: int, target: float | None) -> _Row:
    run = cell.runs[seed]
    return {
        **cell.setting,
        **run.results,
        **tuning_columns(run),
        "folder": run.name,
        "seed": seed,
        "status": run.status,
        "rounds_done": run.rounds,
        "rounds_to_target": None if target is None else run.way_to(target, ROUNDS),
        "seconds_to_target": None if target is None else run.way_to(target, SECONDS),
        "at_chance": int(run.at_chance),
        "picked_round": run.picked_round,
    }


def _columns(name: str, mean: Interval) -> _Row:
    return {f"{name}_mean": mean.mean, f"{name}_margin95": mean.margin, f"{name}_seeds": mean.seeds}


def _plain(value: Any) -> Any:
    return word(value) if isinstance(value, tuple | bool) else value
