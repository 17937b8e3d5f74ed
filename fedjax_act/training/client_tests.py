"""Choosing the samples on which each client is tested."""

from typing import NamedTuple

import numpy as np

from fedjax_act.config.config import Config
from fedjax_act.data.clients import Clients, held_classes, with_room
from fedjax_act.data.dataset import Dataset
from fedjax_act.tasks.groups import Groups

_SLIVER = 1e-6  # of a sample, which only rounding gives to a client
# The rows, clients and weights that are dealt if the split has no class that a client holds.
_NOTHING = np.zeros(0, int), np.zeros(0, int), np.zeros(0)


class ClassMix(NamedTuple):
    """Each class that a client holds, weighted by its share of that client's training samples."""

    classes: np.ndarray
    owners: Groups


class ClientTest(NamedTuple):
    """The samples of one split on which the clients are tested, one client after another.

    Attributes:
        split: The split's role in `Dataset.splits`.
        rows: Each sample's row in the split. A row that clients share appears for each of them.
        owners: Each sample's client, and its weight there.
        mix: The mix of classes by which a shared split was dealt out. It is None where the
            samples are the clients' own.
        most_rows: A bound on the number of rows that no seed changes.
    """

    split: str
    rows: np.ndarray
    owners: Groups
    mix: ClassMix | None
    most_rows: int

    def holdings(self) -> Clients:
        """Returns each client's rows, in a shape that lets runs share a compilation."""
        sizes = np.bincount(self.owners.ids, minlength=self.owners.count)
        clients = Clients.from_indices(np.split(self.rows, sizes.cumsum()[:-1]))
        return with_room(clients, capacity=self.most_rows, held=self.most_rows)


def tested_splits(dataset: Dataset) -> dict[str, str]:
    """Returns the split on which the clients are scored, for "test" and for any "validation"."""
    splits = {"test": "client_test" if "client_test" in dataset.splits else "test"}
    if dataset.validation is not None:
        splits["validation"] = "validation"
    return splits


def has_own_samples(config: Config, dataset: Dataset, split: str) -> bool:
    """Returns whether the split says whose its samples are.

    Centralized training is scored on the data's clients too, so that it can be compared.
    """
    keeps_clients = (
        config.has_natural_clients or config.client_test > 0 or config.method.centralized
    )
    return keeps_clients and "client" in dataset.splits[split]


def own_samples(dataset: Dataset, split: str, clients: int) -> ClientTest:
    """Tests each client on the samples that the split assigns to it."""
    owners = dataset.splits[split]["client"].astype(int)
    rows = np.argsort(owners, kind="stable")
    count = max(clients, int(owners.max()) + 1)  # Some may appear in this split alone.
    return ClientTest(split, rows, Groups(owners[rows], np.ones(len(rows)), count), None, len(rows))


def dealt_samples(dataset: Dataset, split: str, clients: Clients) -> ClientTest:
    """Deals a shared split out among the clients, each in its own mix of classes.

    The samples of a class lie along a line, of which each client gets a stretch as long as its
    share. A sample at a border goes to both sides in part. So each sample is scored about once,
    and it weighs as much in the clients' mean as if every client were tested on all of them.
    """
    labels = dataset.strata(split)
    available = np.bincount(labels, minlength=dataset.count_strata())
    mix = _class_mix(clients, dataset.strata(), available > 0)
    shuffled = np.random.RandomState(0).permutation(len(labels))
    lines = np.split(shuffled[np.argsort(labels[shuffled], kind="stable")], available.cumsum())
    dealt = []
    for pairs in np.split(np.arange(len(mix.classes)), np.flatnonzero(np.diff(mix.classes)) + 1):
        if len(pairs):
            dealt.append(_deal_class(lines[mix.classes[pairs[0]]], mix.owners.take(pairs)))
    rows, ids, weights = (np.concatenate(parts) for parts in zip(_NOTHING, *dealt, strict=True))
    owners = Groups(ids, weights, len(clients.sizes))
    by_client = np.argsort(owners.ids, kind="stable")
    # Each border between two stretches can cut one sample in two.
    most_borders = min(len(dataset.train["y"]), owners.count * dataset.count_strata())
    most_rows = len(labels) + most_borders
    return ClientTest(split, rows[by_client], owners.take(by_client), mix, most_rows)


def _deal_class(line: np.ndarray, holders: Groups) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows that the holders of one class get, and each one's client and weight."""
    edges = np.concatenate([[0], holders.weights.cumsum()])
    edges = edges / edges[-1] * len(line)
    starts, ends = edges[:-1], edges[1:]
    firsts = np.minimum(np.floor(starts + _SLIVER).astype(int), len(line) - 1)
    counts = np.maximum(np.ceil(ends - _SLIVER).astype(int) - firsts, 1)
    stretch = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(stretch)) + (firsts - counts.cumsum() + counts)[stretch]
    parts = np.minimum(ends[stretch], places + 1) - np.maximum(starts[stretch], places)
    parts = np.maximum(parts, _SLIVER)
    weights = parts * (holders.weights / np.bincount(stretch, parts))[stretch]
    return line[places], holders.ids[stretch], weights


def _class_mix(clients: Clients, labels: np.ndarray, is_testable: np.ndarray) -> ClassMix:
    """Lists the pairs by class. A class without test samples is left out of each mix."""
    held = held_classes(clients, labels)
    held = held[is_testable[held[:, 1]]]
    holders, classes, counts = held[np.argsort(held[:, 1], kind="stable")].T
    shares = counts / np.bincount(holders, counts)[holders]
    return ClassMix(classes, Groups(holders, shares, len(clients.sizes)))
