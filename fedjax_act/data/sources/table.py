"""A table whose rows each hold a label, and an image's path, bytes or pixels, or features."""

import math
import re
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fedjax_act.data.dataset import Dataset, take_samples
from fedjax_act.data.sources import arrays, cells
from fedjax_act.data.sources.assemble import Part, assemble
from fedjax_act.data.sources.column_names import plain
from fedjax_act.data.sources.columns import find_columns, is_label_name
from fedjax_act.data.sources.decoding import decoders
from fedjax_act.data.sources.input_columns import kind_of
from fedjax_act.data.sources.numerals import settle_numbers
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.shards import check_shards
from fedjax_act.data.sources.splits import TRAIN, choose_splits
from fedjax_act.data.sources.table_files import Sheet, read_tables
from fedjax_act.errors import InputError

_PIXELS = r"(pixel|pix|px)s?\d*|\d+x\d+|images?|img"


def load_table(root: Path, files: list[Path], reading: Reading) -> Dataset:
    sheet = read_tables(root, files, partial(is_label_name, reading))
    columns, everything = find_columns(sheet, reading), np.arange(len(sheet.table))
    check_shards(sheet, columns, reading)
    rows = {TRAIN: everything}
    if columns.split:
        typed = cells.read_names(sheet, columns.split, everything).astype(str)
        spellings, places = np.unique(typed, return_inverse=True)
        names = np.array([normalize("NFKC", each).lower().strip(".,;") for each in spellings])
        rows = {
            name: np.flatnonzero((names == name)[places]) for name in sorted(set(names.tolist()))
        }
    labelled = {n: own for n, own in rows.items() if not cells.is_empty(sheet, columns.label, own)}
    class_names = sheet.class_names[0].get(columns.label)

    def where(split: str, row: int) -> str:
        return sheet.where(labelled[split][row])

    labels = _by_split(sheet, columns.label, labelled, reading.classes)
    labels = settle_numbers(labels, where, class_names, reading)
    by_clients = bool(columns.split) and not (columns.split == "split" and sheet.split_by_files)
    chosen = choose_splits({n: labels.get(n) for n in rows}, reading, by_clients=by_clients)
    rows = {name: rows[name] for name in chosen.values()}
    owners = _by_split(sheet, columns.client, rows) if columns.client else {}
    if reading.private:
        owners = {name: cells.spelt_alone(own) for name, own in owners.items()}
    readers = _readers(sheet, columns.inputs, rows, reading)
    parts = {
        role: Part(
            labels=labels[name], read=read, where=partial(where, name), owners=owners.get(name)
        )
        for (role, name), read in zip(chosen.items(), readers, strict=True)
    }
    return assemble(parts, class_names, reading)


def _by_split(
    sheet: Sheet, name: str, rows: dict[str, np.ndarray], known: tuple[str, ...] = ()
) -> dict[str, np.ndarray]:
    """They are read together, so that all splits get numbers or all get text."""
    if not rows:
        return {}
    values = cells.read_names(sheet, name, np.concatenate(list(rows.values())), known)
    ends = np.cumsum(list(map(len, rows.values())))
    return dict(zip(rows, np.split(values, ends[:-1]), strict=True))


def _readers(
    sheet: Sheet, inputs: list[str], rows: dict[str, np.ndarray], reading: Reading
) -> list[arrays.Reader]:
    kind = kind_of(sheet, inputs[0]) if len(inputs) == 1 else "number"
    if kind in ("bytes", "path", "text"):
        return decoders(
            [cells.read_images(sheet, inputs[0], own) for own in rows.values()], reading
        )
    whole = kind != "number"
    values = cells.read_lists(sheet, inputs[0]) if whole else cells.read_numbers(sheet, inputs)
    pixels = all(re.fullmatch(_PIXELS, plain(name)) for name in inputs)
    if pixels and reading.private and all(sheet.table[name].type == "uint8" for name in inputs):
        values = values.astype(np.uint8)  # Their type says what is black and white.
    if pixels and values.ndim == 2 and not reading.sample_shape:
        if math.isqrt(count := values.shape[1]) ** 2 != count:
            raise InputError(
                f"its {count:,} pixels a row fill no square. Give their order as in "
                "--sample-shape=32x32x3, or 3x32x32 if the channels come first."
            )
        values = values.reshape(len(values), math.isqrt(count), -1)
    splits = {f"the {name} split": take_samples(values, own) for name, own in rows.items()}
    features = not whole or bool(re.search("feature|embedding", plain(inputs[0])))
    return arrays.sample_readers(splits, reading, features=features)
