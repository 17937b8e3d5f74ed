"""Which pictures a study's runs allow."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from fedjax_act.nn.models.registry import MODELS
from fedjax_act.plotting import COLOURS, Draw, missing_letters, render_for_column
from fedjax_act.report import panels
from fedjax_act.report.axes import LAYERS, PLAIN_SCHEDULE, describe, rank, without_plain
from fedjax_act.report.cells import Cell, Study, group
from fedjax_act.report.panels import Line, Quantity
from fedjax_act.report.records import LOSSES
from fedjax_act.report.units import axis_label
from fedjax_act.storage.partition_file import read_class_counts
from fedjax_act.tasks.scores import CLOCK, capitalized

_SPLIT_OPTIONS = (
    "dataset",
    "partition",
    "clients",
    "alpha",
    "classes_per_client",
    "shards_per_client",
)
_NETWORK_OPTIONS = ("dataset", "model", "width", "norm")
_MAIN_OPTIONS = ("dataset", "model", "algorithm")
_LOSSES = [Quantity(key, label) for key, label in LOSSES.items()]


class Picture(NamedTuple):
    caption: str
    stem: str  # what its file is named after. The user's names do not change it.
    draw: Draw


class Section(NamedTuple):
    title: str
    note: str
    pictures: list[Picture]


class DrawnPicture(NamedTuple):
    caption: str
    stem: str
    svg: bytes
    pdf: bytes


class DrawnSection(NamedTuple):
    title: str
    note: str
    pictures: list[DrawnPicture]
    possible: int  # the number of pictures that the runs allow


def draw_sections(
    study: Study, most_pictures: int, warn: Callable[[str], None]
) -> list[DrawnSection]:
    """Draws at most `most_pictures` of each section."""
    drawn, texts = [], []
    for title, note, possible in sections(study):
        pictures = [
            DrawnPicture(caption, stem, *render_for_column(draw))
            for caption, stem, draw in possible[:most_pictures]
        ]
        drawn.append(DrawnSection(title, note, pictures, len(possible)))
        texts += [picture.svg.decode() for picture in pictures]
    unusual = "".join(re.findall(r"[^\x00-\x7f]", "".join(texts)))
    if unusual and (missing := missing_letters(unusual)):
        warn(
            f"The PDFs show boxes for {' '.join(missing[:10])}, which matplotlib's font lacks. "
            "Add a font that has them to font.family in your matplotlibrc."
        )
    return drawn


def sections(study: Study) -> list[Section]:
    """Returns the sections that have pictures. Nothing is drawn yet."""
    name = study.score.label
    score = Quantity(study.score.test_key, axis_label(study.score), study.score.percent)
    everything = [
        Section(
            f"{capitalized(name)} against the clock",
            "The mean over finished seeds at each simulated time, and its 95% band over the seeds "
            "alone. A line ends where its first seed does.",
            list(_curves(study, score, study.cells, cost=CLOCK)),
        ),
        Section(
            "Learning curves",
            "The mean over finished seeds, and its 95% band over the seeds alone. A dotted line "
            "that ends in a cross is a run that diverged or did not finish.",
            list(_curves(study, score, study.cells)),
        ),
        Section(
            f"{capitalized(name)} against bytes",
            "All that the clients have sent by each round, with indices and scales.",
            list(_against_cost(study, score, "bytes_up", ["compression"])),
        ),
        Section(
            f"{capitalized(name)} against epsilon",
            "The privacy spent by each round. A simulated one is that of a larger federation.",
            list(_against_cost(study, score, "epsilon", ["dp_epsilon", "dp_noise"])),
        ),
        Section(
            "Activations",
            "As in the activation paper's Figure 1: their curves, and where there are both "
            f"centralized and federated runs, final {name} with 95% intervals over seeds.",
            list(_activations(study, score)),
        ),
        Section(
            "Depth and width",
            "As in the activation paper's Figures 2b and 2c. "
            f"Final {name}, with 95% intervals over seeds.",
            list(_depth_and_width(study, score)),
        ),
        Section(
            "Losses of the normalisations",
            "As in the PN supplement's Figure 3a.",
            list(_losses_of_norms(study)),
        ),
        Section(
            "NPN's noise",
            "As in the PN supplement's Figure 3b: the last round's losses.",
            list(_losses_by_noise(study)),
        ),
        Section(
            "The clients' class shares",
            "One seed's split for each kind of federation.",
            list(_class_shares(study)),
        ),
    ]
    return [section for section in everything if section.pictures]


def _curves(
    study: Study,
    quantity: Quantity,
    cells: list[Cell],
    axis: str | None = None,
    cost: str | None = None,
) -> Iterator[Picture]:
    line_axes = [axis] if axis else _line_axes(study)
    others = study.without(*line_axes)
    for everyone in group(cells, others):
        everyone.sort(key=lambda cell: rank(cell.setting, line_axes))
        rivals = [cell for cell in everyone if cost is None or cell.spent(cost)]
        is_simulated = cost == "epsilon" and any(cell.config.simulates_privacy for cell in rivals)
        for start in range(0, len(everyone), len(COLOURS)):
            # A setting without this cost keeps its pen, so the others' are those of every picture.
            cells_by_line = [[cell] for cell in everyone[start : start + len(COLOURS)]]
            lines = [
                line for line in _lines(study, line_axes, cells_by_line) if line.cells[0] in rivals
            ]
            together = [line.cells[0] for line in lines]
            if not together:
                continue
            kind = f"{quantity.key} by {cost or 'round'}"
            draw = partial(panels.draw_curves, quantity, lines, cost)
            picture = _picture(study, kind, together, others, draw)
            if is_simulated:
                picture = picture._replace(caption=f"{picture.caption} (simulated epsilon)")
            yield picture


def _against_cost(study: Study, score: Quantity, cost: str, causes: list[str]) -> Iterator[Picture]:
    axis = next((name for name in causes if name in study.axes), None)
    return _curves(study, score, study.cells, axis, cost)


def _activations(study: Study, score: Quantity) -> Iterator[Picture]:
    if "act" not in study.axes:
        return
    # A user's own is not drawn, because a report imports no code that a run names.
    used = {cell.setting["act"] for cell in study.cells}
    if names := {name: study.show("act", name) for name in LAYERS["act"] if name in used}:
        yield Picture("The activations", "activations", partial(panels.draw_activations, names))
    label = _axis_label(study, "act", "Activation")
    for network in group(study.cells, _NETWORK_OPTIONS):
        kinds = group(network, study.without("act"))
        central = [cells for cells in kinds if cells[0].config.method.centralized]
        federated = [cells for cells in kinds if not cells[0].config.method.centralized]
        for pair in itertools.product(central, federated):
            lines = _lines(study, ["algorithm"], pair)
            draw = partial(panels.draw_trend, score, lines, label, partial(_place, study, "act"))
            # Centralized training has no federation, so the caption describes the other line's.
            others = study.without("act", "algorithm") or ["dataset", "model"]
            yield _picture(study, f"{score.key} by act", pair[1], others, draw)


def _depth_and_width(study: Study, score: Quantity) -> Iterator[Picture]:
    convnets = [cell for cell in study.cells if re.fullmatch(r"convnet\d", cell.setting["model"])]
    yield from _trends(study, score, convnets, "model", "Convolutions")
    sized = [cell for cell in study.cells if cell.setting["width"]]
    yield from _trends(study, score, sized, "width", "Width")


def _losses_of_norms(study: Study) -> Iterator[Picture]:
    for rivals in study.along("norm"):
        if len(rivals) > 1 and any(cell.config.uses_pn for cell in rivals):
            for loss in _LOSSES:
                yield from _curves(study, loss, rivals, "norm")


def _losses_by_noise(study: Study) -> Iterator[Picture]:
    noisy = [cell for cell in study.cells if cell.setting["norm"] == "npn"]
    for loss in _LOSSES:
        yield from _trends(study, loss, noisy, "noise_variance", "The noise's variance")


def _trends(
    study: Study, quantity: Quantity, cells: list[Cell], axis: str, label: str
) -> Iterator[Picture]:
    place = partial(_place, study, axis)
    label = _axis_label(study, axis, label)
    line_axis = next((name for name in LAYERS if name in study.axes), "act")
    others = study.without(axis, line_axis)
    for panel in group(cells, others):
        if axis in study.axes and len(group(panel, [axis])) > 1:
            points = [sorted(line, key=place) for line in group(panel, [line_axis])]
            lines = _lines(study, [line_axis], points)
            draw = partial(panels.draw_trend, quantity, lines, label, place)
            yield _picture(study, f"{quantity.key} by {axis}", panel, others, draw)


def _class_shares(study: Study) -> Iterator[Picture]:
    federations = [cell for cell in study.cells if cell.setting["clients"] > 1]
    for cells in group(federations, _SPLIT_OPTIONS):
        runs = [run for cell in cells for run in cell.runs.values()]
        for run in sorted(runs, key=lambda run: (not run.class_names, run.config.seed)):
            counts = read_class_counts(run.folder)
            if counts is not None and counts.shape[1] > 1:  # Next tokens have a single one.
                split = [name for name in _SPLIT_OPTIONS if name in cells[0].acting]
                caption = f"{study.describe(cells[0], split)}, seed {run.config.seed}"
                varying = describe(cells[0].setting, [name for name in split if name in study.axes])
                if run.config.task == "regression":
                    caption += ". A class is a range of the target, from the lowest"
                draw = partial(panels.draw_shares, counts, run.class_names)
                yield Picture(caption, f"class shares {varying}", draw)
                break


def _line_axes(study: Study) -> list[str]:
    """Returns what tells one picture's lines apart: a method, and the settings of its own.

    Of the activation and the normalisation, it is the one that needs the fewest pictures.
    """

    def with_own(axis: str) -> list[str]:
        def is_own(name: str) -> bool:
            acts = [{name in cell.acting for cell in cells} for cells in group(study.cells, [axis])]
            return {False} in acts

        return [axis, *filter(is_own, study.without(axis))]

    if layers := [with_own(name) for name in LAYERS if name in study.axes]:
        return min(layers, key=lambda axes: len(group(study.cells, study.without(*axes))))
    if methods := [name for name in ("algorithm", *PLAIN_SCHEDULE) if name in study.axes]:
        return list(dict.fromkeys(name for method in methods for name in with_own(method)))
    return (study.axes or ["act"])[-1:]


def _lines(study: Study, axes: Sequence[str], cells_by_line: Sequence[list[Cell]]) -> list[Line]:
    """An activation or normalisation has its own pen, unless it has several of the lines."""
    (axis, *own), lines = axes, []
    usual = LAYERS.get(axis, [])
    values = [cells[0].setting[axis] for cells in cells_by_line]
    has_own_pens = len(set(values) & set(usual)) == len(values)
    for number, cells in enumerate(cells_by_line):
        acting = [name for name in own if name in cells[0].acting]
        label = study.describe(cells[0], [axis, *without_plain(cells[0].setting, acting)])
        lines.append(Line(label, usual.index(values[number]) if has_own_pens else number, cells))
    return lines


def _axis_label(study: Study, axis: str, usual: str) -> str:
    return usual if study.show(axis) == axis else study.show(axis)


def _place(study: Study, axis: str, cell: Cell) -> Any:
    value = cell.setting[axis]
    if axis == "act":
        return study.show(axis, value)
    return MODELS[value].arguments["depth"] if axis == "model" else value


def _picture(
    study: Study, kind: str, cells: list[Cell], names: Sequence[str], draw: Draw
) -> Picture:
    """Returns a picture of the cells, captioned by those of the named options that all share."""

    def shared(options: Sequence[str]) -> list[str]:
        acting = [name for name in options if any(name in cell.acting for cell in cells)]
        return [name for name in acting if len(group(cells, [name])) == 1]

    first, apart = cells[0], shared(names)
    caption = study.describe(first, apart) or study.describe(first, shared(_MAIN_OPTIONS))
    return Picture(caption, f"{kind} {describe(first.setting, apart)}", draw)
