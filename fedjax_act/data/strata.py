"""What a label is, and the groups of samples that partitions and holdouts treat as classes."""

from typing import Literal, TypeAlias

import numpy as np

LabelKind: TypeAlias = Literal["classes", "numbers", "tokens"]
CLASSES, NUMBERS, TOKENS = "classes", "numbers", "tokens"
_MOST_RANGES = 10
_FEWEST_IN_A_RANGE = 10  # samples


def kind_of_labels(labels: np.ndarray) -> LabelKind:
    if labels.ndim > 1:
        return TOKENS
    return NUMBERS if labels.dtype.kind == "f" else CLASSES


def strata_of(labels: np.ndarray, trained: np.ndarray | None = None) -> np.ndarray:
    """Returns each sample's class, or its number's tenth of the `trained` ones. Text has one."""
    kind = kind_of_labels(labels)
    if kind == TOKENS:
        return np.zeros(len(labels), np.int32)
    if kind == NUMBERS:
        borders = range_borders(labels if trained is None else trained)
        return np.searchsorted(borders, labels).astype(np.int32)
    return labels


def range_borders(numbers: np.ndarray) -> np.ndarray:
    """Returns the highest number of each range but the last. No range is empty."""
    count = np.clip(len(numbers) // _FEWEST_IN_A_RANGE, 1, _MOST_RANGES)
    borders = np.unique(np.quantile(numbers, np.arange(1, count) / count, method="inverted_cdf"))
    return borders[borders < numbers.max()]
