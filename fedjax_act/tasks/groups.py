"""Weighted samples in groups, such as each client's, for which metrics are computed at once."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Groups:
    """Says of each sample which of `count` groups it is in, and how much it weighs there.

    The weights are [samples], or [weightings, samples] to get a row of results for each weighting.
    A sample of weight 0 counts as absent.
    """

    ids: np.ndarray
    weights: np.ndarray
    count: int

    @classmethod
    def single(cls, samples: int) -> "Groups":
        """Returns one group of so many samples, which all weigh the same."""
        return cls(np.zeros(samples, int), np.ones(samples), 1)

    def take(self, rows: np.ndarray) -> "Groups":
        """Returns the groups of the samples that have these numbers."""
        return Groups(self.ids.take(rows), self.weights.take(rows, axis=-1), self.count)

    def means(self, rows: np.ndarray) -> np.ndarray:
        """Returns each group's weighted mean of its samples' rows, or NaN if it has none."""
        totals, is_present = bin_sums(self.ids, self.weights, self.count), self.weights > 0

        def mean(column: np.ndarray) -> np.ndarray:
            weighted = self.weights * np.where(is_present, column, 0)  # A loss may be infinite.
            return ratio(bin_sums(self.ids, weighted, self.count), totals)

        if rows.ndim == 1:
            return mean(rows)
        columns = rows.reshape(len(rows), np.prod(rows.shape[1:], dtype=int)).T
        return np.stack(list(map(mean, columns)), -1).reshape(*totals.shape, *rows.shape[1:])


def bin_sums(bins: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Adds up the last axis of `values` into `count` bins."""
    if values.ndim == 1:
        return np.bincount(bins, values, count)
    return np.array([np.bincount(bins, row, count) for row in values])


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Returns `part / whole`, which is NaN where the whole is 0."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)
