"""The table and the figure of `simulations.heterogeneity`."""

import json
from operator import itemgetter
from typing import Any

from analysis.tables import ROOT, STUDIES, of_draws, put_table
from fedcrc.report import style

Row = dict[str, Any]


@style.styled()
def draw(rows: list[Row]) -> None:
    legend = [(name, style.series(i)) for i, name in enumerate(rows[0]["strategies"])]
    figure, axes = style.new_figure(2, 2, height=1.5, legend=legend)
    stretches = [one["stretch"] for row in rows for one in row["strategies"].values()]
    columns = [
        ("shift", "How much sites differ (data.shift)", [r for r in rows if r["sites"] == 20]),
        ("sites", "Sites", [r for r in rows if r["shift"] == 1]),
    ]
    for over, size, (key, label, shown) in zip(axes[:2], axes[2:], columns, strict=True):
        shown.sort(key=itemgetter(key))
        x = [row[key] for row in shown]
        for name, look in legend:
            over.plot(x, [r["strategies"][name]["sites_over"] / r["sites"] for r in shown], **look)
            size.plot(x, [r["strategies"][name]["stretch"] for r in shown], **look)
        over.set(title="Sites truly over α", xlabel=label, xticks=x)
        size.set(title="Size (stretch)", xlabel=label, xticks=x)
        style.percent_axis(over.yaxis, 0.5)
        style.log_axis(size.yaxis, stretches, "x")
    style.stamp(figure, "Synthetic data, α = 0.1")
    style.save(figure, ROOT / "docs/figures/heterogeneity.svg")


def main() -> None:
    rows = json.loads((STUDIES / "heterogeneity.json").read_text("utf-8"))
    header = ["Shift", "Sites", *rows[0]["strategies"]]
    table = [
        [
            row["shift"],
            row["sites"],
            *(
                f"{of_draws(one, 'sites_over', 1, 100 / row['sites'])}%, "
                f"{of_draws(one, 'stretch', 1)}"
                for one in row["strategies"].values()
            ),
        ]
        for row in rows
    ]
    put_table("docs/results/limits-of-borrowing.md", "heterogeneity", header, table)
    draw(rows)


if __name__ == "__main__":
    main()
