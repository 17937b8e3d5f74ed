"""A data set that Python passes as arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.npz import from_arrays
from fedjax_act.data.sources.reading import Notify, Reading
from fedjax_act.errors import InputError

IN_MEMORY = "<in memory"
_COLUMNS = {"x": "x", "y": "y", "client": "client_id"}


def memory_name(checksum: str) -> str:
    return f"{IN_MEMORY} {checksum[-8:]}>"


def as_dataset(given: Any, notify: Notify) -> Dataset:
    """From a `Dataset`, arrays by an `.npz`'s names, `(x, y)`, or a pair of those pairs."""
    if isinstance(given, Dataset) and _is_ready(given):
        return given
    try:
        arrays = {str(name): np.asarray(array) for name, array in _by_name(given).items()}
        return from_arrays(arrays, Reading(source="dataset", notify=notify, validation=1))
    except InputError as error:
        raise InputError(f"dataset: {error}") from None


def _by_name(given: Any) -> Mapping[Any, Any]:
    match given:
        case Dataset():
            arrays: dict[str, Any] = {"class_names": given.class_names}
            for split, part in given.splits.items():
                arrays |= {f"{_COLUMNS.get(name, name)}_{split}": a for name, a in part.items()}
            return arrays
        case Mapping():
            return given
        case ((x_train, y_train), (x_test, y_test)):
            return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
        case (x, y):
            return {"x_train": x, "y_train": y}
    raise InputError(
        f"it is a {type(given).__name__}. Pass a name, a path, a Dataset, (images, labels), or a "
        "dict of arrays named x_train, y_train and, if you have them, x_test and y_test."
    )


def _is_ready(dataset: Dataset) -> bool:
    """Whether it has the form that `load_dataset` gives. One made by hand may not."""

    def holds(part: dict[str, Any]) -> bool:
        x, y = part.get("x"), part.get("y")
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.size):
            return False
        others = all(
            a.dtype.kind == "i" and a.shape == (len(x),) for a in part.values() if a is not x
        )
        images = x.dtype == np.uint8 and x.ndim == 4 and x.shape[3] <= max(4, x.shape[1] - 1)
        features = x.dtype == np.float32 and x.ndim == 2 and bool(np.isfinite(x).all())
        return (
            (images or features)
            and others
            and x.shape[1:] == np.shape(dataset.train["x"])[1:]
            and 0 <= y.min() <= y.max() < len(dataset.class_names)
        )

    return all(map(holds, dataset.splits.values()))
