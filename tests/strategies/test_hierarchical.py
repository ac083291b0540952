from functools import cache

import numpy as np
import pytest
from scipy.stats import binom

import fedcrc
from fedcrc import choose_levels
from fedcrc.strategies.choice import Summaries
from fedcrc.strategies.hierarchical import Hierarchical
from simulations.draws import ALPHA, CALIBRATION_SIZES, POOLS, synthetic_losses
from simulations.misfit import SCENARIOS, Looks, Scenario, rates, unlabelled

pool = cache(lambda shape: synthetic_losses(shape, 150, 80))
UNCORRECTED = Hierarchical(confidence=0.5)  # z = 0


def share_over(strategy, scenario, shape, review=0):
    draws = (draw.reviewed(review) for draw in scenario.draws(pool(shape), 300, 0))
    return np.mean([draw.over(draw.choose(strategy, ALPHA)) for draw in draws])


@pytest.mark.parametrize("review", [0, 0.1])
@pytest.mark.parametrize("shape", POOLS)
def test_about_95_percent_of_alike_sites_of_very_unequal_size_are_safe(shape, review):
    scenario = Scenario(tuple(CALIBRATION_SIZES), (0.1,) * 20, 0, spread=0.3)
    assert share_over(Hierarchical(), scenario, shape, review) <= 0.07
    assert share_over(UNCORRECTED, scenario, shape, review) > 0.15


@pytest.mark.parametrize("shape", POOLS)
@pytest.mark.parametrize("sites", [1, 2])
def test_the_promise_holds_with_one_or_two_sites(sites, shape):
    scenario = Scenario((300, 60)[:sites], (0.1,) * sites, 0, spread=0.6)
    assert share_over(Hierarchical(), scenario, shape) <= 0.07
    assert shape == "smooth" or share_over(UNCORRECTED, scenario, shape) > 0.1


@pytest.mark.parametrize("shape", POOLS)
@pytest.mark.parametrize(("sites", "cases"), [(2, 4000), (3, 400), (5, 400), (20, 40)])
def test_a_site_without_labels_is_rarely_over(sites, cases, shape):
    assert unlabelled(sites, cases, pool(shape), 400)["over"] <= 0.1


@pytest.mark.parametrize("shape", POOLS)
def test_a_site_without_labels_is_served_and_would_often_be_over_without_the_correction(shape):
    assert unlabelled(20, 40, pool(shape), 200)["served"] > 0.7
    assert unlabelled(20, 40, pool(shape), 200, strategy=UNCORRECTED)["over"] > 0.15


@pytest.mark.parametrize("risks", [[0.0], [0.0, 0.09] * 10], ids=["one site", "past the prior"])
def test_a_site_without_labels_gets_no_level_that_rests_on_the_prior_alone(risks):
    losses = {k: np.tile([risk, 0], (20_000, 1)) for k, risk in enumerate(risks)}
    levels = choose_levels({**losses, "new": np.empty((0, 2))})
    assert levels == {**dict.fromkeys(losses, 0), "new": None}


@pytest.mark.parametrize("shape", POOLS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_own_cases_and_strict_hold_where_the_assumption_does_not(scenario, shape):
    found = rates(SCENARIOS[scenario], pool(shape), 250)
    assert found["marked_and_over"] <= 0.1
    assert found["strict_over"] <= 0.1
    # Of all marks, at most a tenth are wrong, up to the noise of counting few.
    assert found["marks_over"] <= binom.ppf(0.99, found["marks"], 0.1)


def test_a_borrowed_level_often_fails_a_small_site_that_is_far_worse():
    assert rates(SCENARIOS["one far worse, 5 cases"], pool("binary"), 200)["watched_over"] > 0.3


def test_a_large_site_that_is_far_worse_is_safe_only_because_it_may_not_borrow():
    draws = list(SCENARIOS["one far worse, 200 cases"].draws(pool("binary"), 400, 0))
    ours, borrowing = (
        np.mean([d.over(d.choose(s, ALPHA))[0] for d in draws])
        for s in (Hierarchical(), Looks(looks=0))
    )
    assert ours <= 0.07 < borrowing


def test_strict_holds_with_review():
    assert (
        share_over(Hierarchical(strict=True), SCENARIOS["two clusters, 10 and 10"], "binary", 0.1)
        <= 0.05
    )


def own_failure(n, low, high, confidence=0.95):
    """The exact chance that cases of two losses, whose true mean is alpha, pass on their own."""
    k = np.arange(n + 1)
    risk, square = (low**i + k[:, None] / n * (high**i - low**i) for i in (1, 2))
    bounds = Hierarchical(confidence).own_bounds(np.full(n + 1, n), risk, square)[:, 0]
    return binom.pmf(k, n, (ALPHA - low) / (high - low))[bounds <= ALPHA].sum()


def test_own_cases_mislead_at_most_8_percent_of_the_time_on_any_two_point_law():
    laws = [(0, 1), (0, 0.5), (0, 0.2), (0.03, 1), (0.07, 1), (0.09, 1)]
    sizes = [*range(1, 130), 200, 300, 500]
    assert 0.05 < max(own_failure(n, *law) for n in sizes for law in laws) <= 0.08
    assert own_failure(50, 0, 1, confidence=0.5) > 0.3


def test_strict_says_how_many_cases_it_needs():
    strict = Hierarchical(strict=True)
    flawless = {n: np.zeros((n, 2)) for n in (24, 25, 1000, 2000)}
    assert choose_levels(flawless, strict) == {24: None, 25: 0, 1000: 0, 2000: 0}
    sites = Summaries(("a", "b"), np.array([24, 25]), 2, {})
    assert "needs 25 cases" in strict.shortage(24, sites, ALPHA)
    assert strict.shortage(25, sites, ALPHA) is None


def test_no_site_gets_a_level_that_its_own_cases_fail():
    others = {k: np.tile([0.02, 0.01, 0], (100, 1)) for k in range(20)}
    levels = choose_levels({**others, "odd": [[0.12, 0.05, 0]]})
    assert levels == {**dict.fromkeys(others, 0), "odd": 1}


def with_one_found_early(sites):
    """At level 1 one patient is found, which raises the spread by more than it lowers the mean."""
    losses = np.tile([0.8, 0.8, 0, 0], (sites, 30, 1, 1))
    losses[0, 0, 0, 1] = 0
    means = {"risk": losses.mean(axis=1), "square": (losses**2).mean(axis=1)}
    return Summaries(tuple(map(str, range(sites))), np.full(sites, 30), 4, means)


def test_a_level_passes_only_if_every_larger_set_does():
    """The bounds are 0.974 at level 0, and 0.986 at level 1."""
    strategy, sites = Hierarchical(confidence=0.99999), with_one_found_early(1)
    assert [strategy.choose(sites, alpha).levels[0] for alpha in (0.99, 0.98)] == [0, 2]


def test_own_cases_support_a_level_only_if_they_support_every_larger_set():
    """The first site's own bounds are 0.817 at level 0, and 0.823 at level 1."""
    choice = Hierarchical().choose(with_one_found_early(20), 0.82)
    assert not choice.levels.any() and choice.own_cases.tolist() == [False] + [True] * 19


def test_a_lone_site_is_told_how_many_cases_it_needs():
    made = fedcrc.calibrate([fedcrc.testing.example_site("north", 20)])
    assert "needs 27 cases at a lone site" in made.sites["north"].reason
    flawless = [fedcrc.choose_levels({"north": np.zeros((n, 2))})["north"] for n in (26, 27)]
    assert flawless == [None, 0]
