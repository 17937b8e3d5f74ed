"""A table's cells as names, numbers and images. What is wrong is reported with its row."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from fedjax_act.data.encoding import GAPS
from fedjax_act.data.memory import allocate
from fedjax_act.data.sources.image_files import ImageFile
from fedjax_act.data.sources.tabular.files import JoinedTable, pc
from fedjax_act.errors import InputError

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_WHOLE = r"(-?(?:0|[1-9]\d{0,17}))([.,]0+)?"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_POINTED_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(\.\d{3})+$"
_GROUP_MARK = "[ '\u00a0\u2009\u202f\u2019]"  # Spaces and apostrophes only ever mark thousands.
GROUPED = rf"[-+]?[1-9]\d{{0,2}}({_GROUP_MARK}\d{{3}}){{1,3}}(\.\d+)?"
_GAPS = ("", "nan", "NaN", "NULL", "null", "N/A", "n/a", "#N/A", "<NA>", "?")
_OTHER_INPUT = (
    "choose other columns with --input-columns, or name a column that holds no numbers with "
    "--categories"
)


def called(column: str) -> str:
    """Returns what a message calls a column, whose name may be just its number."""
    return f"column {column}" if column.isdecimal() else column


def read_names(
    table: JoinedTable, column: str, rows: np.ndarray, known: Collection[str] = ()
) -> np.ndarray:
    """Returns the cells as whole numbers if all are such, and else as text.

    A word that usually marks a gap, such as N/A, is refused unless it is `known`.
    """
    try:
        cells = pc.utf8_trim_whitespace(table.columns[column].take(rows).cast(pa.string()))
    except pa.ArrowException:
        kind = table.columns[column].type
        raise InputError(f"the column {column} holds {kind}, and not one name a row.") from None
    coded = pc.dictionary_encode(pc.fill_null(cells, "")).combine_chunks()
    words, places = coded.dictionary.to_pylist(), np.asarray(coded.indices)
    for place, word in enumerate(words):
        if word in _GAPS and word not in known:
            where = table.where(rows[np.argmax(places == place)])
            raise InputError(f"{where} has no {called(column)}. Fill it in, or remove that row.")
    numbers = list(map(whole_or_text, words))
    are_whole = all(isinstance(number, int) for number in numbers)
    return np.array(numbers if are_whole else words)[places]


def read_texts(table: JoinedTable, column: str, rows: np.ndarray) -> list[str]:
    try:
        texts = table.columns[column].take(rows).cast(pa.large_string())
    except pa.ArrowException:
        kind = table.columns[column].type
        raise InputError(f"the column {column} holds {kind}, and not one text a row.") from None
    return pc.utf8_trim_whitespace(pc.fill_null(texts, "")).to_pylist()


def whole_or_text(name: str | int) -> int | str:
    """Returns 7 for "7" or "7.0", and any other name as it is."""
    whole = re.fullmatch(_WHOLE, str(name))
    return int(whole[1]) if whole else name


def are_gaps(table: JoinedTable, column: str, rows: np.ndarray) -> bool:
    cells = pc.unique(table.columns[column].take(rows)).to_pylist()
    return all(cell is None or str(cell) in _GAPS for cell in cells)


def read_numbers(
    table: JoinedTable, columns: Sequence[str], *, allow_gaps: bool = False, fix: str = _OTHER_INPUT
) -> np.ndarray:
    """Returns the cells as floats, of shape [rows, columns]. A gap is NaN, or else refused."""
    has_decimal_commas = _has_decimal_commas(table, columns)
    values = allocate((len(table.columns), len(columns)), np.float32)
    for place, column in enumerate(columns):
        cells = table.columns[column]
        if pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type):
            is_gap = pc.is_null(cells, nan_is_null=True)
        else:
            cells = pc.utf8_lower(pc.fill_null(cells.cast(pa.string()), ""))
            is_gap = pc.is_in(cells, pa.array(GAPS))
            cells = _plain_numbers(cells, has_decimal_commas)
        with np.errstate(over="ignore"):
            values[:, place] = cells.cast(pa.float64(), safe=False).to_numpy()
        is_read = np.isfinite(values[:, place])
        if allow_gaps:
            is_read |= np.asarray(is_gap)
        if not is_read.all():
            row = int(is_read.argmin())
            cell = table.columns[column][row].as_py()
            raise InputError(
                f"{table.where(row)} has {'nothing' if cell in (None, '') else repr(cell)} as its "
                f"{called(column)}. Give a plain number, {fix}."
            )
    return values


def _plain_numbers(cells: pa.ChunkedArray, has_decimal_commas: bool) -> pa.ChunkedArray:
    """Returns the text as Arrow reads numbers, with null for a cell that is no number."""
    cells = pc.replace_substring(pc.replace_substring(cells, "true", "1"), "false", "0")
    if has_decimal_commas:  # A point may then mark thousands, so its cell is no plain number.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "!"), ",", ".")
    is_plain = pc.match_substring_regex(cells, _NUMBER)
    if not pc.all(is_plain).as_py():
        is_grouped = pc.match_substring_regex(cells, f"^{GROUPED}$")
        cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, _GROUP_MARK, ""), cells)
        is_plain = pc.or_(is_plain, is_grouped)
    return pc.if_else(is_plain, cells, None)


def read_lists(table: JoinedTable, column: str) -> np.ndarray:
    """Returns a sample for each row, from nested lists or from text such as "0 12 255"."""
    values = None
    start = 0
    for batch in table.columns.select([column]).to_batches(4096):
        if not len(batch):
            continue
        cells = getattr(batch[0], "storage", batch[0])
        if not pa.types.is_nested(cells.type):
            cells = pc.split_pattern_regex(pc.utf8_trim(cells, "[] "), r"[\s,]+")
        shape = [len(batch)]
        while pa.types.is_nested(cells.type):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            expected = lengths[0] if values is None else values.shape[len(shape)]
            if (lengths != expected).any():
                odd = int(np.argmax(lengths != expected))
                raise InputError(
                    f"{table.where(start + odd * len(batch) // len(lengths))} has {lengths[odd]} "
                    f"values in {column}, where the first row has {expected}. Give all one shape."
                )
            shape.append(int(expected))
            cells = cells.flatten()
        try:
            flat = cells if pa.types.is_primitive(cells.type) else cells.cast("float32")
        except pa.ArrowException as error:
            raise InputError(f"the column {column} does not hold numbers: {error}.") from None
        block = flat.to_numpy(zero_copy_only=False).reshape(shape)
        is_finite = np.isfinite(block.reshape(len(batch), -1)).all(1)
        if not is_finite.all():
            where = table.where(start + int(is_finite.argmin()))
            raise InputError(f"{where} lacks a value in {column}. Fill it in.")
        if values is None:
            values = allocate((len(table.columns), *shape[1:]), block.dtype)
        values[start : start + len(batch)] = block
        start += len(batch)
    assert values is not None
    return values


def read_image(table: JoinedTable, column: str, row: int) -> ImageFile:
    """Returns the image of a path, of bytes, or of both in a struct as Hugging Face stores them."""
    cell, where = table.columns[column][row], table.where(row)
    if pa.types.is_struct(cell.type) and cell.is_valid:
        fields = [cell[key] for key in ("bytes", "path") if key in cell]
        cell = next((field for field in fields if field.is_valid), fields[0])
    if cell.is_valid and "binary" in str(cell.type):
        return ImageFile(f"the image in {where}", memoryview(cell.as_buffer()))
    text = str(cell.as_py() or "")
    if not text:
        raise InputError(f"{where} has no {column}. Fill it in, or remove that row.")
    path = table.path_in(row, text)
    if not path.is_file():
        raise InputError(
            f"{where} names {text}, but there is no file {path}. A relative path starts at the "
            "table's folder. If the input is elsewhere, name it with --input-columns."
        )
    return ImageFile(f"{text}, in {where},", path)


def check_points_are_decimal(table: JoinedTable, columns: Sequence[str]) -> None:
    """Refuses 7.772 among whole numbers, in a file of semicolons that has no other points."""
    if any(file.separator != ";" for file in table.files):
        return
    suspects = []
    for column in columns:
        cells = table.columns[column]
        could_mark = pc.match_substring_regex(cells, _POINTED_THOUSANDS)
        if pc.any(pc.and_not(pc.match_substring(cells, "."), could_mark)).as_py():
            return
        if pc.any(could_mark).as_py() and pc.any(pc.utf8_is_decimal(cells)).as_py():
            suspects.append((column, pc.index(could_mark, True).as_py()))
    if suspects:
        column, row = suspects[0]
        raise InputError(
            f"{table.where(row)} has {table.columns[column][row].as_py()!r} as its "
            f"{called(column)}, whose point could mark thousands or decimals. Save numbers without "
            "marks for thousands or, if they have none, put commas between the columns."
        )


def _has_decimal_commas(table: JoinedTable, columns: Sequence[str]) -> bool:
    """Tells whether more cells have a comma than a point, and one cannot mark thousands."""
    if all(file.separator == "," for file in table.files):
        return False
    found, lead = False, 0
    for column in columns:
        cells = table.columns[column]
        with_comma = cells.filter(pc.match_substring(cells, ","))
        lead += len(with_comma) - len(cells.filter(pc.match_substring(cells, ".")))
        if len(with_comma) and not pc.all(pc.match_substring_regex(with_comma, _THOUSANDS)).as_py():
            found = True
    return found and lead > 0
