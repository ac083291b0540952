"""All that a site can say: a reply, or the kind of a failure and nothing more of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import Field

from fedcrc import __version__
from fedcrc.core.case import Word
from fedcrc.core.levels import Alpha, Floats, Share
from fedcrc.core.table import Profile
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import Calibration, Count, Figures, Finding
from fedcrc.federation.requests import Nonce, Offer, Part, Request, Scope, as_one
from fedcrc.validation import Checked


@dataclass(frozen=True)
class Masked(Checked):
    nonce: Nonce  # echoed, like the round
    round: Count
    words: Annotated[str, Field(pattern="^[0-9a-f]*$")]  # of 64 bits, little-endian


@dataclass(frozen=True)
class Header(Checked):
    """All that a reply holds beside its arrays."""

    site: Word
    scope: Scope | None = None  # echoed, so that the coordinator knows what the arrays refer to
    alpha: Alpha | None = None  # echoed
    profile: Profile | None = None
    count: Count = 0  # patients that the risk is a mean of
    cases: Count = 0
    empty: Count = 0
    digest: Word = ""  # one, of the whole set of cases
    withheld: bool = False  # too few patients to send anything
    reused: Count | None = None  # cases with a mask that was calibrated on; None if unknown
    finding: Finding | None = None
    more: Count | None = None  # patients that would settle an open finding
    live: bool | None = None  # whether a run's calibration went live or waits, if the site says
    referred: Share | None = None  # of its cases, which are not among `cases`
    thinned: Count = 0  # further patients left out, so that none can be singled out
    offer: Offer | None = None
    masked: Masked | None = None
    result: Calibration | None = None  # where the site had the last word on its level

    def bare(self) -> Header:
        """With no count and no result: only how the site reads its cases, and of what kind."""
        assert self.profile
        kind = self.profile.kind.bare if self.withheld else self.profile.kind
        profile = Profile(self.profile.inputs, self.profile.unit, kind=kind)
        return Header(self.site, self.scope, self.alpha, profile, withheld=self.withheld)

    def strip_statistics(self) -> Header:
        """Return the header of a private run: `bare`, and without the kind of the cases."""
        assert self.profile
        return replace(self.bare(), profile=Profile(self.profile.inputs, self.profile.unit))


@dataclass(frozen=True, eq=False)
class Reply:
    header: Header
    arrays: Mapping[str, Floats] = field(default_factory=dict)
    parts: tuple[Reply, ...] = ()  # to `Several` and `Greet`: one for each structure

    @classmethod
    def of(cls, parts: Sequence[Reply]) -> Reply:
        return parts[0] if len(parts) == 1 else cls(Header(parts[0].header.site), {}, tuple(parts))

    @property
    def by_structure(self) -> tuple[Reply, ...]:
        """What `of` was given."""
        return self.parts or (self,)

    def figures(self, pick: int = 0) -> Figures:
        """What an answer to `Assess` or `Deliver` says of one of the levels asked about."""
        values = {name: float(array[pick]) for name, array in self.arrays.items()}
        said = self.header
        return Figures(
            said.count,
            **values,
            reused=said.reused,
            finding=said.finding,
            more=said.more,
            referred=said.referred,
        )


# The federation, as the coordinator sees it: one request to all sites, or one each to some.
Ask = Callable[[Request | Mapping[str, Request]], dict[str, Reply]]


def ask_each(ask: Ask, requests: Sequence[Part | Mapping[str, Part]]) -> list[dict[str, Reply]]:
    """`ask` about each of several structures, all in one round."""
    for_all = [own for own in requests if not isinstance(own, Mapping)]
    each = [own for own in requests if isinstance(own, Mapping)]
    places = {n: [i for i, own in enumerate(each) if n in own] for n in sorted(set().union(*each))}
    by_site = {name: as_one([each[i][name] for i in own]) for name, own in places.items()}
    replies: list[dict[str, Reply]] = [{} for _ in requests]
    for name, reply in ask(as_one(for_all) if for_all else by_site).items():
        for i, part in zip(places.get(name, range(len(requests))), reply.by_structure, strict=True):
            replies[i][name] = part
    return replies


FAILURES = {
    "absent": "did not come online",
    "late": "did not answer in time",
    "unnamed": "failed or was late, before it had given its name",
    "twice": "is the name of more than one node",
    "lost": "went offline or stopped during the round",
    "app": "refused the app, which is not the one that its own fedcrc builds",
    "version": f"runs another version of fedcrc than the coordinator's {__version__}",
    "request": "refused the request as invalid or not allowed",
    "summary": "does not give a summary that this strategy, this loss or review (`doubt`) needs",
    "curves": "keeps its own curves to itself, and this strategy needs them; the hospital can "
    "allow that with `fedcrc site join share_curves=true`",
    "roster": "has pinned another roster; its staff can approve this one with `fedcrc site accept`",
    "privacy": "requires differential privacy; it answers only `calibrate` with privacy.epsilon",
    "collusion": "requires noise for more colluding sites; raise privacy.colluding_sites",
    "budget": "has too little privacy budget left; lower privacy.epsilon or privacy.delta",
    "key": "was sent a key for this run that its owner did not sign",
    "unsigned": "offered a key for this run that its enrolled key did not sign",
    "replay": "was sent a round that it has answered, or of a run that it is no longer in",
    "structure": "does not have a structure so spelled, or has several and the run names none",
    "changed": "has changed too few cases since it last sent curves, or empty=zero reweights few",
    "moved": "changed its cases during the run",
    "stale": "holds a calibration from a later run; check the coordinator's clock",
    "ledger": "has lost its record of what it sent, or has an older copy, and answers nothing",
    "grid": "does not answer on so many levels (its max_levels); use a smaller grid.size",
    "models": "holds another number of models than this strategy was given",
    "limit": "has reached its limit on new sets, losses or tests",
    "data": "could not score its cases",
    "error": "failed with an error",
    "reply": "sent a reply that is not valid",
}


class RefusedError(FedcrcError):
    """A failure of a known kind. `detail` is for the local log, and never crosses."""

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(f"{detail or kind}.")
        self.kind, self.detail = kind, detail


class SitesFailedError(FedcrcError):
    @classmethod
    def of(cls, kinds: Mapping[str, str], timeout: float) -> SitesFailedError:
        lines = []
        for kind in sorted(set(kinds.values())):
            names = listed(sorted(name for name in kinds if kinds[name] == kind))
            waited = f" (engine.timeout is {timeout:g} s)" if kind in ("absent", "late") else ""
            lines.append(f"Site {names} {FAILURES[kind]}{waited}.")
        lines.append("No result was written here. A site's own log has the details.")
        return cls("\n".join(lines))
