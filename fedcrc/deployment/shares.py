"""What a site adds to a secure sum, before it is masked."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from fedcrc.core.doubt import COUNTS
from fedcrc.deployment.masks import Words
from fedcrc.federation.deciding import summaries_of
from fedcrc.federation.replies import RefusedError, Reply
from fedcrc.federation.requests import DOUBT_COUNTS, Share, Summarise
from fedcrc.strategies.registry import known_terms


def summaries_for(share: Share) -> Summarise:
    """What its terms are made from, at the site."""
    if share.terms == (DOUBT_COUNTS,):
        return Summarise(share.scope, share.terms)
    if unknown := set(share.terms) - known_terms().keys():
        raise RefusedError("request", f"there is no term {min(unknown)!r:.40}")
    needs = (need for name in share.terms for need in known_terms()[name].needs)
    return Summarise(share.scope, tuple(dict.fromkeys(needs)), share.alpha)


def terms_of(share: Share, reply: Reply) -> dict[str, Words]:
    """From the site's own answer to `summaries_for`. Without patients, all are zeros."""
    if share.terms == (DOUBT_COUNTS,):
        return {DOUBT_COUNTS: reply.arrays.get(DOUBT_COUNTS, np.zeros(COUNTS)).astype(np.uint64)}
    sites = replace(summaries_of({"": reply}, share.scope.scoring), sealed_totals=share.totals)
    try:
        with np.errstate(divide="raise", invalid="raise", over="raise"):
            return {n: known_terms()[n].in_steps(sites, share.alpha).ravel() for n in share.terms}
    except (KeyError, ValueError, ArithmeticError) as error:
        raise RefusedError("request", f"no sites have such totals: {error!r:.200}") from None


def in_a_row(shares: Iterable[Mapping[str, Words]]) -> Words:
    """It ends with a 1, so the sum ends with the number of sites if the masks have cancelled."""
    return np.concatenate([*(w for own in shares for w in own.values()), np.ones(1, np.uint64)])
