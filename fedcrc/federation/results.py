"""`result.json`: all that the terminal tables, the CSV files and the report are drawn from."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import date
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from fedcrc import __version__, storage
from fedcrc.core.structure import SEPARATELY, merged
from fedcrc.errors import FedcrcError, public
from fedcrc.federation.calibration import (
    CALIBRATION_FILE,
    SYNTHETIC_NOTE,
    Calibration,
    Curves,
    Figures,
    ReviewPoint,
)
from fedcrc.federation.configurations import configurations, summary_rows
from fedcrc.federation.multi import CALIBRATIONS
from fedcrc.frames import Rows, Tabular, frame_of
from fedcrc.storage import read_json
from fedcrc.validation import TRANSIENT, Checked

if TYPE_CHECKING:
    from pandas import DataFrame

RESULT_FILE = "result.json"
_WELL_OVER = 1.5  # times alpha
By = Literal["site", "run", "configuration"]
Command = Literal["simulate", "sweep", "calibrate", "evaluate"]


@dataclass(frozen=True)
class SiteResult(Checked):
    """A site at its level. An uncertified site counts as the whole image."""

    figures: Figures | None = None  # None: it had no cases to be judged on, or gave no figures
    interval: tuple[float, float] | None = None  # 95%, for its risk
    over: bool = False  # the measured risk is above alpha
    beyond_doubt: bool = False  # and chance does not explain that
    true_risk: float | None = None
    true_stretch: float | None = None
    true_fnr: float | None = None


@dataclass(frozen=True)
class Verdict(Checked):
    """A whole federation. Means are over sites, unweighted. None: nothing to measure it on."""

    sites: int
    uncertified: int
    judged: int  # sites with figures
    over: int
    beyond_doubt: int
    risk: float | None  # of the loss that is controlled
    worst_risk: float | None
    fnr: float | None
    worst_fnr: float | None
    stretch: float | None
    fpr: float | None
    dice: float | None
    iou: float | None
    p90: float | None
    missed: int | None  # cases whose structure is missed wholly, in all
    pooled_risk: float | None  # over all patients of the certified sites
    pooled_fnr: float | None
    pooled_beyond_doubt: bool
    truly_over: int | None = None
    patients_truly_over: float | None = None  # the share of patients at those sites
    worst_true_risk: float | None = None
    worst_true_fnr: float | None = None
    true_stretch: float | None = None
    lesions: float | None = None
    patients: float | None = None
    referred: float | None = None


@dataclass(frozen=True)
class Trial(Checked):
    """One of an ensemble's candidates on held-out cases, weighted by the sites' counts."""

    risk: float
    fpr: float


@dataclass(frozen=True)
class DialPoint(Checked):
    """The same run, had its rule been asked for another alpha. It is still judged at its own."""

    asked: float
    truly_over: int
    uncertified: int
    true_stretch: float


@dataclass(frozen=True)
class Run(Checked):
    """One configuration, for one structure."""

    settings: dict[str, Any]  # strategy, alpha and seed, then every key that was swept
    calibration: Calibration
    sites: dict[str, SiteResult]
    verdict: Verdict
    trials: tuple[Trial | None, ...] = ()  # one per candidate of the calibration
    by_review: tuple[ReviewPoint, ...] = field(default=(), compare=False)
    dial: tuple[DialPoint, ...] = ()
    undealt: int = 0  # patients whom its partition gave to no site

    @property
    def strategy(self) -> str:
        """As the user named it."""
        return str(self.settings.get("strategy", self.calibration.strategy))

    def referred(self, site: str) -> float | None:
        """Its share of the cases that were measured, or else of the calibration's."""
        if (seen := self.sites[site].figures) and seen.referred is not None:
            return seen.referred
        return self.calibration.sites[site].referred

    @property
    def certified_figures(self) -> dict[str, Figures]:
        """The figures of each site that has an outline, and was measured."""
        sites = self.calibration.sites
        return {n: s.figures for n, s in self.sites.items() if s.figures and sites[n].threshold}

    @property
    def suspects(self) -> list[str]:
        """The sites that measure well over alpha, without proof."""
        limit = min(_WELL_OVER * self.calibration.alpha, (1 + self.calibration.alpha) / 2)
        over = (name for name, own in self.certified_figures.items() if own.risk >= limit)
        return [name for name in over if not self.sites[name].beyond_doubt]


