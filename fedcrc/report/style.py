"""The look of every figure: colours, `new_figure` and `save`.

Layout is fixed, in inches, because matplotlib's layout engines draw a figure twice.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from fedcrc.report import labels
from fedcrc.storage import replacing, write_text

# Okabe and Ito's palette. Marks differ in shape as well, so grey print loses nothing.
BLUE, VERMILION, _, _, ORANGE, _ = COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
)
INK, GREY, FAINT = "#1c2126", "#6b747d", "#e6e9ec"
MARKERS = "osD^vP"
WIDTH = 7.0  # inches: both columns of a paper

Look = Mapping[str, Any]  # keywords of `Axes.plot`
ALPHA: Look = {"color": INK, "linestyle": (0, (4, 2)), "linewidth": 0.8}
MEASURED: Look = {"color": BLUE, "marker": "o", "linestyle": ""}

_SETTINGS: dict[Any, Any] = {
    "font.size": labels.FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "text.parse_math": False,  # a `$` in a site's name is a dollar sign
    "text.color": INK,
    "text.hinting": "no_hinting",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": labels.FONT_SIZE,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "grid.color": FAINT,
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "lines.markeredgewidth": 0.9,
    "legend.frameon": False,
    "savefig.dpi": 200,
    **{f"{axis}tick.labelsize": 7 for axis in "xy"},
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.labelcolor": INK for axis in "xy"},
    **{f"{axis}tick.major.size": 2.5 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
}
_DEFAULTS = {k: v for k, v in dict.items(matplotlib.rcParamsDefault) if k != "backend"}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class Plot:
    name: str  # of its file
    title: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """matplotlib's settings for our figures, for a `with` block or as a decorator.

    A user's matplotlibrc could send site names through TeX, or move what is placed by hand.
    """
    with matplotlib.rc_context(_DEFAULTS | _SETTINGS):
        yield


@styled()
def new_figure(
    columns: int = 1,
    rows: int = 1,
    *,
    height: float = 2.0,
    width: float = WIDTH,
    left: float = 0.55,
    right: float = 0.15,
    above: float = 0.25,
    below: float = 0.45,
    gap: float = 0.7,
    shares: Sequence[float] = (),
    legend: Sequence[tuple[str, Look]] = (),
) -> tuple[Figure, list[Axes]]:
    """A figure and its panels, row by row.

    Lengths are inches. `height`, `above` and `below` are each panel's, `gap` is between columns,
    and `shares` are the columns' relative widths. The legend goes on top.
    """
    across = _legend_columns([text for text, _ in legend], width)
    step = above + height + below
    total = rows * step + (0.08 + 0.17 * -(-len(legend) // across) if legend else 0)
    figure = Figure((width, total))
    parts = np.array(shares or [1] * columns, float)
    widths = parts / parts.sum() * (width - left - right - gap * (columns - 1))
    starts = left + np.cumsum(widths + gap) - widths - gap
    axes = [
        figure.add_axes((x / width, (row * step + below) / total, w / width, height / total))
        for row in reversed(range(rows))
        for x, w in zip(starts, widths, strict=True)
    ]
    if legend:
        handles = [Line2D([], [], **look) for _, look in legend]
        spacing = {"handlelength": 1.6, "handletextpad": 0.4, "columnspacing": 1.2}
        box = figure.legend(
            handles, [" "] * len(legend), loc="upper center", ncols=across, borderpad=0, **spacing
        )
        # Set afterwards, since a legend may drop labels that start with an underscore.
        for shown, (text, _) in zip(box.get_texts(), legend, strict=True):
            shown.set_text(text)
    return figure, axes


@styled()
def save(figure: Figure, path: Path) -> None:
    """As SVG, PDF or PNG, by the ending. The same figure gives the same bytes."""
    if path.suffix == ".svg":
        write_text(path, svg(figure, path.stem))
        return
    with replacing(path) as draft:
        figure.savefig(draft, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)


def svg(figure: Figure, name: str) -> str:
    """An <svg> element, fit for a file or a page. `name` keeps its ids apart from other ones'."""
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the viewer has fonts
        figure.savefig(text, format="svg", metadata=_NO_METADATA)
    drawn = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", drawn[drawn.index("<svg") :])


def stamp(figure: Figure, text: str) -> None:
    """A small note in the lower left corner."""
    width, height = figure.get_size_inches()
    figure.text(0.03 / width, 0.04 / height, text, color=GREY, size=6)


def series(index: int) -> dict[str, Any]:
    """The look of one of up to twelve lines."""
    turn, place = divmod(index, len(COLOURS))
    return {
        "color": COLOURS[place],
        "marker": MARKERS[(place + 3 * turn) % len(MARKERS)],
        "linestyle": (0, (3, 1.5)) if turn else "-",
    }


def get_series_styles(strategies: Sequence[str], all_strategies: Iterable[str]) -> list[Look]:
    """Return a style for each line of a figure. A strategy has the same one in every figure.

    Args:
        strategies: Each line's strategy. If one repeats, the lines are styled in order instead.
        all_strategies: Those of the whole result. The last one gets the first style.
    """
    if len(set(strategies)) < len(strategies):
        return [series(index) for index in range(len(strategies))]
    order = list(dict.fromkeys(all_strategies))[::-1]
    return [series(order.index(strategy)) for strategy in strategies]


def percent_axis(axis: Axis, top: float, ticks: int = 5) -> None:
    """Shares from 0 to `top`, labelled as percentages."""
    places = np.array(MaxNLocator(ticks, steps=[1, 2, 5, 10]).tick_values(0, top))
    places = places[(places >= 0) & (places <= min(top, 1) + 1e-9)]
    axis.set_ticks(places, [f"{100 * place:.4g}%" for place in places])
    axis.axes.set(**{f"{_letter(axis)}lim": (-0.04 * top, top)})


def log_axis(axis: Axis, values: Sequence[float], unit: str = "", ticks: int = 6) -> None:
    """A logarithmic axis over the positive `values`, with round labels."""
    positive = [value for value in values if value > 0] or [1.0]
    pad = max((max(positive) / min(positive)) ** 0.07, 1.1)
    low, high = min(positive) / pad, max(positive) * pad
    decades = 10.0 ** np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
    for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        places = [place for place in np.outer(decades, steps).flat if low <= place <= high]
        if len(places) <= ticks:
            break
    places = places[:: max(-(-len(places) // ticks), 1)]
    axis.axes.set(**{f"{_letter(axis)}scale": "log"})
    axis.set_minor_locator(NullLocator())
    axis.set_ticks(places, [f"{place:g}{unit}" for place in places])
    axis.axes.set(**{f"{_letter(axis)}lim": (low, high)})


def _letter(axis: Axis) -> str:
    return "x" if axis is axis.axes.xaxis else "y"


def _legend_columns(texts: Sequence[str], room: float) -> int:
    widths = [labels.width(text) + 0.36 for text in texts]
    if sum(widths) <= room:
        return max(len(texts), 1)
    return max(int(room // max(widths)), 1)
