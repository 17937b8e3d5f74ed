"""A user's `.npz` of images and labels, with or without a test split and clients."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import check_fits
from fedjax_act.data.sources import arrays
from fedjax_act.data.sources.assemble import Part, assemble
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.npz_archive import array_names, read_array, read_header
from fedjax_act.data.sources.numerals import settle_numbers
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import choose_splits
from fedjax_act.errors import InputError

_COLUMNS = {
    "x": "x|images?|imgs?|data|features?",
    "y": "y|labels?|targets?",
    "client_id": "client(id)?s?",
}
_SPLITS = {"train": "train|training|", "test": "test|testing", "val": "val|valid|validation"}
_NAMES = "classnames|classes|labelnames|targetnames"


def load_npz(path: Path, reading: Reading) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = _find_keys(array_names(archive), reading)
            _check_stored_size(archive, keys)
            return _to_dataset(lambda role: read_array(archive, keys[role]), keys, reading)
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a readable .npz file.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"it is damaged or not an .npz file ({error}). Save it again with numpy.savez."
        ) from None


def from_arrays(named: dict[str, np.ndarray], reading: Reading) -> Dataset:
    """What an `.npz` of these arrays would give."""
    keys = _find_keys(list(named), reading)
    return _to_dataset(lambda role: named[keys[role]], keys, reading)


def _find_keys(names: list[str], reading: Reading) -> dict[str, str]:
    keys = check_names(names)
    if unused := [name for name in names if name not in keys.values()]:
        reading.note(f"not used: {some(unused)}.")
    return keys


def check_names(names: list[str]) -> dict[str, str]:
    """The result is the source's own name for x_train, y_test, client_id_train and so on."""
    patterns = {"class_names": _NAMES} | {
        f"{column}_{split}": f"({words})({prefix})|({prefix})({words})"
        for column, words in _COLUMNS.items()
        for split, prefix in _SPLITS.items()
    }
    keys = {}
    for role, pattern in patterns.items():
        found = [name for name in names if re.fullmatch(pattern, re.sub("[-_ ]", "", name.lower()))]
        found = [name for name in found if "feature" not in name.lower()] or found
        if len(found := [role] if role in found else found) > 1:
            raise InputError(f"{' and '.join(found)} could each be {role}. Keep one.")
        keys |= {role: found[0]} if found else {}
    splits = ["train", "test"] if any(role.endswith("_test") for role in keys) else ["train"]
    if missing := [f"{c}_{split}" for split in splits for c in "xy" if f"{c}_{split}" not in keys]:
        raise InputError(
            f"it lacks {', '.join(missing)}; it holds {some(names, 10) or 'nothing'}. Name the "
            "arrays x_train, y_train and, if you have them, x_test, y_test, as numpy.savez can."
        )
    if not {"x_val", "y_val"} <= keys.keys():
        keys = {role: name for role, name in keys.items() if not role.endswith("_val")}
    return keys


def _check_stored_size(archive: zipfile.ZipFile, keys: dict[str, str]) -> None:
    headers = {role: read_header(archive, key) for role, key in keys.items()}
    needed = 0
    for role, (shape, fortran_order, dtype) in headers.items():
        last = len(shape) < 4 or shape[-1] <= 4
        used_in_place = dtype == np.uint8 and last and "x_test" in keys and not fortran_order
        needed += math.prod(shape) * (dtype.itemsize + (role[0] == "x" and not used_in_place))
    check_fits(needed, f"its arrays, with {keys['x_train']} of shape {headers['x_train'].shape},")


def _to_dataset(
    read: Callable[[str], np.ndarray], keys: dict[str, str], reading: Reading
) -> Dataset:
    """`read` gives the array of a role in `keys`."""
    samples = {split: read(f"x_{split}") for split in _SPLITS if f"x_{split}" in keys}
    for split, values in samples.items():
        arrays.check_samples(keys[f"x_{split}"], values)
    labels = {
        split: arrays.read_labels(keys[f"y_{split}"], read(f"y_{split}"), len(values))
        for split, values in samples.items()
    }
    names = arrays.as_text(read("class_names")).ravel().tolist() if "class_names" in keys else None

    def where(split: str, row: int) -> str:
        return f"{keys[f'y_{split}']}[{row}]"

    labels = settle_numbers(labels, where, names, reading)
    chosen = choose_splits(labels, reading)
    readers = arrays.sample_readers(
        {keys[f"x_{split}"]: samples[split] for split in chosen.values()},
        reading,
        features="feature" in keys["x_train"].lower(),
        images=bool(re.search("image|img", keys["x_train"].lower())),
    )
    parts = {}
    for (role, split), reader in zip(chosen.items(), readers, strict=True):
        owners, client = None, f"client_id_{split}"
        if client in keys:
            owners = arrays.read_column(keys[client], read(client), len(labels[split]))
        parts[role] = Part(
            labels=labels[split], read=reader, where=partial(where, split), owners=owners
        )
    return assemble(parts, names, reading)
