"""What all pictures share: colours that colour-blind readers can tell apart, and plain text."""

import io
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

# Okabe and Ito's. Markers and dashes repeat what the colours say.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")
DOTS_PER_INCH = 120
_MARKERS = "osD^vPX*<"
_DASHES = ("-", "--", "-.")
_SETTINGS = {
    "text.parse_math": False,  # A dollar in a name stays a dollar.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "fedjax-act",
    "axes.titlesize": "medium",
    "legend.fontsize": "small",
}
_COLUMN_INCHES = (3.25, 2.3)  # as wide as a column of a paper that has two; without the legend
_COLUMN_SETTINGS = {"font.size": 8, "legend.fontsize": 7, "lines.linewidth": 1.1}
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}

Draw = Callable[[Any], None]  # fills a matplotlib Figure


def pen(number: int) -> dict[str, Any]:
    """Returns the keywords of `plot` that tell this line from the others."""
    line = {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}
    return line | {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 4}


def legend(figure: Any, lines: Sequence[Any], labels: Sequence[str], columns: int = 2) -> None:
    # Labels are set afterwards, because matplotlib hides those that start with an underscore.
    box = figure.legend(
        lines, ["?"] * len(lines), loc="outside lower center", ncols=columns, frameon=False
    )
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)


def render(draw: Draw, size: tuple[float, float], format: str = "png") -> bytes:
    with _drawn(draw, size, {}) as figure:
        return _saved(figure, format)


def render_for_column(draw: Draw) -> tuple[bytes, bytes]:
    """Returns one drawing as SVG and as PDF, in the size of a paper's column."""
    with _drawn(draw, _COLUMN_INCHES, _COLUMN_SETTINGS) as figure:
        # A long legend makes the picture taller, and leaves the axes their room.
        legends = sum(box.get_window_extent().height for box in figure.legends) / figure.dpi
        figure.set_figheight(figure.get_figheight() + legends)
        # The layout takes most of the time, so both files share one.
        figure.get_layout_engine().execute(figure)
        figure.set_layout_engine(None)
        return _saved(figure, "svg"), _saved(figure, "pdf")


def missing_letters(text: str) -> list[str]:
    """Returns the characters that none of matplotlib's chosen fonts has, and so no PDF can show."""
    import matplotlib
    from matplotlib.font_manager import FontProperties, findfont, get_font

    families = matplotlib.rcParams["font.family"]
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in families]
    letters = sorted(set(text))
    return [each for each in letters if not any(font.get_char_index(ord(each)) for font in fonts)]


@contextmanager
def styled(**settings: Any) -> Generator[None]:
    """Sets what all pictures share, and any further `settings` of matplotlib."""
    import matplotlib  # Slow to import, and not needed before the first picture.

    with matplotlib.rc_context(_SETTINGS | settings), warnings.catch_warnings():  # type: ignore
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has more fonts.
        yield


@contextmanager
def _drawn(draw: Draw, size: tuple[float, float], settings: dict[str, Any]) -> Generator[Any]:
    from matplotlib.figure import Figure

    with styled(**settings):
        figure = Figure(figsize=size, layout="constrained")
        draw(figure)
        for axes in figure.axes:
            _plain_log_ticks(axes.xaxis)
            _plain_log_ticks(axes.yaxis)
        yield figure


def _plain_log_ticks(axis: Any) -> None:
    """Replaces a logarithmic axis's usual labels, which need the mathematics that is off."""
    from matplotlib.ticker import LogFormatter

    class Sparse(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return f"{x:g}" if super().__call__(x, pos) else ""

    if isinstance(axis.get_major_formatter(), LogFormatter):
        axis.set_major_formatter("{x:g}")
    if isinstance(axis.get_minor_formatter(), LogFormatter):
        axis.set_minor_formatter(Sparse())


def _saved(figure: Any, format: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=format, dpi=DOTS_PER_INCH, metadata=_UNDATED.get(format))
    return picture.getvalue()
