"""Each rule against its formula, worked out in exact arithmetic or by brute force."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcrc import choose_levels

LEVELS = 6
rows = st.lists(st.integers(0, 10), min_size=LEVELS - 1, max_size=LEVELS - 1).map(
    lambda row: [Fraction(value, 10) for value in [*sorted(row, reverse=True), 0]]
)
federations = st.lists(st.lists(rows, min_size=1, max_size=6), min_size=1, max_size=4)


def exact_bounds(strategy, sites, n0=19, correction=True):
    n = np.array([[Fraction(len(site))] for site in sites])
    risk = np.array([np.sum(site, axis=0) for site in sites]) / n
    total, k = n.sum(), len(sites)
    pooled = (n * risk).sum(axis=0) / total
    w = n / (n + n0)
    shrunk = w * (risk + correction / (n + 1)) + (1 - w) * (pooled + correction / (total + 1))
    mixture = (total * pooled + k) / (total + k)
    bounds = {
        "pooled": pooled + 1 / (total + 1),
        "mixture": mixture,
        "local": (n * risk + 1) / (n + 1),
        "equal_weight": risk.sum(axis=0) / k + 1 / (k**2 / (1 / n).sum() + 1),
        "new_site": (risk.sum(axis=0) + 1) / (k + 1),
        "shrinkage": shrunk,
        "conservative": np.maximum(mixture, shrunk.max(axis=0)),
    }[strategy]
    return np.broadcast_to(bounds, risk.shape)


def first(bounds, alpha):
    return next((i for i, bound in enumerate(bounds[:-1]) if bound <= alpha), None)


def chosen(sites, strategy, alpha, **options):
    return list(choose_levels(dict(enumerate(sites)), strategy, float(alpha), **options).values())


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        *((name, {}) for name in ("pooled", "mixture", "local", "equal_weight", "new_site")),
        *(("shrinkage", {"n0": n0}) for n0 in (0, 3, 19)),
        ("shrinkage", {"correction": False}),
        ("conservative", {"n0": 2}),
    ],
)
@given(sites=federations, level=st.integers(0, LEVELS - 2))
def test_an_exact_tie_passes_and_anything_above_it_fails(strategy, options, sites, level):
    bounds = exact_bounds(strategy, sites, **options)
    tie = bounds[0, level]
    for alpha in (tie, tie - Fraction(1, 10**9)):
        if 0 < alpha < 1:
            assert chosen(sites, strategy, alpha, **options) == [first(b, alpha) for b in bounds]


@given(sites=federations, percent=st.integers(20, 90))
def test_threshold_average_rounds_the_mean_local_level_up(sites, percent):
    alpha = Fraction(percent, 100)
    own = [first(bounds, alpha) for bounds in exact_bounds("local", sites)]
    level = math.ceil(Fraction(sum(LEVELS - 1 if i is None else i for i in own), len(sites)))
    expected = None if level == LEVELS - 1 else level
    assert chosen(sites, "threshold_average", alpha) == [expected] * len(sites)


@pytest.mark.parametrize(("strategy", "sites", "cases"), [("local", 1, 9), ("new_site", 9, 1)])
def test_nine_flawless_units_certify_a_tenth_and_eight_do_not(strategy, sites, cases):
    assert chosen(np.zeros((sites, cases, 3)), strategy, 0.1)[0] == 0
    fewer = np.zeros((min(sites, 8), min(cases, 8), 3))
    assert chosen(fewer, strategy, 0.1)[0] is None


def random_sites(seed, counts, levels=LEVELS):
    rng = np.random.default_rng(seed)
    reach = np.linspace(1, 0, levels)
    losses = [reach ** rng.lognormal(rng.normal(1, 0.5), 0.7, (n, 1)) for n in counts]
    sizes = [np.cumsum(rng.exponential(1, (n, levels)) / (reach + 0.1), axis=1) for n in counts]
    return losses, sizes


@pytest.mark.parametrize("cap", [None, 0.0, 0.05])
@pytest.mark.parametrize("seed", range(12))
def test_the_lagrangian_is_the_best_choice_that_any_multiplier_gives(seed, cap):
    alpha, counts = 0.2, np.array([30, 8, 3])
    losses, sizes = random_sites(seed, counts)
    bounds = np.array([(loss.sum(axis=0) + 1) / (len(loss) + 1) for loss in losses])
    stretch = np.array([size.mean(axis=0) for size in sizes])
    allowed = [
        [i for i in range(LEVELS) if cap is None or i == LEVELS - 1 or own[i] <= alpha + cap]
        for own in bounds
    ]
    options = np.array(list(itertools.product(*allowed)))
    risk = np.average(bounds[range(3), options], axis=1, weights=counts + 1)
    cost = stretch[range(3), options].sum(axis=1)
    hull = np.unique((cost + np.geomspace(1e-2, 1e6, 20_000)[:, None] * risk).argmin(axis=1))
    best = min(hull[risk[hull] <= alpha], key=cost.__getitem__)

    found = chosen(losses, "lagrangian", alpha, sizes=dict(enumerate(sizes)), cap=cap)
    assert [LEVELS - 1 if i is None else i for i in found] == options[best].tolist()
    assert cost[best] == cost[risk <= risk[best]].min()


def test_the_lagrangian_certifies_nobody_where_its_constraint_cannot_hold():
    assert chosen(np.zeros((3, 5, 4)), "lagrangian", 0.1) == [None] * 3


def cross_validated_n0(losses, sizes, alpha):
    """Leaves out each case in turn, and looks at nothing but the cases given."""
    scores = {}
    for n0 in (1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 25, 30, 40, 50):
        over, stretch = 0, 0
        for k, (loss, size) in enumerate(zip(losses, sizes, strict=True)):
            others = np.vstack(losses[:k] + losses[k + 1 :])
            prior, levels = others.mean(axis=0) + 1 / (len(others) + 1), []
            for i in range(len(loss)):
                rest = np.delete(loss, i, axis=0)
                own = rest.sum(axis=0) + len(rest) / (len(rest) + 1)
                level = first((own + n0 * prior) / (len(rest) + n0), alpha)
                levels.append(-1 if level is None else level)
            over += loss[range(len(loss)), levels].mean() > alpha
            stretch += size[range(len(loss)), levels].mean()
        scores[n0] = (max(over, 0.15 * len(losses)), stretch)
    return min(scores, key=scores.get)


def test_loso_picks_n0_by_cross_validation_inside_the_calibration_cases():
    picked = set()
    for seed in range(8):
        losses, sizes = random_sites(seed, [40, 25, 12, 8, 6, 3, 1], levels=40)
        n0 = cross_validated_n0(losses, sizes, 0.15)
        found = chosen(losses, "shrinkage", 0.15, n0="loso", sizes=dict(enumerate(sizes)))
        assert found == chosen(losses, "shrinkage", 0.15, n0=n0)
        picked.add(n0)
    assert len(picked) > 2


def test_loso_at_a_lone_site_borrows_nothing():
    losses, _ = random_sites(0, [30], levels=40)
    assert chosen(losses, "shrinkage", 0.1, n0="loso") == chosen(losses, "shrinkage", 0.1, n0=0)
