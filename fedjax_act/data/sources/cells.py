"""A table's cells as labels, numbers and images. What is wrong is reported with its row."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from fedjax_act.data.memory import allocate
from fedjax_act.data.sources.image_file import Encoded
from fedjax_act.data.sources.table_files import Sheet, pc
from fedjax_act.errors import InputError

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_WHOLE = r"(-?(?:0|[1-9]\d{0,17}))([.,]0+)?"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_NOTHING = ("", "nan", "NaN", "NULL", "null", "N/A", "n/a", "#N/A", "<NA>", "?")


def read_names(
    sheet: Sheet, name: str, rows: np.ndarray, known: Collection[str] = ()
) -> np.ndarray:
    """The result is whole numbers where all of `rows` are such, and else text.

    A word that usually marks a gap, such as N/A, is a name if it is `known`.
    """
    try:
        cells = pc.utf8_trim_whitespace(sheet.table[name].take(rows).cast(pa.string()))
    except pa.ArrowException:
        kind = sheet.table[name].type
        raise InputError(f"the column {name} holds {kind}, and not one name a row.") from None
    coded = pc.dictionary_encode(pc.fill_null(cells, "")).combine_chunks()
    words, places = coded.dictionary.to_pylist(), np.asarray(coded.indices)
    for place, word in enumerate(words):
        if word in _NOTHING and word not in known:
            where = sheet.where(rows[np.argmax(places == place)])
            raise InputError(f"{where} has no {name}. Fill it in, or remove that row.")
    if all(whole := [re.fullmatch(_WHOLE, word) for word in words]):
        return np.array([int(found[1]) for found in whole if found])[places]
    return np.array(words)[places]


def spelt_alone(names: np.ndarray) -> np.ndarray:
    """The result is text in which 7.0 is 7, whether or not all the other names are numbers."""
    distinct, places = np.unique(names.astype(str), return_inverse=True)
    found = ((name, re.fullmatch(_WHOLE, name)) for name in distinct.tolist())
    return np.array([str(int(whole[1])) if whole else name for name, whole in found])[places]


def is_empty(sheet: Sheet, name: str, rows: np.ndarray) -> bool:
    cells = pc.unique(sheet.table[name].take(rows)).to_pylist()
    return all(cell is None or str(cell) in _NOTHING for cell in cells)


def read_numbers(sheet: Sheet, names: Sequence[str]) -> np.ndarray:
    """[rows, columns]."""
    comma = sheet.decimal_comma and _has_decimal_commas(sheet, names)
    values = allocate((len(sheet.table), len(names)), np.float32)
    for place, name in enumerate(names):
        cells = sheet.table[name]
        if not (pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type)):
            cells = pc.utf8_lower(cells.cast(pa.string()))
            for old, new in (("true", "1"), ("false", "0")):
                cells = pc.replace_substring(cells, old, new)
            if comma:
                cells = pc.replace_substring(cells, ",", ".")
            cells = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None)
        with np.errstate(over="ignore"):
            values[:, place] = cells.cast(pa.float64(), safe=False).to_numpy()
        for row in np.flatnonzero(~np.isfinite(values[:, place]))[:1]:
            cell = sheet.table[name][row].as_py()
            raise InputError(
                f"{sheet.where(row)} has {'nothing' if cell in (None, '') else repr(cell)} as its "
                f"{name}. Give a plain number, or choose other columns with --input-columns."
            )
    return values


def read_lists(sheet: Sheet, name: str) -> np.ndarray:
    """[rows, ...], from nested lists or from text such as "0 12 255"."""
    values, start = None, 0
    for batch in sheet.table.select([name]).to_batches(4096):
        if not len(batch):
            continue
        cells, shape = getattr(batch[0], "storage", batch[0]), []
        if not pa.types.is_nested(cells.type):
            cells = pc.split_pattern_regex(pc.utf8_trim(cells, "[] "), r"[\s,]+")
        while pa.types.is_nested(cells.type):
            lengths = np.nan_to_num(pc.list_value_length(cells).to_numpy(False)).astype(int)
            shape.append(lengths[0] if values is None else values.shape[len(shape) + 1])
            for odd in np.flatnonzero(lengths != shape[-1])[:1]:
                raise InputError(
                    f"{sheet.where(start + odd * len(batch) // len(lengths))} has {lengths[odd]} "
                    f"values in {name}, where the first row has {shape[-1]}. Give all one shape."
                )
            cells = cells.flatten()
        try:
            flat = cells if pa.types.is_primitive(cells.type) else cells.cast("float32")
        except pa.ArrowException as error:
            raise InputError(f"the column {name} does not hold numbers: {error}.") from None
        block = flat.to_numpy(False).reshape(len(batch), *shape)
        for row in np.flatnonzero(~np.isfinite(block.reshape(len(batch), -1)).all(1))[:1]:
            raise InputError(f"{sheet.where(start + row)} lacks a value in {name}. Fill it in.")
        values = allocate((len(sheet.table), *shape), block.dtype) if values is None else values
        values[start : (start := start + len(batch))] = block
    assert values is not None
    return values


def read_images(sheet: Sheet, name: str, rows: np.ndarray) -> list[Encoded]:
    """From paths, from bytes, or from both in a struct, as Hugging Face stores them."""
    column, images = sheet.table[name], []
    for row in rows.tolist():
        cell, where = column[row], sheet.where(row)
        if pa.types.is_struct(column.type) and cell.is_valid:
            given = [cell[key] for key in ("bytes", "path") if key in cell]
            cell = next((each for each in given if each.is_valid), given[0])
        if cell.is_valid and "binary" in str(cell.type):
            images.append(Encoded(f"the image in {where}", memoryview(cell.as_buffer())))
            continue
        if not (text := str(cell.as_py() or "")):
            raise InputError(f"{where} has no {name}. Fill it in, or remove that row.")
        path = sheet.files[sheet.origins[row, 0]].parent / text.replace("\\", "/")
        if not path.is_file():
            raise InputError(
                f"{where} names {text}, but there is no file {path}. A relative path starts at "
                "the table's folder. If the input is elsewhere, name it with --input-columns."
            )
        images.append(Encoded(f"{text}, in {where},", path))
    return images


def _has_decimal_commas(sheet: Sheet, names: Sequence[str]) -> bool:
    """1,234 alone could be either, so there must be another that cannot, and no decimal point."""

    def anywhere(test: str, unless: str = "^$") -> bool:
        matches = pc.match_substring_regex
        columns = (sheet.table[name] for name in names)
        return any(
            pc.any(pc.and_not(matches(c, test), matches(c, unless))).as_py() for c in columns
        )

    return anywhere(",", unless=_THOUSANDS) and not anywhere(r"\.")
