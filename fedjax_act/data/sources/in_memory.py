"""A data set that Python passes as arrays."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import OWN, Dataset, checksum
from fedjax_act.data.sources.npz import check_names, from_arrays
from fedjax_act.data.sources.reading import Notify, Reading
from fedjax_act.data.sources.restated import reshaped, restated
from fedjax_act.errors import InputError

IN_MEMORY = "<in memory"
PUBLIC_IN_MEMORY = f"{IN_MEMORY} public "
_COLUMNS = {"x": "x", "y": "y", "client": "client_id"}


@dataclass(frozen=True)
class Held:
    """Arrays by an `.npz`'s names, which wait until it is known how to read them."""

    arrays: dict[str, np.ndarray]
    origin: str = ""  # that of the `Dataset` that they come from


def memory_name(checksum: str) -> str:
    return f"{IN_MEMORY} {checksum[-8:]}>"


def hold(given: Any) -> tuple[str, object]:
    """The result is a name for the data, and what `read_dataset` takes in its place."""
    if isinstance(given, Dataset) and _is_ready(given):
        digest = checksum(given)
        # Whoever puts other samples into a public set has made it their own.
        if given.origin == digest:
            return f"{PUBLIC_IN_MEMORY}{digest[-8:]}>", given
        return memory_name(digest), given
    held = as_held(given)
    return memory_name(_digest(held.arrays)), held


def as_held(given: Any) -> Held:
    """It takes a `Dataset`, arrays by an `.npz`'s names, `(x, y)`, or a pair of those pairs."""
    if isinstance(given, Held):
        return given
    try:
        arrays = {str(name): _as_array(name, array) for name, array in _by_name(given).items()}
        check_names(list(arrays))
    except InputError as error:
        raise InputError(f"dataset: {error}") from None
    return Held(arrays, given.origin if isinstance(given, Dataset) else "")


def as_dataset(given: Any, notify: Notify) -> Dataset:
    """It reads whatever `hold` takes, with no option set."""
    if not (isinstance(given, Dataset) and _is_ready(given)):
        given = as_held(given)
    return read_held(given, Reading(source="dataset", notify=notify))


def read_held(kept: Held | Dataset, reading: Reading) -> Dataset:
    if reading.private and kept.origin == OWN:
        raise InputError(
            "dataset: load_dataset took its classes and its form from the clients' values, which a "
            "private run may not do. Pass the path or the arrays themselves or, if the data is no "
            "secret, add --public-data."
        )
    if reading.lenient:
        reading = replace(reading, sample_shape=None)
    try:
        if isinstance(kept, Dataset):
            return reshaped(kept, reading) if reading.sample_shape else restated(kept, reading)
        # A validation split that is passed is always read, so its classes count in every run.
        return from_arrays(kept.arrays, replace(reading, validation=1))
    except InputError as error:
        raise InputError(f"dataset: {error}") from None


def _as_array(name: object, values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} differ in shape. Give them one shape.") from None


def _digest(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        # An object's bytes are only its address.
        values = array.astype(str) if array.dtype.hasobject else array
        digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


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
