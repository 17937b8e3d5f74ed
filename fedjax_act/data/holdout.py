"""Choosing the samples that stand in for a test or a validation split."""

from dataclasses import replace

import numpy as np

from fedjax_act.data.dataset import Dataset, in_train, take_samples
from fedjax_act.errors import InputError

_SHARE = 0.2


def held_out_rows(
    labels: np.ndarray, owners: np.ndarray | None, most: int | None = None, share: float = _SHARE
) -> np.ndarray:
    """A mask of a `share` of each class, or less to stay near `most`, spread evenly over owners.

    It follows no run's seed, so all runs on a data set are tested on the same images.
    """
    share = min(share, (most or len(labels)) / len(labels))
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = np.lexsort((shuffled, labels if owners is None else owners, labels))
    held = np.zeros(len(labels), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if count := min(max(1, int(share * len(rows) + 1e-9)), len(rows) - 1):
            held[rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]] = True
    if not held.any():
        raise InputError("No class has two samples, so none can be held out.")
    return held


def with_validation(dataset: Dataset, share: float) -> Dataset:
    """With its own validation split, or `share` of the training split as one. At 0, with none."""
    if not share:
        return dataset if dataset.validation is None else replace(dataset, validation=None)
    if dataset.validation is not None:
        return dataset
    rest, held = carve(
        dataset, held_out_rows(dataset.train["y"], dataset.train.get("client"), share=share)
    )
    return replace(rest, validation=held)


def carve(dataset: Dataset, held: np.ndarray) -> tuple[Dataset, dict[str, np.ndarray]]:
    """The data set without the training samples that `held` marks, and those as a split."""
    train, part = (
        {name: take_samples(array, rows) for name, array in dataset.train.items()}
        for rows in map(np.flatnonzero, (~held, held))
    )
    kept = in_train(dataset).copy()
    kept[np.flatnonzero(kept)[held]] = False
    return replace(dataset, train=train, in_train=kept), part
