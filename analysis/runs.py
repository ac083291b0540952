"""A finished sweep, averaged over its seeds."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from analysis.tables import STUDIES, with_error
from fedcrc.federation.configurations import standard_error
from fedcrc.federation.results import Result, Run
from fedcrc.storage import read_json


def read(name: str | Path) -> Result:
    return read_json(STUDIES / name / "result.json", Result)


def where(runs: Sequence[Run], **wanted: object) -> list[Run]:
    """The runs with these values, of the calibration's own fields or of its strategy's options."""

    def values(run: Run) -> dict[str, object]:
        made = run.calibration
        return {
            "strategy": made.strategy,
            "alpha": made.alpha,
            "size": made.grid.size,
            **made.options,
        }

    found = [run for run in runs if wanted.items() <= values(run).items()]
    if not found:
        raise SystemExit(f"The sweep has no run with {wanted}.")
    return found


def mean(values: Sequence[float], digits: int, scale: float = 1) -> str:
    return with_error(fmean(values), standard_error(values), digits, scale)


def verdict(runs: Sequence[Run], figure: str, digits: int) -> str:
    values = [getattr(run.verdict, figure) for run in runs]
    return "–" if None in values else mean(values, digits)
