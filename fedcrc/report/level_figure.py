"""How each site's level came about: its risk curve and weight, or an ensemble's tests."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from fedcrc.core.levels import Floats, Levels, Trajectory, build_levels
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.results import Run
from fedcrc.report import labels, style
from fedcrc.report.rows import dots, note, row_figure
from fedcrc.report.style import BLUE, COLOURS, GREY, VERMILION, Look, Plot
from fedcrc.report.tables import MOST_ROWS

Curves = Mapping[str, Sequence[float]]
Group = tuple[str, list[str], Look]  # a legend's entry, and the sites that it stands for


def level_plots(calibration: Calibration, order: Sequence[str], curves: Curves) -> list[Plot]:
    """Either panel is left out where the strategy gave nothing for it."""
    sites = calibration.sites
    weighted = {name for name in order if sites[name].n and sites[name].weight is not None}
    if not curves and not weighted:
        return []
    groups = _groups(calibration, order, {*curves, *weighted})
    legend = [(label, look) for label, _, look in groups]
    if curves:
        legend.append((f"α = {100 * calibration.alpha:.4g}%", style.ALPHA))
    shares = ([2.2] if curves else []) + ([1.0] if weighted else [])
    figure, axes = style.new_figure(
        len(shares),
        height=2 if curves else 1.4,
        shares=shares,
        below=0.5,
        right=0.22,
        legend=legend,
    )
    titles, notes = [], []
    if curves:
        _curves(axes[0], calibration, curves, groups)
        titles.append("risk curves")
        notes.append(
            "What each site's calibration cases miss as the outline grows; a mark is the level "
            "chosen, and an uncertified site has none."
        )
        if len(curves) > MOST_ROWS:
            notes.append("The line is the median site; the bands hold 50% and 90% of the sites.")
    if weighted:
        _weights(axes[-1], calibration, weighted, groups)
        titles.append("weights")
        notes.append("The weight is how much a site's own cases counted, against the others'.")
        if "n0" in calibration.learned:
            notes.append(f"Here n0 = {calibration.learned['n0']:.3g}.")
    title = f"{' and '.join(titles).capitalize()} with {calibration.strategy}"
    return [Plot("levels", title, " ".join(notes), figure)]


def own_plot(calibration: Calibration, risk: Floats, stretch: Floats) -> Plot:
    """For the one site of a hospital's own calibration."""
    ((name, site),) = calibration.sites.items()
    look = style.series(0)
    legend = [
        ("the live level", _mark(look, 1)),
        (f"α = {100 * calibration.alpha:.4g}%", style.ALPHA),
    ]
    figure, (left, right) = style.new_figure(2, below=0.5, right=0.22, legend=legend)
    _curves(left, calibration, {name: risk.tolist()}, [(name, [name], look)], ticks=5)
    levels = build_levels(calibration.sets, calibration.grid, calibration.unit, site.inputs.hard)
    right.plot(stretch, color=look["color"])
    if site.threshold:
        right.plot(at := levels.index(site.threshold, site.margin), stretch[at], **_mark(look, 1))
    style.log_axis(right.yaxis, [1, *stretch.tolist()], "x")
    right.set_title("Size of the outline")
    _level_axis(right, levels, calibration, site.inputs.hard, ticks=5)
    caption = (
        f"As the outline grows, less of {calibration.noun} is missed and more else is marked. "
        "These are means over the calibration cases that the hospital holds now. In any shaded "
        "part, outlines grow by a margin."
    )
    return Plot(
        f"own-{calibration.structure}",
        f"This hospital's curves for {calibration.noun}",
        caption,
        figure,
    )


def _groups(calibration: Calibration, order: Sequence[str], drawn: set[str]) -> list[Group]:
    """A look per site while they can be told apart, then one per basis."""
    if len(order) <= len(COLOURS):
        named = enumerate(zip(labels.fitted(order), order, strict=True))
        return [(label, [name], style.series(i)) for i, (label, name) in named if name in drawn]
    looks: dict[str | None, tuple[str, Look]] = {
        "own cases": ("its own cases suffice", style.series(0)),
        "borrowed": ("its own cases alone fall short", {**style.series(1), "color": style.ORANGE}),
        None: ("uncertified", {"color": GREY, "marker": "x"}),
    }
    return [
        (label, names, look)
        for basis, (label, look) in looks.items()
        if (names := [n for n in order if n in drawn and calibration.sites[n].basis == basis])
    ]


def _curves(
    panel: Axes, calibration: Calibration, curves: Curves, groups: list[Group], ticks: int = 9
) -> None:
    hard = any(site.inputs.hard for site in calibration.sites.values())
    levels = build_levels(calibration.sets, calibration.grid, calibration.unit, hard)
    every, x = np.array(list(curves.values())), np.arange(calibration.grid.size)
    many, few = len(curves) > MOST_ROWS, len(curves) <= len(COLOURS)
    top = max(np.clip(every.max(), 1.5 * calibration.alpha, 4 * calibration.alpha), *every[:, -2])
    if many:
        lowest, low, median, high, highest = np.percentile(every, [5, 25, 50, 75, 95], axis=0)
        for band in ((lowest, highest), (low, high)):
            panel.fill_between(x, *band, color=GREY, alpha=0.2, linewidth=0)
        panel.plot(x, median, color=style.INK, linewidth=0.9, zorder=4)
    for _, names, look in groups:
        own = {name: curves[name] for name in names if name in curves}
        if not many:
            lines = [np.column_stack([x, curve]) for curve in own.values()]
            thin = {"linewidths": 1.2 if few else 0.6, "alpha": 1 if few else 0.55}
            panel.add_collection(LineCollection(lines, colors=look["color"], **thin))
        chosen = {
            name: levels.index(site.threshold, site.margin)
            for name in own
            if (site := calibration.sites[name]).threshold
        }
        risks = [own[name][level] for name, level in chosen.items()]
        panel.plot(list(chosen.values()), risks, **_mark(look, len(curves)))
        top = max([top, *risks])
    panel.axhline(calibration.alpha, **style.ALPHA)
    style.percent_axis(panel.yaxis, 1.06 * min(top, 1))
    panel.set_title(labels.shortened(calibration.loss.title(), 3))
    _level_axis(panel, levels, calibration, hard, ticks)


