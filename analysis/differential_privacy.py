"""The tables and the figure of `simulations.differential_privacy`."""

import json

import numpy as np

from analysis.tables import ROOT, STUDIES, of_draws, put_table
from fedcrc.report import style

PAGE = "docs/results/differential-privacy.md"
REFERENCE_PATIENT_COUNT = 614


def format_epsilon(epsilon: float | None) -> str:
    return "no noise" if epsilon is None else f"ε = {epsilon:g}"


def group_rows(rows: list[dict], key: str) -> dict[object, list[dict]]:
    values = dict.fromkeys(row[key] for row in rows)
    return {value: [row for row in rows if row[key] == value] for value in values}


@style.styled()
def draw_sizes(rows: list[dict]) -> None:
    line_styles = {e: style.series(i) for i, e in enumerate(group_rows(rows, "epsilon"))}
    legend = [(format_epsilon(epsilon), line) for epsilon, line in line_styles.items()]
    figure, axes = style.new_figure(3, height=1.9, below=0.6, legend=legend)
    patient_counts = list(group_rows(rows, "patients"))
    for panel, (name, strategy_rows) in zip(
        axes, group_rows(rows, "strategy").items(), strict=True
    ):
        for epsilon, line in group_rows(strategy_rows, "epsilon").items():
            sizes, errors = np.transpose([(row["stretch"], row["stretch_error"]) for row in line])
            panel.errorbar(patient_counts, sizes, 1.96 * errors, **line_styles[epsilon])
        panel.set(title=name, xlabel="Calibration patients", xscale="log")
        panel.set_xticks(patient_counts, map(str, patient_counts))
        panel.set_xticks([], minor=True)
        style.log_axis(panel.yaxis, [1, *(row["stretch"] for row in rows)], "x")
    axes[0].set(ylabel="Size (stretch)")
    style.stamp(figure, "Real polyp frames in simulated sites, α = 0.1. Bars are 95% intervals.")
    style.save(figure, ROOT / "docs/figures/differential-privacy.svg")


def main() -> None:
    rows = json.loads((STUDIES / "differential_privacy.json").read_text("utf-8"))
    put_table(
        PAGE,
        "epsilon",
        ["Strategy", "Noise", "Size", "Over no noise", "True FNR", "Violations", "Uncertified"],
        [
            [
                f"`{row['strategy']}`",
                format_epsilon(row["epsilon"]),
                of_draws(row, "stretch", 2),
                of_draws(row, "ratio", 3),
                of_draws(row, "risk", 4),
                of_draws(row, "violations", 1, 100) + "%",
                f"{row['uncertified']:.1%}",
            ]
            for row in group_rows(rows, "patients")[REFERENCE_PATIENT_COUNT]
        ],
    )
    mixture_rows = group_rows(rows, "strategy")["mixture"]
    put_table(
        PAGE,
        "patients",
        ["Patients", *map(format_epsilon, group_rows(rows, "epsilon"))],
        [
            [patient_count, *(of_draws(row, "stretch", 2) for row in line)]
            for patient_count, line in group_rows(mixture_rows, "patients").items()
        ],
    )
    draw_sizes(rows)


if __name__ == "__main__":
    main()
