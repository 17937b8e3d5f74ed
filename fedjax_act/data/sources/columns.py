"""Which of a table's columns are the label, the client, the split and the sample."""

import re
from typing import NamedTuple

import pyarrow as pa

from fedjax_act.data.sources.folders import image_suffixes
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.table_files import Sheet
from fedjax_act.errors import InputError, suggestion

_USUAL = {
    "label": r"(class|fine)?labels?|(label|class|category)(id|name)?|targets?|y",
    "client": r"(client|user|writer|site|hospital)(id|name)?",
    "split": r"split|subset|set|usage",
}
_SAMPLE = r"(image|img)?(file)?(path|name|bytes)?|pixels|x"
_ROW_NAME = r"(row|sample|image|record)?(id|index|idx)|unnamed\d+|indexlevel\d+"
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"


class Columns(NamedTuple):
    label: str
    client: str | None
    split: str | None
    inputs: list[str]  # one that holds whole samples, or those that each hold a number


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_label_name(reading: Reading, name: str) -> bool:
    if reading.label_column:
        return plain(name) == plain(reading.label_column)
    return bool(re.fullmatch(_USUAL["label"], plain(name)))


def find_columns(sheet: Sheet, reading: Reading) -> Columns:
    names = sheet.table.column_names
    stated = {kind: getattr(reading, f"{kind}_column") for kind in _USUAL}
    found = {k: _named(names, name, f"--{k}-column") for k, name in stated.items() if name}
    inputs = [_named(names, name, "--input-columns") for name in reading.input_columns]
    for kind in (kind for kind in _USUAL if kind not in found):
        free = [name for name in names if name not in (*found.values(), *inputs)]
        fitting = [name for name in free if re.fullmatch(_USUAL[kind], plain(name))]
        if kind == "label":
            fitting = fitting or [name for name in free if name in sheet.class_names]
        if len(fitting) > 1 or (kind == "label" and not fitting):
            problem = f"{some(fitting)} could each be" if fitting else "no column's name says it is"
            raise _ambiguous(f"{problem} the {kind}", f"--{kind}-column", names)
        found |= {kind: fitting[0]} if fitting else {}
    if found["label"] in inputs:
        raise InputError(f"--input-columns names {found['label']}, which is the label.")
    rest = [name for name in names if name not in found.values()]
    inputs = inputs or _find_inputs(sheet, rest, reading)
    roles = ", ".join(f"{name} is the {kind}" for kind, name in found.items())
    unused = some((name for name in rest if name not in inputs), 10)
    reading.note(
        f"{roles}, and the input is {some(inputs)}.{f' Not used: {unused}.' * bool(unused)}"
    )
    return Columns(found["label"], found.get("client"), found.get("split"), inputs)


def kind_of(sheet: Sheet, name: str) -> str:
    """One of "bytes", "list", "path", "numbers" (in one cell), "number" and "text"."""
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
    cells = [str(cell) for cell in column[:100].to_pylist() if cell not in (None, "")]
    if any(re.fullmatch(f"{_NUMBER}|true|false", cell.lower()) for cell in cells):
        return "number"
    if any(f".{cell.rpartition('.')[2].lower()}" in image_suffixes() for cell in cells):
        return "path"
    several = cells and re.fullmatch(r"\[?[\d\s.,eE+-]{7,}]?", cells[0]) and " " in cells[0]
    return "numbers" if several else "text"


def _find_inputs(sheet: Sheet, rest: list[str], reading: Reading) -> list[str]:
    kinds, names = {name: kind_of(sheet, name) for name in rest}, sheet.table.column_names
    usual = [name for name in rest if re.fullmatch(_SAMPLE, plain(name)) and plain(name) != "name"]
    # A table that holds its images may also say where they came from.
    for wanted in (("bytes", "list", "numbers"), ("path",)):
        if whole := [name for name in rest if kinds[name] in wanted]:
            if len(whole := [name for name in whole if name in usual] or whole) > 1:
                raise _ambiguous(f"{some(whole)} could each be the input", "--input-columns", names)
            return whole
    if paths := [name for name in usual if kinds[name] == "text"]:
        return paths[:1]
    # Another label would give the answer away. A lone y is more likely a coordinate.
    others = f"{_ROW_NAME}|(?!y$)({_USUAL['label']})"
    rest = [name for name in rest if not re.fullmatch(others, plain(name))]
    if not (numbers := [name for name in rest if kinds[name] == "number"]):
        raise _ambiguous("no column holds images or numbers", "--input-columns", names)
    if text := [name for name in rest if name not in numbers]:
        reading.warn(f"only numbers are features, so {some(text)} is left out.")
    return numbers


def _named(names: list[str], wanted: str, flag: str) -> str:
    fitting = [wanted] if wanted in names else [n for n in names if plain(n) == plain(wanted)]
    if len(fitting) != 1:
        raise InputError(
            f"{flag} is {wanted!r}, which is not one column.{suggestion(wanted, names)} "
            f"The columns are {some(names, 40)}."
        )
    return fitting[0]


def _ambiguous(problem: str, flag: str, names: list[str]) -> InputError:
    return InputError(f"{problem}. Name it with {flag}. The columns are {some(names, 40)}.")
