"""Making a data set of rows that each hold a label, and an image or features."""

import math
import re
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np

from fedjax_act.data.dataset import Dataset, take_samples
from fedjax_act.data.encoding import Encoding
from fedjax_act.data.sources.arrays import array_readers
from fedjax_act.data.sources.assemble import RawSplit, assemble
from fedjax_act.data.sources.image_files import file_readers
from fedjax_act.data.sources.labels import map_distinct, some
from fedjax_act.data.sources.reading import Reader, Reading
from fedjax_act.data.sources.splits import TRAIN, choose_splits
from fedjax_act.data.sources.tabular import cells
from fedjax_act.data.sources.tabular.columns import Columns, find_columns, is_label_name, plain
from fedjax_act.data.sources.tabular.features import read_codes
from fedjax_act.data.sources.tabular.file_clients import clients_of_files, names_clients
from fedjax_act.data.sources.tabular.files import JoinedTable
from fedjax_act.data.sources.tabular.named_images import NamedImages
from fedjax_act.data.sources.tabular.shards import check_shards
from fedjax_act.data.sources.texts import RawTexts, assemble_texts
from fedjax_act.data.strata import CLASSES, TOKENS
from fedjax_act.errors import InputError

_PIXELS = r"(pixel|pix|px)s?\d*|\d+x\d+|images?|img"


def load_tables(root: Path, paths: list[Path], reading: Reading) -> Dataset:
    table = JoinedTable(root, paths, partial(is_label_name, reading), _has_header(reading))
    images = NamedImages(table)
    columns = find_columns(table, images, reading)
    if len(paths) > 1:
        check_shards(table, columns, reading)
    rows = _rows_by_split(table, columns.split)
    labelled = {n: own for n, own in rows.items() if not cells.are_gaps(table, columns.label, own)}
    labels = _read_labels(table, columns.label, labelled, reading)
    # Stored runs joined a folder's files.
    by_file = not (columns.client or reading.lenient) and names_clients(table)
    splits_are_files = columns.split == "split" and table.splits_are_files and not by_file
    chosen = choose_splits(
        {name: labels.get(name) for name in rows},
        reading,
        has_clients=bool(columns.client) or by_file,
        by_clients=bool(columns.split) and not splits_are_files,
    )
    rows = {name: rows[name] for name in chosen.values()}
    clients = _read_by_split(table, columns.client, rows) if columns.client else {}
    if by_file:
        clients = clients_of_files(table, columns.label, rows, reading)
    elif reading.private:  # 7.0 is then the client 7, whether or not all others are numbers.
        for name, own in clients.items():
            clients[name] = map_distinct(lambda client: str(cells.whole_or_text(client)), own)
    class_names = table.files[0].class_names.get(columns.label)

    def where(name: str, row: int) -> str:
        return table.where(rows[name][row])

    if columns.kind == "prose":
        read = partial(cells.read_texts, table, columns.inputs[0])
        texts = {
            role: RawTexts(read(rows[name]), labels[name], partial(where, name), clients.get(name))
            for role, name in chosen.items()
        }
        return assemble_texts(texts, reading, class_names, typed_clients=not by_file)
    readers, encoding = _readers(table, images, columns, rows, reading)
    raw = {
        role: RawSplit(labels[name], read, partial(where, name), clients.get(name))
        for (role, name), read in zip(chosen.items(), readers.values(), strict=True)
    }
    return assemble(raw, reading, class_names, typed_clients=not by_file, encoding=encoding)


def _has_header(reading: Reading) -> bool | None:
    """Returns None where the first row must be checked. Stored runs took it for the header."""
    return True if reading.header is None and reading.lenient else reading.header


def _rows_by_split(table: JoinedTable, column: str | None) -> dict[str, np.ndarray]:
    rows = np.arange(len(table.columns))
    if column is None:
        return {TRAIN: rows}
    typed = cells.read_names(table, column, rows)
    names = map_distinct(lambda name: normalize("NFKC", str(name)).lower().strip(".,;"), typed)
    return {name: rows[names == name] for name in np.unique(names).tolist()}


