"""Seeded noise for simulated sites, with the distribution that deployed sites' noise sums to."""

from dataclasses import replace

import numpy as np

from fedcrc.federation.privacy.mechanism import STEPS_PER_PATIENT, GaussianMechanism
from fedcrc.strategies.choice import LOSSES, PATIENTS, SITES, Summaries


def add_simulated_noise(
    summaries: Summaries, mechanism: GaussianMechanism, rng: np.random.Generator
) -> Summaries:
    """Return `summaries` with the totals of a private run. Each site's row stays exact."""
    loss_sum = np.ceil(summaries.summed(LOSSES)[0] * STEPS_PER_PATIENT).astype(np.int64)
    totals = {
        SITES.name: (summaries.site_count,),
        PATIENTS.name: (summaries.total,),
        LOSSES.name: mechanism.compute_upper_bound(mechanism.simulate_total(loss_sum, rng)),
    }
    return replace(summaries, sealed_totals=totals)
