"""A deployed site's part in a differentially private run: its checks, and its noisy terms."""

from collections.abc import Sequence

import numpy as np

from fedcrc.core.table import CaseTable, defined
from fedcrc.deployment.masks import Words
from fedcrc.federation.answering import measures_of
from fedcrc.federation.privacy.mechanism import NOISY_LOSSES, GaussianMechanism, sum_losses
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.replies import Header, RefusedError
from fedcrc.federation.requests import Add, Scope
from fedcrc.strategies.choice import PATIENTS, SITES

NOISY_TERMS = (PATIENTS.name, NOISY_LOSSES)


def validate_run_privacy(run_privacy: Privacy | None, budget: Privacy) -> None:
    """Raise `RefusedError` if `run_privacy` is weaker than the site's `budget` requires."""
    if budget and not run_privacy:
        raise RefusedError("privacy", "the request has no noise, and privacy.epsilon is set here")
    if budget and run_privacy and run_privacy.colluding_sites < budget.colluding_sites:
        raise RefusedError(
            "collusion",
            f"the run has privacy.colluding_sites={run_privacy.colluding_sites}, and this site "
            f"requires {budget.colluding_sites}",
        )


def validate_private_scopes(scopes: Sequence[Scope]) -> None:
    """Raise `RefusedError` unless each scope gives one curve over all of the site's cases."""
    if any(scope.review or len(scope.scoring.trajectories) != 1 for scope in scopes):
        raise RefusedError("request", "a private run allows neither review nor an ensemble")


def has_noisy_terms(request: Add) -> bool:
    """Return whether a round of a private run spends budget. The only other one counts sites."""
    terms = {share.terms for share in request.shares}
    if terms not in ({NOISY_TERMS}, {(SITES.name,)}):
        raise RefusedError("request", "a private run sums only the counts and the noisy losses")
    return terms == {NOISY_TERMS}


def build_mechanism(request: Add, scope: Scope) -> GaussianMechanism:
    """Return the noise for one structure. It follows from `request`, which the masks bind."""
    assert request.privacy
    return GaussianMechanism.from_privacy(
        request.privacy, scope.scoring.grid.size, len(request.members), len(request.shares)
    )


def sample_noisy_terms(
    request: Add, scope: Scope, table: CaseTable, header: Header
) -> dict[str, Words]:
    """Return the terms of one structure. A site under its minimum adds only its noise."""
    losses = defined(measures_of(table, scope)("loss"))[: header.count, 0]
    return {
        PATIENTS.name: np.array([header.count], np.uint64),
        NOISY_LOSSES: build_mechanism(request, scope).sample_share(sum_losses(losses)),
    }
