"""Which of a table's columns are the label, the client, the split and the sample."""

import re
from typing import NamedTuple

from fedjax_act.data.sources.column_names import LABEL, all_named, ambiguous, named, plain
from fedjax_act.data.sources.input_columns import find_inputs
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.table_files import Sheet
from fedjax_act.errors import InputError

_USUAL = {
    "label": LABEL,
    "client": r"(client|user|writer|site|hospital)(id|name)?",
    "split": r"split|subset|set|usage",
}


class Columns(NamedTuple):
    label: str
    client: str | None
    split: str | None
    inputs: list[str]  # one that holds whole samples, or those that each hold a number


def is_label_name(reading: Reading, name: str) -> bool:
    if reading.label_column:
        return plain(name) == plain(reading.label_column)
    return bool(re.fullmatch(LABEL, plain(name)))


def find_columns(sheet: Sheet, reading: Reading) -> Columns:
    names = sheet.table.column_names
    stated = {kind: getattr(reading, f"{kind}_column") for kind in _USUAL}
    found = {k: named(names, name, f"--{k}-column") for k, name in stated.items() if name}
    inputs = [
        n for each in reading.input_columns for n in all_named(names, each, "--input-columns")
    ]
    for kind in (kind for kind in _USUAL if kind not in found):
        free = [name for name in names if name not in (*found.values(), *inputs)]
        fitting = [name for name in free if re.fullmatch(_USUAL[kind], plain(name))]
        if kind == "label":
            fitting = fitting or [name for name in free if name in sheet.class_names[0]]
        if len(fitting) > 1 or (kind == "label" and not fitting):
            problem = f"{some(fitting)} could each be" if fitting else "no column's name says it is"
            raise ambiguous(f"{problem} the {kind}", f"--{kind}-column", names)
        found |= {kind: fitting[0]} if fitting else {}
    if found["label"] in inputs:
        raise InputError(f"--input-columns names {found['label']}, which is the label.")
    rest = [name for name in names if name not in found.values()]
    inputs = inputs or find_inputs(sheet, rest, found["label"], reading)
    roles = ", ".join(f"{name} is the {kind}" for kind, name in found.items())
    news = f"{roles}, and the input is {some(inputs)}."
    if unused := [name for name in rest if name not in inputs]:
        news += f" Not used: {some(unused, 10)}."
    reading.note(news)
    return Columns(found["label"], found.get("client"), found.get("split"), inputs)
