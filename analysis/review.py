"""python -m analysis.review: the tables of docs/results/review.md, from its three studies."""

import json

from analysis.tables import STUDIES, of_draws, put_table

PAGE = "docs/results/review.md"


def review(results: dict) -> None:
    rows = (
        [
            name,
            label,
            of_draws(f, "sites_over", 2),
            of_draws(f, "patients_over", 1, 100),
            of_draws(f, "stretch", 2),
        ]
        for name, by_share in results["federation"].items()
        for label, f in by_share.items()
    )
    header = ["Maps", "`review`", "Sites over, of 20", "Patients at them, %", "Stretch"]
    put_table(PAGE, "federation", header, rows)
    rows = (
        [
            name,
            *(
                f"{of_draws(f, 'over', 1, 100)}%, {of_draws(f, 'stretch', 1)}"
                for f in by_share.values()
            ),
        ]
        for name, by_share in results["sites"].items()
    )
    put_table(PAGE, "sites", ["Data", *(f"`review` {n}" for n in results["sites"]["lgg"])], rows)


def drift(results: dict) -> None:
    rows = (
        [
            f"{name}, {own['cases']}",
            f"{own['fnr']:.2f}" if "fnr" in own else "",
            f"{own['draws']:,}",
            *([f"{rate:.1%}" for rate in own["alarms"]] + [""])[:4],
        ]
        for name, every in results.items()
        for own in every
    )
    put_table(
        PAGE, "drift", ["New cases", "Their FNR", "Draws", "Batch of 5", "10", "20", "50"], rows
    )


def projection(results: list[dict]) -> None:
    rows = (
        [
            own["site"],
            f"{own['have']} + {own['more']}",
            f"{own['chance']:.0%} / {own['certified']:.0%}",
            f"{own['projected']:.1f} / {own['real']:.1f}",
            f"{own['inside']:.0%}",
            f"{own['above']:.0%}",
        ]
        for own in results
    )
    header = ["Site", "Patients", "Certified: projected / real", "Stretch: projected / real"]
    put_table(PAGE, "projection", [*header, "Inside the 80% range", "Above it"], rows)


if __name__ == "__main__":
    for study in (review, drift, projection):
        study(json.loads((STUDIES / f"{study.__name__}.json").read_text("utf-8")))
