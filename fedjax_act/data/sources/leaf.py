"""The JSON folders of LEAF (Caldas et al., 2018), whose users are the clients."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import allocate_samples
from fedjax_act.data.sources import arrays, leaf_texts
from fedjax_act.data.sources.assemble import RawSplit, assemble
from fedjax_act.data.sources.image_files import ImageFile, file_readers
from fedjax_act.data.sources.labels import natural_order
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN, choose_splits, role_of
from fedjax_act.data.sources.texts import RawTexts, assemble_texts
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError

_KEYS = (b'"users"', b'"num_samples"', b'"user_data"', b'"hierarchies"')


class _Samples(NamedTuple):
    x: np.ndarray  # floats, the names of images, or texts as objects
    y: np.ndarray
    users: np.ndarray
    shuffled_users: frozenset[str] = frozenset()  # those whose windows of text are out of order

    def where(self, row: int) -> str:
        user = self.users[row]
        return f"sample {np.count_nonzero(self.users[:row] == user)} of {user}"


def find_leaf_files(root: Path) -> dict[str, list[Path]]:
    """Returns each split's files, or nothing if neither `root` nor its `data/` is LEAF's."""
    splits = defaultdict(list)
    for base in (root, root / "data"):
        for folder in sorted(base.glob("*/")):
            if role_of(folder.name) and (files := _leaf_files_in(folder)):
                splits[folder.name] = files
        if not splits:
            for file in _leaf_files_in(base / "all_data") or _leaf_files_in(base):
                splits[role_of(file.stem) or TRAIN].append(file)
        if splits:
            break
    return splits


def load_leaf(files: dict[str, list[Path]], reading: Reading) -> Dataset:
    splits = {name: _read_split(name, own, reading) for name, own in files.items()}
    chosen = choose_splits({name: own.y for name, own in splits.items()}, reading, has_clients=True)
    samples = {name: splits[name].x for name in chosen.values()}
    if samples[chosen[TRAIN]].dtype.hasobject:
        used = _without_shared_text({role: splits[name] for role, name in chosen.items()}, reading)
        texts = {
            r: RawTexts(own.x.tolist(), own.y, own.where, own.users) for r, own in used.items()
        }
        return assemble_texts(texts, reading, typed_clients=False)
    if samples[chosen[TRAIN]].dtype.kind == "U":
        base = files[chosen[TRAIN]][0].parents[1]
        images = {name: _image_files(base, x) for name, x in samples.items()}
        readers = file_readers(images, reading)
    else:
        for name, x in samples.items():
            arrays.check_samples(name, x)
        readers = arrays.array_readers(samples, reading)
    raw = {
        role: RawSplit(splits[name].y, readers[name], splits[name].where, splits[name].users)
        for role, name in chosen.items()
    }
    return assemble(raw, reading, typed_clients=False)


def _without_shared_text(splits: dict[str, _Samples], reading: Reading) -> dict[str, _Samples]:
    """Tests no user on windows that were shuffled, since those overlap its training text."""
    shuffled = frozenset().union(*(own.shuffled_users for own in splits.values()))
    leaking = sorted(shuffled.intersection(splits[TRAIN].users.tolist()))
    if not leaking or len(splits) == 1:
        return splits
    reading.note(
        f"the windows of {len(leaking):,} of the users, such as {leaking[0]}, are shuffled, so "
        "their splits share text. Only their training windows are used."
    )
    kept = {TRAIN: splits[TRAIN]}
    for role, own in splits.items():
        if role != TRAIN and (rows := ~np.isin(own.users, leaking)).any():
            kept[role] = _Samples(own.x[rows], own.y[rows], own.users[rows])
    return kept


def _leaf_files_in(folder: Path) -> list[Path]:
    files = []
    for file in folder.glob("[!.]*.json"):
        with file.open("rb") as stored:
            start = stored.read(100)
        if any(key in start for key in _KEYS):
            files.append(file)
    return sorted(files, key=lambda file: natural_order(file.name))


def _read_split(name: str, files: list[Path], reading: Reading) -> _Samples:
    by_file = []
    for file in files:
        try:
            # Joining a file's users at once moves their samples out of the memory, if need be.
            if users := list(_read_users(file, reading)):
                by_file.append(_joined(users))
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"cannot read {file.name} as LEAF's: {problem}.") from None
    if not by_file:
        raise InputError(f"{name} has no sample.")
    return _joined(by_file)


def _read_users(file: Path, reading: Reading) -> Iterator[_Samples]:
    content = json.loads(file.read_bytes())
    counts = content.get("num_samples")
    for place, user in enumerate(map(str, content["users"])):
        data = content["user_data"][user]
        if data["x"] and leaf_texts.holds_texts(data["x"]):
            # Their `num_samples` goes unchecked, since LEAF miscounts the windows of a test.
            yield _read_texts(user, data["x"], data["y"], reading)
            continue
        x = np.array(data["x"])
        if counts is not None and counts[place] != len(x):
            raise InputError(f"{user} has {len(x)} x, and num_samples says {counts[place]}.")
        y = arrays.read_labels(f"the y of {user}", np.array(data["y"]), len(x), reading.labels)
        if not len(x):
            continue
        if x.dtype.kind in "biuf":
            x = x.astype(np.float32)
        elif not str(x.flat[0]).lower().endswith((".jpg", ".jpeg", ".png")):
            raise InputError(f"the samples of {user} are not numbers, images or text.")
        yield _Samples(x, y, np.full(len(x), user))


def _read_texts(user: str, x: list[Any], y: list[Any], reading: Reading) -> _Samples:
    are_windows = leaf_texts.are_windows(x, y)
    if reading.labels != TOKENS and (are_windows or isinstance(y[0], dict)):
        raise InputError("its texts are for predicting what follows. Give --task=next-token.")
    texts = leaf_texts.joined_windows(x, y) if are_windows else list(map(leaf_texts.text_of, x))
    shuffled = frozenset([user] if are_windows and not leaf_texts.are_in_order(x, y) else [])
    if reading.labels == TOKENS:
        labels = np.zeros(len(texts), int)
    else:
        labels = arrays.read_labels(f"the y of {user}", np.array(y), len(x), reading.labels)
    return _Samples(np.array(texts, object), labels, np.full(len(texts), user), shuffled)


def _joined(pieces: list[_Samples]) -> _Samples:
    first = pieces[0]
    for piece in pieces:
        if piece.x.shape[1:] != first.x.shape[1:]:
            raise InputError(
                f"the samples of {piece.users[0]} and {first.users[0]} differ in shape."
            )
    xs, ys, users, shuffled = zip(*pieces, strict=True)
    out = None
    if first.x.dtype == np.float32:
        out = allocate_samples((sum(map(len, xs)), *first.x.shape[1:]), np.float32)
    x, y = np.concatenate(xs, out=out), np.concatenate(ys)
    return _Samples(x, y, np.concatenate(users), frozenset().union(*shuffled))


def _image_files(base: Path, names: np.ndarray) -> list[ImageFile]:
    """Finds the images that samples name, in CelebA's folder or else in the nearest above it."""
    celeba = base / "raw" / "img_align_celeba"
    folder = next(filter(Path.is_dir, (celeba, *celeba.parents)))
    return [ImageFile(name, folder / name) for name in names.ravel().tolist()]
