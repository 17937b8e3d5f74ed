"""The kinds of picture on a report's page."""

import math
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_act.nn.activations import ACTIVATIONS
from fedjax_act.plotting import legend, pen
from fedjax_act.report.cells import Cell
from fedjax_act.report.formats import printable
from fedjax_act.report.intervals import interval, margins
from fedjax_act.report.records import Record
from fedjax_act.tasks.scores import CLOCK

_COSTS = {
    "bytes_up": "Megabytes sent to the server",
    "epsilon": "Epsilon spent",
    CLOCK: "Simulated seconds",
}
_MOST_MARKERS, _MOST_NAMED_CLASSES = 6, 20


class Quantity(NamedTuple):
    """A quantity is what a picture has on its vertical axis."""

    key: str  # in `Record.curves`
    label: str
    percent: bool = False

    def curve(self, run: Record) -> np.ndarray:
        return 100 * run.curves[self.key] if self.percent else run.curves[self.key]


class Line(NamedTuple):
    label: str
    pen_number: int
    cells: list[Cell]  # one for a curve, and one for each point of a trend


def draw_curves(quantity: Quantity, lines: Sequence[Line], cost: str | None, figure: Any) -> None:
    """Draws each line's cell by round, or against one of `_COSTS`."""

    def measured(runs: Collection[Record]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the places at which all runs were measured, and the values as [run, place]."""
        curves = np.array([quantity.curve(run) for run in runs], ndmin=2)
        rounds = np.flatnonzero(~np.isnan(curves).any(0))
        if cost == CLOCK and len(rounds):
            times = np.array([run.spent(cost)[rounds] for run in runs])
            return _at_common_times(times, curves[:, rounds])
        if cost and len(rounds):
            return np.mean([run.spent(cost)[rounds] for run in runs], axis=0), curves[:, rounds]
        return rounds + 1, curves[:, rounds]

    axes, drawn = figure.subplots(), []
    shade = min(0.15, 0.4 / len(lines))  # Many bands on top of each other would hide the lines.
    for number, (_, pen_number, [cell]) in enumerate(lines):
        style = pen(pen_number)
        places, curves = measured(cell.finished.values())
        mean = curves.mean(0)
        # The markers take turns, so that a line that lies under another can still be seen.
        step = max(1, math.ceil(len(places) / _MOST_MARKERS))
        drawn += axes.plot(places, mean, markevery=(number % step, step), **style)
        if len(curves) > 1 and len(places) == 1:  # A band would have no width.
            axes.errorbar(places, mean, margins(curves), color=style["color"], capsize=2)
        elif len(curves) > 1:
            band = mean - margins(curves), mean + margins(curves)
            axes.fill_between(places, *band, color=style["color"], alpha=shade, linewidth=0)
        for run in cell.runs.values():
            if run.status != "finished":
                places, [curve] = measured([run])
                axes.plot(places, curve, ":", color=style["color"], linewidth=1)
                axes.plot(places[-1:], curve[-1:], "x", color=style["color"])
    axes.xaxis.get_major_locator().set_params(integer=not cost)
    if cost == "bytes_up":
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        if high < 300 * low:  # Powers of ten alone would be too few to read from.
            axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.tick_params("x", which="minor", labelbottom=False)
    else:
        axes.set_xlim(left=0)
    _finish(axes, _COSTS[cost] if cost else "Round", quantity, drawn, lines)


def draw_trend(
    quantity: Quantity,
    lines: Sequence[Line],
    label: str,
    place_of: Callable[[Cell], Any],
    figure: Any,
) -> None:
    """Draws each cell's last value with its interval, at a place that is a number or a name."""
    axes, drawn = figure.subplots(), []
    places = list(dict.fromkeys(place_of(cell) for line in lines for cell in line.cells))
    named = isinstance(places[0], str)
    for _, pen_number, cells in lines:
        xs = [places.index(place_of(cell)) if named else place_of(cell) for cell in cells]
        last = [
            interval([quantity.curve(run)[-1] for run in cell.finished.values()]) for cell in cells
        ]
        means, halves = np.array([(each.mean, each.margin) for each in last], float).T
        drawn.append(axes.errorbar(xs, means, halves, capsize=2, **pen(pen_number)))
    if named:
        axes.set_xticks(range(len(places)), list(map(printable, places)), rotation=35, ha="right")
    else:
        axes.set_xticks(places, [f"{place:g}" for place in places])
    _finish(axes, label, quantity, drawn, lines)


def draw_activations(names: Mapping[str, str], figure: Any) -> None:
    """Draws the activations that are the keys of `names`, under the labels that are its values."""
    axes, drawn = figure.subplots(), []
    x = np.linspace(-3, 3, 121, dtype=np.float32)
    ys = jax.jit(lambda x: [ACTIVATIONS[name](x) for name in names])(x)
    for name, y in zip(names, ys, strict=True):
        number = list(ACTIVATIONS).index(name)
        drawn += axes.plot(x, y, markevery=(2 * number, 20), **pen(number))
    axes.set(xlabel="Input", ylabel="Output")
    axes.grid(alpha=0.3)
    _legend(figure, drawn, list(names.values()))


def draw_shares(counts: np.ndarray, class_names: Sequence[str], figure: Any) -> None:
    """Draws each class's share of each client's samples, from `counts` as [client, class]."""
    axes, classes = figure.subplots(), counts.shape[1]
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    shares = shares[np.lexsort((-shares.max(1), shares.argmax(1)))]
    image = axes.imshow(
        shares.T, aspect="auto", cmap="Blues", vmin=0, vmax=100, interpolation="none"
    )
    axes.yaxis.get_major_locator().set_params(integer=True)
    if len(class_names) == classes <= _MOST_NAMED_CLASSES:
        names = [name[:17] + "..." if len(name) > 20 else name for name in class_names]
        axes.set_yticks(range(classes), list(map(printable, names)))
    axes.set(xlabel=f"{len(shares):,} clients, by their largest class", ylabel="Class", xticks=[])
    figure.colorbar(image, label="Share of the client's samples (%)")


def _at_common_times(times: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns times that all runs span, and each run's values there, between its own tests."""
    first, last = times[:, 0].max(), times[:, -1].min()
    if len(times) == 1 or first >= last:
        return times.mean(0), curves
    common = np.linspace(first, last, times.shape[1])
    return common, np.array([np.interp(common, *run) for run in zip(times, curves, strict=True)])


def _finish(
    axes: Any, x_label: str, quantity: Quantity, drawn: Sequence[Any], lines: Sequence[Line]
) -> None:
    # A band over few seeds can reach values that the quantity cannot have.
    low, high = axes.get_ylim()
    runs = [run for line in lines for cell in line.cells for run in cell.runs.values()]
    if not any((quantity.curve(run) < 0).any() for run in runs):
        low = max(low, 0)
    if quantity.percent:
        high = min(high, 100)
    y_label = textwrap.fill(printable(quantity.label), 34)
    axes.set(xlabel=printable(x_label), ylabel=y_label, ylim=(low, high))
    axes.grid(alpha=0.3)
    _legend(axes.figure, drawn, [line.label for line in lines])


def _legend(figure: Any, drawn: Sequence[Any], labels: Sequence[str]) -> None:
    labels = [textwrap.fill(printable(label), 40) for label in labels]
    legend(figure, drawn, labels, columns=max(1, min(3, 33 // max(map(len, labels)))))
