"""A hospital's own settings, and what they let a request ask."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from fedcrc.core.case import Inputs
from fedcrc.core.levels import Grid, Scoring, Sets, build_levels, usual_trajectories
from fedcrc.core.loss import loss_of
from fedcrc.core.table import Summary
from fedcrc.data.finding import find_site, for_each, validate_named_cases
from fedcrc.data.settings import Files, Place
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.structures import Structure, readings, structures_of
from fedcrc.deployment.identity import site_name, typed_fingerprint
from fedcrc.errors import FedcrcError, gathering, listed, naming
from fedcrc.federation.calibration import Figure
from fedcrc.federation.privacy.parameters import NO_PRIVACY, PrivacySetting
from fedcrc.federation.replies import RefusedError
from fedcrc.federation.requests import DOUBT_COUNTS, Assess, Deliver, Part, Summarise
from fedcrc.validation import Checked

Allowed = Summarise | Assess | Deliver
RosterFingerprint = Annotated[str, AfterValidator(typed_fingerprint)]
_IMPLIED = {"risk": "fnr", "lesions": "specks"}
Role = Literal["calibration", "new"]  # the two sets of cases that a site may hold

_MAX_BLENDS = 2048  # in all trajectories together; each is a pass over every voxel


@dataclass(frozen=True)
class NewCases(Checked):
    """Where `evaluate` finds its cases: each replaces the `data` setting of the same name."""

    root: Place = None
    manifest: Place = None
    masks: Place = None
    predictions: Place = None
    partition: Place = None


@dataclass(frozen=True)
class SiteSettings(Checked):
    """conf/site.yaml explains each key."""

    name: str
    data: Files
    new: NewCases = field(default_factory=NewCases)
    sets: Sets = field(default_factory=Sets)
    grid: Grid = field(default_factory=Grid)
    min_cases: Annotated[int, Field(ge=1)] = 5
    summaries: tuple[Literal[Summary, Figure, "doubt"], ...] = (
        *("risk", "square", "stretch", "fpr", "local_level", "dice", "iou", "volume"),
        *("lesions", "patients", "doubt"),
    )
    max_scorings: Annotated[int, Field(ge=0)] = 8
    max_tests: Annotated[int, Field(ge=0)] = 20
    max_levels: Annotated[int, Field(ge=3)] = 500
    max_alpha: Annotated[float, Field(ge=0, lt=1)] | None = None
    max_losses: Annotated[int, Field(ge=0)] = 3
    structures: Any = None
    share_curves: bool = False
    share_result: bool = True
    roster: RosterFingerprint | None = None
    privacy: PrivacySetting = NO_PRIVACY  # the total budget

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", site_name(self.name))
        object.__setattr__(self, "structures", structures_of(self.structures, self.data))
        if any(loss_of(own.loss).is_own for own in self.structures.values()):
            raise FedcrcError("A deployed site runs only the built-in losses.")
        if self.privacy and self.share_curves:
            raise FedcrcError(
                "With privacy.epsilon, no exact curve leaves the site. Add share_curves=false."
            )

    @property
    def given(self) -> set[str]:
        """Its `summaries`, and the figures that go with them."""
        return {*self.summaries, *(_IMPLIED[name] for name in self.summaries if name in _IMPLIED)}

    @property
    def words(self) -> list[str]:
        """What it lets leave."""
        how = "in masked sums, or unmasked" if self.share_curves else "only in masked sums"
        result = (
            "releases its result, if it has that many"
            if self.share_result
            else "keeps its result to itself"
        )
        sentences = [
            f"Site {self.name} sends only means over at least {self.min_cases} patients.",
            f"Its curves leave {how}, and it {result}.",
        ]
        if self.privacy:
            sentences = [
                f"Site {self.name} takes part only in differentially private runs. It sends its "
                "patient count and a noisy sum of its losses, both masked, and no result."
            ]
        return sentences + (
            [f"It takes part only with the roster {self.roster}."] if self.roster else []
        )

    @property
    def wanted(self) -> dict[str, Structure]:
        return self.structures or {"": Structure()}

    def structure(self, asked: str) -> str:
        """A request need not name the only one."""
        if not asked and len(self.wanted) == 1:
            (asked,) = self.wanted
        if asked not in self.wanted:
            own = listed(self.structures) or "one without a name"
            raise RefusedError(
                "structure", f"it is for {asked or 'no named structure'}, and this site has {own}"
            )
        return asked

    @gathering()
    def find(self) -> dict[Role, dict[str, SiteCases]]:
        """Each role's cases, by structure."""
        places = {key: place for key, place in vars(self.new).items() if place is not None}
        for key in places:
            if getattr(self.data, key) is None:
                raise FedcrcError(f"new.{key} takes the place of data.{key}, which is not set.")
        find = partial(find_site, name=self.name)
        sites: dict[Role, dict[str, SiteCases]] = {
            "calibration": for_each(readings(self.data, self.structures), find)
        }
        if places:
            with naming("For the new cases (new.* stands in for data.*)"):
                models = next(iter(sites["calibration"].values())).inputs.models
                data = replace(self.data, model=None, models=models, **places)
                sites["new"] = for_each(readings(data, self.structures), find)
        validate_named_cases(self.data, (s for role in sites.values() for s in role.values()))
        return sites

    def usual_scoring(self, inputs: Inputs) -> Scoring:
        """What a coordinator with default settings asks of this site."""
        build_levels(self.sets, self.grid, None, inputs.hard)
        return Scoring(self.sets, self.grid, usual_trajectories(len(inputs.models)))


def require_curves(settings: SiteSettings, why: str) -> None:
    if not settings.share_curves:
        raise RefusedError("curves", f"{why}, and share_curves is false")


def admit(request: Part, settings: SiteSettings, models: int) -> Allowed:
    """The request, less the figures that this site keeps to itself. Or else a refusal."""
    if not isinstance(request, Allowed):
        raise RefusedError("request", f"{request.action} is for simulated sites only")
    settings.structure(request.scope.structure)
    if (levels := request.scope.scoring.grid.size) > max(settings.max_levels, settings.grid.size):
        raise RefusedError(
            "grid", f"it has {levels} levels, and max_levels is {settings.max_levels}"
        )
    if request.scope.split:
        raise RefusedError("request", "it asks about a subset of the cases")
    trajectories = request.scope.scoring.trajectories
    if (asked := {trajectory.models for trajectory in trajectories}) != {models}:
        raise RefusedError("models", f"it asks for {max(asked)} models, and this site has {models}")
    if sum(len(trajectory.members) for trajectory in trajectories) > _MAX_BLENDS:
        raise RefusedError("request", f"it asks for more than {_MAX_BLENDS} blends")
    required = {"risk"} if isinstance(request, Assess) else set()
    required = set(request.needs) if isinstance(request, Summarise) else required
    if (loss := request.scope.loss.name) in ("lesions", "patients"):  # then the risk is that figure
        required.add(loss)
    if request.scope.review:
        required.add(DOUBT_COUNTS)
    if barred := sorted(required - set(settings.summaries)):
        raise RefusedError("summary", f"{listed(barred)} is not among this site's `summaries`")
    if isinstance(request, Summarise):
        return request
    return replace(request, needs=tuple(n for n in request.needs if n in settings.given))
