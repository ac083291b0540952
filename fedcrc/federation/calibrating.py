"""The coordinator's rounds, where it may see each site's summaries; and the last of every run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedcrc.core.doubt import COUNTS, Review
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Floats
from fedcrc.core.structure import concerning
from fedcrc.core.table import Profile
from fedcrc.federation.calibration import MISSED, Calibration, Figure, SiteCalibration
from fedcrc.federation.deciding import (
    Question,
    calibration_of,
    is_alone,
    sized,
    summaries_of,
    without_level,
)
from fedcrc.federation.fit import common_profile, require_reading
from fedcrc.federation.replies import Ask, Header, Reply, ask_each
from fedcrc.federation.requests import DOUBT_COUNTS, CrossValidate, Deliver, Summarise
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import SITES, Folds, Means, Summaries, Totals, require_cases
from fedcrc.strategies.registry import is_sealable

_FIGURES: tuple[Figure, ...] = ("risk", *MISSED, "specks", "stretch", "fpr", "volume")


@dataclass(frozen=True)
class Decision:
    """What the coordinator has worked out of one structure."""

    question: Question
    made: Calibration
    totals: Totals | None  # for the sites that work out their own level; None if the rule has none
    nonce: str | None = None  # of a sealed run, in which all sites do

    def totals_for(self, site: str) -> Totals | None:
        return self.totals if self.nonce or self.made.sites[site].withheld else None

    def is_open(self, site: str) -> bool:
        """Whether only the site can say what its level is."""
        own = self.made.sites[site]
        return self.totals_for(site) is not None or bool(own.withheld and own.threshold)


def calibrate_sites(ask: Ask, strategy: RiskStrategy, question: Question) -> Calibration:
    return calibrate_structures(ask, strategy, [question])[0]


def calibrate_structures(
    ask: Ask, strategy: RiskStrategy, questions: Sequence[Question]
) -> list[Calibration]:
    """A round for the summaries, and one for the levels."""
    return delivered(ask, strategy, decided(ask, strategy, with_cutoffs(ask, questions)))


def with_cutoffs(ask: Ask, questions: Sequence[Question]) -> list[Question]:
    """Review takes a round of its own, in which sites count their cases by doubt."""

    def counts(asked: Sequence[Question]) -> list[Floats]:
        every = ask_each(ask, [Summarise(one.scope, (DOUBT_COUNTS,)) for one in asked])
        sent = ([r.arrays[DOUBT_COUNTS] for r in own.values() if r.arrays] for own in every)
        return [sum(own, np.zeros(COUNTS)) for own in sent]

    return reviewed(questions, counts)


def reviewed(
    questions: Sequence[Question], counts: Callable[[Sequence[Question]], Sequence[Floats]]
) -> list[Question]:
    """With the cut-offs that follow from all sites' `counts` by doubt."""
    open_ = {i: one for i, one in enumerate(questions) if one.review and not one.scope.review}
    settled = list(questions)
    for (i, one), totals in zip(
        open_.items(), counts([*open_.values()]) if open_ else (), strict=True
    ):
        settled[i] = replace(one, scope=replace(one.scope, review=Review.of(one.review, totals)))
    return settled


def decided(ask: Ask, strategy: RiskStrategy, questions: Sequence[Question]) -> list[Decision]:
    """Ask for the summaries, hold the sites against each other, and apply the rule."""
    names, decisions = [question.scope.structure for question in questions], []
    every = ask_each(ask, [question.request(strategy) for question in questions])
    for name, question, replies in zip(names, questions, every, strict=True):
        with concerning(name, names):
            decisions.append(_decided(ask, strategy, question, replies))
    return decisions


