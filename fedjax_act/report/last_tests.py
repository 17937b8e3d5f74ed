"""What a report reads of a run's last test: what it owes to its samples, and each client's part."""

import math
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.errors import InputError
from fedjax_act.report.intervals import Sampling
from fedjax_act.report.units import shown
from fedjax_act.storage import migration, run_folder
from fedjax_act.storage.stored_run import StoredRun
from fedjax_act.tasks.scores import Score

# Only two classes have positives, and "unseen" is 1 for a client that never trains.
_COUNTS = ("train_samples", "test_samples", "test_positives", "unseen")


class EachClient(NamedTuple):
    """A run's clients. Each array has an entry for each, which is NaN for an undefined score."""

    names: tuple[str, ...] | None  # None where they have only numbers
    counts: dict[str, np.ndarray]
    scores: dict[str, np.ndarray]  # in the report's unit

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(len(self.counts["test_samples"]))))


def read_last_test(run: StoredRun, score: Score) -> tuple[Sampling | None, EachClient | None]:
    """Returns what a finished run's score owes to its test samples, and its clients, if known."""
    content = run_folder.read_last_test(run.folder)
    if content is None or content.get("round") != len(run.lines):
        return _binomial_sampling(run, score), None
    try:
        return _sampling(content, score), _each_client(content, run)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{run.folder / run_folder.LAST_TEST} is damaged. Put back a good copy, or delete it."
        ) from None


def _sampling(content: dict[str, Any], score: Score) -> Sampling | None:
    part = content["clients" if score.by_clients else "server"]
    without_block = shown(score, np.array(part["without_block"].get(score.name, []), float))
    if len(without_block) < 2 or np.isnan(without_block).any():  # It hangs on one block.
        return None
    share = part["drawn_share"]
    if not (share is None or 0 < share < 1):
        raise ValueError(share)
    return Sampling.of_jackknife(without_block, int(part["checksum"]), share)


def _each_client(content: dict[str, Any], run: StoredRun) -> EachClient | None:
    if "each_client" not in content:
        return None
    each = content["each_client"]
    count = len(each["test_samples"])
    clients = EachClient(
        names=tuple(map(str, each["names"])) if "names" in each else None,
        counts={name: np.array(each[name], int).reshape(count) for name in _COUNTS if name in each},
        scores={
            name: shown(score, np.array(each["scores"][name], float).reshape(count))
            for name, score in run.saved.scores.items()
            if name in each["scores"]
        },
    )
    if len(clients.labels) != count or "train_samples" not in clients.counts:
        raise ValueError(count)
    return clients


def _binomial_sampling(run: StoredRun, score: Score) -> Sampling | None:
    """Returns an accuracy's binomial variance, for a run that kept nothing of its samples.

    It cannot be paired with another run's, so a difference gets the variance of both.
    """
    is_evenly_weighted = not (score.by_clients and run.config.has_natural_clients)
    final = score.final(run.lines)
    if score.name != migration.EARLIER_SCORE.name or not is_evenly_weighted or final is None:
        return None
    samples = migration.fewest_test_samples(run.lines, run.config)
    if samples is None or not 0 <= final <= 1:
        return None
    error = shown(score, math.sqrt(final * (1 - final) / samples))
    return Sampling(np.array([error]), max(samples - 1, 1), samples=None, drawn_share=None)
