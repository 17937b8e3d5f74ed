"""Which of a table's columns hold the sample, where `--input-columns` does not say."""

import itertools
import re
from collections import Counter

import pyarrow as pa

from fedjax_act.data.sources.column_names import LABEL, ambiguous, plain, words
from fedjax_act.data.sources.folders import image_suffixes
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.table_files import Sheet, pc

_SAMPLE = r"(image|img)?(file)?(path|name|bytes)?|pixels|x"
_ROW_NAME = r"(row|sample|image|record)?(id|index|idx)|unnamed\d+|indexlevel\d+"
_ID_WORDS = ("id", "uid", "uuid", "guid", "file", "filename", "filepath", "fname", "path", "url")
_CODE = r"[A-Za-z][A-Za-z_-]*\d[\w-]*|[0-9a-f]{8}[0-9a-f-]+|\S+\.[A-Za-z]\w{1,3}"
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"
_LONGEST_LISTED = 8  # neighbouring columns. More are given as FIRST..LAST.


def kind_of(sheet: Sheet, name: str) -> str:
    """It is one of "bytes", "list", "path", "numbers" (in one cell), "number" and "text"."""
    if kind := _kind_by_type(sheet, name):
        return kind
    cells = [str(cell) for cell in sheet.table[name][:100].to_pylist() if cell not in (None, "")]
    if any(re.fullmatch(f"{_NUMBER}|true|false", cell.lower()) for cell in cells):
        return "number"
    if any(f".{cell.rpartition('.')[2].lower()}" in image_suffixes() for cell in cells):
        return "path"
    several = cells and re.fullmatch(r"\[?[\d\s.,eE+-]{7,}]?", cells[0]) and " " in cells[0]
    return "numbers" if several else "text"


def find_inputs(sheet: Sheet, rest: list[str], label: str, reading: Reading) -> list[str]:
    """`rest` are the columns that have no other role. It refuses to leave an input out."""
    kinds, names = {name: kind_of(sheet, name) for name in rest}, sheet.table.column_names
    if reading.private:
        inputs = _by_names_and_types(sheet, rest, label, kinds)
    else:
        inputs = _by_values(sheet, rest, kinds)
    if not inputs:
        raise ambiguous("no column holds images or numbers", "--input-columns", names)
    # What stands beside an image describes it. Beside numbers, it is one more input.
    kind, is_named = kinds[inputs[0]], _is_usual(inputs[0]) and plain(inputs[0]) != "x"
    if len(inputs) == 1 and kind != "number" and (is_named or kind in ("bytes", "path", "text")):
        return inputs
    chosen = set(inputs)
    lost = [n for n in rest if n not in chosen and not _is_no_input(sheet, n, label, reading)]
    if lost:
        fix = "Turn categories into columns of 0 and 1"
        if all(kinds[name] == "number" for name in lost):
            fix = "Name all the features with --input-columns, each a column of numbers"
        reading.refuse(
            f"{some(lost, 10)} would be left out, since the input is {some(inputs)}. {fix}, or do "
            f"without them: --input-columns={_as_flag(inputs, names)}."
        )
    return inputs


def _kind_by_type(sheet: Sheet, name: str) -> str | None:
    column = sheet.table[name]
    kind = column.type.storage_type if isinstance(column.type, pa.ExtensionType) else column.type
    if pa.types.is_struct(kind):
        return "bytes" if {"bytes", "path"} & {field.name for field in kind} else "text"
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return "bytes"
    if pa.types.is_nested(kind):
        return "list"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return "number"
    return None


def _is_usual(name: str) -> bool:
    return bool(re.fullmatch(_SAMPLE, plain(name))) and plain(name) != "name"


def _one_of(whole: list[str], sheet: Sheet) -> list[str]:
    if len(whole := list(filter(_is_usual, whole)) or whole) > 1:
        problem = f"{some(whole)} could each be the input"
        raise ambiguous(problem, "--input-columns", sheet.table.column_names)
    return whole


def _may_be_features(rest: list[str]) -> list[str]:
    # Another label would give the answer away. A lone y is more likely a coordinate.
    return [name for name in rest if not re.fullmatch(f"{_ROW_NAME}|(?!y$)({LABEL})", plain(name))]


def _by_values(sheet: Sheet, rest: list[str], kinds: dict[str, str]) -> list[str]:
    # A table that holds its images may also say where they came from.
    for wanted in (("bytes", "list", "numbers"), ("path",)):
        if whole := [name for name in rest if kinds[name] in wanted]:
            return _one_of(whole, sheet)
    numbers = [name for name in _may_be_features(rest) if kinds[name] == "number"]
    # Beside numbers, a name that leads to no file only says what those were measured on.
    for name in rest:
        if kinds[name] == "text" and _is_usual(name):
            first = str(sheet.table[name][0]).replace("\\", "/")
            has_suffix = re.search(r"\.[A-Za-z]\w{1,3}$", first)
            if not (numbers and has_suffix) or (sheet.files[0].parent / first).is_file():
                return [name]
    return numbers


def _by_names_and_types(
    sheet: Sheet, rest: list[str], label: str, kinds: dict[str, str]
) -> list[str]:
    """`kinds` come from the values, so here they only decide whether and how to refuse."""
    if whole := [name for name in rest if _kind_by_type(sheet, name) in ("bytes", "list")]:
        return _one_of(whole, sheet)
    others = [
        name for name in _may_be_features(rest) if not _is_id(name) and not _repeats(name, label)
    ]
    usual = [n for n in rest if _is_usual(n) and plain(n) != "x" and not _kind_by_type(sheet, n)]
    if usual and set(others) <= set(usual):
        return _one_of(usual, sheet)
    if usual:
        problem = f"{usual[0]} or the other columns could be the input"
        raise ambiguous(problem, "--input-columns", sheet.table.column_names)
    numbers = [name for name in others if kinds[name] == "number"]
    if len(others) == 1 or len(numbers) == len(others):
        return others
    # `find_inputs` refuses these, for what they leave out.
    return numbers


def _is_id(name: str) -> bool:
    last = words(name)[-2:]
    return bool(last) and (last[-1] in _ID_WORDS or last == ["file", "name"])


def _repeats(name: str, label: str) -> bool:
    """This holds for label_name beside label."""
    return len({re.sub(r"(id|name|text)$", "", plain(each)) for each in (name, label)}) == 1


def _is_no_input(sheet: Sheet, name: str, label: str, reading: Reading) -> bool:
    """This holds for an id, a file's name, the label in another form, and a constant."""
    is_row_name = re.fullmatch(_ROW_NAME, plain(name)) and not re.match(r"Unnamed: [1-9]", name)
    if is_row_name or _is_id(name) or _repeats(name, label):
        return True
    if reading.private or _kind_by_type(sheet, name) not in (None, "number"):
        return False
    cells = pc.unique(sheet.table[name]).to_pylist()
    if len(cells) < len(sheet.table):
        return len(cells) == 1
    return words(name)[-1:] == ["name"] or all(re.fullmatch(_CODE, str(cell)) for cell in cells)


def _as_flag(inputs: list[str], names: list[str]) -> str:
    """This is `inputs` as one word that a shell leaves alone."""
    chosen, pieces, uses = set(inputs), [], Counter(map(plain, names))
    for is_input, neighbours in itertools.groupby(names, chosen.__contains__):
        run = [
            re.sub(r"\W+", "_", name).strip("_") if uses[plain(name)] == 1 else name
            for name in neighbours
        ]
        if is_input:
            pieces += run if len(run) <= _LONGEST_LISTED else [f"{run[0]}..{run[-1]}"]
    return ",".join(pieces)
