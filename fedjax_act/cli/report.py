"""The `report` command."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from fedjax_act.cli.flags import Positional, parse_flags
from fedjax_act.cli.tables import show_tables
from fedjax_act.config import checks
from fedjax_act.config.options import option
from fedjax_act.report import formats
from fedjax_act.report.names import split_names
from fedjax_act.report.records import JUDGES
from fedjax_act.report.writing import check_words, make_report
from fedjax_act.training import exit_codes
from fedjax_act.training.progress import say

_DESCRIPTION = (
    "Tables with intervals, and pictures, of all runs under the folders. It writes report.html, "
    "report.md, report.tex, CSV files, and for a paper, figures/*.pdf and tables/*.tex."
)


@dataclass(frozen=True, kw_only=True)
class ReportFlags:
    folders: Positional[tuple[str, ...]] = option(
        (), checks.each(checks.path), "Folders that hold runs, at any depth."
    )
    out: str | None = option(None, checks.path, "The folder to write to. Left out: the first one.")
    baseline: tuple[str, ...] = option(
        (),
        check_words,
        "A value of any option that varies, to subtract from its others. Left out: relu, bn and "
        "fedavg, else the first.",
    )
    most_pictures: int = option(16, checks.whole(0), "The most pictures in each section.")
    compare: tuple[str, ...] = option(
        (),
        check_words,
        "The options to take differences along. Left out: act, norm, algorithm, selection and "
        "deadline.",
    )
    target: str | None = option(
        None,
        checks.text,
        "A value of the score, to give the rounds and the time to. A share may be 0.8, 80 or 80%.",
    )
    score: str | None = option(
        None, checks.name, "The metric that judges. Left out: the runs' own."
    )
    judge: str | None = option(
        None,
        checks.one_of(JUDGES),
        "Whose score counts: clients or server. Left out: clients, if any run has personal models.",
    )
    names: tuple[str, ...] = option(
        (),
        check_words,
        "Pairs such as relu=ReLU, which give the name to show for a value, an option or the score. "
        "alpha:0.1=Skewed names the value of one option.",
    )


def report(arguments: Sequence[str], program: str) -> int:
    flags = ReportFlags(**parse_flags(ReportFlags, arguments, program, _DESCRIPTION))
    given = asdict(flags)
    given["names"] = split_names(flags.names)
    written = make_report(**given, warn=partial(say, file=sys.stderr))
    # After the files, because `| head` ends the command when it has read enough.
    for sentence in written.verdict:
        say(formats.printable(sentence))
    say(f"\n{formats.printable(written.summary)}")
    show_tables(written.tables)
    page = formats.printable(str(written.folder / "report.html"))
    say(f"\nSee {page}, and the tables and figures beside it.")
    return exit_codes.FINISHED
