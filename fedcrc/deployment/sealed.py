"""The coordinator's rounds in a sealed run, where it learns only sums over the sites."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice

import numpy as np

from fedcrc.core.levels import Floats, build_levels
from fedcrc.core.structure import concerning
from fedcrc.deployment.identity import Enrolment
from fedcrc.deployment.masks import is_signed, words_of
from fedcrc.deployment.private_runs import NOISY_TERMS, build_mechanism
from fedcrc.deployment.shares import terms_of
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibrating import Decision, fitting, reviewed
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.deciding import Question, calibration_of, is_alone, level_at, summaries_of
from fedcrc.federation.privacy.mechanism import NOISY_LOSSES
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.replies import Header, Reply
from fedcrc.federation.requests import DOUBT_COUNTS, Add, Greet, Member, Share, Summarise
from fedcrc.flower.exchange import Exchange
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import LOSSES, SITES, Totals, first_level, require_cases


class _LostError(Exception):
    """A site has failed, and the others may go on without it."""


def sealed(
    sites: Exchange,
    roster: Sequence[Enrolment],
    strategy: RiskStrategy,
    questions: Sequence[Question],
) -> list[Decision]:
    """The totals, from which each site will work out its level.

    A lost site's masks cannot be taken out of a sum, so a partial run starts again, with new keys.
    """
    while True:
        with suppress(_LostError):
            return _attempt(sites, roster, strategy, questions)


def _attempt(
    sites: Exchange,
    roster: Sequence[Enrolment],
    strategy: RiskStrategy,
    questions: Sequence[Question],
) -> list[Decision]:
    nonce, names = secrets.token_hex(16), [one.scope.structure for one in questions]
    privacy = questions[0].privacy
    asked = (
        Summarise(one.scope, strategy.needs + ((DOUBT_COUNTS,) if one.review else ()))
        for one in questions
    )
    greeted = sites.ask(Greet(nonce, tuple(asked), privacy))
    headers = [{n: own.parts[i].header for n, own in greeted.items()} for i in range(len(names))]
    common = []
    for name, question, own in zip(names, questions, headers, strict=True):
        with concerning(name, names):
            common.append(fitting(question, own))
    sums = _Sums(sites, nonce, _members(sites, roster, greeted, nonce), privacy)
    questions = reviewed(questions, sums.doubts)
    totals = sums.add([Share(one.scope, one.alpha, (SITES.name,), {}) for one in questions])
    if len(questions) == 1:
        require_cases(sum(totals[0][SITES.name]))
    if privacy:
        totals = [a | b for a, b in zip(totals, sums.add_noisy_losses(questions), strict=True)]
    elif pending := [pair for pair in zip(questions, totals, strict=True) if not is_alone(pair[1])]:
        for terms in strategy.sums() or ():
            term_names = tuple(term.name for term in terms)
            shares = [Share(q.scope, q.alpha, term_names, dict(known)) for q, known in pending]
            for (_, known), more in zip(pending, sums.add(shares), strict=True):
                known.update(more)
    decisions = []
    for question, known, own, profile in zip(questions, totals, headers, common, strict=True):
        question = replace(question, partial=sites.absence)
        nobody = summaries_of({}, question.scope.scoring, known)
        made = calibration_of(strategy, question, nobody, own, profile)
        if privacy and nobody.site_count:
            made = replace(
                made, learned=made.learned | _find_common_level(made, strategy.bounds(nobody))
            )
        decisions.append(Decision(question, made, known, nonce))
    return decisions


def _find_common_level(calibration: Calibration, bounds: Floats) -> dict[str, float]:
    """Return the level that the noisy totals imply, if all sites share one. 0 is uncertified."""
    if bounds.ndim > 1:
        return {}
    is_hard = any(site.inputs.hard for site in calibration.sites.values())
    levels = build_levels(calibration.sets, calibration.grid, calibration.unit, is_hard)
    threshold, margin = level_at(levels, int(first_level(bounds, calibration.alpha)))
    return {"common_threshold": threshold or 0, "common_margin": margin}


def _members(
    sites: Exchange, roster: Sequence[Enrolment], greeted: Mapping[str, Reply], nonce: str
) -> tuple[Member, ...]:
    keys = {site.name: site.public_key for site in roster}
    offered = [
        Member(n, keys[n], offer) for n, own in greeted.items() if (offer := own.header.offer)
    ]
    sites.fail({one.name: "unsigned" for one in offered if not is_signed(one, nonce)})
    return tuple(one for one in offered if one.name not in sites.left_out)


@dataclass
class _Sums:
    sites: Exchange
    nonce: str
    members: tuple[Member, ...]
    privacy: Privacy | None
    rounds: Iterator[int] = field(default_factory=count)

    def doubts(self, questions: Sequence[Question]) -> list[Floats]:
        shares = [Share(one.scope, one.alpha, (DOUBT_COUNTS,), {}) for one in questions]
        return [np.array(own[DOUBT_COUNTS], float) for own in self.add(shares)]

    def add_noisy_losses(self, questions: Sequence[Question]) -> list[Totals]:
        """Return the patient counts, and upper bounds of the loss sums in place of those sums."""
        shares = [Share(question.scope, question.alpha, NOISY_TERMS, {}) for question in questions]
        lengths = [
            dict(zip(NOISY_TERMS, (1, s.scope.scoring.grid.size), strict=True)) for s in shares
        ]
        request = self._build_request(shares, lengths)
        all_totals = self._sum_replies(request, lengths)
        for share, totals in zip(shares, all_totals, strict=True):
            noisy_total = np.array(totals.pop(NOISY_LOSSES), np.int64)
            totals[LOSSES.name] = build_mechanism(request, share.scope).compute_upper_bound(
                noisy_total
            )
        return all_totals

    def add(self, shares: Sequence[Share]) -> list[Totals]:
        """One round."""
        zeros = (terms_of(share, Reply(Header(""))) for share in shares)
        lengths = [{name: len(words) for name, words in terms.items()} for terms in zeros]
        return self._sum_replies(self._build_request(shares, lengths), lengths)

    def _build_request(self, shares: Sequence[Share], lengths: Sequence[Mapping[str, int]]) -> Add:
        size = 1 + sum(sum(terms.values()) for terms in lengths)  # as `in_a_row` gives it
        return Add(self.nonce, next(self.rounds), self.members, tuple(shares), size, self.privacy)

    def _sum_replies(self, request: Add, lengths: Sequence[Mapping[str, int]]) -> list[Totals]:
        replies = self.sites.ask(request)
        if len(replies) < len(self.members):
            raise _LostError
        words = np.sum(
            [words_of(own) for r in replies.values() if (own := r.header.masked)], axis=0
        )
        if words[-1] != len(self.members) or words.max() >= 2**63:
            raise FedcrcError(
                "The sites' masks did not cancel, so a reply was changed on its way, or a site did "
                "not follow the protocol. Nothing was unmasked, and no result was written."
            )
        rest = iter(words.tolist())
        return [{name: tuple(islice(rest, n)) for name, n in terms.items()} for terms in lengths]
