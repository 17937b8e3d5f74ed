"""Tables in the terminal."""

import sys
from collections.abc import Sequence

from rich.console import Console

from fedjax_act.report import formats
from fedjax_act.report.tables import Table
from fedjax_act.training.progress import say

_MOST_ROWS_SHOWN = 80


def show_tables(tables: Sequence[Table]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    console.on_broken_pipe = lambda: say("")  # Its own would end the command with an error.
    for table in tables:
        console.print(f"\n{table.title}", style="bold", markup=False)
        if table.note:
            console.print(table.note, markup=False)
        console.print(formats.to_terminal(table._replace(rows=table.rows[:_MOST_ROWS_SHOWN])))
        if (hidden := len(table.rows) - _MOST_ROWS_SHOWN) > 0:
            console.print(f"and {hidden:,} more rows, which are in the files.")