def _read_labels(
    table: JoinedTable, column: str, rows: dict[str, np.ndarray], reading: Reading
) -> dict[str, np.ndarray]:
    if reading.labels == CLASSES:
        return _read_by_split(table, column, rows, known=reading.classes)
    if reading.labels == TOKENS:
        return {name: np.zeros(len(own), int) for name, own in rows.items()}
    cells.check_points_are_decimal(table, [column])
    fix = "or for classes, leave --task out"
    targets = cells.read_numbers(table, [column], allow_gaps=True, fix=fix)[:, 0]
    for own in rows.values():
        if len(gaps := own[np.isnan(targets[own])]):
            raise InputError(
                f"{table.where(gaps[0])} has no {cells.called(column)}. Fill it in, or remove that "
                "row."
            )
    return {name: targets[own] for name, own in rows.items()}


def _read_by_split(
    table: JoinedTable, column: str, rows: dict[str, np.ndarray], known: tuple[str, ...] = ()
) -> dict[str, np.ndarray]:
    """Reads the splits' names together, so that all splits get numbers or all get text."""
    if not rows:
        return {}
    values = cells.read_names(table, column, np.concatenate(list(rows.values())), known)
    ends = np.cumsum(list(map(len, rows.values())))
    return dict(zip(rows, np.split(values, ends[:-1]), strict=True))


def _readers(
    table: JoinedTable,
    images: NamedImages,
    columns: Columns,
    rows: dict[str, np.ndarray],
    reading: Reading,
) -> tuple[dict[str, Reader], Encoding | None]:
    """Returns a reader for each split and, if those give a table's codes, their encoding."""
    if columns.kind in ("image", "image name"):
        read = partial(cells.read_image, table) if columns.kind == "image" else images.read
        files = {
            n: [read(columns.inputs[0], row) for row in own.tolist()] for n, own in rows.items()
        }
        return file_readers(files, reading), None
    has_shape = reading.sample_shape not in (None, str(len(columns.inputs)))
    if columns.kind == "list" or has_shape or _are_pixels(columns.inputs):
        return _array_readers(table, columns, rows, reading), None
    if reading.image_size:
        raise InputError("it holds rows of features, and no images. Leave --image-size out.")
    codes, encoding = read_codes(table, columns.inputs, columns.categories, reading)
    _note_encoding(codes, columns, reading)
    return {name: partial(_take_codes, codes, own) for name, own in rows.items()}, encoding


def _take_codes(codes: np.ndarray, rows_of_split: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return take_samples(codes, rows_of_split[rows])


def _note_encoding(codes: np.ndarray, columns: Columns, reading: Reading) -> None:
    news = []
    if columns.categories:
        names = some(map(cells.called, columns.categories), 10)
        news.append(f"each category of {names} becomes a feature of 0 or 1")
    numbers = (
        own
        for name, own in zip(columns.inputs, codes.T, strict=True)
        if name not in columns.categories
    )
    if gaps := sum(np.isnan(own).sum() for own in numbers):
        fill = "the middle of its range" if reading.private else "its median in the training split"
        news.append(f"{gaps:,} missing numbers are filled, each column's with {fill}")
    if news:
        reading.note(f"{len(codes):,} rows of {len(columns.inputs):,} inputs: {'; '.join(news)}.")


def _are_pixels(inputs: list[str]) -> bool:
    return all(re.fullmatch(_PIXELS, plain(name)) for name in inputs)


def _array_readers(
    table: JoinedTable, columns: Columns, rows: dict[str, np.ndarray], reading: Reading
) -> dict[str, Reader]:
    """Returns readers for pixels in columns, or for a list of numbers in each cell."""
    inputs, kind = columns.inputs, columns.kind
    values = (
        cells.read_lists(table, inputs[0]) if kind == "list" else cells.read_numbers(table, inputs)
    )
    if _are_pixels(inputs):
        if reading.private and all(table.columns[name].type == "uint8" for name in inputs):
            values = values.astype(np.uint8)  # Their type says what is black and white.
        if values.ndim == 2 and not reading.sample_shape:
            side = math.isqrt(values.shape[1])
            if side**2 != values.shape[1]:
                raise InputError(
                    f"its {values.shape[1]:,} pixels a row fill no square. Give their order as in "
                    "--sample-shape=32x32x3, or 3x32x32 if the channels come first."
                )
            values = values.reshape(len(values), side, side)
    splits = {f"the {name} split": take_samples(values, own) for name, own in rows.items()}
    are_features = kind == "number" or re.search("feature|embedding", plain(inputs[0]))
    return array_readers(splits, reading, named_as="features" if are_features else None)
