"""A table of the clients' speeds, and of the times at which they are available."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedjax_act.data.sources.labels import composed
from fedjax_act.data.sources.tabular.cells import (
    check_points_are_decimal,
    read_names,
    read_numbers,
    whole_or_text,
)
from fedjax_act.data.sources.tabular.files import JoinedTable
from fedjax_act.errors import InputError, check_choice

CLIENT, PERIOD = "client", "period"
SPEEDS = ("samples_per_second", "download_mbps", "upload_mbps")
WINDOW = ("available_from", "available_until")
_COLUMNS = (CLIENT, *SPEEDS, *WINDOW, PERIOD)


@dataclass(frozen=True)
class TimingTable:
    """The table's clients, in the order of their first rows.

    Attributes:
        names: Those in the column "client", or None if there is none.
        speeds: Each one's `SPEEDS`, [clients, 3]. A bandwidth that is not given is infinite.
        windows: Each one's pairs of `WINDOW`. One that is always available has none.
        periods: Each one's period, or NaN if it is not given.
    """

    names: list[str] | None
    speeds: np.ndarray
    windows: list[list[tuple[float, float]]]
    periods: np.ndarray

    @property
    def checksum(self) -> str:
        content = self.names, self.speeds.tolist(), self.windows, self.periods.tolist()
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def places_of(self, clients: Sequence[str]) -> list[int]:
        """Returns the place in the table of each of a run's clients, given their names."""
        if self.names is None:
            if len(self.speeds) != len(clients):
                raise InputError(
                    f"it has {len(self.speeds):,} rows, and the run has {len(clients):,} clients. "
                    "Give each client one row."
                )
            return list(range(len(clients)))
        places = {name: place for place, name in enumerate(self.names)}
        wanted = [_client_name(name) for name in clients]
        theirs = f"The run's {len(wanted):,} clients go from {wanted[0]!r} to {wanted[-1]!r}."
        if missing := [name for name in wanted if name not in places]:
            raise InputError(f"it has no row for client {missing[0]!r}. {theirs}")
        if unknown := places.keys() - set(wanted):
            raise InputError(f"it has a row for {min(unknown)!r}, which is no client. {theirs}")
        return [places[name] for name in wanted]


def read_timing_table(path: Path) -> TimingTable:
    table = JoinedTable(path, [path], lambda name: _plain(name) in _COLUMNS, header=True)
    columns = _find_columns(table)
    numeric = [name for name in columns if name != CLIENT]
    given = [columns[name] for name in numeric]
    check_points_are_decimal(table, given)
    numbers = read_numbers(table, given, allow_gaps=True, fix="without a unit").astype(float)
    values = dict(zip(numeric, numbers.T, strict=True))
    for name in values.keys() & SPEEDS:
        _check_rows(table, values[name] > 0, f"needs a number above 0 as its {name}")
    count = len(numbers)
    speeds = np.stack([values.get(name, np.full(count, np.inf)) for name in SPEEDS], axis=1)
    opens, closes, periods = (values.get(n, np.full(count, np.nan)) for n in (*WINDOW, PERIOD))
    _check_rows(table, np.isnan(opens) == np.isnan(closes), f"needs both {' and '.join(WINDOW)}")

    owners = np.arange(count)
    if CLIENT in columns:
        owners = read_names(table, columns[CLIENT], owners)
    rows_of: dict[str, list[int]] = defaultdict(list)
    for row, owner in enumerate(owners.tolist()):
        rows_of[_client_name(owner)].append(row)
    first_rows = np.empty(count, int)
    for rows in rows_of.values():
        first_rows[rows] = rows[0]
    has_window = ~np.isnan(opens)
    constants = np.column_stack([speeds, np.nan_to_num(periods, nan=-1)])
    is_further_window = has_window & has_window[first_rows]
    is_further_window &= (constants == constants[first_rows]).all(1)
    _check_rows(
        table,
        (first_rows == np.arange(count)) | is_further_window,
        "repeats a client. Its rows may differ only in the times at which it is available",
    )
    firsts = np.unique(first_rows)
    return TimingTable(
        names=list(rows_of) if CLIENT in columns else None,
        speeds=speeds[firsts],
        windows=[
            [(float(opens[row]), float(closes[row])) for row in rows if has_window[row]]
            for rows in rows_of.values()
        ],
        periods=periods[firsts],
    )


def _find_columns(table: JoinedTable) -> dict[str, str]:
    """Returns the file's name for each column.

    An unknown one with numbers in it is refused, since it may be a speed under another name.
    """
    columns = {}
    for name in table.columns.column_names:
        is_index = name.startswith("Unnamed: ")  # as pandas writes one
        has_numbers = re.search(r"\d", str(table.columns[name].unique().to_pylist()))
        if _plain(name) in _COLUMNS or (has_numbers and not is_index):
            usual = check_choice("a column", _plain(name), _COLUMNS)
            if columns.setdefault(usual, name) != name:
                raise InputError(f"it has two columns for {usual}. Keep one.")
    if SPEEDS[0] not in columns:
        raise InputError(f"it needs the column {SPEEDS[0]}.")
    return columns


def _client_name(name: str | int) -> str:
    return composed(str(whole_or_text(name)))


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return CLIENT if plain == "client_id" else plain


def _check_rows(table: JoinedTable, is_sound: np.ndarray, problem: str) -> None:
    if not is_sound.all():
        raise InputError(f"{table.where(int(is_sound.argmin()))} {problem}.")
