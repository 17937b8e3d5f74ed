"""Images in folders, whose names give their classes and may give their splits and clients."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources.assemble import Part, assemble
from fedjax_act.data.sources.decoding import decoders
from fedjax_act.data.sources.image_file import Encoded, formats
from fedjax_act.data.sources.labels import natural_order, some
from fedjax_act.data.sources.layouts import Place, find_layout, follow_layout
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import choose_splits
from fedjax_act.errors import InputError

_SYSTEM = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir")
# Skipping these would lose part of the data, so they are refused where Pillow cannot read them.
_OTHER_IMAGES = (".heic", ".heif", ".avif", ".jxl", ".dcm", ".svg", ".dng", ".cr2", ".nef", ".arw")
_SIGNED = ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP")  # known by their first bytes


def load_folders(root: Path, reading: Reading) -> Dataset:
    images: list[Place] = []
    skipped: list[Place] = []
    try:
        for file in _files_under(root, frozenset()):
            (images if _is_image(file) else skipped).append(file.relative_to(root).parts)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    layout = reading.layout
    splits = follow_layout(images, layout, reading) if layout else find_layout(images, reading)
    labels = {name: np.array([each.label for each in own]) for name, own in splits.items()}
    by_clients = {"split", "client"} <= set((layout or "").split("/"))
    given = {name: own if len(own) else None for name, own in labels.items()}
    chosen = choose_splits(given, reading, by_clients=by_clients)
    placed = {each.place for own in splits.values() for each in own}
    unlabelled = {name.rstrip("/") for name, own in splits.items() if not own}
    skipped += [place for place in images if place not in placed and not unlabelled & {*place}]
    if skipped:
        reading.note(f"skipped, as no image of a class: {some(map('/'.join, skipped))}.")
    files = [
        [Encoded("/".join(each.place), root.joinpath(*each.place)) for each in splits[name]]
        for name in chosen.values()
    ]
    parts = {}
    for (role, name), own, read in zip(
        chosen.items(), files, decoders(files, reading), strict=True
    ):
        owners = np.array([each.client for each in splits[name]])
        named = owners if all(each.client for each in splits[name]) else None
        parts[role] = Part(
            labels=labels[name], read=read, where=lambda row, own=own: own[row].name, owners=named
        )
    return assemble(parts, None, reading)


def entries(folder: Path) -> list[Path]:
    """In natural order, and without hidden and system files."""
    own = [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM]
    return sorted(own, key=lambda path: natural_order(path.name))


def _files_under(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for entry in entries(folder):
            yield from _files_under(entry, above | {real}) if entry.is_dir() else [entry]


def _is_image(path: Path) -> bool:
    if not path.is_file():  # A broken link is a lost image; a pipe would never open.
        return not path.exists()
    if path.suffix.lower() in image_suffixes():
        return True
    try:
        Image.open(path, formats=_SIGNED).close()
    except PermissionError:
        raise
    except OSError:
        return False
    return True


@cache
def image_suffixes() -> set[str]:
    known = {suffix for suffix, name in Image.registered_extensions().items() if name in formats()}
    return known | set(_OTHER_IMAGES)
