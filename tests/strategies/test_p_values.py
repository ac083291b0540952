import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from fedcrc.strategies.p_values import P_VALUES, hinge, hoeffding_bentkus, holm, prw

every_p_value = pytest.mark.parametrize("p_value", P_VALUES.values(), ids=list(P_VALUES))


@pytest.mark.parametrize(
    ("total", "n", "expected"),
    [
        (5, 100, [0.156510, 0.109396, 0.091418]),
        (7, 100, [0.560104, 0.638758, 0.367749]),
        (7 / 100 * 100, 100, [0.560104, 0.638758, 0.367749]),
        (1.3, 50, [0.122835, 0.178766, 0.055628]),
        (0, 22, [0.098477] * 3),
        (-1e-16, 22, [0.098477] * 3),
    ],
)
def test_p_values_are_the_known_ones(total, n, expected):
    found = [float(p(total, n, 0.1)) for p in (hoeffding_bentkus, prw, hinge)]
    assert found == pytest.approx(expected, abs=5e-7)


def excess(p_value, sites, alpha):
    """The greatest P(p <= u) / u, exactly. A site is (n, low loss, high loss, mean loss)."""
    totals, chances = np.zeros(1), np.ones(1)
    for n, low, high, mean in sites:
        k = np.arange(n + 1)
        totals = np.add.outer(totals, n * low + k * (high - low)).ravel()
        chances = np.outer(chances, binom.pmf(k, n, (mean - low) / (high - low))).ravel()
    p = p_value(totals, sum(site[0] for site in sites), alpha)
    order = np.argsort(p)
    return np.max(np.cumsum(chances[order]) / np.maximum(p[order], 1e-200))


@every_p_value
@pytest.mark.parametrize("alpha", [0.02, 0.1, 0.5, 0.9])
def test_p_values_are_valid_on_every_two_point_law(p_value, alpha):
    lows = [0, 0.1 * alpha, 0.5 * alpha, 0.95 * alpha]
    highs = [alpha + share * (1 - alpha) for share in (0.05, 0.5, 0.95, 1)]
    for n, low, high in itertools.product([1, 2, 9, 22, 50, 300], lows, highs):
        assert excess(p_value, [(n, low, high, alpha)], alpha) <= 1 + 1e-9


@every_p_value
@pytest.mark.parametrize(
    "sites",
    [
        [(90, 0, 1, 0.05), (10, 0, 1, 0.55)],
        [(190, 0, 0.3, 0.01), (19, 0, 1, 1.0)],
        [(60, 0.02, 0.4, 0.08), (3, 0, 1, 0.3), (1, 0.5, 0.9, 0.7)],
        [(40, 0, 1, 0.099), (40, 0, 0.97, 0.101)],
    ],
)
def test_p_values_are_valid_where_sites_differ(p_value, sites):
    assert np.average([s[3] for s in sites], weights=[s[0] for s in sites]) == pytest.approx(0.1)
    assert excess(p_value, sites, 0.1) <= 1 + 1e-9


def test_the_plain_binomial_tail_would_not_be_valid():
    def tail(total, n, alpha):
        return binom.cdf(np.floor(total), n, alpha)

    assert excess(tail, [(50, 0, 0.95, 0.1)], 0.1) > 2


@given(st.integers(1, 40), st.fractions(0, 1, max_denominator=500), st.integers(1, 99))
def test_the_hinge_is_its_definition_in_exact_arithmetic(n, mean, percent):
    total, alpha = n * mean, Fraction(percent, 100)
    mass = [math.comb(n, k) * alpha**k * (1 - alpha) ** (n - k) for k in range(n + 1)]
    least = min(
        sum((m - k) * chance for k, chance in enumerate(mass[:m])) / (m - total)
        for m in range(math.floor(total) + 1, n + 2)
    )
    assert hinge(float(total), n, percent / 100) == pytest.approx(min(least, 1), rel=1e-8, abs=0)


@pytest.mark.parametrize("n", [100, 3000, 100_000])
@pytest.mark.parametrize("alpha", [0.001, 0.1, 0.9])
def test_the_hinge_is_its_definition_for_many_cases_and_far_in_the_tail(n, alpha):
    # E[(m - B)+] for m = 1 ... n + 1, as sums of positive terms in logarithms: nothing cancels.
    logs = np.logaddexp.accumulate(np.logaddexp.accumulate(binom.logpmf(range(n + 1), n, alpha)))
    scores = np.array([-80, -45, -38, -36, -30, -20, -10, -5, -3, -2, -1, -0.1, 0, 0.5, 10])
    totals = np.clip(n * alpha + scores * math.sqrt(n * alpha * (1 - alpha)), 0, n)
    totals = np.concatenate([totals, totals.round(), np.nextafter(totals.round(), 0)])
    m = np.arange(1, n + 2)
    least = [np.exp(np.min(logs[m > s] - np.log(m[m > s] - s))) for s in totals]
    assert hinge(totals, n, alpha) == pytest.approx(np.minimum(least, 1), rel=1e-5, abs=1e-290)


@every_p_value
@pytest.mark.parametrize("n", [1, 30, 1000])
def test_a_greater_loss_never_has_a_smaller_p_value(p_value, n):
    p = p_value(np.linspace(0, n, 3001), n, 0.1)
    assert np.all(np.diff(p) >= -1e-12)
    assert p[0] >= 0
    assert p[-1] == 1


@given(st.lists(st.tuples(st.floats(0, 0.06), st.integers(1, 4)), min_size=1, max_size=12))
def test_holm_rejects_what_the_textbook_procedure_does(hypotheses):
    p, weights = np.array(hypotheses).T
    order, expected = np.argsort(p / weights), np.zeros(len(p), bool)
    for rank, i in enumerate(order):
        if p[i] > 0.1 * weights[i] / weights[order[rank:]].sum() * (1 + 1e-12):
            break
        expected[i] = True
    assert holm(p, 0.1 * weights / weights.sum()).tolist() == expected.tolist()


def test_holm_never_rejects_a_hypothesis_without_a_share():
    assert holm(np.zeros(2), np.array([0.1, 0])).tolist() == [True, False]
