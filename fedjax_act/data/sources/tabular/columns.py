"""Which of a table's columns are the label, the client, the split and the input."""

import itertools
import re
from typing import Literal, NamedTuple, TypeAlias

import pyarrow as pa

from fedjax_act.data.sources.image_files import image_suffixes
from fedjax_act.data.sources.labels import some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.stated import split_categories
from fedjax_act.data.sources.tabular.cells import GROUPED, called
from fedjax_act.data.sources.tabular.features import holds_categories, holds_numbers
from fedjax_act.data.sources.tabular.files import JoinedTable, pc
from fedjax_act.data.sources.tabular.named_images import NamedImages
from fedjax_act.data.strata import TOKENS
from fedjax_act.errors import InputError, suggestion

# An image is its bytes or its path, and its name lacks the extension. Prose is text that is read
# as tokens, and not as categories.
Kind: TypeAlias = Literal["image", "image name", "list", "number", "text", "prose"]

# These match a column's name in its `plain` form.
_LABEL = r"(class|fine)?labels?|(label|class|category)(id|name)?|targets?|y"
_USUAL = {
    "label": _LABEL,
    "client": r"(client|user|writer|site|hospital)(id|name)?",
    "split": r"split|subset|set|usage",
}
_PROSE = r"texts?|sentence|(review|comment|message|tweet)(text)?|content|speech|line|utterance"
_SAMPLE = r"(?!name$)((image|img)?(file)?(path|name|bytes)?|pixels|x)"
_ROW_NAME = r"(row|sample|image|record)?(id|index|idx)|unnamed\d+|indexlevel\d+"
# Another label would give the answer away. A lone y is more likely a coordinate.
_NO_FEATURE = f"{_ROW_NAME}|(?!y$)({_LABEL})"

_ID_WORDS = ("id", "uid", "uuid", "guid", "file", "filename", "filepath", "fname", "path", "url")
_CODE = r"[A-Za-z][A-Za-z_-]*\d[\w-]*|[0-9a-f]{8}[0-9a-f-]+|\S+\.[A-Za-z]\w{1,3}"
_NUMBER = r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false"
_LONGEST_LISTED = 8  # neighbouring columns. More are given as FIRST..LAST.


class Columns(NamedTuple):
    label: str  # the text itself, if the labels are its next tokens
    client: str | None
    split: str | None
    inputs: list[
        str
    ]  # one that holds whole samples, or those that each hold a number or a category
    kind: Kind  # what the inputs hold: "number" for several, and for categories
    categories: dict[str, tuple[str, ...]]  # the inputs that hold those, each with any stated ones


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_label_name(reading: Reading, name: str) -> bool:
    if reading.labels == TOKENS:
        stated = reading.text_column
        return plain(name) == plain(stated) if stated else _matches(_PROSE, name)
    if reading.label_column:
        return plain(name) == plain(reading.label_column)
    return _matches(_LABEL, name)


def kind_of(table: JoinedTable, column: str) -> Kind:
    """Returns what a column holds, by its type or, for text, by its first cells."""
    if kind := _kind_by_type(table, column):
        return kind
    first = table.columns[column][:100].to_pylist()
    cells = [str(cell).lower() for cell in first if cell not in (None, "")]
    if any(re.fullmatch(_NUMBER, cell) for cell in cells):
        return "number"
    if any(f".{cell.rpartition('.')[2]}" in image_suffixes() for cell in cells):
        return "image"
    if cells and re.fullmatch(r"\[?[\d\s.,e+-]{7,}]?", cells[0]) and " " in cells[0]:
        return "list"
    return "text"


def _judged_kind(table: JoinedTable, column: str) -> Kind:
    """Returns what a column holds, by all its cells where the first are not just numbers."""
    kind = kind_of(table, column)
    if kind == "image" or _kind_by_type(table, column):
        return kind
    first = [str(cell).replace(",", ".") for cell in table.columns[column][:100].to_pylist()]
    if all(re.fullmatch(f"{_NUMBER}|{GROUPED}", cell) for cell in first):
        return "number"
    if kind == "list":
        return kind
    return "number" if holds_numbers(table, column) else "text"


