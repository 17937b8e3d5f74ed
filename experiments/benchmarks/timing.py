"""Timing one side's rounds and tests, and saying what they came to."""

import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from worker import Worker
from workload import TEST_IMAGES, RoundResult

Figures = dict[str, Any]  # what is saved of one side on one workload

_LEARNT = 0.1 + 3 * (0.1 * 0.9 / TEST_IMAGES) ** 0.5  # three standard errors above guessing
_TEST_SECONDS = 1.5


class Timed:
    """A side that has started and trained its first round, which compiles and is timed apart."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        started = time.perf_counter()
        self.side, self.rounds = start(), list[RoundResult]()
        with ExitStack() as on_failure:
            on_failure.enter_context(self.side)
            self.side("train_round")
            on_failure.pop_all()
        self.first_round_seconds = time.perf_counter() - started

    def __enter__(self) -> "Timed":
        return self

    def __exit__(self, *error: Any) -> None:
        self.side.__exit__(*error)

    def train(self, rounds: int = 1) -> None:
        self.rounds += [self.side("train_round") for _ in range(rounds)]

    def figures(self) -> Figures:
        """Returns the figures so far. Speeds are in images a second."""
        speeds = [round(each.speed, 1) for each in self.rounds]
        whole_rounds = statistics.median(each.images / each.seconds for each in self.rounds)
        return {
            "version": self.side("version"),
            "speed": statistics.median(speeds),
            "speeds": speeds,
            "whole_round_speed": round(whole_rounds, 1),
            "first_round_seconds": round(self.first_round_seconds, 1),
            "peak_gigabytes": round(self.side.peak_gigabytes(), 2),
            "train_loss": self.rounds[-1].train_loss,
        }

    def accuracy(self) -> float:
        return round(self.side("test_accuracy"), 4)

    def test_speed(self) -> float:
        """Returns the median of a few tests, in images a second. `accuracy` must come first."""
        seconds: list[float] = []
        while sum(seconds) < _TEST_SECONDS:
            seconds.append(timeit.timeit(self.accuracy, number=1))
        return round(TEST_IMAGES / statistics.median(seconds), 1)


def has_learnt(figures: Figures) -> bool:
    return figures["accuracy"] > _LEARNT
