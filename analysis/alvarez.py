"""python -m analysis.alvarez: the tables of docs/results/ensembles.md."""

from collections.abc import Sequence

from analysis.runs import mean, read, where
from analysis.tables import put_table
from fedcrc.federation.results import Run, Trial

PAGE = "docs/results/ensembles.md"
MODELS = ("pranet", "su")


def trials(runs: Sequence[Run], name: str | None) -> list[Trial]:
    """Held-out figures of one trajectory, or (None) of the chosen one, wherever it passed."""
    return [
        trial
        for run in runs
        for one, trial in zip(run.calibration.candidates, run.trials, strict=True)
        if trial and (one.trajectory.describe(MODELS) == name if name else one.chosen)
    ]


def cell(runs: Sequence[Run], name: str | None, figure: str = "fpr") -> str:
    if not (passed := trials(runs, name)):
        return "–"
    share = f" ({len(passed)})" if len(passed) < len(runs) else ""
    return mean([getattr(trial, figure) for trial in passed], 3) + share


def table(study: str, columns: dict[str, dict[str, float]]) -> None:
    runs, lines = read(f"alvarez/{study}").runs, []
    for family in ("blends", "votes"):
        groups = [where(runs, family=family, **key) for key in columns.values()]
        names = [one.trajectory.describe(MODELS) for one in groups[0][0].calibration.candidates]
        shown = [name for name in names if family == "blends" or name not in MODELS]
        lines += [[name, *(cell(group, name) for group in groups)] for name in shown]
        lines.append([f"**chosen of the {family}**", *(cell(group, None) for group in groups)])
        lines.append(["its held-out FNR", *(cell(group, None, "risk") for group in groups)])
    put_table(PAGE, study, ["Held-out FPR", *columns], lines)


def main() -> None:
    pairs = [
        (0.1, 0.1),
        (0.1, 0.2),
        (0.15, 0.05),
        (0.15, 0.1),
        (0.15, 0.2),
        (0.2, 0.05),
        (0.2, 0.1),
        (0.2, 0.2),
    ]
    columns = {f"α {a}, δ {d}": {"alpha": a, "delta": d} for a, d in [(0.1, 0.05), *pairs]}
    table("federation", columns)
    table("one_site", columns)
    table("defaults", {"α 0.1, δ 0.1": {}})


if __name__ == "__main__":
    main()
