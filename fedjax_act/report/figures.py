"""Which pictures a study's runs allow."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from fedjax_act.nn.models.registry import MODELS
from fedjax_act.plotting import COLOURS, Draw
from fedjax_act.report import panels
from fedjax_act.report.axes import LAYERS, describe
from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.storage.partition_file import read_class_counts

_SPLIT_OPTIONS = (
    "dataset",
    "partition",
    "clients",
    "alpha",
    "classes_per_client",
    "shards_per_client",
)
_NETWORK_OPTIONS = ("dataset", "model", "width", "norm")


class Picture(NamedTuple):
    caption: str
    draw: Draw


class Section(NamedTuple):
    title: str
    note: str
    pictures: list[Picture]


def sections(study: Study) -> list[Section]:
    """Those that have pictures. Nothing is drawn yet."""
    bars = "Final accuracy, with 95% intervals over seeds."
    everything = [
        (
            "Learning curves",
            "The mean over finished seeds, and its 95% band. A dotted line that ends in a cross "
            "is a run that diverged or did not finish.",
            _curves(study, "test_accuracy", study.cells),
        ),
        (
            "Accuracy against bytes",
            "All that the clients have sent by each round, with indices and scales.",
            _against(study, "bytes_up", "compression"),
        ),
        (
            "Accuracy against epsilon",
            "The privacy spent by each round. A simulated one is that of a larger federation.",
            _against(study, "epsilon", "dp_epsilon", "dp_noise"),
        ),
        (
            "Activations",
            "As in the activation paper's Figure 1: their curves, and where there are both "
            "centralized and federated runs, final accuracy with 95% intervals over seeds.",
            _figure_1(study),
        ),
        (
            "Depth and width",
            f"As in the activation paper's Figures 2b and 2c. {bars}",
            _figure_2(study),
        ),
        ("Losses of the normalisations", "As in the PN supplement's Figure 3a.", _figure_3a(study)),
        (
            "NPN's noise",
            "As in the PN supplement's Figure 3b: the last round's losses.",
            _figure_3b(study),
        ),
        (
            "The clients' class shares",
            "One seed's split for each kind of federation.",
            _shares(study),
        ),
    ]
    filled = [Section(title, note, list(pictures)) for title, note, pictures in everything]
    return [section for section in filled if section.pictures]


def _curves(
    study: Study, metric: str, cells: list[Cell], axis: str = "", against: str = ""
) -> Iterator[Picture]:
    axes = [axis] if axis else _line_axes(study)
    for rivals in group(cells, study.without(*axes)):
        for start in range(0, len(rivals), len(COLOURS)):
            lines = {
                describe(cell.setting, [n for n in axes if n in cell.acting or n == axes[0]]): (
                    _pen_number(axes[0], cell, number),
                    cell,
                )
                for number, cell in enumerate(rivals[start : start + len(COLOURS)])
            }
            caption = _caption(rivals[0], study.without(*axes))
            simulated = against == "epsilon" and any(c.config.simulates_privacy for c in rivals)
            draw = partial(panels.draw_curves, metric, lines, against=against)
            yield Picture(caption + " (simulated epsilon)" * simulated, draw)


def _against(study: Study, cost: str, *own_axes: str) -> Iterator[Picture]:
    axis = next((name for name in own_axes if name in study.axes), "")
    cells = [cell for cell in study.cells if cell.spent(cost)]
    return _curves(study, "test_accuracy", cells, axis, cost)


def _figure_1(study: Study) -> Iterator[Picture]:
    if "act" not in study.axes:
        return
    # A user's own is not drawn, because a report imports no code that a run names.
    if names := [n for n in LAYERS["act"] if any(c.setting["act"] == n for c in study.cells)]:
        yield Picture("The activations", partial(panels.draw_activations, names))
    for network in group(study.cells, _NETWORK_OPTIONS):
        kinds = group(network, study.without("act"))
        central = [cells for cells in kinds if cells[0].config.method.centralized]
        federated = [cells for cells in kinds if not cells[0].config.method.centralized]
        for pair in itertools.product(central, federated):
            lines = {
                cells[0].setting["algorithm"]: (n, {cell.setting["act"]: cell for cell in cells})
                for n, cells in enumerate(pair)
            }
            draw = partial(panels.draw_trend, ("Activation", panels.ACCURACY), lines, _final)
            yield Picture(_caption(pair[1][0], study.without("act", "algorithm")), draw)


def _figure_2(study: Study) -> Iterator[Picture]:
    convnets = [cell for cell in study.cells if re.fullmatch(r"convnet\d", cell.setting["model"])]
    yield from _trends(study, convnets, "model", ("Convolutions", panels.ACCURACY), _final)
    sized = [cell for cell in study.cells if cell.setting["width"]]
    yield from _trends(study, sized, "width", ("Width", panels.ACCURACY), _final)


def _figure_3a(study: Study) -> Iterator[Picture]:
    for rivals in study.along("norm"):
        if len(rivals) > 1 and any(cell.setting["norm"] in ("pn", "npn") for cell in rivals):
            for metric in ("train_loss", "test_loss"):
                yield from _curves(study, metric, rivals, "norm")


def _figure_3b(study: Study) -> Iterator[Picture]:
    noisy = [cell for cell in study.cells if cell.setting["norm"] == "npn"]
    for metric in ("train_loss", "test_loss"):
        labels = "The noise's variance", panels.QUANTITIES[metric]
        yield from _trends(study, noisy, "noise_variance", labels, partial(_last, metric))


def _trends(
    study: Study,
    cells: list[Cell],
    axis: str,
    labels: tuple[str, str],
    values: Callable[[Cell], Sequence[float]],
) -> Iterator[Picture]:
    def place(cell: Cell) -> Any:
        value = cell.setting[axis]
        return MODELS[value].arguments["depth"] if axis == "model" else value

    line_axis = next((name for name in LAYERS if name in study.axes), "act")
    for panel in group(cells, others := study.without(axis, line_axis)):
        if axis in study.axes and len(group(panel, [axis])) > 1:
            lines = {
                describe(line[0].setting, [line_axis]): (
                    _pen_number(line_axis, line[0], number),
                    {place(cell): cell for cell in sorted(line, key=place)},
                )
                for number, line in enumerate(group(panel, [line_axis]))
            }
            draw = partial(panels.draw_trend, labels, lines, values)
            yield Picture(_caption(panel[0], others), draw)


def _shares(study: Study) -> Iterator[Picture]:
    for cells in group((c for c in study.cells if c.setting["clients"] > 1), _SPLIT_OPTIONS):
        runs = [run for cell in cells for run in cell.runs.values()]
        for run in sorted(runs, key=lambda run: (not run.class_names, run.config.seed)):
            if (counts := read_class_counts(run.folder)) is not None:
                caption = describe(cells[0].setting, ("dataset", "clients"))
                draw = partial(panels.draw_shares, counts, run.class_names)
                yield Picture(
                    f"{caption}, {run.config.describe_split()}, seed {run.config.seed}", draw
                )
                break


def _line_axes(study: Study) -> list[str]:
    """What tells one picture's lines apart. Methods go together, each with its own settings."""
    if layer := next((name for name in LAYERS if name in study.axes), None):
        return [layer]
    if "algorithm" in study.axes:
        own = [name for name in study.axes if not all(name in cell.acting for cell in study.cells)]
        return ["algorithm", *own]
    return (study.axes or ["act"])[-1:]


def _pen_number(axis: str, cell: Cell, otherwise: int) -> int:
    """An activation or normalisation looks the same in every picture."""
    known, value = LAYERS.get(axis, []), cell.setting[axis]
    return known.index(value) if value in known else otherwise


def _caption(cell: Cell, names: Sequence[str]) -> str:
    return describe(cell.setting, names or ("dataset", "model", "algorithm"))


def _final(cell: Cell) -> list[float]:
    return list(cell.accuracies["final"].values())


def _last(metric: str, cell: Cell) -> list[float]:
    return [run.curves[metric][-1] for run in cell.finished.values()]
