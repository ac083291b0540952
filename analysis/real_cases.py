"""The tables and the figure of `simulations.real_cases`."""

import json

from analysis.tables import ROOT, STUDIES, of_draws, put_table
from fedcrc.report import style

PAGE = "docs/results/real-cases.md"
_HEADER = ["Sites truly over α, of 20", "Patients at them", "Worst true FNR", "Size (stretch)"]
_DRAWN = ("pooled", "equal_weight", "lagrangian", "local", "shrinkage", "new_site", "hierarchical")
_SETS = {
    "threshold": ("thresholds alone", {**style.series(1), "linestyle": "", "markersize": 5}),
    "margin": ("with margins", {**style.series(0), "linestyle": "", "markersize": 5}),
}

Figures = dict[str, float]


def cells(figures: Figures) -> list[str]:
    return [
        of_draws(figures, "sites_over", 2),
        of_draws(figures, "patients_over", 1, 100) + "%",
        of_draws(figures, "worst_fnr", 3),
        of_draws(figures, "stretch", 2),
    ]


@style.styled()
def draw(results: dict[str, dict[str, Figures]]) -> None:
    names, legend = [*_DRAWN, "oracle"], list(_SETS.values())
    figure, axes = style.new_figure(3, height=1.9, left=0.95, gap=0.3, below=0.42, legend=legend)
    panels = {"sites_over": _HEADER[0], "patients_over": _HEADER[1], "stretch": _HEADER[3]}
    for panel, (key, title) in zip(axes, panels.items(), strict=True):
        for side, (sets, (_, look)) in zip((-0.14, 0.14), _SETS.items(), strict=True):
            values = [results[sets][name][key] for name in names]
            panel.plot(values, [row + side for row in range(len(names))], **look, clip_on=False)
        panel.set_yticks(range(len(names)), names if panel is axes[0] else [""] * len(names))
        panel.set(title=title, ylim=(len(names) - 0.5, -0.5))
        panel.axhspan(len(names) - 2.5, len(names) - 1.5, color=style.FAINT, zorder=0)
        panel.grid(axis="y")
    every = [results[sets][name] for sets in _SETS for name in names]
    style.percent_axis(axes[1].xaxis, 1.1 * max(one["patients_over"] for one in every))
    style.log_axis(axes[2].xaxis, [1, *(one["stretch"] for one in every)], "x")
    style.stamp(figure, "Real polyp frames in simulated sites, α = 0.1. Further left is better.")
    style.save(figure, ROOT / "docs/figures/real-cases.svg")


def main() -> None:
    results = json.loads((STUDIES / "real_cases.json").read_text("utf-8"))
    su = results["su"]
    for models, by_sets in results.items():
        for sets, strategies in by_sets.items():
            rows = [
                [name if name == "oracle" else f"`{name}`", *cells(f), f"{f['uncertified']:.1f}"]
                for name, f in strategies.items()
            ]
            put_table(PAGE, f"{models}-{sets}", ["Strategy", *_HEADER, "Uncertified"], rows)
    draw(su)


if __name__ == "__main__":
    main()
