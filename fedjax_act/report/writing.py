"""A report from start to end, for `fa.write_report` and for the command line."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedjax_act.config import checks
from fedjax_act.errors import InputError, check_whole, naming_arguments
from fedjax_act.report import comparisons, formats, paper_files
from fedjax_act.report.cells import Study, gather
from fedjax_act.report.csv_files import csv_files
from fedjax_act.report.figures import draw_sections
from fedjax_act.report.names import check_names, with_names
from fedjax_act.report.page import make_page
from fedjax_act.report.records import JUDGES, read_records
from fedjax_act.report.tables import text_tables
from fedjax_act.report.verdict import verdict
from fedjax_act.storage import run_folder
from fedjax_act.storage.lock import check_writable
from fedjax_act.tasks.scores import Score

check_words = checks.each(lambda flag, value: checks.text(flag, str(value)))


class Report(NamedTuple):
    folder: Path
    summary: str
    tables: list[formats.Table]
    verdict: list[str]


@naming_arguments()
def write_report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    compare: str | Sequence[str] = (),
    baseline: Any = (),
    target: float | str | None = None,
    most_pictures: int = 16,
    score: str | None = None,
    judge: str | None = None,
    names: Mapping[Any, str] | None = None,
) -> Path:
    """Writes tables with paired intervals, and pictures, as `fedjax-act report` does.

    Args:
        *folders: Hold the runs, at any depth.
        out: The folder to write to. By default the first of `folders`.
        compare: Options that vary, along which to take differences. By default the activation,
            the normalisation, the algorithm, the selection and the deadline.
        baseline: Values to subtract from the others of their option, such as "fedavg" or 0.01.
        target: A value of the score, for which the report gives the rounds needed, and any
            simulated time. A share, such as an accuracy, may be 0.8, 80 or "80%".
        most_pictures: The most pictures in each section of the page.
        score: The name of the metric that judges the runs. By default their own score, which
            must then be the same for all.
        judge: "clients" for the mean of the clients' scores, or "server" for the score of the
            server's model. By default the clients judge if any run has personal models.
        names: What to show for values, options and the score, such as `{"relu": "ReLU"}`. The key
            "alpha:0.1" means the value of one option. The CSV files keep the real names.

    Returns:
        The folder with `report.html`, `report.md`, `report.tex`, the CSV files, and for a paper,
        `figures/*.pdf` and `tables/*.tex`.
    """
    return make_report(
        folders=[checks.path("folders", folder) for folder in folders],
        out=checks.optional(checks.path)("out", out),
        compare=check_words("compare", compare),
        baseline=check_words("baseline", baseline),
        target=None if target is None else str(target),
        most_pictures=check_whole("most_pictures", most_pictures, least=0),
        score=checks.optional(checks.name)("score", score),
        judge=checks.optional(checks.one_of(JUDGES))("judge", judge),
        names=() if names is None else check_names("names", names),
        warn=lambda text: warnings.warn(text, stacklevel=4),
    ).folder


def make_report(
    *,
    folders: Sequence[str],
    out: str | None,
    compare: Sequence[str],
    baseline: Sequence[str],
    target: str | None,
    most_pictures: int,
    score: str | None,
    warn: Callable[[str], None],
    judge: str | None = None,
    names: Sequence[tuple[str, str]] = (),
) -> Report:
    """Writes the files, given the checked arguments of `write_report`."""
    if not folders:
        raise InputError("Name a folder that holds runs, as in: fedjax-act report DIR")
    roots = [Path(folder).expanduser() for folder in folders]
    place = Path(out).expanduser() if out else roots[0]
    records, damaged = read_records(roots, score, judge)
    for problem in damaged:
        warn(f"Passing over {formats.printable(problem)}")
    if not records:
        raise InputError(f"No run's config.json could be read under {', '.join(folders)}.")
    study = with_names(gather(records, damaged, score), names)
    target_value = None if target is None else _read_target(target, study.score)
    check_writable(place)
    for caution in study.cautions:
        warn(formats.printable(caution))

    differences = comparisons.compare(study, compare, baseline, warn)
    tables, summary = text_tables(study, differences, target_value), _summary(study)
    sentences = verdict(study, differences, target_value)
    drawn = draw_sections(study, most_pictures, warn)
    title = ", ".join(root.resolve().name for root in roots)
    files = csv_files(study, differences, target_value) | {
        "report.md": formats.to_markdown(tables, " ".join(sentences)),
        "report.tex": formats.to_latex(tables),
        "report.html": make_page(title, sentences, summary, study, tables, drawn),
    }
    pdfs = [(picture.stem, picture.pdf) for section in drawn for picture in section.pictures]
    tabulars = [(table.stem or table.title, formats.to_tabular(table).encode()) for table in tables]
    for_paper = {
        place / "figures": paper_files.named_files(pdfs, ".pdf"),
        place / "tables": paper_files.named_files(tabulars, ".tex"),
    }
    for folder, contents in for_paper.items():
        paper_files.check_replaceable(folder, contents)

    place.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        run_folder.write_atomically(place / name, text.encode())
    for folder, contents in for_paper.items():
        paper_files.replace_files(folder, contents)
    return Report(place, summary, tables, sentences)


def _read_target(text: str, score: Score) -> float:
    """For a share, a number above 1 or with a per cent sign is in per cent."""
    has_sign = text.strip().endswith("%")
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if score.percent and 0 < number <= 100:
        return number / 100 if number > 1 or has_sign else number
    if not score.percent and math.isfinite(number) and not has_sign:
        return number
    form = "such as 0.8 or 80%" if score.percent else "as a plain number"
    raise InputError(f"--target must be a value of {score.label}, {form}, not {text!r}.")


def _summary(study: Study) -> str:
    statuses = Counter(run.status for run in study.runs)
    statuses += Counter(repeated=len(study.repeats), damaged=len(study.damaged))
    tally = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    axes = ", ".join(map(study.show, study.axes))
    settings = f"{len(study.cells):,}, by {axes}" if study.axes else "1"
    return f"Runs: {tally}. Settings: {settings}."