@dataclass(frozen=True, repr=False)
class Result(Checked, Tabular):
    """What `simulate`, `sweep` or `evaluate` measured. A *run* is one configuration and seed.

    With several structures, each has a run of its own, with its name among the `settings`.

    Attributes:
        runs: Each has its `settings`, its `calibration`, its `sites` as they were measured, and
            the `verdict` on the whole federation.
        synthetic: Whether the data are.
        alarm: Of `evaluate`: "over" if a site, or all together, is over alpha beyond doubt;
            "well over" if one measures 1.5 alpha or more without proof; else None.
        notes: What was left out, and why.

    Raises:
        Nothing of its own. Those functions and `load` make it.

    Example:
        >>> result = fedcrc.simulate(fedcrc.Synthetic(sizes=[60, 30], truth_cases=100))
        >>> len(result.to_frame()), len(result.to_frame("run"))
        (12, 6)
    """

    command: Command
    synthetic: bool
    runs: tuple[Run, ...]
    curves: dict[str, list[float]] = field(default_factory=dict)  # each site's risk, last run
    versions: dict[str, str] = field(default_factory=dict)
    population: dict[str, Any] = field(default_factory=dict)  # the settings of a synthetic one
    date: str | None = None  # on which it was made
    trial: bool = False
    deployed: bool = False
    remarks: tuple[str, ...] = ()  # on the data, which stay with the result
    curves_by_structure: dict[str, Curves] = field(default_factory=dict)  # where there are several
    notes: Annotated[tuple[str, ...], TRANSIENT] = field(default=(), compare=False)

    @public
    def to_frame(self, by: By = "site") -> "DataFrame":  # noqa: UP037
        """A pandas frame, with a row for each run and "site", "run", or "configuration".

        They are as `sites.csv`, `sweep.csv` and `summary.csv`, which has the means over repeats.
        """
        if by not in get_args(By):
            raise FedcrcError(f'by must be "site", "run" or "configuration", not {by!r}.')
        return frame_of(self.rows(by))

    @public
    def save(self, path: str | Path) -> None:
        """Write it as JSON, like `Calibration.save`. A folder gets `result.json`."""
        storage.save(self, path, Result)

    @property
    def structures(self) -> dict[str, Result]:
        """Each structure's runs alone. Where the runs had one structure each, all are under ""."""
        runs: dict[str, list[Run]] = {}
        for run in self.runs:
            runs.setdefault(run.settings.get("structure", ""), []).append(run)
        curves = {"": self.curves, **self.curves_by_structure}
        return {
            n: replace(self, runs=tuple(own), curves=curves.get(n, {})) for n, own in runs.items()
        }

    @property
    def alarm(self) -> Literal["over", "well over"] | None:
        if any(run.verdict.beyond_doubt or run.verdict.pooled_beyond_doubt for run in self.runs):
            return "over"
        return "well over" if any(run.suspects for run in self.runs) else None

    @property
    def averaged(self) -> bool:
        """Whether it is shown by configurations, and not run by run."""
        return self.command == "sweep" or any(one.runs[1:] for one in configurations(self.runs))

    @property
    def partitioned(self) -> bool:
        """Then figures are true ones, over whole populations."""
        return all(run.settings.get("partition", "none") != "none" for run in self.runs)

    def rows(self, by: By) -> Rows:
        if by == "configuration":
            return summary_rows(configurations(self.runs))
        blank, rows = dict.fromkeys(key for run in self.runs for key in run.settings), []
        for run in self.runs:
            if by == "run":
                own = [{"n0": run.calibration.learned.get("n0"), **vars(run.verdict)}]
            else:
                own = [_site_row(run, name, self.command == "evaluate") for name in run.sites]
            rows += [
                blank | run.settings | {"loss": run.calibration.loss.name} | row for row in own
            ]
        return rows

    def _rows(self) -> Rows:
        if any(one.runs[1:] for one in configurations(self.runs)):
            return self.rows("configuration")
        return self.rows("run" if len(self.runs) > len(self.structures) else "site")

    def _caption(self) -> list[str]:
        alone = {n: own.runs[0] for n, own in self.structures.items() if len(own.runs) == 1}
        promise = merged({name: run.calibration.promise.split("\n") for name, run in alone.items()})
        promise += [SEPARATELY] if len(self.structures) > 1 else []
        return [SYNTHETIC_NOTE if self.synthetic else "", *self.remarks, *promise, *self.notes]


