"""Each rule's curve of sites over alpha against size, so that rules are compared at equal size."""

from collections.abc import Sequence

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.federation.configurations import (
    Configuration,
    compute_half_width,
    contenders,
    task_keys,
    varied,
)
from fedcrc.report import labels, style
from fedcrc.report.style import Plot

_MOST_LINES = 12


def dial_of(one: Configuration) -> dict[float, Floats]:
    """By the alpha that was asked for: each repeat's share of sites over, and its size."""
    points: dict[float, list[tuple[float, float]]] = {}
    for run in one.runs:
        own = run.verdict
        found = {p.asked: (p.truly_over, p.true_stretch) for p in run.dial}
        found[run.calibration.alpha] = own.truly_over or 0, own.true_stretch or 0
        for asked, (over, size) in found.items():
            points.setdefault(asked, []).append((over / own.sites, size))
    return {asked: np.array(points[asked]) for asked in sorted(points)}


def dial_plots(every: Sequence[Configuration]) -> list[Plot]:
    rivals = contenders(every)
    if not (shown := [one for one in every if one in rivals and one.runs[0].dial][-_MOST_LINES:]):
        return []
    names = labels.fitted([one.label({"strategy", *varied(shown)}) for one in shown], 3)
    all_strategies = (one.runs[0].strategy for one in every)
    looks = style.get_series_styles([one.runs[0].strategy for one in shown], all_strategies)
    figure, (panel,) = style.new_figure(height=2.8, legend=list(zip(names, looks, strict=True)))
    sizes: list[float] = []
    top = 0.05
    for one, look in zip(shown, looks, strict=True):
        dial = dial_of(one)
        over, size = np.transpose([own.mean(axis=0) for own in dial.values()])
        errors = np.transpose(
            [[compute_half_width(v) for v in own.T.tolist()] for own in dial.values()]
        )
        line = {**look, "marker": "", "elinewidth": 0.7}
        panel.errorbar(size, over, *errors, **line)
        at = list(dial).index(one.runs[0].calibration.alpha)
        face = "white" if one.mean("uncertified") else look["color"]
        panel.plot(size[at], over[at], **look, markersize=6, markerfacecolor=face)
        sizes, top = [*sizes, *size], max(top, *(over + errors[0]))
    style.log_axis(panel.xaxis, sizes, "x")
    style.percent_axis(panel.yaxis, 1.05 * min(top, 1))
    panel.set(title="Sites truly over α", xlabel="Size (stretch)")
    where = rivals[0].label(task_keys(every))
    caption = (f"At {where}. " if where else "") + (
        "Any rule is safer if it is asked for a smaller α. Along each curve it is asked for "
        "more or less, and is always judged at α; the mark is the rule at α itself. Lower left is "
        "better. A mark is hollow where some sites are uncertified."
    )
    caption += " Bars are 95% Student t intervals." if shown[0].runs[1:] else ""
    return [Plot("dial", "Sites over α against size", caption, figure)]
