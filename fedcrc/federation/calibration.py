"""A calibration: each site's level, and the promise that comes with it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from numpy.typing import ArrayLike
from pydantic import Field

from fedcrc import storage
from fedcrc.core.case import Inputs
from fedcrc.core.doubt import Review
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Alpha, Grid, Scoring, Sets, Share, Trajectory, Unit, build_levels
from fedcrc.core.loss import BuiltIn, Loss
from fedcrc.core.structure import Name, noun
from fedcrc.core.table import CaseTable, Empty, case_doubts, case_marks, get_patient_keys
from fedcrc.data.case import Arrays
from fedcrc.errors import FedcrcError, listed, nearest, public
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.frames import Rows, Tabular
from fedcrc.validation import TRANSIENT, Checked, parse

if TYPE_CHECKING:
    from fedcrc.federation.drawing import Outline

CALIBRATION_FILE = "calibration.json"
SYNTHETIC_NOTE = "The data are synthetic: these figures describe no real model or hospital."


BLANKS_KEPT = (
    "Cases where no voxel reaches a half are not referred, since they would use up the share, "
    "which is then of the other cases. What they miss counts against alpha. A larger review may "
    "take them in."
)
Pick = tuple[int, int]  # trajectory, level
DASH = "–"
Count = Annotated[int, Field(ge=0, le=10**9)]
Missed = Literal["fnr", "lesions", "patients"]  # every result shows these, whichever is controlled
Figure = Literal[
    "risk", Missed, "specks", "stretch", "fpr", "dice", "iou", "p90", "missed", "volume"
]
MISSED: dict[Missed, BuiltIn] = {"fnr": "voxels", "lesions": "lesions", "patients": "patients"}
Curves = dict[str, list[float]]  # each site's risk, by level
Status = Literal["calibrated", "uncertified", "undisclosed"]  # the last: only the site knows
Finding = Literal["holds", "over", "unknown"]  # of a calibration, on a site's new cases

DOUBT = 0.05  # the chance that any site is wrongly called over, and that an interval misses


@dataclass(frozen=True)
class SiteCalibration(Checked):
    n: Count  # patients with the structure that it was calibrated on
    status: Status
    threshold: Annotated[float, Field(gt=0, le=1)] | None
    margin: Annotated[float, Field(ge=0)]
    trajectory: Trajectory
    inputs: Inputs
    basis: Literal["own cases", "borrowed"] | None = None
    weight: Share | None = None  # that the strategy gave the site's own cases
    reason: str | None = None  # why it is uncertified, and what would help
    cases: Count = 0
    empty: Count = 0  # of the cases, those without the structure
    unpaired: Count = 0
    withheld: bool = False  # under its minimum count, so it sent no summaries
    digest: Annotated[str, Field(pattern="^([0-9a-f]{32})?$")] = ""  # of its set of cases
    kind: Kind = field(default_factory=Kind)
    copies: Count = 0  # cases that repeated another, and are not among `cases`
    stretch: Annotated[float, Field(ge=0)] | None = None  # on those cases, where the site gave it
    fnr: Share | None = None  # likewise, and the next two
    lesions: Share | None = None
    patients: Share | None = None
    undrawn: Count = 0  # cases where the structure was not drawn, which are not among `cases`
    referred: Share | None = None  # the share of its cases that go to a person; likewise
    thinned: Count = 0  # further patients that it left out, so that none can be singled out
    unlike: bool = False  # so much worse than the rest that it may not borrow from them
    raised: bool = False  # in a hospital's own copy: its cases failed the rule's level
    excluded: Count = 0  # cases that `data.exclude` names, which are not among `cases`

    def __post_init__(self) -> None:
        if (self.status == "calibrated") != (self.threshold is not None):
            raise FedcrcError("A site has a threshold if, and only if, it is calibrated.")

    @property
    def new_inputs(self) -> Inputs:
        """How new cases are read. After a calibration on volumes, a thin array is one too."""
        return replace(self.inputs, slices=self.inputs.slices or self.kind.axes == (3,))


@dataclass(frozen=True)
class Candidate(Checked):
    """The smallest set that passed along one trajectory of an ensemble."""

    site: str | None  # None: the whole federation
    trajectory: Trajectory
    threshold: float | None  # None: nothing passed
    margin: float
    risk: float | None
    fpr: float | None
    chosen: bool
    entrant: bool = True  # false: a model that is shown for comparison, and cannot be chosen


@dataclass(frozen=True)
class Figures(Checked):
    """What a site reports of its cases at one level. None: not asked for, or not given."""

    n: int  # patients that the risk is a mean of
    risk: float  # of the loss that is controlled
    stretch: float | None = None
    fpr: float | None = None
    dice: float | None = None
    iou: float | None = None
    p90: float | None = None  # the 90th percentile of FNR
    missed: float | None = None  # cases whose structure is missed wholly
    reused: int | None = None  # cases that were calibrated on; None if that cannot be told
    volume: float | None = None  # of the outline, in millilitres
    finding: Finding | None = None  # on new cases
    more: int | None = None  # patients that would settle an open finding, if that can be told
    fnr: float | None = None  # the share of voxels missed
    lesions: float | None = None  # the share of lesions missed
    patients: float | None = None  # the share of patients over the limit
    specks: float | None = None  # parts of masks that are too small to count as lesions
    referred: float | None = None  # the share of cases that go to a person, and are in no figure


@dataclass(frozen=True)
class ReviewPoint(Checked):
    """The outlines, had so much review been asked for. Sizes are of the certified sites."""

    share: float
    uncertified: int
    stretch: float | None  # the mean
    largest: float | None


@dataclass(frozen=True, repr=False)
class Calibration(Checked, Tabular):
    """Each site's outline, and the promise that comes with it. `to_frame()` has a row per site.

    Attributes:
        sites: By name. Each has a `status` ("calibrated", "uncertified", or "undisclosed" where a
            real site keeps its level to itself), a `threshold` (None unless calibrated), a
            `margin`, `n` patients with the structure, a `basis` ("own cases" where those alone are
            known to support its level, else "borrowed"), a `stretch` (its outlines' size over the
            structure's), and any `reason` why it is uncertified. Its `fnr`, `lesions` and
            `patients` are the three losses on its calibration cases.
        new_site: The same for a hospital that took no part, where the strategy has a level for one.
        unit: Of the margins: "mm", or "diagonal" for a share of the image's diagonal.
        alpha, loss, strategy, options: What was asked for.
        review: None, or the `share` asked for and the `cutoff`: cases with more doubt go to a
            person, and the promise is about the rest. Each site has its share `referred`.
        privacy: None, or the `Privacy` of the totals. Simulated noise also has a `noise_seed`.
        structure: The name of what is outlined, or "".
        guarantee, assumption: The promise in words, and what it rests on.
        proven: Whether that promise is a theorem, or only an aim.

    Raises:
        Nothing of its own. `calibrate` and `load` make it.

    Example:
        >>> calibration = fedcrc.calibrate([fedcrc.testing.example_site("north", 40)], "local")
        >>> calibration.sites["north"].status, calibration.unit
        ('calibrated', 'mm')
        >>> calibration.save("calibration.json")
    """

    alpha: Alpha
    strategy: str
    options: dict[str, Any]  # the strategy's settings
    guarantee: str
    assumption: str
    per_site: bool
    sets: Sets
    grid: Grid
    unit: Unit | None
    empty: Empty
    sites: dict[str, SiteCalibration]
    new_site: SiteCalibration | None = None  # for a hospital that took no part
    learned: dict[str, float] = field(default_factory=dict)  # such as n0
    candidates: tuple[Candidate, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)  # site: why, in a partial run
    proven: bool = False  # as in `Guarantee`
    confidence: Share | None = None
    loss: Loss = field(default_factory=Loss)
    structure: Name = ""
    # By site, a digest of each case. It is in the file that `apply` is given, and in no message.
    calibrated_on: dict[str, tuple[str, ...]] = field(default_factory=dict)

    doubts: dict[str, tuple[Share, ...]] = field(default_factory=dict)  # likewise, sorted
    review: Review | None = None
    # By site, a short hash of each named patient. Like `calibrated_on`, it is in no message.
    patient_keys: dict[str, tuple[str, ...]] = field(default_factory=dict)
    trial: bool = False  # made with trial=true, so no hospital has approved it
    privacy: Privacy | None = None
    noise_seed: Annotated[int, Field(ge=0)] | None = None  # None: deployed sites drew any noise
    # What the run that made it saw: each site's figures, its risk along its trajectory, and news.
    figures: Annotated[dict[str, Figures], TRANSIENT] = field(default_factory=dict, compare=False)
    curves: Annotated[Curves, TRANSIENT] = field(default_factory=dict, compare=False)
    notes: Annotated[tuple[str, ...], TRANSIENT] = field(default=(), compare=False)
    by_review: Annotated[tuple[ReviewPoint, ...], TRANSIENT] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.unit is None and any(site.margin for site in self.sites.values()):
            raise FedcrcError("A margin needs a unit.")

    @public
    def predict(
        self,
        probabilities: ArrayLike | Mapping[str, ArrayLike],
        site: str | None = None,
        spacing: ArrayLike | None = None,
        *,
        new_site: bool = False,
        within: ArrayLike | None = None,
        **reading: Any,
    ) -> "Outline":  # noqa: UP037
        """Draw one new case's outline, exactly as `apply` does for a file.

        Args:
            probabilities: As in `Site.add`. They are read as the calibrated ones were.
            site: Whose outline to draw. It may be left out where there is one site.
            spacing: Millimetres between voxels, along each spatial axis.
            new_site: Whether to serve a hospital that took no part.
            within: The case's body or organ mask, if the calibration was made with such masks.
            **reading: `values`, `activation`, `model_version`, `background` or `reviewed`, as
                in `Files`.

        Raises:
            FedcrcError: If the site is uncertified, or the case is unlike the calibrated ones.
        """
        from fedcrc.federation.drawing import predict

        case = Arrays(probabilities, None, spacing, within)
        return predict(self.structures, site, new_site, case, reading)[self.structure]

    @public
    def save(self, path: str | Path) -> None:
        """Write it as JSON, for `load` and the commands. A folder gets `calibration.json`.

        It replaces an earlier calibration there, unless that is part of a run's `out` folder.
        """
        from fedcrc.federation.multi import CALIBRATIONS

        storage.save(self, path, *CALIBRATIONS)

    def _rows(self) -> Rows:
        keys = (
            "n",
            "status",
            "threshold",
            "margin",
            "basis",
            "weight",
            "stretch",
            *MISSED,
            "referred",
            "reason",
        )
        return [
            {"site": name, "outline": level_words(self, own)} | {k: getattr(own, k) for k in keys}
            for name, own in self.sites.items()
        ]

    def _caption(self) -> list[str]:
        blanks = BLANKS_KEPT if self.review and not self.review.blanks else ""
        promise = self.promise.split("\n")
        return [SYNTHETIC_NOTE if self.synthetic else "", *promise, blanks, *self.notes]

    @property
    def structures(self) -> dict[str, Calibration]:
        """As of a `MultiCalibration`."""
        return {self.structure: self}

    def with_cases(self, tables: Mapping[str, CaseTable]) -> Calibration:
        """With its record of these sites' cases. Given none, it is fit to be passed on."""
        marks = {name: case_marks(table) for name, table in tables.items()}
        doubts = {name: case_doubts(table) for name, table in tables.items()}
        keys = {
            name: get_patient_keys(table) for name, table in tables.items() if table.patient_keys
        }
        return replace(self, calibrated_on=marks, doubts=doubts, patient_keys=keys)

    @property
    def review_share(self) -> float:
        return self.review.share if self.review else 0

    @property
    def controlled(self) -> str:
        return self.loss.controlled(self.alpha, self.structure)

    @property
    def noun(self) -> str:
        return noun(self.structure)

    @property
    def synthetic(self) -> bool:
        return any(site.inputs.synthetic for site in self.sites.values())

    @property
    def promise(self) -> str:
        privacy = f"\nPrivacy: {self.describe_privacy()}" if self.privacy else ""
        return f"{self.claim}: {self.guarantee}\nAssumption: {self.assumption}{privacy}"

    def describe_privacy(self) -> str:
        """Return what the noise protects, or "" without noise."""
        if not self.privacy:
            return ""
        if self.noise_seed is None:
            return (
                f"The totals that left the sites are differentially private at "
                f"{self.privacy.describe()}. Patient counts and a site's own files are not."
                + self._describe_common_level()
            )
        return (
            f"Simulated at {self.privacy.describe()}. The noise is seeded and the figures are "
            "exact, so this result is not private."
        )

    def _describe_common_level(self) -> str:
        if "common_threshold" not in self.learned:
            return ""
        if not (threshold := self.learned["common_threshold"]):
            return " They certify no set, which takes more patients or a larger epsilon."
        site, margin = next(iter(self.sites.values())), self.learned["common_margin"]
        site = replace(site, status="calibrated", threshold=threshold, margin=margin)
        return f" They give {level_words(self, site)}; a site whose cases fail that enlarges it."

    @property
    def claim(self) -> str:
        """What to call the words of `guarantee`."""
        return "Guarantee" if self.proven else "Aim"

    @property
    def scoring(self) -> Scoring:
        """The scoring that holds every set named here."""
        named: list[Candidate | SiteCalibration] = [*self.candidates, *self.sites.values()]
        sets = replace(self.sets, unit=self.unit or "auto")  # as `apply` draws them
        return Scoring(sets, self.grid, tuple(dict.fromkeys(e.trajectory for e in named)))

    def site(self, name: str, new_site: bool = False) -> SiteCalibration:
        """With `new_site`, an unknown name gets the level for a hospital that took no part."""
        if name in self.sites:
            return self.sites[name]
        if new_site and self.new_site:
            return self.new_site
        remedy = (
            "For a hospital that took no part, add new_site=true."
            if self.new_site
            else "There is no level for a hospital that took no part: strategy=new_site gives one."
        )
        unknown = (
            f"The calibration has no site {name}. {nearest(name, self.sites)} Cases are a site's "
            "by their folder's name, or by data.site. "
        )
        raise FedcrcError(unknown + remedy if name else remedy)

    def certified(self, name: str | None, new_site: bool) -> tuple[str, SiteCalibration]:
        """The site whose outlines are to be drawn. Its name may be left out where there is one."""
        new_site = parse(bool, new_site, "new_site")
        if name is None and not new_site:
            if len(self.sites) > 1:
                raise FedcrcError(f"Add site=NAME, one of: {listed(self.sites)}.")
            (name,) = self.sites
        name = "" if name is None else str(parse(cast(Any, str | int), name, "site"))
        site, name = self.site(name, new_site), name or "(new)"
        if site.status == "undisclosed":
            raise FedcrcError(f"Site {name} keeps its level to itself. Use its own calibration.")
        if site.threshold is None:
            raise FedcrcError(f"Site {name} is uncertified, so it gets no outline: {site.reason}.")
        return name, site


def pick(
    calibration: Calibration, scoring: Scoring, site: str, at: Candidate | None = None
) -> Pick:
    """Where a site's calibration, or a candidate, stands. Uncertified is the whole image."""
    entry = calibration.sites[site]
    chosen = at or entry
    if chosen.threshold is None:
        return 0, scoring.grid.size - 1
    levels = build_levels(scoring.sets, scoring.grid, calibration.unit, entry.inputs.hard)
    index = levels.index(chosen.threshold, chosen.margin)
    return scoring.trajectories.index(chosen.trajectory), index


def level_words(calibration: Calibration, level: SiteCalibration | Candidate) -> str:
    """Such as "p >= 0.002, plus 3 mm"."""
    if level.threshold is None:
        return DASH
    # Near 1, the digits that tell thresholds apart come after the nines.
    nines = int(-math.log10(1 - level.threshold)) if level.threshold < 1 else 0
    text = f"p >= {level.threshold:.{3 + nines}g}"
    if any(site.inputs.hard for site in calibration.sites.values()):
        text = "the predicted mask"
    if level.margin and calibration.unit == "mm":
        text += f", plus {level.margin:.3g} mm"
    elif level.margin:
        text += f", plus {100 * level.margin:.3g}% of the diagonal"
    return text


def site_outline(calibration: Calibration, site: SiteCalibration) -> str:
    if site.threshold is None:
        return f"{site.status}: {site.reason}"
    several = len(site.inputs.models) > 1
    source = f"{site.trajectory.describe(site.inputs.models)}: " if several else ""
    return source + level_words(calibration, site)
