"""What a person sees of work under way: messages, and progress as a bar or, in a log, as lines."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TextIO

from rich import progress as bars
from rich.console import Console

from fedjax_act.config.parts.uploads import NONE
from fedjax_act.errors import without_flags
from fedjax_act.tasks.scores import CLOCK, Line, Score
from fedjax_act.tasks.task import LOSS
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
    shows_rounds: bool = True

    @classmethod
    def for_library(cls, quiet: bool) -> "Messages":
        return cls(
            silent if quiet else lambda text: say(without_flags(text)),
            lambda text: warnings.warn(without_flags(text), stacklevel=2),
            shows_rounds=not quiet,
        )


def silent(text: str) -> None:
    """Drops a message."""


class RoundDisplay(Callback):
    """Shows one run's rounds, with the latest value of its `score`."""

    def __init__(self, score: Score) -> None:
        self._score = score
        self._latest_test = "not yet tested"
        self._started_at: float | None = None  # of the first round, after the compilation

    def on_start(self, progress: Progress) -> None:
        self._rounds_before = progress.round
        self._bar = _bar()
        self._task = self._bar.add_task(
            "compiling, then the first round",
            total=progress.config["rounds"],
            completed=progress.round,
            heading="Round",
        )
        self._bar.start()

    def on_record(self, progress: Progress) -> None:
        line, rounds, score = progress.metrics, progress.config["rounds"], self._score
        now, done = time.monotonic(), line["round"]
        if self._started_at is None:
            self._started_at = now - float(line["seconds"])
        seconds_a_round = (now - self._started_at) / (done - self._rounds_before)
        left = timedelta(seconds=round(seconds_a_round * (rounds - done)))
        if score.test_key in line:
            label = score.tested_label if score.name == LOSS else score.label
            self._latest_test = f"{label} {score.format(line[score.test_key], 1)}"
        news = [f"loss {_describe_loss(line)}", self._latest_test]
        if progress.config["timing"] != NONE:
            news.append(f"clock {line[CLOCK]:,.1f} s")
        if line.get("epsilon"):
            kind = " (simulated)" if line.get("epsilon_simulated") else ""
            news.append(f"epsilon {line['epsilon']:.3g}{kind}")
        status = f"{', '.join(news)}, {left} left"
        self._bar.update(self._task, completed=done, description=status)
        if self._bar.disable:
            say(f"Round {done}/{rounds}: {status}")
        if "diverged_clients" in line:
            say(f"Round {done}: clients {line['diverged_clients']} were not finite.")

    def on_end(self, progress: Progress) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _describe_loss(line: Line) -> str:
    if line["train_loss"] is not None:
        return f"{line['train_loss']:.4g}"
    return "not finite" if line["images"] else "of no sample"


@contextmanager
def step_progress(heading: str, steps: int) -> Generator[Callable[[], None]]:
    """Gives the function to call after each step."""
    bar = _bar()
    done = 0
    reported = time.monotonic()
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