def find_columns(table: JoinedTable, images: NamedImages, reading: Reading) -> Columns:
    """Returns the columns that the options name, and else those that have a usual name."""
    names = table.columns.column_names
    found = {}
    for role in (*_USUAL, "text"):
        if stated := getattr(reading, f"{role}_column"):
            found[role] = _column_called(stated, names, f"--{role}-column")
    inputs = [name for stated in reading.input_columns for name in _columns_called(stated, names)]
    stated_categories = {
        name: listed
        for wanted, listed in map(split_categories, reading.categories)
        for name in _columns_called(wanted, names, "--categories")
    }
    usual, needed = _USUAL, "label"
    if reading.labels == TOKENS:
        usual, needed = (
            {"text": _PROSE, "client": _USUAL["client"], "split": _USUAL["split"]},
            "text",
        )
    for role, pattern in usual.items():
        if role in found:
            continue
        free = [
            name for name in names if name not in (*found.values(), *inputs, *stated_categories)
        ]
        fitting = [name for name in free if _matches(pattern, name)]
        if role == "label" and not fitting:
            fitting = [name for name in free if name in table.files[0].class_names]
        if len(fitting) > 1:
            raise _ask(f"{some(fitting)} could each be the {role}", f"--{role}-column", names)
        if fitting:
            found[role] = fitting[0]
        elif role == needed:
            raise _ask(f"no column's name says it is the {role}", f"--{role}-column", names)
    rest = [name for name in names if name not in found.values()]
    if "text" not in found and (
        text := _only_prose(table, inputs or rest, found["label"], reading)
    ):
        found, inputs = found | {"text": text}, []
    if "text" in found:
        if inputs or stated_categories:
            raise InputError("its text is the input. Leave --input-columns and --categories out.")
        return _with_prose(found, names, reading)
    if found["label"] in inputs:
        raise InputError(f"--input-columns names {found['label']}, which is the label.")
    kinds: dict[str, Kind] = dict.fromkeys(stated_categories, "text")
    for name in inputs or rest:
        # Stored runs took a column for numbers by its first cells alone.
        kinds.setdefault(name, (kind_of if reading.lenient else _judged_kind)(table, name))
    free = [name for name in inputs or rest if name not in stated_categories]
    if (
        len(inputs) == 1
        and free
        and kinds[inputs[0]] in ("number", "text")
        and images.are_in(inputs[0])
    ):
        kinds[inputs[0]] = "image name"
    elif not (inputs or reading.lenient) and (
        column := _image_names(table, images, free, kinds, reading)
    ):
        inputs, kinds[column] = [column], "image name"
    if not inputs:
        inputs = _find_inputs(table, rest, kinds, [*stated_categories], found["label"], reading)
        _refuse_unnamed_prose([name for name in free if name in inputs and kinds[name] == "text"])
    if odd := [name for name in stated_categories if name not in inputs]:
        raise InputError(f"--categories names {odd[0]}, which is no input.")
    roles = ", ".join(f"{called(name)} is the {role}" for role, name in found.items())
    news = f"{roles}, and the input is {some(map(called, inputs))}."
    if unused := [name for name in rest if name not in inputs]:
        news += f" Not used: {some(unused, 10)}."
    reading.note(news)
    kind = kinds[inputs[0]] if len(inputs) == 1 else "number"
    if kind == "text":
        holds_paths = inputs[0] not in stated_categories and _holds_paths(table, inputs[0])
        kind = "image" if holds_paths else "number"
    categories = {name: stated_categories.get(name, ()) for name in inputs if kinds[name] == "text"}
    return Columns(
        found["label"], found.get("client"), found.get("split"), inputs, kind, categories
    )


def _only_prose(table: JoinedTable, free: list[str], label: str, reading: Reading) -> str | None:
    """Returns the one column that could be an input, if it has a usual name and holds text."""
    free = [name for name in free if not _is_spare(name, label)]
    # No cell may choose a private run's input.
    if len(free) != 1 or not _matches(_PROSE, free[0]) or reading.categories or reading.private:
        return None
    return free[0] if _judged_kind(table, free[0]) == "text" else None


def _refuse_unnamed_prose(categorical: list[str]) -> None:
    """Refuses to take a column that is called text for categories, unless that was stated."""
    for name in categorical:
        if _matches(r"texts?|sentence", name):
            raise InputError(
                f"it is unclear whether {called(name)} is the input. To read that alone, as text, "
                f"give --text-column={name}. Or choose the features with --input-columns."
            )


