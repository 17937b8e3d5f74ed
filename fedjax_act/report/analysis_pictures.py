"""The four analyses' pictures, from their numbers. Runs stand side by side on shared scales."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedjax_act.plotting import legend, pen, render

Runs = list[dict[str, Any]]
_MOST_MAPS, _MOST_TICKS, _COLUMNS, _LEVELS = 6, 24, 4, 150


def draw_features(runs: Runs) -> bytes:
    def draw(figure: Any) -> None:
        name = runs[0]["class"]
        samples = "test samples" if name is None else f"test images of class {name}"
        figure.suptitle(f"First-layer outputs over {samples}")
        for number, (axes, run) in enumerate(_panels(figure, runs)):
            colour = pen(number)["color"]
            axes.stairs(100 * _array(run["shares"]), _array(run["edges"]), fill=True, color=colour)
            axes.set(xlabel="Output after the activation", ylabel="Share of values (%)")
            axes.set(yscale="log", ylim=(1e-3, 100), title=_title(run))
            axes.grid(alpha=0.3)

    return render(draw, _size(runs))


def draw_landscape(runs: Runs) -> bytes:
    def draw(figure: Any) -> None:
        from matplotlib.colors import LogNorm

        figure.suptitle("Test loss over two random, filter-normalised directions")
        losses = np.concatenate([_array(run["loss"]).ravel() for run in runs])
        usable = losses[losses > 0] if (losses > 0).any() else np.ones(1)
        levels = np.geomspace(usable.min() / 1.001, usable.max() * 1.001, _LEVELS + 1)
        scale = {"levels": levels, "norm": LogNorm(levels[0], levels[-1]), "cmap": "viridis"}
        filled = None
        for axes, run in _panels(figure, runs):
            grid = run["steps"], run["steps"], np.maximum(_array(run["loss"]), usable.min())
            filled = axes.contourf(*grid, **scale)
            axes.contour(*grid, levels=levels[5::10], colors="white", linewidths=0.4, alpha=0.6)
            axes.plot(0, 0, "+", color="white")
            sizes = f"loss {_number(run['centre'])} at the centre, range {_number(run['range'])}"
            axes.set(xlabel="First direction", ylabel="Second direction", aspect="equal")
            axes.set_title(f"{_title(run)}\n{sizes}")
            axes.locator_params(nbins=4)
        ticks = levels[:: _LEVELS // 5]
        figure.colorbar(
            filled, ax=figure.axes, label="Loss (log scale)", ticks=ticks, format="%.3g"
        ).minorticks_off()

    width, height = _size(runs)
    return render(draw, (width + 1, height + 0.5))


def _draw_pairs(heading: str, unit: str, alike: float, runs: Runs) -> bytes:
    """Draws a map of all pairs of clients for some layers, and below, every layer's mean.

    `alike` is the value for equal models, which is one end of the scale.
    """
    shown = [_spread(_main_layers(run), _MOST_MAPS) for run in runs]
    columns = max(map(len, shown))

    def draw(figure: Any) -> None:
        import matplotlib

        figure.suptitle(heading)
        above, below = figure.subfigures(2, 1, height_ratios=(2.5 * len(runs), 3.6))
        maps = [
            [_array(run["layers"][name]["pairs"]) for name in names]
            for run, names in zip(runs, shown, strict=True)
        ]
        values = np.concatenate([[alike], *(matrix.ravel() for row in maps for matrix in row)])
        limits = {"vmin": np.nanmin(values), "vmax": np.nanmax(values)}
        colours = matplotlib.colormaps["viridis"].with_extremes(bad="#BBBBBB")
        grid, image = above.subplots(len(runs), columns, squeeze=False), None
        for row, run, names, matrices in zip(grid, runs, shown, maps, strict=True):
            for axes, name, matrix in zip(row, names, matrices, strict=False):
                image = axes.imshow(matrix, cmap=colours, **limits)
                places = _spread(list(range(len(matrix))), 10)
                ids = [str(run["clients"][place]) for place in places]
                axes.set_xticks(places, ids, fontsize=7, rotation=90)
                axes.set_yticks(places, ids, fontsize=7)
                axes.set_title(f"{name}\nmean {_number(run['layers'][name]['mean'])}", fontsize=9)
            row[0].set_ylabel(f"{_title(run)}\nClient", fontsize=9)
            for unused in row[len(names) :]:
                unused.set_axis_off()
        grey = "; grey is undefined" if np.isnan(values).any() else ""
        above.colorbar(image, ax=grid, label=unit + grey)
        _draw_means(below, runs, unit)

    return render(draw, (2.1 * max(columns, 3) + 1.6, 2.5 * len(runs) + 4))


draw_cka = partial(
    _draw_pairs, "Similarity of clients' features before aggregation", "Linear CKA", 1
)
draw_distances = partial(
    _draw_pairs, "Distance between clients' weights before aggregation", "L2 distance", 0
)
PICTURES: dict[str, Callable[[Runs], bytes]] = {
    "features": draw_features,
    "cka": draw_cka,
    "weights": draw_distances,
    "landscape": draw_landscape,
}


def _draw_means(figure: Any, runs: Runs, unit: str) -> None:
    axes, layers = figure.subplots(), [_main_layers(run) for run in runs]
    lines = [
        axes.plot(_array([run["layers"][name]["mean"] for name in names]), **pen(number))[0]
        for number, (run, names) in enumerate(zip(runs, layers, strict=True))
    ]
    places = _spread(list(range(max(map(len, layers)))), _MOST_TICKS)
    if all(names == layers[0] for names in layers):
        slant = {"rotation": 40, "ha": "right"} if len(places) > 8 else {}
        axes.set_xticks(places, [layers[0][place] for place in places], fontsize=8, **slant)
    else:
        axes.set_xticks(places, [str(place + 1) for place in places])
    axes.set(xlabel="Layer", ylabel=f"{unit},\nmean over pairs")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(alpha=0.3)
    legend(figure, lines, [_title(run) for run in runs])


def _main_layers(run: dict[str, Any]) -> list[str]:
    return [name for name in run["layers"] if not name.endswith("_norm")]


def _panels(figure: Any, runs: Runs) -> list[tuple[Any, dict[str, Any]]]:
    rows, columns = math.ceil(len(runs) / _COLUMNS), min(len(runs), _COLUMNS)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True, sharey=True).ravel()
    for unused in grid[len(runs) :]:
        unused.remove()
    return list(zip(grid, runs, strict=False))


def _size(runs: Runs) -> tuple[float, float]:
    return max(5.6, 4.2 * min(len(runs), _COLUMNS)), 4 * math.ceil(len(runs) / _COLUMNS)


def _spread(items: list[Any], most: int) -> list[Any]:
    """Returns at most so many of the items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(place)] for place in places]


def _title(run: dict[str, Any]) -> str:
    return f"{run['label']}, round {run['round']}"


def _array(values: Any) -> np.ndarray:
    return np.array(values, float)  # None becomes NaN.


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4g}"
