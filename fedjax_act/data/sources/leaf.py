"""The JSON folders of LEAF (Caldas et al., 2018), whose users are the clients."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import allocate
from fedjax_act.data.sources import arrays
from fedjax_act.data.sources.assemble import Part, assemble
from fedjax_act.data.sources.decoding import decoders
from fedjax_act.data.sources.image_file import Encoded
from fedjax_act.data.sources.labels import natural_order
from fedjax_act.data.sources.numerals import settle_numbers
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, choose_splits, role_of
from fedjax_act.errors import InputError

_KEYS = (b'"users"', b'"num_samples"', b'"user_data"', b'"hierarchies"')
_IMAGE_FOLDERS = ("raw/img_align_celeba", "raw", "")  # for samples that are files' names


class _Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    users: np.ndarray


def find_leaf_files(root: Path) -> dict[str, list[Path]]:
    """By split, or nothing if this is no LEAF folder. `root` may also be the one above `data/`."""

    def files_in(folder: Path) -> list[Path]:
        files = [file for file in folder.glob("[!.]*.json") if _is_leaf(file)]
        return sorted(files, key=lambda file: natural_order(file.name))

    for base in (root, root / "data"):
        splits = {f.name: files_in(f) for f in sorted(base.glob("*/")) if role_of(f.name)}
        if any(splits.values()):
            return {name: files for name, files in splits.items() if files}
        if files := files_in(base / "all_data") or files_in(base):
            roles = [role_of(file.stem) or TRAIN for file in files]
            return {r: [f for f, own in zip(files, roles, strict=True) if own == r] for r in roles}
    return {}


def load_leaf(files: dict[str, list[Path]], reading: Reading) -> Dataset:
    splits = {name: _joined([_read(file) for file in own], name) for name, own in files.items()}

    def where(name: str, row: int) -> str:
        users = splits[name].users
        return f"sample {np.count_nonzero(users[:row] == users[row])} of {users[row]} in {name}"

    labels = settle_numbers({name: own.y for name, own in splits.items()}, where, None, reading)
    chosen = choose_splits(labels, reading)
    samples = {name: splits[name].x for name in chosen.values()}
    if samples[chosen[TRAIN]].dtype.kind == "U":
        base = files[chosen[TRAIN]][0].parents[1]
        readers = decoders(
            [_image_files(base, names, reading) for names in samples.values()], reading
        )
    else:
        for name, values in samples.items():
            arrays.check_samples(name, values)
        readers = arrays.sample_readers(samples, reading)
    parts = {
        role: Part(
            labels=labels[name],
            read=read,
            where=partial(where, name),
            owners=splits[name].users,
            typed_owners=False,
        )
        for (role, name), read in zip(chosen.items(), readers, strict=True)
    }
    return assemble(parts, None, reading)


def _is_leaf(file: Path) -> bool:
    with file.open("rb") as stored:
        return any(map(stored.read(100).__contains__, _KEYS))


def _read(file: Path) -> _Samples | None:
    try:
        content = json.loads(file.read_bytes())
        data, counts = content["user_data"], content.get("num_samples")
        users = [
            _of_user(user, data[str(user)], None if counts is None else counts[number])
            for number, user in enumerate(content["users"])
        ]
    except InputError as error:
        raise InputError(f"in {file.name}, {error}") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{file.name} is not as LEAF writes it: {problem}.") from None
    return _joined(users, file.name) if any(users) else None


def _of_user(user: Any, data: dict[str, list[Any]], count: int | None) -> _Samples | None:
    if not len(data["x"]) == len(data["y"]) == (len(data["y"]) if count is None else count):
        raise InputError(
            f"{user} has {len(data['x'])} x and {len(data['y'])} y, and num_samples says {count}."
        )
    if not data["x"]:
        return None
    x = np.array(data["x"])
    if x.dtype.kind == "O" or (x.dtype.kind == "U" and not _is_file_name(x.flat[0])):
        raise InputError(f"the samples of {user} are not numbers or images. Text is not read.")
    y = arrays.read_labels(f"the y of {user}", np.array(data["y"]), len(x))
    return _Samples(
        x if x.dtype.kind == "U" else x.astype(np.float32), y, np.full(len(x), str(user))
    )


def _is_file_name(text: str) -> bool:
    return text.lower().endswith((".jpg", ".jpeg", ".png"))


def _joined(pieces: list[_Samples | None], name: str) -> _Samples:
    if not (present := [piece for piece in pieces if piece]):
        raise InputError(f"{name} has no sample.")
    xs, ys, users = zip(*present, strict=True)
    for x, own in zip(xs, users, strict=True):
        if x.shape[1:] != xs[0].shape[1:]:
            raise InputError(f"the samples of {own[0]} and of {users[0][0]} differ in shape.")
    out = None if xs[0].dtype.kind == "U" else allocate((sum(map(len, xs)), *xs[0].shape[1:]), "f4")
    return _Samples(np.concatenate(xs, out=out), np.concatenate(ys), np.concatenate(users))


def _image_files(base: Path, names: np.ndarray, reading: Reading) -> list[Encoded]:
    folders = [base / folder for folder in _IMAGE_FOLDERS]

    def folder_of(name: str) -> Path:
        return next((each for each in folders if (each / name).exists()), folders[0])

    # In a private run, the first client's file must not decide where the others' are looked for.
    shared = None if reading.private else folder_of(names.flat[0])
    return [Encoded(name, (shared or folder_of(name)) / name) for name in names.ravel().tolist()]
