"""Choosing the samples that stand in for a test or a validation split."""

import hashlib
import unicodedata
from dataclasses import replace

import numpy as np

from fedjax_act.data.dataset import Dataset, in_train, take_samples
from fedjax_act.errors import InputError

_SHARE = 0.2
# Steps of the golden ratio spread a client's tickets evenly, so its share is nearly exact.
_STEP = np.uint64(0x9E3779B97F4A7C15)


def held_out_rows(
    labels: np.ndarray,
    owners: np.ndarray | None,
    share: float = _SHARE,
    seed: int = 0,
) -> np.ndarray:
    """Returns a mask of a `share` of each class.

    The rows are spread evenly over their owners. The seed chooses which rows are held out, but not
    how many of each class and owner.
    """
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    order = np.lexsort((shuffled, labels if owners is None else owners, labels))
    held = np.zeros(len(labels), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        wanted = max(1, int(share * len(rows) + 1e-9))
        count = min(wanted, len(rows) - 1)  # Each class keeps a sample to train on.
        if count:
            held[rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]] = True
    if not held.any():
        raise InputError("No class has two samples, so none can be held out.")
    return held


def drawn_rows(
    owners: np.ndarray, purpose: str, share: float = _SHARE, seed: int = 0
) -> np.ndarray:
    """Returns a mask of about a `share` of the rows, which never holds a client's first.

    A row's lot follows from the seed, its owner's name and its place among that owner's rows alone,
    so no label and no other client changes it.
    """
    names, clients, sizes = np.unique(owners, return_inverse=True, return_counts=True)
    places = np.empty(len(owners), np.uint64)
    firsts = np.repeat(sizes.cumsum() - sizes, sizes)
    places[np.argsort(clients, kind="stable")] = np.arange(len(owners)) - firsts
    lottery = f"{purpose} {seed}" if seed else purpose  # Stored runs drew theirs as seed 0 does.
    keys = (unicodedata.normalize("NFC", f"{lottery} {name}") for name in names.tolist())
    digests = (hashlib.sha256(key.encode(errors="replace")).digest()[:8] for key in keys)
    tickets = np.frombuffer(b"".join(digests), "<u8")[clients] + places * _STEP
    held = (tickets / 2.0**64 < share) & (places > 0)
    if not held.any():
        raise InputError(
            f"no sample was drawn for the {purpose} split, since the clients have too few and "
            f"each keeps its first. Give the data a {purpose} split of its own."
        )
    return held


def with_validation(dataset: Dataset, share: float, *, private: bool = False) -> Dataset:
    """Returns the data set with its own validation split, or else with one of `share`."""
    if not share or dataset.validation is not None:
        return dataset
    seed = dataset.holdout_seed  # Beside a given test split, it is the same for all runs.
    labels, owners = dataset.strata(), dataset.train.get("client")
    if not private:
        rows = held_out_rows(labels, owners, share=share, seed=seed)
    elif owners is None:
        rows = drawn_rows(np.zeros(len(labels), int), "validation", share, seed)
    else:
        # A client's number depends on who else there is, and its name does not.
        names = np.array(dataset.client_names)[owners] if dataset.client_names else owners
        rows = drawn_rows(names, "validation", share, seed)
    rest, held = carve(dataset, rows)
    return replace(rest, validation=held)


def carve(dataset: Dataset, held: np.ndarray) -> tuple[Dataset, dict[str, np.ndarray]]:
    """Returns the data set without the training samples that `held` marks, and those as a split."""
    train = _take(dataset.train, np.flatnonzero(~held))
    part = _take(dataset.train, np.flatnonzero(held))
    kept = in_train(dataset).copy()
    kept[np.flatnonzero(kept)[held]] = False
    return replace(dataset, train=train, in_train=kept), part


def _take(split: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: take_samples(array, rows) for name, array in split.items()}
