"""Figures with a named row per site, configuration or trajectory."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fedcrc.report import labels
from fedcrc.report.style import FAINT, GREY, WIDTH, Look, new_figure
from fedcrc.report.tables import MOST_ROWS


def row_figure(
    names: Sequence[str],
    titles: Sequence[str],
    legend: Sequence[tuple[str, Look]],
    shares: Sequence[float] = (),
    unit: str = "",
) -> tuple[Figure, list[Axes]]:
    """A panel per title. Row i lies at y = i, from the top; very many rows go unnamed.

    Panels wrap unless they have `shares` of the width. `unit` says what all of them measure.
    """
    named = len(names) <= MOST_ROWS
    left = 0.15 + max(map(labels.width, names)) if named else 0.6
    gap = 0.16 if len(titles) > 3 else 0.3
    titles = [labels.shortened(title, 3) for title in titles]
    fit = int((WIDTH - left - 0.15 + gap) // (max(0.75, *map(labels.width, titles)) + gap))
    rows = 1 if shares else -(-len(titles) // max(fit, 1))
    columns = -(-len(titles) // rows)
    height = len(names) * (0.24 if len(names) < 9 else 0.16) + 0.1 if named else 2.6
    below = 0.45 if unit else 0.28
    figure, axes = new_figure(
        columns, rows, height=height, left=left, gap=gap, below=below, shares=shares, legend=legend
    )
    if unit:
        figure.text((left + WIDTH) / 2 / WIDTH, 0.08 / figure.get_figheight(), unit, ha="center")
    for spare in axes[len(titles) :]:
        spare.remove()
    pad = 0.6 if named else len(names) / 50
    for i, (panel, title) in enumerate(zip(axes, titles, strict=False)):
        panel.set_title(title)
        panel.set_ylim(len(names) - 1 + pad, -pad)
        panel.spines["left"].set_visible(False)
        panel.yaxis.set_visible(not named and i % columns == 0)
        beside = panel.get_yaxis_transform()
        if named:
            guides = {"color": FAINT, "linewidth": 0.6, "zorder": 0, "transform": beside}
            ranges(panel, np.zeros(len(names)), np.ones(len(names)), guides)
        if i % columns == 0 and named:
            for y, name in enumerate(names):
                panel.annotate(
                    name, (0, y), (-5, 0), beside, "offset points", ha="right", va="center_baseline"
                )
        elif i % columns == 0:
            places = np.linspace(0, len(names), 5).round().clip(1).astype(int)
            panel.set_yticks(places - 1, map(str, places))
            panel.set_ylabel("Sites, ranked")
    return figure, axes[: len(titles)]


def ranges(
    panel: Axes, lows: ArrayLike, highs: ArrayLike, look: Look, rows: ArrayLike | None = None
) -> None:
    """A horizontal line per row, all in one path."""
    starts, ends = np.asarray(lows, float), np.asarray(highs, float)
    y = np.arange(len(starts)) if rows is None else np.asarray(rows)
    x = np.column_stack([starts, ends, np.full(len(starts), np.nan)]).ravel()
    panel.plot(x, np.repeat(y, 3), solid_capstyle="butt", scalex=False, scaley=False, **look)


def dots(panel: Axes, values: ArrayLike, look: Look, rows: ArrayLike | None = None) -> None:
    """A mark per row. NaN leaves a row out."""
    x = np.asarray(values, float)
    if not np.isnan(x).all():
        y = np.arange(len(x)) if rows is None else np.asarray(rows)
        panel.plot(x, y, scalex=False, scaley=False, **look)


def note(panel: Axes, row: int, text: str) -> None:
    """Says why a row has no mark."""
    beside = panel.get_yaxis_transform()
    panel.text(1, row, text, transform=beside, ha="right", va="center", color=GREY, size=6.5)
