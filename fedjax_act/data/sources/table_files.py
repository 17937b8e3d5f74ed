"""CSV and Parquet files as one Arrow table, each row of which knows where it came from."""

import csv
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

from fedjax_act.data.memory import scratch_file
from fedjax_act.data.sources.splits import TRAIN, role_of
from fedjax_act.errors import InputError

pc: Any = pyarrow.compute  # Its functions are made when it is imported.
_SEPARATORS, _ROWS_SEARCHED = ",;\t|", 50


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """One or more files' rows."""

    table: pa.Table
    root: Path  # from which messages name the files
    files: list[Path]
    origins: np.ndarray  # [rows, 2]: each one's file, and its number there as a spreadsheet counts
    class_names: list[dict[str, list[str]]]  # by file and column
    split_by_files: bool = False  # whether the splits are whole files, which no client owns
    decimal_comma: bool = False  # whether a comma in a number may be its decimal point

    def where(self, row: int) -> str:
        file, number = self.origins[row]
        if len(self.files) == 1:
            return f"row {number}"
        return f"row {number} of {self.files[file].relative_to(self.root).as_posix()}"


def read_tables(root: Path, files: list[Path], is_label: Callable[[str], bool]) -> Sheet:
    """A folder's paths may give a split, and columns too, as in `client=3/train-0.parquet`."""
    sheets = [_read(file, is_label) for file in files]
    places = [
        file.relative_to(root).with_suffix("").parts if file != root else () for file in files
    ]
    splits = [next(filter(None, map(role_of, reversed(place))), "") for place in places]
    tables = []
    for sheet, place, split in zip(sheets, places, splits, strict=True):
        table, pairs = sheet.table, dict(part.split("=", 1) for part in place if "=" in part)
        has_split = "split" in map(str.lower, (*table.column_names, *pairs))
        pairs |= {"split": split or "/".join(place)} if any(splits) and not has_split else {}
        for name in pairs.keys() - table.column_names:
            table = table.append_column(name, pa.repeat(pairs[name], len(table)))
        tables.append(table)
    for file, table in zip(files, tables, strict=True):
        if odd := set(table.column_names) ^ set(tables[0].column_names):
            raise InputError(
                f"only one of {files[0].name} and {file.name} has the column {min(odd)!r}. Give "
                "them the same columns, or name one file."
            )
    try:
        joined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"its files' columns differ in type: {error}.") from None
    if not len(joined):
        raise InputError("it has no rows below its header.")
    are_named = any(splits) and "split" not in map(str.lower, sheets[0].table.column_names)
    has_pairs = any("=" in part for place in places for part in place)
    training_folders = {f.parent for f, split in zip(files, splits, strict=True) if split == TRAIN}
    return Sheet(
        table=joined,
        root=root,
        files=files,
        origins=np.concatenate([each.origins + np.array([n, 0]) for n, each in enumerate(sheets)]),
        class_names=[sheet.class_names[0] for sheet in sheets],
        split_by_files=are_named and len(training_folders) <= 1 and not has_pairs,
        decimal_comma=any(sheet.decimal_comma for sheet in sheets),
    )


def _read(file: Path, is_label: Callable[[str], bool]) -> Sheet:
    try:
        if file.suffix.lower() == ".parquet":
            return _read_parquet(file)
        return _read_csv(file, is_label)
    except OSError as error:
        raise InputError(f"cannot read {file.name}: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise _not_utf8(file) from None
    except (pa.ArrowException, csv.Error) as error:
        if "UTF8" in str(error):
            raise _not_utf8(file) from None
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"cannot read {file.name}: {cause}. Mend it, or save it again.") from None


def _not_utf8(file: Path) -> InputError:
    return InputError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.")


def _numbered(numbers: np.ndarray) -> np.ndarray:
    return np.stack([np.zeros_like(numbers), numbers], axis=1)


def _read_parquet(file: Path) -> Sheet:
    """By way of a mapped file, since a table of images may be larger than the memory."""
    with file.open("rb") as stored, scratch_file() as scratch:
        source = pyarrow.parquet.ParquetFile(stored)
        with pa.ipc.new_stream(scratch, source.schema_arrow) as unpacked:
            for batch in source.iter_batches(4096):
                unpacked.write_batch(batch)
        scratch.flush()
        table = pa.ipc.open_stream(pa.py_buffer(np.memmap(scratch, mode="r"))).read_all()
    described = json.loads((table.schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features", {})
    names = {
        n: own["names"] for n, own in features.items() if isinstance(own, dict) and "names" in own
    }
    origins = _numbered(np.arange(1, len(table) + 1))
    return Sheet(table=table, root=file, files=[file], origins=origins, class_names=[names])


def _read_csv(file: Path, is_label: Callable[[str], bool]) -> Sheet:
    """Every cell as text, without the spaces around it."""
    separator, lines, header = _find_header(file, is_label)
    names = [name or f"Unnamed: {number}" for number, name in enumerate(header)]
    for name in {name for name in names if names.count(name) > 1}:
        raise InputError(f"{file.name} has two columns called {name!r}. Rename one.")
    ragged: list[Any] = []

    def judge(row: Any) -> str:
        ragged.append(row)
        return "skip"

    with file.open("rb") as stored:
        table = pyarrow.csv.read_csv(
            stored,
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=2**24, skip_rows=lines, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    for row in (row for row in ragged if row.text.strip(f" {separator}\t\x1a")):
        raise InputError(
            f"row {row.number} of {file.name} has {row.actual_columns} cells, and the header "
            f"{len(names)}. Mend that row, or remove it."
        )
    numbers = np.arange(1, lines + len(table) + len(ragged) + 1)[lines:]
    numbers = np.setdiff1d(numbers, [row.number for row in ragged])
    columns = {n: pc.utf8_trim_whitespace(pc.fill_null(table[n], "")) for n in names}
    filled = {name: np.asarray(pc.not_equal(cells, "")) for name, cells in columns.items()}
    kept = np.any(list(filled.values()), axis=0)
    used = {
        n: columns[n] for n, given in zip(names, header, strict=True) if given or filled[n].any()
    }
    return Sheet(
        table=pa.table(used).filter(kept),
        root=file,
        files=[file],
        origins=_numbered(numbers[kept]),
        class_names=[{}],
        decimal_comma=separator != ",",
    )


def _find_header(file: Path, is_label: Callable[[str], bool]) -> tuple[str, int, list[str]]:
    """The separator, the lines up to the header's end, and its names. A title may come first."""
    with file.open(encoding="utf-8-sig", newline="") as text:
        top = list(itertools.islice(text, _ROWS_SEARCHED))
    found = []
    for separator in _SEPARATORS:
        reader = csv.reader(top, delimiter=separator)
        for row in reader:
            if (filled := sum(map(bool, cells := [cell.strip() for cell in row]))) > 1:
                rank = any(map(is_label, cells)), filled, -reader.line_num
                found.append((rank, separator, reader.line_num, cells))
    if not found:
        raise InputError(f"{file.name} has no header with two columns or more.")
    # A row of data may also have a cell such as "class", but only below the header.
    best = max(found)
    return next(each for each in found if each[1] == best[1] and _is_like(each[0], best[0]))[1:]


def _is_like(rank: tuple[bool, int, int], best: tuple[bool, int, int]) -> bool:
    return rank[0] == best[0] and rank[1] >= best[1] - 1  # An index has no name.
