"""The tables of `simulations.misfit`, which must have been run with the data folder."""

import json

from analysis.tables import STUDIES, put_table

PAGE = "docs/results/limits-of-borrowing.md"

Rates = dict[str, float]


def _both(kinds: list[Rates], key: str, over: str | None = None) -> str:
    """On real frames (the last), and in brackets the worst of the synthetic losses."""
    shares = [k[key] / (k[over] if over else 1) if not over or k[over] else None for k in kinds]
    worst = max((share for share in shares[:-1] if share is not None), default=None)
    real, synthetic = ("–" if s is None else f"{s:.0%}" for s in (shares[-1], worst))
    return f"{real} ({synthetic})"


def main() -> None:
    results = json.loads((STUDIES / "misfit.json").read_text("utf-8"))
    if "polyps" not in results:
        raise SystemExit("Run `python -m simulations.misfit DATA_FOLDER` first.")
    real = results["polyps"]
    scenarios = {
        label: [kind["scenarios"][label] for kind in results.values()]
        for label in real["scenarios"]
    }
    columns = {
        "Sites over": "over",
        "A watched site over": "watched_over",
        "The same under `shrinkage`": "watched_over_shrinkage",
    }
    put_table(
        PAGE,
        "misfit",
        ["Federation", *columns, "Its mean true FNR"],
        [
            [label, *(_both(k, key) for key in columns.values()), f"{k[-1]['watched_risk']:.3f}"]
            for label, k in scenarios.items()
        ],
    )
    put_table(
        PAGE,
        "marks",
        [
            "Federation",
            "Sites marked",
            "Marked and over",
            "Over, of the marked",
            "Wrong marks at watched sites",
            "`strict`: over",
            "`strict`: uncertified",
        ],
        [
            [
                label,
                f"{k[-1]['marked']:.0%}",
                _both(k, "marked_and_over"),
                _both(k, "marks_over", "marks"),
                f"{k[-1]['watched_marks_over']:.0f} of {k[-1]['watched_marks']:.0f}",
                _both(k, "strict_over"),
                f"{k[-1]['strict_uncertified']:.0%}",
            ]
            for label, k in scenarios.items()
        ],
    )
    rows = []
    for sites, by_cases in real["unlabelled"].items():
        for cases in by_cases:
            k = [kind["unlabelled"][sites][cases] for kind in results.values()]
            served = f"{k[-1]['served']:.0%}"
            rows.append([sites, cases, served, _both(k, "over"), _both(k, "over", "served")])
    header = ["Sites with labels", "Cases at each", "Gets a level", "Over", "Over, if it gets one"]
    put_table(PAGE, "unlabelled", header, rows)
    rows = [
        [name, *(f"{one['far_worse']:.0%}, {one['stretch']:.2f}x" for one in variants.values())]
        for name, variants in real["variants"].items()
    ]
    put_table(PAGE, "variants", ["Cases", *next(iter(real["variants"].values()))], rows)


if __name__ == "__main__":
    main()
