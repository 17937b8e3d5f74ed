"""Finding a CSV file's separator and its header, if it has one."""

import csv
import itertools
from collections.abc import Callable
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from fedjax_act.data.sources.labels import as_number, some
from fedjax_act.errors import InputError

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED = 50  # for the header
_ROWS_COMPARED = 2000  # with it


class Header(NamedTuple):
    names: list[str]
    line: int  # counted from 1, so 0 where the file has no header
    separator: str

    @property
    def width(self) -> int:
        """Counts the filled cells after the first, which an index leaves empty."""
        return len([name for name in self.names[1:] if name])


def find_header(path: Path, is_label: Callable[[str], bool], has_header: bool | None) -> Header:
    """Returns the header, or names that count from 1. If `has_header` is None, it is checked."""
    with path.open(encoding="utf-8-sig", newline="") as text:
        lines = list(itertools.islice(text, _ROWS_SEARCHED))
    if has_header is False:
        return _numbered(path, lines)
    header = _likeliest(path, lines, is_label, has_header)
    if has_header is None and _looks_like_data(path, header, is_label):
        raise InputError(
            f"the first row of {path.name} looks like data: {some(header.names, 5)}. If it is, add "
            "--no-header, and name the label by its place from 1, as in "
            f"--label-column={len(header.names)}. If it names the columns, add --header."
        )
    return header


def _numbered(path: Path, lines: list[str]) -> Header:
    """Numbers the columns. No row is taken for a title, since it may be data with many gaps."""
    widths = {}
    for separator in _SEPARATORS:
        rows = csv.reader(lines, delimiter=separator)
        counts = [len(row) for row in rows if any(map(str.strip, row))]
        if counts and median_high(counts) > 1:
            widths[separator] = median_high(counts)
    if not widths:
        raise InputError(f"{path.name} has no commas, semicolons, tabs or bars between columns.")
    # Beside another separator, commas are decimal ones.
    separator = max(widths, key=lambda each: (each != ",", widths[each]))
    return Header([str(place + 1) for place in range(widths[separator])], 0, separator)


def _likeliest(
    path: Path, lines: list[str], is_label: Callable[[str], bool], has_header: bool | None
) -> Header:
    """Returns the first wide row that names the label, under any separator. Titles are narrow.

    A single column is taken only where the file is known to have a header.
    """
    rows = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator)
        rows += [Header(list(map(str.strip, row)), reader.line_num, separator) for row in reader]
    alone = [row for row in rows if len(row.names) == 1 and is_label(row.names[0])]
    rows = [row for row in rows if len(row.names) - row.names.count("") > 1]
    if not rows:
        if has_header and alone:
            return alone[0]
        raise InputError(f"{path.name} has no header with two columns or more.")
    candidates = [row for row in rows if any(map(is_label, row.names))] or rows
    widest = max(row.width for row in candidates)
    wide = [row for row in candidates if 2 * row.width > widest]
    header = min(wide, key=lambda row: (row.line, -row.width))
    # A row of data may have a cell such as "y" too. The true header then is as wide, and above it.
    above = [row for row in rows if row.separator == header.separator and row.line < header.line]
    return next((row for row in above if row.width >= max(header.width, 2)), header)


def _looks_like_data(path: Path, header: Header, is_label: Callable[[str], bool]) -> bool:
    """Tells whether the label's name, or else any name, is a number or recurs in its column."""
    if header.names == [str(place) for place in range(len(header.names))]:  # pandas writes these.
        return False
    labels = [place for place, name in enumerate(header.names) if is_label(name)]
    names = {place: header.names[place] for place in labels} or dict(enumerate(header.names))
    if any(as_number(name) is not None for name in names.values()):
        return True
    with path.open(encoding="utf-8-sig", newline="") as text:
        below = itertools.islice(text, header.line, _ROWS_COMPARED)
        rows = (list(map(str.strip, row)) for row in csv.reader(below, delimiter=header.separator))
        return any(
            name and row[place : place + 1] == [name]
            for row in rows
            for place, name in names.items()
        )
