"""A result's runs, grouped over seeds. Nothing else is ever averaged."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcrc.frames import Rows

if TYPE_CHECKING:
    from fedcrc.federation.results import Run

SEED_KEYS = ("seed", "data.seed")
_SHARES = ("share_truly_over", "share_over", "share_uncertified")
_PAIRED = (
    *_SHARES,
    "truly_over",
    "over",
    "patients_truly_over",
    "worst_true_risk",
    "true_stretch",
    "stretch",
)
_USUAL_ALPHA = 0.1


@dataclass(frozen=True, eq=False)
class Configuration:
    settings: dict[str, Any]  # without the seeds
    runs: tuple[Run, ...]

    def values(self, figure: str) -> list[float]:
        """A field of the verdict, per seed. Empty if any seed lacks it."""
        values = [_figure(run, figure) for run in self.runs]
        return [] if None in values else values

    def mean(self, figure: str) -> float | None:
        return fmean(values) if (values := self.values(figure)) else None

    def error(self, figure: str) -> float | None:
        return standard_error(self.values(figure))

    def differences(self, other: Configuration, figure: str) -> list[float]:
        """Seed by seed, so that the luck of a draw cancels. Empty unless they had the same ones."""
        own, theirs = (
            dict(zip(map(_seeds, one.runs), one.values(figure), strict=False))
            for one in (self, other)
        )
        return [own[seed] - theirs[seed] for seed in own] if own.keys() == theirs.keys() else []

    def label(self, keys: Collection[str]) -> str:
        """These of its settings, as they are typed."""
        return " ".join(
            str(value)
            if key == "strategy"
            else f"{key.removeprefix('strategy.')}={'null' if value is None else value}"
            for key, value in self.settings.items()
            if key in keys
        )


def _figure(run: Run, name: str) -> Any:
    """`share_over` is `over` as a share of the sites."""
    value = getattr(run.verdict, name.removeprefix("share_"))
    return value / run.verdict.sites if value is not None and name.startswith("share_") else value


def _seeds(run: Run) -> object:
    return tuple(run.settings.get(key) for key in SEED_KEYS)


def standard_error(values: Sequence[float]) -> float | None:
    return float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None


def compute_t_quantile(sample_count: int) -> float:
    """Return the standard errors that a 95% Student t interval of a mean extends each way."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(sample_count - 1, 0.975))


def compute_half_width(values: Sequence[float]) -> float:
    """Return half the width of the mean's 95% Student t interval, or 0 for a single value."""
    error = standard_error(values)
    return error * compute_t_quantile(len(values)) if error else 0


def configurations(runs: Sequence[Run]) -> list[Configuration]:
    groups: dict[str, tuple[dict[str, Any], list[Run]]] = {}
    for run in runs:
        settings = {key: value for key, value in run.settings.items() if key not in SEED_KEYS}
        groups.setdefault(repr(settings), (settings, []))[1].append(run)
    return [Configuration(settings, tuple(own)) for settings, own in groups.values()]


def varied(every: Sequence[Configuration]) -> list[str]:
    """The keys in which they differ."""
    keys = dict.fromkeys(key for one in every for key in one.settings)
    return [key for key in keys if len({repr(one.settings.get(key)) for one in every}) > 1]


def truth_known(every: Sequence[Configuration]) -> bool:
    return all(one.values("truly_over") for one in every)


def task_keys(every: Sequence[Configuration]) -> list[str]:
    """The swept keys that change the task, where the others change how it is met."""
    return [
        key
        for key in varied(every)
        if key.split(".")[0]
        in ("alpha", "data", "loss", "structures", "review", "privacy", "partition", "variant")
    ]


def contenders(every: Sequence[Configuration]) -> list[Configuration]:
    """Those that share one task, best first: fewest sites over or uncertified, then least size."""
    first = min(every, key=lambda one: abs(one.runs[0].calibration.alpha - _USUAL_ALPHA))
    keys = task_keys(every)
    rivals = [one for one in every if one.label(keys) == first.label(keys)]
    over = "truly_over" if truth_known(rivals) else "over"

    def rank(one: Configuration) -> tuple[float, float]:
        failed = (one.mean(over) or 0) + (one.mean("uncertified") or 0)
        return round(failed, 9), one.mean("stretch") or float("inf")

    return sorted(rivals, key=rank)


def references(every: Sequence[Configuration]) -> list[Configuration]:
    """What each is held against: the last one that differs from it in its strategy alone."""

    def setting(one: Configuration) -> str:
        return repr(
            sorted((k, repr(v)) for k, v in one.settings.items() if k.split(".")[0] != "strategy")
        )

    last = {setting(one): one for one in every}
    return [last[setting(one)] for one in every]


def summary_rows(every: Sequence[Configuration]) -> Rows:
    """Means over repeats with their standard errors, and paired differences between strategies."""
    blank, rows = dict.fromkeys(key for one in every for key in one.settings), []
    for one, other in zip(every, references(every), strict=True):
        row = blank | one.settings | {"repeats": len(one.runs)}
        for figure in (*_SHARES, *vars(one.runs[0].verdict)):
            row |= {figure: one.mean(figure), f"{figure}_se": one.error(figure)}
        row["reference"] = other.label(
            [key for key in other.settings if key.startswith("strategy")]
        )
        for figure in _PAIRED:
            paired = one.differences(other, figure)
            row[f"{figure}_diff"] = fmean(paired) if paired else None
            row[f"{figure}_diff_se"] = standard_error(paired)
        rows.append(row)
    return rows
