"""Weighted samples in groups, such as each client's, for which metrics are computed at once."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Groups:
    """Says of each sample which of `count` groups it is in, and how much it weighs there."""

    ids: np.ndarray
    weights: np.ndarray
    count: int

    @classmethod
    def single(cls, samples: int) -> "Groups":
        """Returns one group of so many samples, which all weigh the same."""
        return cls(np.zeros(samples, int), np.ones(samples), 1)

    def take(self, chosen: np.ndarray) -> "Groups":
        return Groups(self.ids[chosen], self.weights[chosen], self.count)

    def means(self, rows: np.ndarray) -> np.ndarray:
        """Returns each group's weighted mean of its samples' rows, or NaN if it has none."""
        totals = np.bincount(self.ids, self.weights, self.count)
        if rows.ndim == 1:
            return ratio(np.bincount(self.ids, self.weights * rows, self.count), totals)
        columns = rows.reshape(len(rows), np.prod(rows.shape[1:], dtype=int)).T
        sums = [np.bincount(self.ids, self.weights * column, self.count) for column in columns]
        return ratio(np.array(sums), totals).T.reshape(self.count, *rows.shape[1:])


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Returns `part / whole`, which is NaN where the whole is 0."""
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)
