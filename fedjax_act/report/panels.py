"""The kinds of picture on a report's page."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.plotting import legend, pen
from fedjax_act.report.cells import Cell
from fedjax_act.report.formats import printable
from fedjax_act.report.intervals import interval, margins
from fedjax_act.report.records import Record

ACCURACY = "Test accuracy (%)"
QUANTITIES = {"test_accuracy": ACCURACY, "test_loss": "Test loss", "train_loss": "Training loss"}
COSTS = {"bytes_up": "Megabytes sent to the server", "epsilon": "Epsilon spent"}
_MOST_MARKERS, _MOST_NAMED_CLASSES = 12, 20


def draw_curves(
    metric: str, lines: dict[str, tuple[int, Cell]], figure: Any, against: str = ""
) -> None:
    """`lines` gives each label its pen's number and its cell. `against` is one of `COSTS`."""

    def places(runs: Iterable[Record], measured: np.ndarray) -> np.ndarray:
        if not (against and len(measured)):
            return measured + 1
        return np.mean([run.spent(against)[measured] for run in runs], axis=0)

    axes, drawn = figure.subplots(), []
    scale = 100 if metric == "test_accuracy" else 1
    for number, cell in lines.values():
        curves = scale * np.array([run.curves[metric] for run in cell.finished.values()], ndmin=2)
        measured = np.flatnonzero(~np.isnan(curves).any(0))
        rounds, curves, style = (
            places(cell.finished.values(), measured),
            curves[:, measured],
            pen(number),
        )
        every = max(1, len(rounds) // _MOST_MARKERS)
        drawn += axes.plot(rounds, mean := curves.mean(0), markevery=every, **style)
        if len(curves) > 1:
            band = mean - margins(curves), mean + margins(curves)
            axes.fill_between(rounds, *band, color=style["color"], alpha=0.15, linewidth=0)
        for run in (run for run in cell.runs.values() if run.status != "finished"):
            curve = scale * run.curves[metric]
            measured = np.flatnonzero(~np.isnan(curve))
            axes.plot(
                xs := places([run], measured),
                curve[measured],
                ":",
                color=style["color"],
                linewidth=1,
            )
            axes.plot(xs[-1:], curve[measured[-1:]], "x", color=style["color"])
    axes.xaxis.get_major_locator().set_params(integer=not against)
    if against == "bytes_up":
        axes.set_xscale("log")
    _finish(axes, COSTS.get(against, "Round"), QUANTITIES[metric], drawn, list(lines))


def draw_trend(
    labels: tuple[str, str],
    lines: dict[str, tuple[int, dict[Any, Cell]]],
    values: Callable[[Cell], Sequence[float]],
    figure: Any,
) -> None:
    """A mean and its interval at each place of each line. Places are numbers or names."""
    axes, drawn = figure.subplots(), []
    places = list(dict.fromkeys(place for _, cells in lines.values() for place in cells))
    named = isinstance(places[0], str)
    for number, cells in lines.values():
        xs = [places.index(place) if named else place for place in cells]
        means, halves = np.array([interval(values(c))[:2] for c in cells.values()], float).T
        drawn.append(axes.errorbar(xs, means, halves, capsize=2, **pen(number)))
    slant = {"rotation": 35, "ha": "right"} if named else {}
    ticks = range(len(places)) if named else places
    axes.set_xticks(ticks, [place if named else f"{place:g}" for place in places], **slant)
    _finish(axes, *labels, drawn, list(lines))


def draw_activations(names: Sequence[str], figure: Any) -> None:
    axes, x = figure.subplots(), np.linspace(-3, 3, 121, dtype=np.float32)
    ys = jax.jit(lambda x: [ACTIVATIONS[name](x) for name in names])(x)
    drawn = [
        axes.plot(x, y, markevery=(2 * number, 20), **pen(number))[0]
        for name, y in zip(names, ys, strict=True)
        for number in [list(ACTIVATIONS).index(name)]
    ]
    axes.set(xlabel="Input", ylabel="Output")
    axes.grid(alpha=0.3)
    legend(figure, drawn, names, columns=3)


def draw_shares(counts: np.ndarray, class_names: Sequence[str], figure: Any) -> None:
    axes, classes = figure.subplots(), counts.shape[1]
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shares = shares[np.lexsort((-shares.max(1), shares.argmax(1)))]
    image = axes.imshow(shares.T, aspect="auto", cmap="Blues", vmin=0, vmax=100)
    if len(class_names) == classes <= _MOST_NAMED_CLASSES:
        names = [name[:17] + "..." if len(name) > 20 else name for name in class_names]
        axes.set_yticks(range(classes), list(map(printable, names)))
    axes.set(xlabel=f"{len(shares):,} clients, by their largest class", ylabel="Class", xticks=[])
    figure.colorbar(image, label="Share of the client's images (%)")


def _finish(axes: Any, x: str, y: str, drawn: Sequence[Any], labels: Sequence[str]) -> None:
    low, high = axes.get_ylim()
    axes.set(xlabel=x, ylabel=y, ylim=(max(low, 0), min(high, 100) if y == ACCURACY else high))
    axes.grid(alpha=0.3)
    wrapped = [textwrap.fill(printable(label), 40) for label in labels]
    legend(axes.figure, drawn, wrapped, columns=max(1, min(3, 36 // max(map(len, wrapped)))))
