"""Arrays of samples and labels by name, from an `.npz` file or from memory."""

import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import BLOCK, allocate_samples
from fedjax_act.data.sources import arrays
from fedjax_act.data.sources.assemble import RawSplit, assemble
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import choose_splits
from fedjax_act.errors import InputError

_CONTENTS = {
    "x": "x|images?|imgs?|data|features?",
    "y": "y|labels?|targets?",
    "client_id": "client(id)?s?",
}
_SPLITS = {"train": "train|training|", "test": "test|testing", "val": "val|valid|validation"}
_USUAL_NAMES = {"class_names": "classnames|classes|labelnames|targetnames"} | {
    f"{content}_{split}": f"({content_words})({split_words})|({split_words})({content_words})"
    for content, content_words in _CONTENTS.items()
    for split, split_words in _SPLITS.items()
}


def load_npz(path: Path, reading: Reading) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
            if names == ["data"]:
                _refuse_pickled_client(archive)
            return load_arrays(names, partial(_read_array, archive), reading)
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a readable .npz file.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"it is damaged or not an .npz file ({error}). Save it again with numpy.savez."
        ) from None


def load_arrays(names: list[str], read: Callable[[str], np.ndarray], reading: Reading) -> Dataset:
    """Makes a data set of the arrays called `names`, each of which `read` returns."""
    name_of = find_arrays(names)
    if unused := [name for name in names if name not in name_of.values()]:
        reading.note(f"not used: {some(unused)}.")
    x_names = {split: name_of[f"x_{split}"] for split in _SPLITS if f"x_{split}" in name_of}
    samples, labels = {}, {}
    for split, x_name in x_names.items():
        samples[split] = read(x_name)
        arrays.check_samples(x_name, samples[split])
        y_name = name_of[f"y_{split}"]
        labels[split] = arrays.read_labels(
            y_name, read(y_name), len(samples[split]), reading.labels
        )
    chosen = choose_splits(labels, reading, has_clients="client_id_train" in name_of)
    named_as = None
    if "feature" in x_names["train"].lower():
        named_as = "features"
    elif re.search("image|img", x_names["train"].lower()):
        named_as = "images"
    used = {x_names[split]: samples[split] for split in chosen.values()}
    readers = arrays.array_readers(used, reading, named_as)
    raw = {}
    for role, split in chosen.items():
        clients = None
        if name := name_of.get(f"client_id_{split}"):
            clients = arrays.read_names(name, read(name), len(labels[split]))
        where = (name_of[f"y_{split}"] + "[{}]").format
        raw[role] = RawSplit(labels[split], readers[x_names[split]], where, clients)
    class_names = None
    if "class_names" in name_of:
        class_names = arrays.as_text(read(name_of["class_names"])).ravel().tolist()
    return assemble(raw, reading, class_names)


def find_arrays(names: list[str]) -> dict[str, str]:
    """Returns the source's own name for x_train, y_test, client_id_train and so on."""
    name_of = {}
    for usual, pattern in _USUAL_NAMES.items():
        found = [name for name in names if re.fullmatch(pattern, re.sub("[-_ ]", "", name.lower()))]
        if usual in found:
            found = [usual]
        # Features that stand beside images were computed from those.
        found = [name for name in found if "feature" not in name.lower()] or found
        if len(found) > 1:
            raise InputError(f"{' and '.join(found)} could each be {usual}. Keep one.")
        if found:
            name_of[usual] = found[0]
    needed = ["x_train", "y_train"]
    if any(usual.endswith("_test") for usual in name_of):
        needed += ["x_test", "y_test"]
    if missing := [usual for usual in needed if usual not in name_of]:
        raise InputError(
            f"it lacks {', '.join(missing)}; it holds {some(names, 10) or 'nothing'}. Name the "
            "arrays x_train, y_train and, if you have them, x_test, y_test, as numpy.savez can."
        )
    if "x_val" in name_of and "y_val" in name_of:
        return name_of
    return {usual: name for usual, name in name_of.items() if not usual.endswith("_val")}


def _refuse_pickled_client(archive: zipfile.ZipFile) -> None:
    """Refuses a file of PFLlib's, whose one array is a pickled dict of a client's x and y."""
    with archive.open("data.npy") as member:
        if b"'descr': '|O'" not in member.read(64):
            return
    raise InputError(
        "it holds pickles, as PFLlib writes one for each client. They can run code, so they are "
        "never loaded. If you trust them, read each with numpy.load(FILE, allow_pickle=True)"
        '["data"].item(), join their "x" and "y", and save one .npz with x_train, y_train, '
        "client_id_train, x_test, y_test and client_id_test."
    )


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Reads an array into its final place, which `np.load` cannot do beyond the memory's size."""
    with archive.open(f"{name}.npy") as member:
        try:
            if np.lib.format.read_magic(member) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(member)
        except ValueError as error:
            raise zipfile.BadZipFile(f"{name}: {error}") from None
        if dtype.hasobject:
            raise InputError(
                f"{name} cannot be read: it holds pickled objects, which are never loaded. Save "
                "text with .astype(str), and images of mixed sizes as files in folders."
            )
        array = allocate_samples(shape[::-1] if fortran_order else shape, dtype)
        for block in np.array_split(array.reshape(-1).view(np.uint8), 1 + array.nbytes // BLOCK):
            if member.readinto(block) < len(block):  # type: ignore
                raise EOFError(f"{name} ends early")
        return array.T if fortran_order else array
