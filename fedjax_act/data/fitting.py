"""Fitting a table's encoding to its training split, once all other samples are held out.

The functions take a data set whose samples are still the codes of its `Encoding`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.encoding import Column, Encoding


def fit_encoding(unencoded: Dataset) -> Encoding:
    """Returns the training split's categories and fills. Stated categories stay as they are."""
    assert unencoded.encoding is not None
    columns = []
    for column, codes in zip(unencoded.encoding.columns, unencoded.train["x"].T, strict=True):
        filled = codes[~np.isnan(codes)]
        if column.categories is None:
            column = column._replace(fill=float(np.median(filled)) if len(filled) else 0.0)
        elif not column.is_stated:
            seen = tuple(column.categories[int(code)] for code in np.unique(filled))
            column = column._replace(categories=seen)
        columns.append(column)
    return Encoding(tuple(columns))


def encoded(unencoded: Dataset, encoding: Encoding) -> Dataset:
    """Returns the data set with the features that `encoding` gives."""
    assert unencoded.encoding is not None
    splits: dict[str, Any] = {}
    for role, split in unencoded.splits.items():
        codes = _recoded(split["x"], unencoded.encoding.columns, encoding.columns)
        splits[role] = split | {"x": encoding.features(codes)}
    return replace(unencoded, **splits, encoding=encoding, unencoded=unencoded)


def _recoded(codes: np.ndarray, old: tuple[Column, ...], new: tuple[Column, ...]) -> np.ndarray:
    """Returns the codes under the `new` columns, in which a category that they lack is a gap."""
    changed = [place for place in range(len(old)) if old[place].categories != new[place].categories]
    if changed:
        codes = codes.copy()
    for place in changed:
        new_codes = {name: code for code, name in enumerate(new[place].categories or ())}
        by_old_code = np.array(
            [new_codes.get(name, np.nan) for name in old[place].categories or ()]
        )
        is_filled = ~np.isnan(codes[:, place])
        codes[is_filled, place] = by_old_code[codes[is_filled, place].astype(int)]
    return codes
