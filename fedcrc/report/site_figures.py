"""Each site's risk against alpha, and the size of its outlines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from fedcrc.core.levels import Floats
from fedcrc.federation.results import Result, Run
from fedcrc.report import labels, style, words
from fedcrc.report.rows import dots, note, ranges, row_figure
from fedcrc.report.style import GREY, INK, VERMILION, Look, Plot
from fedcrc.report.tables import MOST_ROWS, by_cases

_OVER: Look = {"color": VERMILION, "marker": "s", "linestyle": ""}
_TRUE: Look = {"color": INK, "marker": "|", "markersize": 7, "markeredgewidth": 1.3, "ls": ""}
_UNCERTIFIED: Look = {"color": GREY, "marker": "x", "linestyle": ""}
_PAST: Look = {"marker": ">", "markersize": 4.5, "markeredgewidth": 0, "clip_on": False}
_SIZE = "Size (stretch)"


@dataclass(frozen=True, eq=False)
class _Sites:
    """One run, with an entry per site. NaN: not known."""

    alpha: float
    certified: NDArray[np.bool_]
    over: NDArray[np.bool_]
    risk: Floats
    low: Floats
    high: Floats
    true_risk: Floats
    stretch: Floats
    true_stretch: Floats

    @classmethod
    def of(cls, run: Run, names: Sequence[str]) -> _Sites:
        sites = [run.sites[name] for name in names]
        certified = np.array([run.calibration.sites[name].threshold is not None for name in names])
        rows = [
            (
                site.figures.risk if site.figures else None,
                *(site.interval or (None, None)),
                site.true_risk,
                site.figures.stretch if site.figures else None,
                site.true_stretch,
            )
            for site in sites
        ]
        values = np.array(rows, float).T
        values[:4, ~certified] = np.nan  # the whole image misses nothing, which is no success
        return cls(run.calibration.alpha, certified, np.array([s.over for s in sites]), *values)


def site_plots(result: Result, runs: Sequence[Run]) -> list[Plot]:
    """One figure for a single run; for several, one of risk and one of size, a panel per run."""
    names = [n for n in by_cases(runs[-1]) if runs[-1].calibration.sites[n].status != "undisclosed"]
    runs = [run for run in runs if names and run.sites.keys() == runs[-1].sites.keys()]
    every = [_Sites.of(run, names) for run in runs]
    if all(np.isnan([sites.risk, sites.stretch, sites.true_stretch]).all() for sites in every):
        return []
    rows, order = names, "Sites are ranked anew for each strategy and measure."
    if len(names) <= MOST_ROWS:
        counts = [runs[-1].calibration.sites[name].n for name in names]
        # The invisible mark keeps the count outside a name that is written from right to left.
        short = [name if name.isascii() else f"{name}\u200e" for name in labels.fitted(names, 1.6)]
        rows = [f"{name} ({n})" for name, n in zip(short, counts, strict=True)]
        order = "In brackets: the cases that the site calibrated on."
    measured = f"Measured on {words.judged_on(result)}"
    risk = f"{measured}, with 95% intervals"
    if result.partitioned:
        risk = f"{measured}, who stand for its population. So these are true risks."
    elif result.command == "calibrate":
        risk += ". These describe the cases on which the level was chosen, and test nothing."
    else:
        risk += (
            " that hold however few or skewed the cases are. A mark over α whose interval "
            "reaches below it may well be chance."
        )
    if len(names) > MOST_ROWS and runs[-1].verdict.truly_over is not None:
        risk += " The order is that of the true values."
    if not all(sites.certified.all() for sites in every):
        risk += " An uncertified site has no outline, and counts as the whole image."
    size = "Size is the outline over the structure, on a logarithmic axis."
    top, missed = _top(every), words.risk_title(runs)
    if len(runs) == 1:
        figure, axes = row_figure(rows, [missed, _SIZE], _legend(every, top), shares=(3, 2))
        _risks(axes[0], every[0], top, ticks=6)
        _size(axes[1], every[0])
        return [Plot("sites", "Risk and size at each site", f"{risk} {size} {order}", figure)]
    titles = [run.strategy for run in runs]
    figure, axes = row_figure(rows, titles, _legend(every, top), unit=missed)
    for panel, sites in zip(axes, every, strict=True):
        _risks(panel, sites, top, ticks=3 if len(runs) > 3 else 5)
    looks = style.get_series_styles(titles, (run.strategy for run in result.runs))
    sizes = _sizes(rows, list(zip(titles, looks, strict=True)), every)
    return [
        Plot("risk", "Risk at each site, by strategy", f"{risk} {order}", figure),
        Plot("size", "Size at each site, by strategy", f"{measured}. {size} {order}", sizes),
    ]


def _top(every: Sequence[_Sites]) -> float:
    """The end of the risk axis. One wild strategy or interval must not squeeze all the rest."""
    alpha = every[-1].alpha
    widest = np.nan_to_num([sites.high for sites in every]).max()
    worst = np.nan_to_num([(sites.risk, sites.true_risk) for sites in every]).max()
    worst = min(worst, 3 * alpha) if len(every) > 1 else worst
    return float(1.08 * min(max(min(widest, 3 * alpha), worst, 1.3 * alpha), 1))


def _legend(every: Sequence[_Sites], top: float) -> list[tuple[str, Look]]:
    entries = [("measured", style.MEASURED)]
    if any(sites.over.any() for sites in every):
        entries.append(("over α", _OVER))
    if not all(np.isnan(sites.true_stretch).all() for sites in every):
        entries.append(("true", _TRUE))
    if any(np.any(np.fmax(sites.risk, sites.true_risk) > top) for sites in every):
        entries.append(("past the axis", {**_OVER, **_PAST}))
    if not all(sites.certified.all() for sites in every):
        entries.append(("uncertified", _UNCERTIFIED))
    return [*entries, (f"α = {100 * every[-1].alpha:.4g}%", style.ALPHA)]


def _risks(panel: Axes, sites: _Sites, top: float, ticks: int) -> None:
    many = len(sites.risk) > MOST_ROWS
    rows = _rows(sites.true_risk, sites.risk)
    style.percent_axis(panel.xaxis, top, ticks)
    panel.axvline(sites.alpha, **style.ALPHA, zorder=3)
    for chosen, look in ((~sites.over, style.MEASURED), (sites.over, _OVER)):
        line = {"color": look["color"], "linewidth": 0.9, "alpha": 0.6}
        if many:
            line |= {"linewidth": min(190 / len(rows), 1.5), "alpha": 0.2, "zorder": 1}
        else:
            arrow = {**line, "marker": 5, "linestyle": "", "markeredgewidth": 0}
            dots(panel, np.where(chosen & (sites.high > top), top, np.nan), arrow)
        ranges(panel, sites.low[chosen], sites.high[chosen], line, rows[chosen])
    for values, look, inset in (
        (np.where(sites.over, np.nan, sites.risk), style.MEASURED, 0),
        (np.where(sites.over, sites.risk, np.nan), _OVER, 0.1 * top),
        (sites.true_risk, _TRUE, 0),
        (np.where(sites.certified, np.nan, 0), _UNCERTIFIED, 0),
    ):
        dots(panel, np.where(values > top, np.nan, values), _sized(look, many), rows)
        past = _sized({**look, **_PAST}, many)
        dots(panel, np.where(values > top, top - inset, np.nan), past, rows)
    for row in () if many else np.flatnonzero(sites.certified & np.isnan(sites.risk)):
        note(panel, int(row), "no cases")


def _size(panel: Axes, sites: _Sites) -> None:
    many = len(sites.risk) > MOST_ROWS
    rows = _rows(sites.true_stretch, sites.stretch)
    _size_axis(panel, [*sites.stretch, *sites.true_stretch], ticks=6)
    for chosen, look in ((sites.certified, style.MEASURED), (~sites.certified, _UNCERTIFIED)):
        dots(panel, sites.stretch[chosen], _sized(look, many), rows[chosen])
    dots(panel, sites.true_stretch, _sized(_TRUE, many), rows)


def _sizes(
    names: Sequence[str], strategies: Sequence[tuple[str, Look]], every: Sequence[_Sites]
) -> Figure:
    """All strategies in one panel, since most of them differ by little."""
    looks = [{**look, "linestyle": ""} for _, look in strategies]
    texts = labels.fitted([name for name, _ in strategies])
    legend: list[tuple[str, Look]] = [*zip(texts, looks, strict=True)]
    if not all(sites.certified.all() for sites in every):
        legend.append(("uncertified", _UNCERTIFIED))
    figure, (panel,) = row_figure(names, [_SIZE], legend)
    _size_axis(panel, np.ravel([sites.stretch for sites in every]).tolist(), ticks=10)
    for sites, look, apart in zip(every, looks, np.linspace(-0.2, 0.2, len(every)), strict=True):
        rows = _rows(sites.stretch, sites.stretch) + apart
        bare = {**look, "marker": "x"}
        for chosen, mark in ((sites.certified, look), (~sites.certified, bare)):
            small = _sized({**mark, "markersize": 3.2}, len(names) > MOST_ROWS)
            dots(panel, sites.stretch[chosen], small, rows[chosen])
    return figure


def _size_axis(panel: Axes, values: Sequence[float], ticks: int) -> None:
    style.log_axis(panel.xaxis, [1, *values], "x", ticks)
    panel.axvline(1, color=GREY, linewidth=0.5)


def _rows(true: Floats, measured: Floats) -> NDArray[np.int64]:
    """Each site's row. Sites that are too many to name are ranked, the largest value on top."""
    if len(true) <= MOST_ROWS:
        return np.arange(len(true))
    return np.argsort(np.argsort(-np.where(np.isnan(true), measured, true), kind="stable"))


def _sized(look: Look, many: bool) -> Look:
    if not many:
        return look
    return {**look, "markersize": 1.8, "markeredgewidth": 0.7 if look["marker"] in "x|" else 0}
