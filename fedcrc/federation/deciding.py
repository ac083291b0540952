"""From summaries to a calibration: of all sites in a simulation, or of one at that site."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedcrc.core.doubt import ReviewShare
from fedcrc.core.levels import Alpha, Levels, Scoring, build_levels
from fedcrc.core.table import Profile
from fedcrc.federation.calibration import MISSED, Calibration, Candidate, SiteCalibration, Status
from fedcrc.federation.privacy.mechanism import GaussianMechanism
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.privacy.simulation import add_simulated_noise
from fedcrc.federation.replies import Header, Reply
from fedcrc.federation.requests import Partial, Scope, Summarise
from fedcrc.storage import digest
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import SITES, TIE, Choice, Indices, Means, Summaries, Tested, Totals
from fedcrc.validation import Checked, plain

_KEPT = " This is about the cases that are not referred for review."


@dataclass(frozen=True)
class Question(Checked):
    """What a calibration asks, whichever strategy answers it."""

    alpha: Alpha = 0.1
    scope: Scope = field(default_factory=Scope)
    own_models: bool = False  # sites may hold different models
    structure_count: int = 1  # in the run; the others are served even if this one is not
    reading: dict[str, Any] = field(default_factory=dict)  # what real sites must have set
    review: ReviewShare = 0  # `with_cutoffs` turns it into its scope's
    partial: Partial | None = None
    privacy: Privacy | None = None  # of the run, whose structures share it
    noise_seed: int | None = None  # simulation only

    def simulate_noise(self, summaries: Summaries, site_count: int) -> Summaries:
        """Return `summaries` as `site_count` sites would give them under `privacy`."""
        if not self.privacy or not summaries.names:
            return summaries
        assert self.noise_seed is not None
        mechanism = GaussianMechanism.from_privacy(
            self.privacy, summaries.levels, site_count, self.structure_count
        )
        rng = np.random.default_rng(
            [self.noise_seed, int(digest("noise", self.scope.structure), 16)]
        )
        return add_simulated_noise(summaries, mechanism, rng)

    def request(self, strategy: RiskStrategy) -> Summarise:
        alpha = self.alpha if "local_level" in strategy.needs else None
        return Summarise(self.scope, strategy.requested, alpha)


def is_alone(totals: Totals) -> bool:
    """With fewer than two sites, no more is summed: the totals would be that one's own curves.

    A private run also sums a single site's, under noise.
    """
    return sum(totals[SITES.name]) < (2 if len(totals) == 1 else 1)


def summaries_of(
    replies: Mapping[str, Reply], scoring: Scoring, totals: Totals | None = None
) -> Summaries:
    sent = {name: (reply.header.count, reply.arrays) for name, reply in replies.items()}
    rows = Summaries.of(sent, scoring.grid.size, scoring.trajectories)
    alone = totals is not None and is_alone(totals) and rows.names
    return replace(rows, as_sent=True, sealed_totals=None if alone else totals)


def calibration_of(
    strategy: RiskStrategy,
    question: Question,
    summaries: Summaries,
    headers: Mapping[str, Header],
    common: Profile,
) -> Calibration:
    """Apply the rule, and give each of `headers` its entry."""
    scope, scoring = question.scope, question.scope.scoring
    rows = {name: i for i, name in enumerate(summaries.names)}
    choice = Choice(np.zeros(0, int))
    if rows or summaries.site_count > 1:
        choice = strategy.decide(summaries, question.alpha)
    levels = build_levels(scoring.sets, scoring.grid, common.unit, common.inputs.hard)

    def entry(header: Header, row: int | None) -> SiteCalibration:
        level = choice.new_site if row is None else int(choice.levels[row])
        level = None if _is_referred_away(header) else level
        along = 0 if row is None or choice.trajectories is None else choice.trajectories[row]
        threshold, margin = level_at(levels, level)
        own = row is not None and choice.own_cases is not None and choice.own_cases[row]
        weight = 0.0 if row is None else None if choice.weights is None else choice.weights[row]
        if weight and header.withheld and summaries.sealed_totals:
            weight = None  # its cases are in no total
        elif weight and summaries.site_count == 1:
            weight = 1.0  # what it borrows is its own
        unlike = row is not None and choice.unlike is not None and bool(choice.unlike[row])
        site_profile: Profile = header.profile or common
        return SiteCalibration(
            n=header.count,
            status="calibrated" if threshold else "uncertified",
            threshold=threshold,
            margin=margin,
            trajectory=scoring.trajectories[along],
            inputs=site_profile.inputs,
            basis=None if not threshold else "own cases" if own else "borrowed",
            weight=None if weight is None else float(weight),
            reason=None
            if threshold
            else _reason(strategy, question, summaries, choice, header, row),
            cases=header.cases,
            empty=header.empty,
            unpaired=site_profile.unpaired,
            withheld=header.withheld,
            digest=header.digest,
            kind=site_profile.kind if header.count and not header.withheld else common.kind,
            copies=site_profile.copies,
            undrawn=site_profile.undrawn,
            excluded=site_profile.excluded,
            referred=header.referred,
            thinned=header.thinned,
            unlike=unlike,
        )

    guarantee, reviewed = strategy.promise(), bool(scope.review)
    return Calibration(
        alpha=question.alpha,
        strategy=strategy.name,
        options=plain(strategy),
        guarantee=guarantee.at(question.alpha, scope.loss, scope.structure) + _KEPT * reviewed,
        review=scope.review,
        loss=scope.loss,
        structure=scope.structure,
        assumption=guarantee.assumption + partial_words(question.partial),
        per_site=guarantee.per_site,
        sets=scoring.sets,
        grid=scoring.grid,
        unit=common.unit,
        empty=question.scope.empty,
        sites={name: entry(header, rows.get(name)) for name, header in headers.items()},
        new_site=None if choice.new_site is None else entry(Header(""), None),
        learned=dict(choice.learned),
        candidates=_candidates(choice, scoring, levels),
        proven=guarantee.proven,
        confidence=guarantee.confidence,
        privacy=question.privacy,
        noise_seed=question.noise_seed,
        curves=_curves(summaries, choice.trajectories),
    )


def _is_referred_away(header: Header) -> bool:
    return (header.withheld or not header.count) and (header.referred or 0) > 0.5


def level_at(levels: Levels, index: int | None) -> tuple[float | None, float]:
    if index is None or index == len(levels.thresholds) - 1:
        return None, 0.0
    return float(levels.thresholds[index]), float(levels.margins[index])


def _reason(
    strategy: RiskStrategy,
    question: Question,
    summaries: Summaries,
    choice: Choice,
    header: Header,
    row: int | None,
) -> str:
    alpha = question.alpha
    if not summaries.site_count:
        return "no site has labelled cases with it, or enough of them to send a summary"
    if _is_referred_away(header):
        return (
            "most of its cases are referred and too few are left to go by, so it is unlike the "
            "other sites and may not borrow; less review, more cases or a better model would help"
        )
    lack = "too few cases to send a summary" if header.withheld else "no labelled cases"
    lack += " beside those that are referred" if header.referred else ""
    if row is None and summaries.site_count == 1:
        return f"it has {lack}, and it takes 2 sites with labels to lend it a level"
    if row is None and choice.new_site is None and header.withheld:
        return f"it has {lack}, which this strategy needs of each site"
    if row is None and choice.new_site is None:
        return f"it has {lack}; only strategy=new_site, or hierarchical without strict, serves that"
    if shortage := strategy.shortage(header.count, summaries, alpha):
        return shortage
    if row is None:
        return f"it has {lack}, and the other sites are too few or too unlike to lend it a level"
    margins = ", sets=margin" if question.scope.scoring.sets.name == "threshold" else ""
    if "risk" in summaries.arrays:
        least = summaries.curves("risk")[row, :, -2].min()
        if least > alpha + TIE:
            measured = question.scope.loss.measured(least, question.scope.structure)
            return (
                f"with the largest set, {measured} here; a better model{margins} or a larger "
                "alpha would help"
            )
    if choice.unlike is not None and choice.unlike[row]:
        return (
            "it is so much worse than the other sites that it may not borrow, and its own cases "
            "support no set short of the whole image; more cases or a larger alpha would help"
        )
    if question.privacy:
        return (
            "with the noise, the evidence supports no set short of the whole image; more patients, "
            "a larger privacy.epsilon or a larger alpha would help"
        )
    return (
        "the evidence supports no set short of the whole image; more cases or "
        f"sites{margins} or a larger alpha would help"
    )


def _candidates(choice: Choice, scoring: Scoring, levels: Levels) -> tuple[Candidate, ...]:
    def candidate(tested: Tested) -> Candidate:
        level = level_at(levels, tested.level)
        risk, fpr = (float(tested.risk), float(tested.fpr)) if level[0] else (None, None)
        along = scoring.trajectories[tested.trajectory]
        return Candidate(tested.site, along, *level, risk, fpr, bool(tested.chosen), tested.entrant)

    return tuple(map(candidate, choice.tested))


def _curves(summaries: Summaries, along: Indices | None) -> dict[str, list[float]]:
    if "risk" not in summaries.arrays:
        return {}
    return {
        name: summaries.curves("risk")[i, 0 if along is None else along[i]].round(4).tolist()
        for i, name in enumerate(summaries.names)
    }


def partial_words(partial: Partial | None) -> str:
    return (
        f" Partial: {partial.absent} of the {partial.enrolled} enrolled sites took no part, and "
        "nothing is promised of them."
        if partial
        else ""
    )


def sized(site: SiteCalibration, figures: Means) -> SiteCalibration:
    """With the size of its outlines and what they miss, as far as `figures` give that."""
    known = figures if site.threshold else {}
    given: Any = {k: float(known[k][0]) if k in known else None for k in ("stretch", *MISSED)}
    return replace(site, **given)


def without_level(
    site: SiteCalibration, reason: str, status: Status = "uncertified"
) -> SiteCalibration:
    return sized(
        replace(site, status=status, threshold=None, margin=0, basis=None, reason=reason), {}
    )
