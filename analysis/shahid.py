"""python -m analysis.shahid [FOLDER]

Rewrites the tables of docs/results/shahid.md, or prints those of another sweep's folder.
"""

import sys
from pathlib import Path
from statistics import median

from analysis.runs import read, verdict, where
from analysis.tables import put_table

PAGE = "docs/results/shahid.md"
ALPHAS = (0.05, 0.1, 0.15, 0.2)


def shrinkage(n0: object, **more: object) -> dict[str, object]:
    return {"strategy": "shrinkage", "n0": n0, "correction": True, "size": 200, **more}


# Each row: its runs, and the paper's sites over, worst FNR and stretch where it gives them.
MAIN = {
    "pooled": ({"strategy": "pooled"}, "8.0 / 0.178 / 1.46"),
    "local": ({"strategy": "local"}, "1.3 / 0.111 / 83.2"),
    "equal_weight": ({"strategy": "equal_weight"}, ""),
    "threshold_average": ({"strategy": "threshold_average"}, ""),
    "shrinkage, n0 = 9": (shrinkage(9), "1.3 / – / 28.8"),
    "shrinkage, n0 = 15": (shrinkage(15), "2.7 / – / 4.4"),
    "shrinkage, n0 = 19": (shrinkage(19), "2.7 / 0.125 / 2.0"),
    "shrinkage, n0 = loso": (shrinkage("loso"), ""),
    "conservative, n0 = 9": ({"strategy": "conservative"}, "0 / – / 67.3"),
    "lagrangian": ({"strategy": "lagrangian", "cap": None}, "12.3 / 0.351 / 1.4"),
    "lagrangian, cap 0.03": ({"strategy": "lagrangian", "cap": 0.03}, "2.7 / – / 71.6"),
    "hierarchical with margins (ours)": ({"strategy": "hierarchical"}, ""),
}
ABLATIONS = {
    **{
        f"no correction, n0 = {n0}": (
            shrinkage(n0, correction=False),
            "8.0 to 9.3 / 0.173 to 0.181 / –",
        )
        for n0 in (9, 15, 19)
    },
    **{
        f"{size} levels, n0 = 15": (shrinkage(15, size=size), f"– / – / {stretch}")
        for size, stretch in ((50, 35.7), (100, 6.8), (500, 3.0))
    },
}
COLUMNS = {
    "Sites over": ("over", 1),
    "Worst FNR": ("worst_fnr", 3),
    "Stretch": ("stretch", 1),
    "Uncertified": ("uncertified", 1),
    "Truly over": ("truly_over", 1),
    "Worst true FNR": ("worst_true_fnr", 3),
}


def main() -> None:
    own = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
    runs, page = read(own or "shahid").runs, None if own else PAGE
    for name, rows in (("main", MAIN), ("ablations", ABLATIONS)):
        lines = [
            [label, *(verdict(where(runs, alpha=0.1, **key), *c) for c in COLUMNS.values()), paper]
            for label, (key, paper) in rows.items()
        ]
        put_table(page, name, ["", *COLUMNS, "Published: over / worst / stretch"], lines)

    def cell(key: dict[str, object], alpha: float) -> str:
        own = where(runs, alpha=alpha, **key)
        return " / ".join(verdict(own, figure, 1) for figure in ("over", "truly_over", "stretch"))

    labels = ("pooled", "local", "shrinkage, n0 = 19", "shrinkage, n0 = loso")
    lines = [[label, *(cell(MAIN[label][0], alpha) for alpha in ALPHAS)] for label in labels]
    chosen = (where(runs, alpha=alpha, **shrinkage("loso")) for alpha in ALPHAS)
    picks = (f"{median(r.calibration.learned['n0'] for r in own):g}" for own in chosen)
    put_table(
        page,
        "alpha",
        ["", *(f"α = {a}" for a in ALPHAS)],
        [*lines, ["Median n0 that loso chose", *picks]],
    )
    dial = [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 25, 30, 40, 50]
    lines = [
        [title, *(verdict(where(runs, alpha=0.1, **shrinkage(n0)), *COLUMNS[title]) for n0 in dial)]
        for title in ("Sites over", "Truly over", "Stretch")
    ]
    put_table(page, "dial", ["n0", *map(str, dial)], lines)


if __name__ == "__main__":
    main()