def _decided(
    ask: Ask, strategy: RiskStrategy, question: Question, replies: Mapping[str, Reply]
) -> Decision:
    def cross_validate(folds: Mapping[str, Folds]) -> list[Means]:
        requests = {name: CrossValidate(question.scope, own) for name, own in folds.items()}
        return [reply.arrays for reply in ask(requests).values()]

    headers = {name: reply.header for name, reply in replies.items()}
    sites = replace(summaries_of(replies, question.scope.scoring), cross_validate=cross_validate)
    if question.structure_count == 1:
        require_cases(sites.site_count)
    sites = question.simulate_noise(sites, len(replies))
    made = calibration_of(strategy, question, sites, headers, fitting(question, headers))
    wanted = is_sealable(strategy) and any(header.withheld for header in headers.values())
    return Decision(question, made, _totals(strategy, sites, question.alpha) if wanted else None)


def _totals(strategy: RiskStrategy, sites: Summaries, alpha: float) -> Totals:
    """As a sealed run would find them."""
    if sites.sealed_totals:  # they hold simulated noise
        return sites.sealed_totals
    totals: Totals = {}
    for terms in ((SITES,), *(strategy.sums() or ())):
        totals |= {t.name: tuple(t.in_steps(sites, alpha).ravel().tolist()) for t in terms}
        if is_alone(totals):
            break
    return totals


def fitting(question: Question, headers: Mapping[str, Header]) -> Profile:
    """What the sites have in common, and the kinds of case that they hold between them."""
    given = ((name, header.profile) for name, header in headers.items() if header.profile)
    profiles = dict(sorted(given, key=lambda item: not item[1].kind.axes))  # those with cases first
    common = common_profile(profiles, question.own_models)
    require_reading(question.reading, profiles)
    return replace(common, kind=Kind.of_all([one.kind for one in profiles.values()]))


def delivered(
    ask: Ask,
    strategy: RiskStrategy,
    decisions: Sequence[Decision],
    run: str | None = None,
    figures: bool = True,
) -> list[Calibration]:
    """Hand each site its level, or the totals for it. Without `figures`, only the latter."""
    # A strategy that does without the risk curves gets no figures either.
    needs = _FIGURES if "risk" in strategy.needs else ()
    requests = [
        {
            name: Deliver(
                one.question.scope,
                needs,
                own_part(one.made, name),
                run,
                one.totals_for(name),
                one.nonce,
                one.question.partial,
            )
            for name in one.made.sites
            if one.is_open(name) or (figures and not one.question.scope.split)
        }
        for one in decisions
    ]
    return list(map(_with_replies, decisions, ask_each(ask, requests), strict=True))


def _with_replies(decision: Decision, replies: Mapping[str, Reply]) -> Calibration:
    made = decision.made
    results = {name: own for name, reply in replies.items() if (own := reply.header.result)}

    def entry(name: str, own: SiteCalibration) -> SiteCalibration:
        if not decision.is_open(name):
            return sized(own, replies[name].arrays) if name in replies else own
        if name in results:
            return results[name].sites[name]
        own = replace(own, withheld=replies[name].header.withheld) if name in replies else own
        why = "too few cases for anything to leave" if own.withheld else "it released no result"
        why = "no result leaves in a private run" if made.privacy else why
        return without_level(own, f"{why}, so only the site knows its outline", "undisclosed")

    if decision.nonce and decision.totals and is_alone(decision.totals):
        for only in (own for name, own in results.items() if own.sites[name].n):
            made = replace(made, learned=only.learned, new_site=only.new_site)
            made = replace(made, candidates=tuple(c for c in only.candidates if c.site is None))
    tested = [c for name, own in results.items() for c in own.candidates if c.site == name]
    return replace(
        made,
        sites={name: entry(name, own) for name, own in made.sites.items()},
        candidates=tuple(sorted((*made.candidates, *tested), key=lambda one: one.site or "")),
        figures={name: own.figures() for name, own in replies.items() if "risk" in own.arrays},
    )


def own_part(calibration: Calibration, site: str) -> Calibration:
    """The calibration with nothing in it about any other site."""
    own = {site: calibration.sites[site]}
    return replace(calibration, sites=own, new_site=None, candidates=(), left_out={})
