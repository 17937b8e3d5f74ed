"""A report from start to end, for `fa.write_report` and for the command line."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_act.config import checks
from fedjax_act.errors import InputError, check_whole, naming_arguments
from fedjax_act.report import formats
from fedjax_act.report.cells import Study, gather
from fedjax_act.report.comparisons import compare
from fedjax_act.report.page import make_page
from fedjax_act.report.records import read_records
from fedjax_act.report.tables import Table, number_tables, text_tables
from fedjax_act.storage import run_folder
from fedjax_act.storage.lock import check_writable

check_words = checks.each(lambda flag, value: checks.text(flag, str(value)))


class Report(NamedTuple):
    folder: Path
    summary: str
    tables: list[Table]


@naming_arguments()
def write_report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    compare: str | Sequence[str] = (),
    baseline: Any = (),
    target: float | str | None = None,
    most_pictures: int = 16,
) -> Path:
    """Writes tables with paired intervals, and pictures, as `fedjax-act report` does.

    Args:
        *folders: Hold the runs, at any depth.
        out: The folder to write to. By default the first of `folders`.
        compare: Options that vary, along which to take differences. By default the activation,
            the normalisation and the algorithm.
        baseline: Values to subtract from the others of their option, such as "fedavg" or 0.01.
        target: An accuracy, as 0.8 or 80. The report gives the rounds needed to reach it.
        most_pictures: In each section of the page.

    Returns:
        The folder with `report.html`, `report.md`, `report.tex` and three CSV files.
    """
    return make_report(
        [checks.path("folders", folder) for folder in folders],
        checks.optional(checks.path)("out", out),
        check_words("compare", compare),
        check_words("baseline", baseline),
        checks.optional(check_target)("target", target),
        check_whole("most_pictures", most_pictures, least=0),
        warn=lambda text: warnings.warn(text, stacklevel=4),
    ).folder


def check_target(flag: str, value: Any) -> float:
    """From 0 to 1. A number above 1, or one with a per cent sign, is in per cent."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = 0
    if not 0 < number <= 100:
        raise InputError(f"{flag} must be an accuracy, such as 0.8 or 80%, not {value!r}.")
    return number / 100 if number > 1 or text.endswith("%") else number


def make_report(
    folders: Sequence[str],
    out: str | None,
    options: Sequence[str],
    baselines: Sequence[str],
    target: float | None,
    most_pictures: int,
    warn: Callable[[str], None],
) -> Report:
    if not folders:
        raise InputError("Name a folder that holds runs, as in: fedjax-act report DIR")
    roots = [Path(folder).expanduser() for folder in folders]
    place = Path(out).expanduser() if out else roots[0]
    records, damaged = read_records(roots)
    for problem in damaged:
        warn(f"Passing over {formats.printable(problem)}")
    if not records:
        raise InputError(f"No run's config.json could be read under {', '.join(folders)}.")
    check_writable(place)
    study = gather(records, damaged)
    for doubt in study.doubts:
        warn(formats.printable(doubt))
    differences = compare(study, options, baselines, warn)
    tables, summary = text_tables(study, differences, target), _summary(study)
    title = ", ".join(root.resolve().name for root in roots)
    numbers = number_tables(study, differences, target)
    files = {name: formats.to_csv(table) for name, table in numbers.items()} | {
        "report.md": formats.to_markdown(tables),
        "report.tex": formats.to_latex(tables),
        "report.html": make_page(title, summary, study, tables, most_pictures),
    }
    place.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        run_folder.write_atomically(place / name, text.encode())
    return Report(place, summary, tables)


def _summary(study: Study) -> str:
    statuses = Counter(run.status for cell in study.cells for run in cell.runs.values())
    statuses += Counter(repeated=len(study.repeats), damaged=len(study.damaged))
    tally = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    settings = f"{len(study.cells):,}, by {', '.join(study.axes)}" if study.axes else "1"
    return f"Runs: {tally}. Settings: {settings}."