def _with_prose(found: dict[str, str], names: list[str], reading: Reading) -> Columns:
    text = found["text"]
    if reading.labels == TOKENS and "label" in found:
        raise InputError("the labels are the text's own next tokens. Leave --label-column out.")
    if list(found.values()).count(text) > 1:
        raise InputError(f"--text-column names {text}, which has another role too.")
    news = ", ".join(f"{called(name)} is the {role}" for role, name in found.items())
    if unused := [name for name in names if name not in found.values()]:
        news += f". Not used: {some(unused, 10)}"
    reading.note(f"{news}.")
    label = found.get("label", text)
    return Columns(label, found.get("client"), found.get("split"), [text], "prose", {})


def _holds_paths(table: JoinedTable, column: str) -> bool:
    """Tells whether a table's only input, which is text, names files and not categories."""
    return _matches(_SAMPLE, column) or not holds_categories(table, column)


def _image_names(
    table: JoinedTable,
    images: NamedImages,
    free: list[str],
    kinds: dict[str, Kind],
    reading: Reading,
) -> str | None:
    """Returns the column that names images without their extension, if there is one."""
    if any(kinds[name] in ("image", "list") for name in free):
        return None
    could_name = [n for n in free if kinds[n] == "text" or _matches(f"{_ROW_NAME}|{_SAMPLE}", n)]
    naming = [name for name in could_name if images.are_in(name)]
    if not naming:
        return None
    # Rows that are only numbered may match files by chance.
    is_numbering = kinds[naming[0]] == "number" and _matches("id|index|idx|unnamed0", naming[0])
    if len(naming) > 1 or reading.private or (is_numbering and len(free) > 1):
        problem = f"{some(naming)} could name the images near it, and so be the input"
        raise _ask(problem, "--input-columns", table.columns.column_names)
    return naming[0]


def _find_inputs(
    table: JoinedTable,
    rest: list[str],
    kinds: dict[str, Kind],
    stated: list[str],
    label: str,
    reading: Reading,
) -> list[str]:
    """Returns the input among the columns that have no other role, and refuses to drop one."""
    names = table.columns.column_names
    whole = [name for name in rest if _kind_by_type(table, name) in ("image", "list")]
    # No cell may choose a private run's input. It must use every column that could be one.
    must_use_all = reading.private and not whole
    if must_use_all:
        rest = [n for n in rest if n in stated or _matches(_SAMPLE, n) or not _is_spare(n, label)]
    features = [n for n in rest if n in stated or _is_feature(table, n, kinds[n], label, reading)]
    kinds = {name: kinds[name] for name in rest if name not in stated}
    whole = whole or _whole_sample_columns(table, kinds, bool(features))
    whole = [name for name in whole if _matches(_SAMPLE, name)] or whole
    if len(whole) > 1:
        raise _ask(f"{some(whole)} could each be the input", "--input-columns", names)
    inputs = whole or features
    if not inputs:
        flags = "--input-columns, or for text, --text-column"
        raise _ask("no column holds images, numbers or categories", flags, names)
    lost = [name for name in rest if name not in inputs]
    if not must_use_all:
        # What stands beside an image describes it. Beside a list of features, it is one more.
        is_named_image = _matches(_SAMPLE, inputs[0]) and plain(inputs[0]) != "x"
        if whole and (kinds[whole[0]] != "list" or is_named_image):
            return whole
        lost = [name for name in lost if not _is_spare(name, label)]
    if not reading.private:
        lost = [name for name in lost if not _is_constant_or_id(table, name)]
    if lost:
        fix = "Name all features with --input-columns"
        if reading.private:
            fix = f"State a private run's categories, as in --categories {lost[0]}=A,B,C"
        prose = [name for name in lost if _matches(_PROSE, name)]
        as_text = f" To read {prose[0]} alone, give --text-column={prose[0]}." if prose else ""
        reading.refuse_unless_lenient(
            f"{some(lost, 10)} would be left out, since the input is {some(inputs)}. {fix}, or do "
            f"without them: --input-columns={_as_flag(inputs, names)}.{as_text}"
        )
    return inputs