def _level_axis(
    panel: Axes, levels: Levels, calibration: Calibration, hard: bool, ticks: int
) -> None:
    """Levels lie evenly, whatever their thresholds and margins."""
    last = len(levels.thresholds) - 1

    def label(i: int) -> str:
        threshold, margin = levels.thresholds[i], levels.margins[i]
        if margin:
            return f"+{margin:.2g}" if calibration.unit == "mm" else f"+{100 * margin:.2g}%"
        if i == last:
            return "all"
        return "mask" if hard else f"{threshold:.{4 if threshold > 0.995 else 2}g}"

    places = np.unique(np.linspace(0, last, ticks).round().astype(int)).tolist()
    panel.set_xticks(places, map(label, places))
    panel.set_xlim(-0.015 * last, 1.015 * last)
    name = "Level: predicted mask" if hard else "Level: threshold"
    if len(grown := np.flatnonzero(levels.margins)):
        panel.axvspan(grown[0] - 0.5, last, color=BLUE, alpha=0.06, linewidth=0)
        name += ", then margin" + (" (mm)" if calibration.unit == "mm" else " (% of the diagonal)")
    panel.set_xlabel(name)


def _weights(
    panel: Axes, calibration: Calibration, weighted: set[str], groups: list[Group]
) -> None:
    sites = calibration.sites
    for _, names, look in groups:
        points = sorted({(sites[n].n, sites[n].weight or 0) for n in names if n in weighted})
        panel.plot(*np.reshape(points, (-1, 2)).T, **_mark(look, len(points)))
    style.log_axis(panel.xaxis, [sites[name].n for name in weighted], ticks=5)
    style.percent_axis(panel.yaxis, 1.06, ticks=3)
    panel.set_title("Weight of own cases")
    panel.set_xlabel("Calibration cases")


def _mark(look: Look, count: int) -> Look:
    size = 2 if count > MOST_ROWS else 5.5 if count <= len(COLOURS) else 4.5
    rim = {} if look["marker"] == "x" else {"markeredgecolor": "white", "markeredgewidth": size / 9}
    return {**look, **rim, "linestyle": "", "markersize": size, "zorder": 3}


_CHOSEN: Look = {"color": VERMILION, "marker": "s", "linestyle": ""}
_HELD_OUT: Look = {"color": style.INK, "marker": "D", "fillstyle": "none", "linestyle": ""}


def ensemble_plot(run: Run) -> Plot:
    calibration = run.calibration
    candidates = calibration.candidates
    trials = run.trials or (None,) * len(candidates)
    shown = _shown(run)
    place = {trajectory: i for i, trajectory in enumerate(shown)}
    rows = np.array([place.get(one.trajectory, np.nan) for one in candidates])
    chosen = np.array([one.chosen for one in candidates])
    tested = np.array([(one.risk, one.fpr) for one in candidates], float).T
    held_out = np.array([(t.risk, t.fpr) if t else (None, None) for t in trials], float).T
    per_site = candidates[0].site is not None

    models = next(iter(calibration.sites.values())).inputs.models
    names = labels.fitted([trajectory.describe(models) for trajectory in shown], 2.6)
    legend = [("on the calibration cases", style.MEASURED), ("chosen", _CHOSEN)]
    legend += [("on held-out cases", _HELD_OUT)] if any(trials) else []
    legend.append((f"α = {100 * calibration.alpha:.4g}%", style.ALPHA))
    titles = [calibration.loss.title(), "Other tissue marked (FPR)"]
    figure, axes = row_figure(names, titles, legend, shares=(1, 1))
    small = {"markersize": 2.5, "markeredgewidth": 0.5} if per_site else {}
    apart = 0.17 * any(trials)
    for panel, own, other, least in zip(
        axes, tested, held_out, (calibration.alpha, 1e-4), strict=True
    ):
        style.percent_axis(panel.xaxis, 1.15 * max(np.nan_to_num([own, other]).max(), least))
        dots(panel, other, {**_HELD_OUT, **small}, rows + apart)
        dots(panel, own[~chosen], {**style.MEASURED, **small}, rows[~chosen] - apart)
        dots(panel, own[chosen], {**_CHOSEN, **small}, rows[chosen] - apart)
        for row in set(place.values()) - set(rows[~np.isnan(own)]):
            note(panel, row, "nothing passed")
    axes[0].axvline(calibration.alpha, **style.ALPHA)

    caption = (
        "Each blend or vote at the smallest set that passed its test. The one that marks the "
        "least other tissue is chosen; that choice carries no guarantee on FPR. "
        + ("Each mark is one site." if per_site else "Sites are weighted by their cases.")
    )
    if np.isnan(rows).any():
        caption += f" Only the {len(shown)} with the least FPR are drawn."
    return Plot("ensemble", "The ensemble's trajectories", caption, figure)


def _shown(run: Run) -> list[Trajectory]:
    least: dict[Trajectory, float] = {}
    for one in run.calibration.candidates:
        fpr = 1 if one.fpr is None else one.fpr
        least[one.trajectory] = min(fpr, least.get(one.trajectory, 1))
    best = set(sorted(least, key=least.__getitem__)[:MOST_ROWS])
    return [trajectory for trajectory in least if trajectory in best]
