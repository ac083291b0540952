"""Configurations side by side, and along each swept number."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedcrc.core.levels import Floats
from fedcrc.federation.configurations import (
    Configuration,
    compute_half_width,
    contenders,
    task_keys,
    truth_known,
    varied,
)
from fedcrc.report import labels, style
from fedcrc.report.rows import dots, ranges, row_figure
from fedcrc.report.style import INK, Look, Plot
from fedcrc.report.tables import MOST_ROWS

Lines = dict[str, list[Configuration]]  # by label

_MOST_LINES = 12
_MOST_SHADES = 5  # of lines that differ in one number
_TITLES = {
    "over": "Sites over α, held out",
    "truly_over": "Sites truly over α",
    "worst_risk": "Worst site's risk, held out",
    "stretch": "Size (stretch), held out",
    "worst_true_risk": "Worst site's true risk",
    "true_stretch": "Size (stretch)",
}


def sweep_plots(every: Sequence[Configuration], partitioned: bool) -> list[Plot]:
    keys = sorted(varied(every), key=lambda key: key != "strategy.n0")
    plots = [
        _along(key, every, partitioned)
        for key in keys
        if len({value for one in every if _is_number(value := one.settings.get(key))}) > 1
    ]
    if plots and "strategy" in varied(rivals := contenders(every)):
        plots.append(_comparison(rivals, partitioned, rivals[0].label(task_keys(every))))
    return plots or [_comparison(every, partitioned)]


def _along(key: str, every: Sequence[Configuration], partitioned: bool) -> Plot:
    name = "α" if key == "alpha" else labels.shortened(key.removeprefix("strategy."))
    lines, looks, left_out = _lines(key, every)
    shown = [one for line in lines.values() for one in line]
    true = truth_known(shown)
    as_share = len({run.verdict.sites for one in shown for run in one.runs}) > 1
    bare = any(one.mean("uncertified") for one in shown)
    legend = list(zip(labels.fitted(list(lines), 3), looks, strict=True)) if len(lines) > 1 else []
    if bare:
        hollow = {"color": style.GREY, "marker": "o", "mfc": "white", "linestyle": ""}
        legend.append(("hollow: some sites uncertified", hollow))
    figure, axes = style.new_figure(2, 2, height=1.6, above=0.28, right=0.3, legend=legend)

    def spread(line: Sequence[Configuration], figure: str) -> Floats:
        """Rows: the lower end of the error bar, the mean, and the upper end."""
        seeds = [np.array(one.values(figure) or [np.nan], float) for one in line]
        if as_share and figure.endswith("over"):
            seeds = [own / one.values("sites") for own, one in zip(seeds, line, strict=True)]
        return np.array([_with_errors(own.tolist()) for own in seeds]).T

    figures = ["over", "truly_over" if true else "worst_risk", "stretch"]
    figures = ["truly_over", "worst_true_risk", "true_stretch"] if partitioned else figures
    over = "truly_over" if true else "over"
    for panel, which in zip(axes, figures, strict=False):
        place = _key_axis(panel, [one.settings[key] for one in shown])
        for line, look in zip(lines.values(), looks, strict=True):
            x = np.array([place(one.settings[key]) for one in line])
            low, mean, high = spread(line, which)
            joined = np.array([_is_number(one.settings[key]) for one in line])
            tint = {"color": look["color"], "linewidth": 0, "alpha": 0.15}
            panel.fill_between(x[joined], low[joined], high[joined], **tint)
            if (alone := ~joined | (joined.sum() == 1)).any():
                panel.vlines(x[alone], low[alone], high[alone], look["color"], linewidth=0.8)
            _path(panel, x, mean, line, key, look)
        _value_axis(panel, which, spread(shown, which), as_share)
        panel.set(title=_TITLES[which], xlabel=name)

    paths = []
    for line, look in zip(lines.values(), looks, strict=True):
        x, y = spread(line, "stretch")[1], spread(line, over)[1]
        _path(axes[3], x, y, line, key, look)
        paths.append((np.column_stack([x, y]), [f"{name} = {one.settings[key]}" for one in line]))
    _value_axis(axes[3], over, 1.1 * spread(shown, over)[1], as_share)
    sizes = spread(shown, "stretch")[1]
    style.log_axis(axes[3].xaxis, sizes.tolist(), "x")
    axes[3].set(title=f"Trade-off: {_TITLES[over].lower()}", xlabel="Size (stretch)")
    _name_ends(axes[3], paths)

    caption = f"The last panel follows each line along {name}; lower left is better."
    if any(len(one.runs) > 1 for one in shown):
        caption = f"Means over seeds; bands are 95% Student t intervals. {caption}"
    caption += (
        " An uncertified site counts as the whole image: never over α, but large." if bare else ""
    )
    file = "along-" + re.sub(r"[^\w.-]", "_", key.removeprefix("strategy."))[:100]
    return Plot(file, f"Along {name}", caption + left_out, figure)


def _lines(key: str, every: Sequence[Configuration]) -> tuple[Lines, list[Look], str]:
    """A line per combination of the other keys, its look, and a note on those left out."""
    all_strategies = [one.runs[0].strategy for one in every]
    every = [one for one in every if key in one.settings]
    others, note = [other for other in varied(every) if other != key], ""
    while len(others) > 1 and len({one.label(others) for one in every}) > _MOST_LINES:
        held = others.pop(-1 if others[-1] != "strategy" else 0)
        values = list(dict.fromkeys(filter(None, (one.label([held]) for one in every))))
        middle = values[(len(values) - 1) // 2]
        every = [one for one in every if one.label([held]) in ("", middle)]
        note += f" Drawn at {middle}."
    lines: Lines = {}
    for one in every:
        lines.setdefault(one.label(others), []).append(one)
    ordered = len(others) == 1 and all(_is_number(one.settings.get(others[0])) for one in every)
    names = sorted(lines, key=lambda n: lines[n][0].settings[others[0]]) if ordered else list(lines)
    if len(names) > (most := _MOST_SHADES if ordered else _MOST_LINES):
        note += f" Only {most} of the {len(names)} lines are drawn; the table has them all."
        names = [names[round(i)] for i in np.linspace(0, len(names) - 1, most)]
    strategies = [lines[name][0].runs[0].strategy for name in names]
    looks = style.get_series_styles(strategies, all_strategies)
    if ordered:
        shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.8, len(names)))
        looks = [{**look, "color": shade} for look, shade in zip(looks, shades, strict=True)]

    def position(one: Configuration) -> float:
        return value if _is_number(value := one.settings[key]) else float("inf")

    return {name: sorted(lines[name], key=position) for name in names}, looks, note


def _path(
    panel: Axes, x: Floats, y: Floats, line: Sequence[Configuration], key: str, look: Look
) -> None:
    """A value that is no number, such as n0=loso, stands apart from the line."""
    joined = np.array([_is_number(one.settings[key]) for one in line])
    bare = np.array([bool(one.mean("uncertified")) for one in line])
    panel.plot(x[joined], y[joined], **{**look, "marker": ""})
    marks = {**look, "linestyle": "", "markersize": 3.2, "markeredgewidth": 0.7}
    panel.plot(x[~bare], y[~bare], **marks)
    panel.plot(x[bare], y[bare], **marks, markerfacecolor="white")


def _key_axis(panel: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Sets the x axis up, and returns where each value lies on it."""
    numbers = sorted({value for value in values if _is_number(value)}) or [0]
    others = list(dict.fromkeys(str(value) for value in values if not _is_number(value)))
    log = numbers[0] > 0 and numbers[-1] / numbers[0] >= 10 and numbers[-1] > 4 * np.median(numbers)
    scale = np.log(numbers) if log else np.array(numbers, float)
    span = np.ptp(scale) or 1
    beyond = scale[-1] + 0.2 * span * np.arange(1, len(others) + 1)
    places = dict(zip([*numbers, *others], [*scale, *beyond], strict=True))
    ticks = numbers[:1]
    for number in numbers:  # the values swept, as far as their labels fit
        if places[number] - places[ticks[-1]] >= 0.11 * span:
            ticks.append(number)
    texts = [*(f"{tick:g}" for tick in ticks), *(labels.shortened(o, 0.5) for o in others)]
    panel.set_xticks([places[tick] for tick in (*ticks, *others)], texts)
    panel.set_xlim(scale[0] - 0.04 * span, max(places.values()) + 0.04 * span)
    return lambda value: places[value if _is_number(value) else str(value)]


