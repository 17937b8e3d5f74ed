"""What the terminal shows: tables, and progress as a bar or, in a log, as lines."""

import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from fedjax_act.report import formats
from fedjax_act.report.tables import Table

say = partial(print, flush=True)
_SECONDS_BETWEEN_LINES = 10
_MOST_ROWS_SHOWN = 80


@contextmanager
def round_progress(rounds: int, before: int) -> Generator[Callable[[dict[str, Any]], None]]:
    """Gives the function to call with each line of metrics that follows round `before`."""
    bar = _bar()
    task = bar.add_task(
        "compiling, then the first round", total=rounds, completed=before, heading="Round"
    )
    first_started: float | None = None
    accuracy = "not yet tested"

    def show(line: dict[str, Any]) -> None:
        nonlocal first_started, accuracy
        now, done = time.monotonic(), line["round"]
        started = first_started = first_started or now - line["seconds"]
        left = timedelta(seconds=round((now - started) / (done - before) * (rounds - done)))
        if "test_accuracy" in line:
            accuracy = f"accuracy {line['test_accuracy']:.1%}"
        loss = "not finite" if line["train_loss"] is None else f"{line['train_loss']:.4g}"
        status = f"loss {loss}, {accuracy}, {left} left"
        bar.update(task, completed=done, description=status)
        if bar.disable:
            print(f"Round {done}/{rounds}: {status}", flush=True)
        if "diverged_clients" in line:
            print(f"Round {done}: clients {line['diverged_clients']} were not finite.", flush=True)

    with bar:
        yield show


@contextmanager
def step_progress(heading: str, steps: int) -> Generator[Callable[[], None]]:
    """Gives the function to call after each step."""
    bar, done, reported = _bar(), 0, time.monotonic()
    task = bar.add_task("", total=steps, heading=heading)

    def advance() -> None:
        nonlocal done, reported
        done += 1
        bar.advance(task)
        if bar.disable and (done == steps or time.monotonic() - reported > _SECONDS_BETWEEN_LINES):
            say(f"{heading} {done}/{steps}")
            reported = time.monotonic()

    if bar.disable:
        say(f"{heading} 0/{steps}")
    with bar:
        yield advance


def show_tables(tables: Sequence[Table]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    for table in tables:
        console.print(f"\n{table.title}", style="bold", markup=False)
        if table.note:
            console.print(table.note, markup=False)
        console.print(formats.to_terminal(table._replace(rows=table.rows[:_MOST_ROWS_SHOWN])))
        if (hidden := len(table.rows) - _MOST_ROWS_SHOWN) > 0:
            console.print(f"and {hidden:,} more rows, which are in the files.")


def _bar() -> Progress:
    console = Console()
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.fields[heading]}", markup=False),
        MofNCompleteColumn(),
        BarColumn(bar_width=20),
        TextColumn("{task.description}"),
        console=console,
        disable=not console.is_interactive,
        refresh_per_second=2,
    )
