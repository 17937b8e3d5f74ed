"""Which of a study's settings a table marks as the best."""

import math
from collections.abc import Callable, Sequence

from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.report.comparisons import Difference

# These say what is to be solved, and not how. An easier problem is not a better setting.
_PROBLEM_OPTIONS = (
    *("dataset", "task", "rounds", "clients", "participation", "partition", "alpha"),
    *("classes_per_client", "shards_per_client", "attack", "attackers", "attack_scale"),
    *("dp_epsilon", "dp_noise", "dp_delta", "timing", "failure_rate"),
)


def rivals_of(study: Study, differences: Sequence[Difference]) -> list[list[Cell]]:
    """Returns the groups of two or more cells that can be compared.

    A group is all that a chain of differences links. In a report without differences, it is all
    that face the same problem.
    """
    if not differences:
        return [cells for cells in group(study.cells, _PROBLEM_OPTIONS) if len(cells) > 1]
    linked = {cell: [cell] for cell in study.cells}
    for each in differences:
        ours, theirs = linked[each.cell], linked[each.baseline]
        if ours is not theirs:
            theirs += ours
            linked |= dict.fromkeys(ours, theirs)
    return [cells for cell, cells in linked.items() if len(cells) > 1 and cell is cells[0]]


def best_cells(rivals: Sequence[list[Cell]], merit: Callable[[Cell], float | None]) -> set[Cell]:
    """Returns those with the highest merit in each group, where at least two have a merit."""
    best = set()
    for cells in rivals:
        merits = {cell: value for cell in cells if (value := merit(cell)) is not None}
        if len(merits) < 2:
            continue
        # The mean of the seeds that survived flatters a setting.
        sound = {cell: value for cell, value in merits.items() if not cell.has_diverged}
        highest = max(sound.values(), default=math.nan)
        best |= {cell for cell, value in sound.items() if math.isclose(value, highest)}
    return best
