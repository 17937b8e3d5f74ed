"""A data set that Python passes as arrays."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedjax_act.data.dataset import OWN, Dataset, checksum
from fedjax_act.data.sources.npz import find_arrays, load_arrays
from fedjax_act.data.sources.reading import Notify, Reading
from fedjax_act.data.sources.restated import restated
from fedjax_act.errors import InputError

IN_MEMORY = "<in memory"
PUBLIC_IN_MEMORY = f"{IN_MEMORY} public "


@dataclass(frozen=True)
class Held:
    """Holds arrays by an `.npz`'s names, until it is known how to read them."""

    arrays: dict[str, np.ndarray]
    origin: str = ""  # that of the `Dataset` that they come from


def hold(given: Any) -> tuple[str, object]:
    """Returns a name for data in memory, and what `read_dataset` takes in place of that name."""
    if _is_ready(given):
        digest = checksum(given)
        # Whoever puts other samples into a public set has made it their own.
        if given.origin == digest:
            return f"{PUBLIC_IN_MEMORY}{digest[-8:]}>", given
        return f"{IN_MEMORY} {digest[-8:]}>", given
    held = as_held(given)
    return f"{IN_MEMORY} {_digest(held.arrays)[-8:]}>", held


def as_held(given: Any) -> Held:
    """Takes a `Dataset`, arrays by an `.npz`'s names, `(x, y)`, or a pair of such pairs."""
    if isinstance(given, Held):
        return given
    try:
        arrays = {str(name): _as_array(name, array) for name, array in _by_name(given).items()}
        find_arrays(list(arrays))
    except InputError as error:
        raise InputError(f"dataset: {error}") from None
    return Held(arrays, given.origin if isinstance(given, Dataset) else "")


def as_dataset(given: Any, notify: Notify) -> Dataset:
    """Reads whatever `hold` takes, with no option set."""
    if _is_ready(given):
        return given
    return read_held(as_held(given), Reading(source="dataset", notify=notify))


def read_held(held: Held | Dataset, reading: Reading) -> Dataset:
    if reading.private and held.origin == OWN:
        raise InputError(
            "dataset: load_dataset took its classes and its form from the clients' values, which a "
            "private run may not do. Pass the path or the arrays themselves or, if the data is no "
            "secret, add --public-data."
        )
    if reading.lenient:  # Runs of formats 1 and 2 did not reshape data in memory.
        reading = replace(reading, sample_shape=None)
    try:
        if isinstance(held, Dataset):
            return _without_stale_encoding(restated(held, reading))
        # A validation split that is passed is always read, so its classes count in every run.
        reading = replace(reading, validation=1)
        return load_arrays(list(held.arrays), held.arrays.__getitem__, reading)
    except InputError as error:
        raise InputError(f"dataset: {error}") from None


def _without_stale_encoding(dataset: Dataset) -> Dataset:
    """Drops what need no longer describe the samples, since a program may have changed them."""
    encoding = dataset.encoding
    if encoding is not None and encoding.is_number.shape != dataset.train["x"].shape[1:]:
        encoding = None
    return replace(dataset, encoding=encoding, unencoded=None)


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
            arrays: dict[str, Any] = {"class_names": given.class_names} if given.class_names else {}
            for role, split in given.splits.items():
                for name, array in split.items():
                    arrays[f"client_id_{role}" if name == "client" else f"{name}_{role}"] = array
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


def _is_ready(given: Any) -> bool:
    """Tells whether it is a `Dataset` as `load_dataset` gives them. One made by hand may not be."""
    if not isinstance(given, Dataset):
        return False
    if given.tokenizer is not None:  # Only `load_dataset` makes those.
        return True
    for split in given.splits.values():
        x, y = split.get("x"), split.get("y")
        if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.size):
            return False
        are_images = x.dtype == np.uint8 and x.ndim == 4 and x.shape[3] <= max(4, x.shape[1] - 1)
        are_features = x.dtype == np.float32 and x.ndim == 2 and np.isfinite(x).all()
        if not (are_images or are_features) or x.shape[1:] != given.train["x"].shape[1:]:
            return False
        are_numbers = not given.class_names and y.dtype == np.float32 and y.shape == (len(x),)
        columns = [split[name] for name in split.keys() - ({"x", "y"} if are_numbers else {"x"})]
        if not all(array.dtype.kind == "i" and array.shape == (len(x),) for array in columns):
            return False
        are_known = np.isfinite(y) if are_numbers else (y >= 0) & (y < len(given.class_names))
        if not are_known.all():
            return False
    return True
