"""Ending a command in good time, where a machine is rented or a job's time is limited."""

import argparse
import os
import signal
import sys
from collections.abc import Generator
from contextlib import contextmanager

from worker import kill_descendants


class OutOfTime(BaseException):
    pass


def add_minutes(parser: argparse.ArgumentParser) -> None:
    def minutes(text: str) -> float:
        if not 0 < float(text) < 1e6:
            raise ValueError(text)
        return float(text)

    parser.add_argument("--minutes", type=minutes, default=9.5, help="when to stop for now")


@contextmanager
def time_limit(minutes: float) -> Generator[None]:
    """Leaves its block after so long, and kills the processes that were started in it."""

    def stop(*_: object) -> None:
        kill_descendants(os.getpid())
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes)
    try:
        yield
    except OutOfTime:
        print("The time is up. The same command goes on from here.", file=sys.stderr)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