def _is_feature(table: JoinedTable, column: str, kind: Kind, label: str, reading: Reading) -> bool:
    """Tells whether a column is an input that nobody need name."""
    if _matches(_NO_FEATURE, column):
        return False
    if kind != "text":
        return kind == "number"
    # A private run is told its categories, and stored runs left them out.
    if reading.private or reading.lenient or _is_spare(column, label):
        return False
    return holds_categories(table, column) and not _is_constant_or_id(table, column)


def _whole_sample_columns(
    table: JoinedTable, kinds: dict[str, Kind], has_numbers: bool
) -> list[str]:
    """Returns the columns of text of which a cell is a whole sample: its numbers, or its path."""
    # A table that holds its images may also say where they came from.
    for wanted in ("list", "image"):
        if found := [name for name, kind in kinds.items() if kind == wanted]:
            return found
    for name, kind in kinds.items():
        if kind == "text" and _matches(_SAMPLE, name):
            # Beside numbers, a file that is not there is only what those were measured on.
            first = str(table.columns[name][0])
            has_suffix = re.search(r"\.[A-Za-z]\w{1,3}$", first)
            if not (has_numbers and has_suffix) or table.path_in(0, first).is_file():
                return [name]
    return []


def _kind_by_type(table: JoinedTable, column: str) -> Kind | None:
    stored = table.columns[column].type
    if isinstance(stored, pa.ExtensionType):
        stored = stored.storage_type
    if pa.types.is_struct(stored):
        return "image" if {"bytes", "path"} & {field.name for field in stored} else "text"
    if pa.types.is_binary(stored) or pa.types.is_large_binary(stored):
        return "image"
    if pa.types.is_nested(stored):
        return "list"
    if pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_boolean(stored):
        return "number"
    return None


def _is_spare(column: str, label: str) -> bool:
    """Tells whether a column's name makes it an id, a file's name or the label in another form."""
    is_row_name = _matches(_ROW_NAME, column) and not re.match(r"Unnamed: [1-9]", column)
    last = words(column)[-2:]
    is_id = bool(last) and (last[-1] in _ID_WORDS or last == ["file", "name"])
    stem, label_stem = (re.sub(r"(id|name|text)$", "", plain(name)) for name in (column, label))
    return is_row_name or is_id or stem == label_stem


def _is_constant_or_id(table: JoinedTable, column: str) -> bool:
    if _kind_by_type(table, column) not in (None, "number"):
        return False
    cells = pc.unique(table.columns[column]).to_pylist()
    if len(cells) < len(table.columns):
        return len(cells) == 1
    return words(column)[-1:] == ["name"] or all(re.fullmatch(_CODE, str(cell)) for cell in cells)


def _matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, plain(name)) is not None


def _ask(problem: str, flag: str, names: list[str]) -> InputError:
    return InputError(f"{problem}. Name it with {flag}. The columns are {some(names, 40)}.")


def _fitting(wanted: str, names: list[str]) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if plain(name) == plain(wanted)]


def _column_called(wanted: str, names: list[str], flag: str) -> str:
    fitting = _fitting(wanted, names)
    if len(fitting) != 1:
        raise InputError(
            f"{flag} is {wanted!r}, which is not one column.{suggestion(wanted, names)} "
            f"The columns are {some(names, 40)}."
        )
    return fitting[0]


def _columns_called(wanted: str, names: list[str], flag: str = "--input-columns") -> list[str]:
    """Returns one column, or several between commas, of which FIRST..LAST is a range."""
    pieces = [piece for piece in wanted.split(",") if piece.strip()]
    if len(_fitting(wanted, names)) == 1 or not pieces:
        pieces = [wanted]
    found = []
    for piece in pieces:
        ends = [piece] if _fitting(piece, names) else piece.split("..", 1)
        places = [names.index(_column_called(end, names, flag)) for end in ends]
        found += names[min(places) : max(places) + 1]
    return found


def _as_flag(inputs: list[str], names: list[str]) -> str:
    """Returns `inputs` as a value of `--input-columns` that a shell leaves alone."""
    pieces = []
    for is_input, neighbours in itertools.groupby(names, set(inputs).__contains__):
        if is_input:
            run = [re.sub(r"\W+", "_", name).strip("_") for name in neighbours]
            pieces += run if len(run) <= _LONGEST_LISTED else [f"{run[0]}..{run[-1]}"]
    return ",".join(pieces)
