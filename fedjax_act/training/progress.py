"""What a person sees of work under way: messages, and progress as a bar or, in a log, as lines."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TextIO

from rich import progress as bars
from rich.console import Console

from fedjax_act.errors import without_flags
from fedjax_act.training.callbacks import Callback, Progress

_SECONDS_BETWEEN_LINES = 10


def say(text: str, file: TextIO | None = None) -> None:
    """Prints. Once a reader such as `head` has gone, the text is dropped and the work goes on."""
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())


class Messages(NamedTuple):
    """Where news and warnings go. By default, where a command's do."""

    say: Callable[[str], None] = say
    warn: Callable[[str], None] = lambda text: say(f"Warning: {text}", sys.stderr)

    @classmethod
    def for_library(cls, quiet: bool) -> "Messages":
        return cls(
            silent if quiet else lambda text: say(without_flags(text)),
            lambda text: warnings.warn(without_flags(text), stacklevel=2),
        )


def silent(text: str) -> None:
    """Drops a message."""


class RoundDisplay(Callback):
    """Shows one run's rounds."""

    def on_start(self, progress: Progress) -> None:
        self._open = ExitStack()
        shown = round_progress(progress.config["rounds"], progress.round)
        self._show = self._open.enter_context(shown)

    def on_record(self, progress: Progress) -> None:
        self._show(progress.metrics)

    def on_end(self, progress: Progress) -> None:
        self._open.close()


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
        loss = "not finite" if line.get("images", 1) else "of no sample"
        loss = loss if line["train_loss"] is None else f"{line['train_loss']:.4g}"
        spent = f", epsilon {line['epsilon']:.3g}" if line.get("epsilon") else ""
        if line.get("epsilon_simulated"):
            spent += " (simulated)"
        status = f"loss {loss}, {accuracy}{spent}, {left} left"
        bar.update(task, completed=done, description=status)
        if bar.disable:
            say(f"Round {done}/{rounds}: {status}")
        if "diverged_clients" in line:
            say(f"Round {done}: clients {line['diverged_clients']} were not finite.")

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


def _bar() -> bars.Progress:
    console = Console()
    return bars.Progress(
        bars.SpinnerColumn(),
        bars.TextColumn("{task.fields[heading]}", markup=False),
        bars.MofNCompleteColumn(),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.description}"),
        console=console,
        disable=not console.is_interactive,
        refresh_per_second=2,
    )
