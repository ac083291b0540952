"""Every request that a site can be sent. No field can hold a path, a class or a list of cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, ClassVar, get_args

from pydantic import Field

from fedcrc.core.case import MAX_SITES, Word
from fedcrc.core.doubt import Review
from fedcrc.core.levels import Alpha, Scoring
from fedcrc.core.loss import Loss
from fedcrc.core.structure import MAX_STRUCTURES, Name, check_names
from fedcrc.core.table import Empty, Split
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibration import Calibration, Figure
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.strategies.choice import Folds, Totals
from fedcrc.validation import Checked

DOUBT_COUNTS = "doubt"  # of cases, by their doubt
Index = Annotated[int, Field(ge=0)]
Run = Annotated[str, Field(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9]{6}$")]  # when it began, in UTC


_RUN_NAME = "%Y%m%d-%H%M%S-%f"
Nonce = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


def run_name(time: datetime) -> str:
    return time.strftime(_RUN_NAME)


def run_time(name: str) -> datetime:
    return datetime.strptime(name, _RUN_NAME).replace(tzinfo=UTC)


@dataclass(frozen=True)
class Scope(Checked):
    """The sets, the cases and the loss that a request is about."""

    scoring: Scoring = field(default_factory=Scoring)
    empty: Empty = "exclude"
    split: Split | None = None  # simulation only
    loss: Loss = field(default_factory=Loss)
    structure: Name = ""  # none: the only one that the site has
    review: Review | None = None  # the cases that it refers are left out


@dataclass(frozen=True)
class Summarise(Checked):
    """Asks for mean curves over the site's patients."""

    action: ClassVar[str] = "summarise"
    scope: Scope
    needs: tuple[Word, ...]  # each a `Summary`, DOUBT_COUNTS, or in simulation a strategy's own
    alpha: Alpha | None = None  # only `local_level` depends on it


@dataclass(frozen=True)
class CrossValidate(Checked):
    """Asks how shrinking toward the other sites fares, per n0. Simulation only."""

    action: ClassVar[str] = "cross_validate"
    scope: Scope
    folds: Folds


@dataclass(frozen=True)
class Assess(Checked):
    """Asks for figures at one (trajectory, level)."""

    action: ClassVar[str] = "assess"
    scope: Scope
    needs: Annotated[tuple[Figure, ...], Field(max_length=16)]
    picks: Annotated[tuple[tuple[Index, Index], ...], Field(min_length=1, max_length=1)]
    calibrated_on: Annotated[str, Field(pattern="^[0-9a-f]{32}$")] | None = None
    alpha: Alpha | None = None  # asks for the finding there too
    sites: Annotated[int, Field(ge=1, le=MAX_SITES * MAX_STRUCTURES)] = 1  # findings in this run


@dataclass(frozen=True)
class Partial(Checked):
    absent: Index
    enrolled: Index


@dataclass(frozen=True)
class Deliver(Checked):
    """Hands a site its own part of a calibration, and asks for figures at its level.

    With `totals`, the site works out its level and the promise itself. Of `calibration` it then
    takes only the strategy's name and options, alpha, the unit and the kinds of case.
    """

    action: ClassVar[str] = "deliver"
    scope: Scope
    needs: Annotated[tuple[Figure, ...], Field(max_length=16)]
    calibration: Calibration
    run: Run | None = None  # None: a trial, which the site does not keep
    totals: Totals | None = None
    nonce: Nonce | None = None  # of the sealed run that found them
    partial: Partial | None = None


@dataclass(frozen=True)
class Commit(Checked):
    """Says that the coordinator has stored this run, so that its calibration may go live."""

    action: ClassVar[str] = "commit"
    run: Run


@dataclass(frozen=True)
class Greet(Checked):
    """Opens a sealed run. A site offers a key for it, and says how it reads its cases."""

    action: ClassVar[str] = "greet"
    nonce: Nonce
    asked: Annotated[tuple[Summarise, ...], Field(min_length=1, max_length=MAX_STRUCTURES)]
    privacy: Privacy | None = None  # so that a site can refuse before any other spends budget


@dataclass(frozen=True)
class Offer(Checked):
    """A site's X25519 key for one run, signed with the key that it was enrolled with."""

    key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    signature: Annotated[str, Field(pattern="^([0-9a-f]{2}){1,128}$")]


@dataclass(frozen=True)
class Member(Checked):
    name: Word
    public_key: str  # as enrolled
    offer: Offer


@dataclass(frozen=True)
class Share(Checked):
    """What to add for one structure."""

    scope: Scope
    alpha: Alpha
    terms: Annotated[tuple[Word, ...], Field(min_length=1, max_length=16)]  # or DOUBT_COUNTS alone
    totals: Totals  # of the earlier rounds


@dataclass(frozen=True)
class Add(Checked):
    """Asks for the site's terms, under masks that cancel in the sum over all `members`."""

    action: ClassVar[str] = "add"
    nonce: Nonce
    round: Index
    members: Annotated[tuple[Member, ...], Field(min_length=1, max_length=MAX_SITES)]
    shares: Annotated[tuple[Share, ...], Field(min_length=1, max_length=MAX_STRUCTURES)]
    size: Index  # of the reply, in words of 64 bits
    privacy: Privacy | None = None  # of all `shares` together


Part = Summarise | CrossValidate | Assess | Deliver  # about one structure


@dataclass(frozen=True)
class Several(Checked):
    """Requests of one kind about different structures or splits, in one message."""

    parts: Annotated[tuple[Part, ...], Field(min_length=2, max_length=MAX_STRUCTURES)]

    def __post_init__(self) -> None:
        check_names([part.scope.structure for part in self.parts if not part.scope.split])
        if len({(part.action, getattr(part, "run", None)) for part in self.parts}) > 1:
            raise FedcrcError("The parts of a request must be of one kind, and of one run.")

    @property
    def action(self) -> str:
        return self.parts[0].action


ForHospitals = Greet | Add | Commit  # which have keys, and keep calibrations
Request = Part | Several | ForHospitals
REQUESTS: Mapping[str, type[Request]] = {k.action: k for k in get_args(Part | ForHospitals)}


def as_one(parts: Sequence[Part]) -> Part | Several:
    return parts[0] if len(parts) == 1 else Several(tuple(parts))


def parts_of(request: Part | Several) -> tuple[Part, ...]:
    return request.parts if isinstance(request, Several) else (request,)
