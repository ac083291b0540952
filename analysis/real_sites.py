"""python -m analysis.real_sites: the tables and the figure of docs/results/real-sites.md."""

import numpy as np

from analysis.runs import mean, read
from analysis.tables import ROOT, put_table, with_error
from fedcrc.federation.configurations import Configuration, configurations, standard_error
from fedcrc.report import style
from fedcrc.report.dial_figure import dial_of

PAGE, OURS = "docs/results/real-sites.md", "hierarchical"
REAL_CURVES = ("retina", "lgg", "polyps")
_STUDIES = (*REAL_CURVES, "FeTS-whole-tumour", "FeTS-core", "FeTS-enhancing", "ATLAS")
_DRAWN = ("pooled", "local", "shrinkage", "new_site", "lagrangian", "ltt_ensemble", OURS)
_HEADLINE = ("pooled", "local", "shrinkage", OURS)

Study = dict[str, Configuration]


def curve(one: Configuration) -> np.ndarray:
    """Along the dial: the sizes, the shares of sites over, and the errors of those."""
    points = (own.T for own in dial_of(one).values())
    return np.transpose([(size.mean(), over.mean(), standard_error(over)) for over, size in points])


def at_size(one: Configuration, size: float) -> str:
    """The share over, between the two settings of the dial whose sizes lie around `size`."""
    sizes, over, error = (points := curve(one))[:, np.lexsort([-points[1], points[0]])]
    if not sizes[0] - 1e-9 <= size <= sizes[-1] + 1e-9:
        return "–"
    return with_error(*(np.interp(np.log(size), np.log(sizes), y) for y in (over, error)), 1, 100)


def row(name: str, one: Configuration, size: float) -> list[str]:
    over, uncertified = (np.array(one.values(f"share_{k}")) for k in ("truly_over", "uncertified"))
    certified = max(1 - uncertified.mean(), 1e-9)
    rate = over.mean() / certified
    return [
        f"`{name}`",
        mean(over, 1, 100),
        with_error(rate, standard_error(over - rate * (1 - uncertified)) / certified, 1, 100),
        mean(uncertified, 1, 100),
        mean(over > 0, 1, 100),
        mean(one.values("true_stretch"), 1),
        at_size(one, size),
    ]


@style.styled()
def draw(results: dict[str, Study]) -> None:
    looks = {name: style.series(i + 1) for i, name in enumerate(_DRAWN)} | {OURS: style.series(0)}
    looks["ltt_ensemble"] = {**looks["ltt_ensemble"], "color": style.GREY}
    figure, axes = style.new_figure(4, 2, height=1.35, gap=0.45, below=0.5, legend=[*looks.items()])
    for panel, (title, found) in zip(axes, results.items(), strict=False):
        sizes = []
        for name, look in looks.items():
            x, y, _ = curve(one := found[name])
            panel.plot(x, y, color=look["color"], linewidth=1.8 if name == OURS else 0.8)
            panel.plot(one.mean("true_stretch"), one.mean("share_truly_over"), **look)
            sizes += x.tolist()
        style.log_axis(panel.xaxis, sizes, "x" * (title in REAL_CURVES), ticks=3)
        style.percent_axis(panel.yaxis, 0.6, ticks=4)
        panel.set_title(title.replace("-", " "))
        panel.set_xlabel("Stretch" if title in REAL_CURVES else "Synthetic size")
    axes[-1].set_axis_off()
    axes[-1].text(
        0,
        0.5,
        "Sites truly over α,\nagainst size.\nA mark is the rule at α.\nLower left is better.",
    )
    style.save(figure, ROOT / "docs/figures/real-sites.svg")


def study(name: str) -> Study:
    every = configurations(read(f"real-sites/{name}").runs)
    return {one.label(["strategy", "strategy.strict"]).lower(): one for one in every}


def main() -> None:
    results = {name: study(name) for name in _STUDIES}
    header = ["Strategy", "Sites over", "Of the certified", "Uncertified", "Any site over", "Size"]
    for name, found in results.items():
        rows = (row(label, one, found[OURS].mean("true_stretch")) for label, one in found.items())
        put_table(PAGE, name, [*header, "Sites over, at equal size"], rows)

    def cell(data: str, name: str) -> str:
        own = results[data][name]
        size = f", {own.mean('true_stretch'):.1f}x" if data in REAL_CURVES else ""
        over = mean(own.values("share_truly_over"), 1, 100)
        return f"{over}% over, {own.mean('share_uncertified'):.0%} uncertified{size}"

    shown = ("retina", "polyps", "FeTS-core", "ATLAS")
    titles = [f"{d.replace('-', ' ')}, {results[d][OURS].mean('sites'):.0f} sites" for d in shown]
    rows = ([f"`{name}`", *(cell(data, name) for data in shown)] for name in _HEADLINE)
    put_table("README.md", "headline", ["Strategy", *titles], rows)
    draw(results)


if __name__ == "__main__":
    main()
