"""Each client by name, with its counts and scores: in tables for people, and in a CSV file."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.report.cells import Cell, Study
from fedjax_act.report.formats import Bold, Table
from fedjax_act.report.intervals import interval
from fedjax_act.report.last_tests import EachClient
from fedjax_act.report.units import with_unit

_MOST_CLIENTS, _MOST_SETTINGS = 30, 5  # in one table
_HEADINGS = {
    "train_samples": "Training samples",
    "test_samples": "Test samples",
    "test_positives": "Positive test samples",
    "unseen": "Seeds unseen",
}


class _Federation(NamedTuple):
    """The clients that some settings share. Their counts are means over the seeds."""

    labels: tuple[str, ...]
    counts: tuple[tuple[str, tuple[int, ...]], ...]


def client_tables(study: Study) -> list[Table]:
    """Returns tables with a row for each client and a column for each setting."""
    federations: dict[_Federation, list[Cell]] = defaultdict(list)
    for cell in study.cells:
        if federation := _federation_of(cell):
            federations[federation].append(cell)
    return [
        _table(study, federation, cells, cells[first : first + _MOST_SETTINGS])
        for federation, cells in federations.items()
        for first in range(0, len(cells), _MOST_SETTINGS)
    ]


def undefined_scores(study: Study) -> list[str]:
    """Returns a caution if the score is undefined for some client in some run."""
    runs, lacking = 0, Counter[str]()
    for cell in study.cells:
        for clients in _clients_by_seed(cell):
            runs += 1
            undefined = np.isnan(clients.scores.get(study.score.name, np.zeros(0)))
            lacking.update(clients.labels[number] for number in np.flatnonzero(undefined))
    if not lacking:
        return []
    listed = [f"{name} in {count:,} of {runs:,} runs" for name, count in lacking.most_common(3)]
    if len(lacking) > len(listed):
        listed.append(f"{len(lacking) - len(listed):,} more")
    return [
        f"A client's {study.score.of_server.label} is undefined without test samples that allow "
        "it, and is then left out of the clients' mean. That happened to client "
        f"{', '.join(listed)}."
    ]


def client_rows(study: Study) -> Iterator[dict[str, Any]]:
    """Yields a row, by column, for each client of each finished run."""
    for cell in study.cells:
        place = {axis: cell.setting[axis] for axis in study.axes}
        for seed, run in sorted(cell.finished.items()):
            if run.clients is None:
                continue
            columns = {name: each.tolist() for name, each in run.clients.counts.items()}
            for name, values in run.clients.scores.items():
                columns[name] = np.where(np.isnan(values), np.array(None), values).tolist()
            for label, *figures in zip(run.clients.labels, *columns.values(), strict=True):
                own = dict(zip(columns, figures, strict=True))
                yield place | {"seed": seed, "client": label} | own


def _clients_by_seed(cell: Cell) -> list[EachClient]:
    return [run.clients for run in cell.finished.values() if run.clients is not None]


def _federation_of(cell: Cell) -> _Federation | None:
    """Returns None for clients that each seed draws afresh, since no mean over seeds is theirs."""
    seeds = _clients_by_seed(cell)
    if not seeds or any(each.labels != seeds[0].labels for each in seeds):
        return None
    if seeds[0].names is None and (len(seeds) > 1 or len(seeds[0].labels) > _MOST_CLIENTS):
        return None

    def over_seeds(name: str) -> tuple[int, ...]:
        combine = np.sum if name == "unseen" else np.mean
        return tuple(combine([each.counts[name] for each in seeds], 0).round().astype(int))

    return _Federation(seeds[0].labels, tuple((name, over_seeds(name)) for name in seeds[0].counts))


def _table(study: Study, federation: _Federation, rivals: list[Cell], cells: list[Cell]) -> Table:
    score = study.score.of_server
    values = {  # as [seed, client]
        cell: np.array([each.scores[score.name] for each in _clients_by_seed(cell)])
        for cell in rivals
    }

    def defined(cell: Cell, client: int) -> np.ndarray:
        return values[cell][~np.isnan(values[cell][:, client]), client]

    def merit(cell: Cell, client: int) -> float:
        own = defined(cell, client)
        return score.merit(own.mean()) if len(own) and not cell.has_diverged else -np.inf

    def entry(cell: Cell, client: int) -> str:
        own, seeds = defined(cell, client), len(values[cell])
        if not len(own):
            return "undefined"
        text = interval([own.mean()]).text(score)
        if len(own) < seeds:
            text += f" ({len(own)} of {seeds})"
        merits = [merit(each, client) for each in rivals]
        is_best = min(merits) < max(merits) and np.isclose(merit(cell, client), max(merits))
        return Bold(text) if is_best else text

    counts = dict(federation.counts)
    note = (
        f"Each client's final {with_unit(score)}, as a mean over the seeds. Brackets give the "
        "number of seeds with which it is defined, if not with all."
    )
    clients = list(range(len(federation.labels)))
    if len(clients) > _MOST_CLIENTS:
        clients = sorted(clients, key=lambda n: -counts["train_samples"][n])[:_MOST_CLIENTS]
        note += f" These are the largest of {len(federation.labels):,}. The CSV file has them all."
    header = ["Client", *(_HEADINGS[name] for name in counts)]
    header += [study.describe(cell, study.axes) or score.label for cell in cells]
    rows = [
        [
            federation.labels[client],
            *(f"{each[client]:,}" for each in counts.values()),
            *(entry(cell, client) for cell in cells),
        ]
        for client in clients
    ]
    return Table("Each client", note, header, rows)