def _site_row(run: Run, name: str, tested: bool) -> dict[str, Any]:
    site, judged = run.calibration.sites[name], run.sites[name]
    seen = {f.name: getattr(judged.figures, f.name, None) for f in fields(Figures)}
    low, high = judged.interval or (None, None)
    by_voxels = run.calibration.loss.name == "voxels"
    return {
        "site": name,
        **{k: getattr(site, k) for k in ("n", "status", "threshold", "margin", "basis", "weight")},
        "held_out": seen["n"],
        "risk": seen["risk"],
        "risk_low": low,
        "risk_high": high,
        "fnr": seen["fnr"],
        "fnr_low": low if by_voxels else None,
        "fnr_high": high if by_voxels else None,
        **{key: seen[key] for key in ("lesions", "patients", "specks")},
        "referred": run.referred(name),
        **{key: seen[key] for key in ("stretch", "fpr", "dice", "iou", "p90", "missed")},
        "over": int(judged.over),
        "beyond_doubt": int(judged.beyond_doubt),
        "true_risk": judged.true_risk,
        "true_fnr": judged.true_fnr,
        "true_stretch": judged.true_stretch,
        **{key: seen[key] for key in ("volume", *(("finding", "more") if tested else ()))},
    }


def new_result(
    command: Command, runs: Sequence[Run], curves: Mapping[str, Curves] | None = None, **more: Any
) -> Result:
    """With today's date, and the versions that made it. `curves` are by structure."""
    if curves:
        more |= (
            {"curves_by_structure": curves}
            if len(curves) > 1
            else {"curves": next(iter(curves.values()))}
        )
    used = ("flwr", "ray", "hydra-core", "numpy", "numba", "scipy")
    versions = {"fedcrc": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in used if name != "ray" or find_spec(name)}
    synthetic, today = any(run.calibration.synthetic for run in runs), date.today().isoformat()
    return Result(command, synthetic, tuple(runs), versions=versions, date=today, **more)


@public
def load(path: str | Path) -> Any:
    """Open a calibration or a result that any release of fedcrc stored.

    Args:
        path: A JSON file. Of a folder, its `calibration.json`, or else its `result.json`.

    Returns:
        A `Calibration`, a `MultiCalibration` or a `Result`, whichever the file holds.

    Raises:
        FedcrcError: If the file is missing, damaged, or of a later format.

    Example:
        >>> made = fedcrc.calibrate([fedcrc.testing.example_site("north", 40)], out="run")
        >>> fedcrc.load("run") == made
        True
    """
    path = Path(path).expanduser()
    result = (path / RESULT_FILE).exists() and not (path / CALIBRATION_FILE).exists()
    return opened(path, *((Result,) if result else (*CALIBRATIONS, Result)))


def opened[T](given: Any, *kinds: type[T]) -> T:
    """One of these kinds: as it is, or from its file or folder."""
    if isinstance(given, kinds):
        return given
    if not isinstance(given, str | int | Path):
        raise FedcrcError(f"Give a {kinds[0].__name__} or its file, not a {type(given).__name__}.")
    if (path := Path(str(given)).expanduser()).is_dir():
        path /= f"{kinds[0].__name__.lower()}.json"
    if not path.exists():
        raise FedcrcError(f"{path} does not exist. Give the file or folder that fedcrc wrote.")
    if not _is_whole(stored := read_json(path, *kinds)):
        raise FedcrcError(f"{path} lacks runs, sites or levels. Use the file as fedcrc wrote it.")
    return stored


def _is_whole(stored: Any) -> bool:
    if not isinstance(stored, Result):
        return bool(stored.structures) and all(own.sites for own in stored.structures.values())
    return (
        bool(runs := stored.runs)
        and all(run.sites and run.sites.keys() == run.calibration.sites.keys() for run in runs)
        and all(len(run.trials) in (0, len(run.calibration.candidates)) for run in runs)
        and all(isinstance(run.settings.get("structure", ""), str) for run in runs)
        and all(
            len(curve) == own.runs[-1].calibration.grid.size
            for own in stored.structures.values()
            for curve in own.curves.values()
        )
    )