def _value_axis(panel: Axes, figure: str, values: Floats, as_share: bool) -> None:
    panel.grid(axis="y")
    top = 1.06 * np.nan_to_num(values).max()
    if figure.endswith("stretch"):
        style.log_axis(panel.yaxis, values.ravel().tolist(), "x")
    elif figure.endswith("risk") or as_share:
        style.percent_axis(panel.yaxis, max(top, 0.05))
    else:
        panel.set_ylim(-0.04 * max(top, 1), max(top, 1.06))
        panel.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))


def _name_ends(panel: Axes, paths: Sequence[tuple[Floats, list[str]]]) -> None:
    """Shows which way the lines run, on the one whose ends lie furthest apart."""
    on_panel = panel.transData - panel.transAxes

    def reach(points: Floats) -> float:
        return float(np.nan_to_num(np.hypot(*np.subtract(*on_panel.transform(points[[0, -1]])))))

    points, names = max(paths, key=lambda path: reach(path[0]))
    for end in (0, -1) if reach(points) > 0.4 else ():
        inward = 1 if on_panel.transform(points[end])[0] < 0.5 else -1
        panel.annotate(
            labels.shortened(names[end], 1.2),
            points[end],
            (3 * inward, 4),
            textcoords="offset points",
            ha="left" if inward > 0 else "right",
            size=6.5,
            bbox={"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.6},
        )


def _with_errors(values: Sequence[float]) -> tuple[float, float, float]:
    mean, bar = float(np.mean(values)), compute_half_width(values)
    return max(mean - bar, 0), mean, mean + bar


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


_TRUE: Look = {"color": INK, "marker": "D", "markersize": 3.5, "linestyle": ""}
_PANELS = {
    "Sites over α": ("over", "truly_over"),
    "Worst site's risk": ("worst_risk", "worst_true_risk"),
    "Size (stretch)": ("stretch", "true_stretch"),
}


def _comparison(every: Sequence[Configuration], partitioned: bool, task: str = "") -> Plot:
    """`task` names the swept settings that they all share."""
    where = f"At {task}. " if task else ""
    shown, true = every[:MOST_ROWS], truth_known(every)
    keys = {"strategy", *varied(every)}
    names = labels.fitted([one.label(keys) for one in shown], 2.6)
    alphas = {one.runs[0].calibration.alpha for one in shown}
    bare = np.array([bool(one.mean("uncertified")) for one in shown])
    both = true and not partitioned  # where a partition's figures are the true ones
    legend = [
        ("true" if partitioned else "held out", style.MEASURED),
        *([("true", _TRUE)] if both else []),
    ]
    if bare.any():
        legend.append(("hollow: some sites uncertified", {**style.MEASURED, "mfc": "white"}))
    figure, axes = row_figure(names, list(_PANELS), legend, shares=(1, 1, 1))

    extents = []
    for panel, figures in zip(axes, _PANELS.values(), strict=True):
        seen = []
        for name, look, side in zip(
            figures[: 1 + both], (style.MEASURED, _TRUE), (-1, 1), strict=False
        ):
            low, means, high = np.transpose(
                [_with_errors(one.values(name) or [np.nan]) for one in shown]
            )
            rows = np.arange(len(shown)) + 0.18 * side * both
            line = {"color": look["color"], "linewidth": 0.9}
            ranges(panel, low, high, line, rows)
            dots(panel, means[~bare], look, rows[~bare])
            dots(panel, means[bare], {**look, "mfc": "white"}, rows[bare])
            seen += [value for value in (*low, *high) if value > 0]
        extents.append(seen)
    most = 1.08 * max([1, *extents[0]])
    axes[0].set_xlim(-0.04 * most, most)
    axes[0].xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    style.percent_axis(axes[1].xaxis, 1.1 * max([*alphas, *extents[1]]), ticks=4)
    if len(alphas) == 1:
        axes[1].axvline(*alphas, **style.ALPHA)
    style.log_axis(axes[2].xaxis, [1, *extents[2]], "x", ticks=5)

    caption = f"{where}Further left is safer in the first two panels, and tighter in the third."
    caption += " The dashed line is α." if len(alphas) == 1 else ""
    if any(len(one.runs) > 1 for one in shown):
        caption += " Marks are means over seeds, and lines are 95% Student t intervals."
    if bare.any():
        caption += " An uncertified site counts as the whole image: never over α, but large."
    if len(shown) < len(every):
        caption += f" These are the first {len(shown)} of {len(every)} configurations."
    return Plot("comparison", "Safety against size", caption, figure)
