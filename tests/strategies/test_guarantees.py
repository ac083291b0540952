"""Each guarantee in expectation against known true risk, and its failure without the correction."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from fedcrc import RiskStrategy, choose_levels
from fedcrc.core.loss import LOSSES
from fedcrc.strategies.conservative import Conservative
from fedcrc.strategies.local import Local
from fedcrc.strategies.mixture import Mixture
from fedcrc.strategies.new_site import NewSite
from fedcrc.strategies.pooled import Pooled
from fedcrc.strategies.shrinkage import Shrinkage
from simulations.draws import ALPHA, POOLS, Draw, synthetic_losses

DRAWS = 800
UNEQUAL = np.array([300, 1, 1, 2, 2, 3, 3, 5, 9, 14])


@dataclass(frozen=True)
class Bare(RiskStrategy):
    """A rule's estimate of the risk, with no correction."""

    estimate: object

    def bounds(self, sites):
        return self.estimate(sites)


def one_pool(pool, rng):
    """Patients come alike from one pool, however they are dealt to the sites."""
    return pool.tilted([0.1] * 3), [10, 3, 1], [1, 0, 0]


def small_sites_worse(pool, rng):
    return pool.tilted(np.where(UNEQUAL > 20, 0.04, 0.5)), UNEQUAL, UNEQUAL + 1


def site_of(cases):
    return lambda pool, rng: (pool.tilted([0.3, 0.02]), [cases, 500], [1, 0])


def exchangeable_sites(pool, rng):
    """The promise goes to a further site; all have the same level, so it borrows the first's."""
    risks = rng.choice([0.02, 0.7], 13, p=[0.88, 0.12])
    return pool.tilted(risks), rng.choice([1, 2, 200], 12), [0] * 12 + [1]


@cache
def federations(setting, shape, review):
    pool, rng = synthetic_losses(shape, 150, 100), np.random.default_rng(0)
    made = []
    for _ in range(DRAWS):
        chances, sizes, promised = setting(pool, rng)
        draw = Draw.of(pool, chances, np.pad(sizes, (0, len(chances) - len(sizes))), rng)
        draw = draw.reviewed(abs(review), pool.doubt if review > 0 else 1 - pool.doubt)
        if setting is small_sites_worse:  # that promise goes by the cases that were calibrated on
            promised = (kept := draw.picks.sum(axis=1)) + (kept > 0)
        if draw.picks[0].any() or setting is exchangeable_sites:
            true = np.average(draw.chances, axis=0, weights=promised) @ pool.loss[:, 0]
            made.append((draw.summaries, true))
    return made


def mean_risk(strategy, setting, shape, review=0):
    """The mean true risk of those to whom the promise is made, and its standard error."""
    risks = [
        true[strategy.choose(s, ALPHA).levels[0]] for s, true in federations(setting, shape, review)
    ]
    return np.mean(risks), np.std(risks) / DRAWS**0.5


@pytest.fixture(scope="module", autouse=True)
def free_the_draws():
    yield
    federations.cache_clear()


POOLED_RISK = Bare(lambda sites: sites.pooled_risk)
RULES = {
    "pooled": (Pooled(), POOLED_RISK, one_pool),
    "mixture": (Mixture(), POOLED_RISK, small_sites_worse),
    "local, 12 cases": (Local(), Bare(lambda sites: sites.risk), site_of(12)),
    "local, 40 cases": (Local(), Bare(lambda sites: sites.risk), site_of(40)),
    "new_site": (NewSite(), Bare(lambda sites: sites.risk.mean(axis=0)), exchangeable_sites),
    "conservative": (
        Conservative(n0=10_000),
        Bare(lambda sites: Shrinkage(10_000, correction=False).bounds(sites).max(axis=0)),
        small_sites_worse,
    ),
}


@pytest.mark.parametrize("shape", POOLS)
@pytest.mark.parametrize("rule", RULES)
def test_the_mean_true_risk_is_at_most_alpha(rule, shape):
    strategy, _, setting = RULES[rule]
    risk, error = mean_risk(strategy, setting, shape)
    assert 0 < risk <= ALPHA + 2.5 * error


@pytest.mark.parametrize(
    ("shape", "review"), [("binary", 0.1), ("binary", -0.2), *((loss, 0.1) for loss in LOSSES)]
)
@pytest.mark.parametrize("rule", RULES)
def test_with_review_so_is_that_of_the_cases_kept(rule, shape, review):
    """Below 0, the doubt is misleading: the best cases are referred."""
    strategy, _, setting = RULES[rule]
    risk, error = mean_risk(strategy, setting, shape, review)
    assert 0 < risk <= ALPHA + 2.5 * error


@pytest.mark.parametrize(
    ("rule", "review"),
    [*((rule, 0) for rule in RULES), *((rule, 0.1) for rule in RULES if rule != "local, 40 cases")],
)
def test_without_the_correction_it_is_not(rule, review):
    _, bare, setting = RULES[rule]
    risk, error = mean_risk(bare, setting, "binary", review)
    assert risk > ALPHA + 2.5 * error


def test_pooled_is_not_valid_for_the_mix_of_sites_and_mixture_is():
    easy, hard = np.zeros((190, 2)), np.array([[1.0, 0.0]])
    losses = dict(enumerate([easy, *[hard] * 19]))

    def risk(strategy):
        levels = choose_levels(losses, strategy, ALPHA)
        true = [loss[0, -1 if levels[k] is None else levels[k]] for k, loss in losses.items()]
        return np.average(true, weights=[len(loss) + 1 for loss in losses.values()])

    assert risk("pooled") == pytest.approx(0.166, abs=5e-4)
    assert risk("mixture") <= ALPHA
    assert risk("conservative") <= ALPHA
