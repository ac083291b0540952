"""The intervals and "beyond doubt" against known true risk."""

import numpy as np
import pytest
from scipy.stats import binom

from fedcrc.core.case import Inputs
from fedcrc.core.levels import Grid, Sets, Trajectory
from fedcrc.core.loss import LOSSES
from fedcrc.federation.calibration import DOUBT, Calibration, Figures, SiteCalibration
from fedcrc.federation.judging import intervals, judge
from tests.helpers import losses_at_level

ALPHA, DRAWS = 0.1, 300
SIZES = (255, 191, 3, 3, 4, 7, 11, 17, 23, 40) * 2
LAWS = {  # each has the mean ALPHA
    "binary": lambda rng, size: rng.random(size) < ALPHA,
    "heavy": lambda rng, size: rng.beta(0.05, 0.45, size),
    "smooth": lambda rng, size: rng.beta(2, 18, size),
    **{name: lambda rng, size, n=name: losses_at_level(n, ALPHA)(rng, size) for name in LOSSES},
}


def judged(figures, known=None):
    site = SiteCalibration(9, "calibrated", 0.5, 0, Trajectory(), Inputs(("m",), (None,)))
    sites = dict.fromkeys(figures, site)
    calibration = Calibration(ALPHA, "", {}, "", "", True, Sets(), Grid(), None, "exclude", sites)
    return judge(calibration, figures, known)[1]


def sampled(law):
    rng = np.random.default_rng(0)
    return [
        {str(k): Figures(n, float(LAWS[law](rng, n).mean())) for k, n in enumerate(SIZES)}
        for _ in range(DRAWS)
    ]


@pytest.mark.parametrize("n", [1, 3, 20, 200])
def test_an_interval_misses_at_most_5_percent_of_the_time_on_binary_losses(n):
    k = np.arange(n + 1)
    known = intervals(Figures(n, i / n) for i in k)
    low, high = np.array([known[n, i / n] for i in k]).T
    risks = np.linspace(0.001, 0.999, 500)[:, None]
    assert (binom.pmf(k, n, risks) * ((risks < low) | (risks > high))).sum(axis=1).max() <= DOUBT


@pytest.mark.parametrize("law", LAWS)
def test_an_interval_covers_the_true_risk_where_the_usual_one_does_not(law):
    rng = np.random.default_rng(0)
    for n in (3, 10):
        losses = LAWS[law](rng, (1000, n))
        means = losses.mean(axis=1)
        known = intervals(Figures(n, mean) for mean in means)
        assert np.mean([not known[n, m][0] <= ALPHA <= known[n, m][1] for m in means]) <= DOUBT
        usual = 1.96 * losses.std(axis=1, ddof=1) / n**0.5
        assert np.mean(abs(means - ALPHA) > usual) > DOUBT


@pytest.mark.parametrize("law", LAWS)
def test_a_federation_exactly_at_alpha_rarely_has_a_site_over_beyond_doubt(law):
    draws = sampled(law)
    known = intervals(f for figures in draws for f in figures.values())
    verdicts = [judged(figures, known) for figures in draws]
    assert np.mean([verdict.beyond_doubt > 0 for verdict in verdicts]) <= DOUBT
    assert np.mean([verdict.over for verdict in verdicts]) > 6  # the plain count is mostly noise


def test_it_often_would_if_each_site_were_judged_alone():
    draws = sampled("binary")
    distinct = {f for figures in draws for f in figures.values()}
    known = intervals(distinct)
    alone = {f: judged({"site": f}, known).beyond_doubt for f in distinct}
    assert np.mean([any(map(alone.get, figures.values())) for figures in draws]) > 2 * DOUBT


def test_a_site_far_over_is_found():
    assert judged({"a": Figures(100, 0.25), "b": Figures(3, 0.25)}).beyond_doubt == 1
