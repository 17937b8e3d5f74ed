"""Drawing panels of curves over the rounds, quickly enough for a sweep of small runs.

Axes and text take nine tenths of the time to draw. So their limits are rounded, and runs that have
the same axes share one empty frame, onto which only their own lines are drawn.
"""

import io
import math
import textwrap
import threading
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fedjax_act.plotting import COLOURS, DOTS_PER_INCH, styled

_KEPT_FRAMES = 16
_drawing = threading.Lock()  # Runs in several threads would draw on one frame.


class Curve(NamedTuple):
    rounds: Sequence[int]
    values: Sequence[float]
    label: str | None = None  # for the legend
    colour: str = COLOURS[0]
    dashes: str = "-"


class Panel(NamedTuple):
    label: str
    curves: Sequence[Curve]
    includes: tuple[float, ...] = ()  # values that its axis shows, whatever the curves are


class _Axes(NamedTuple):
    """What a frame shows of a panel. Its curves have no points."""

    label: str
    limits: tuple[float, float]
    curves: tuple[Curve, ...]


class _Frame(NamedTuple):
    canvas: Any
    background: Any  # the pixels without any curve
    lines: list[Any]


def draw_panels(title: str, panels: Sequence[Panel], rounds: int) -> bytes:
    """Returns a PNG with two panels in a row."""
    from PIL import Image  # Slow to import.

    with _drawing, styled():
        frame = _frame(title, tuple(map(_axes_of, panels)), rounds)
        frame.canvas.restore_region(frame.background)
        curves = [curve for panel in panels for curve in panel.curves]
        for line, curve in zip(frame.lines, curves, strict=True):
            line.set_data(curve.rounds, curve.values)
            line.axes.draw_artist(line)
        pixels = Image.fromarray(np.asarray(frame.canvas.buffer_rgba())).convert("RGB")
    # Most pixels repeat their neighbour, and looking for other repeats takes twice as long.
    pixels.save(picture := io.BytesIO(), "png", compress_type=zlib.Z_RLE)
    return picture.getvalue()


def _axes_of(panel: Panel) -> _Axes:
    from matplotlib.ticker import MaxNLocator

    values = [*panel.includes, *(value for curve in panel.curves for value in curve.values)]
    locator = MaxNLocator(5, steps=[1, 2, 5, 10])
    ticks = locator.tick_values(
        *locator.nonsingular(min(values, default=0), max(values, default=1))
    )
    empty = tuple(curve._replace(rounds=(), values=()) for curve in panel.curves)
    return _Axes(panel.label, (float(ticks[0]), float(ticks[-1])), empty)


@lru_cache(_KEPT_FRAMES)
def _frame(title: str, panels: tuple[_Axes, ...], rounds: int) -> _Frame:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows, heading = math.ceil(len(panels) / 2), textwrap.wrap(title, 100)
    inches = 1 + 3 * rows
    figure = Figure(figsize=(10, inches), dpi=DOTS_PER_INCH)
    figure.suptitle("\n".join(heading), y=1 - 0.08 / inches)
    # Fixed margins, since finding the tightest would draw everything twice.
    top, bottom = 1 - (0.45 + 0.2 * len(heading)) / inches, 0.55 / inches
    figure.subplots_adjust(left=0.085, right=0.985, top=top, bottom=bottom, wspace=0.22, hspace=0.3)
    lines = []
    for number, panel in enumerate(panels):
        axes = figure.add_subplot(rows, 2, 1 + number)
        axes.set(xlabel="Round", xlim=(0, rounds + 1), ylabel=panel.label, ylim=panel.limits)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.ticklabel_format(axis="y", scilimits=(-3, 5))
        axes.grid(alpha=0.3)
        for curve in panel.curves:
            style = {"color": curve.colour, "label": curve.label, "clip_on": False}
            lines += axes.plot([], [], f".{curve.dashes}", **style)
        if any(curve.label for curve in panel.curves):
            axes.legend(
                loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0
            )
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return _Frame(canvas, canvas.copy_from_bbox(figure.bbox), lines)
