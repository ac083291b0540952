"""The mechanism's two guarantees, privacy and risk, each with a negative control."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from fedcrc import Mixture, Pooled, Privacy, Shrinkage
from fedcrc.core.levels import MAX_LEVELS, Scoring
from fedcrc.federation.deciding import Question
from fedcrc.federation.privacy import mechanism as mechanism_module
from fedcrc.federation.privacy.accountant import compute_epsilon, compute_rho
from fedcrc.federation.privacy.mechanism import (
    STEPS_PER_PATIENT,
    GaussianMechanism,
    compute_sensitivity,
    sum_losses,
)
from simulations.differential_privacy import measure_costs
from simulations.draws import ALPHA, CALIBRATION_SIZES, Draw, Pool, polyps, synthetic_losses

LEVEL_COUNT = 40
MECHANISM = GaussianMechanism.from_privacy(Privacy(1), LEVEL_COUNT, site_count=4)
STEP_CURVES = np.tri(LEVEL_COUNT + 1, LEVEL_COUNT, -1)  # the extreme points of all loss curves


def encode_patients(losses):
    return MECHANISM.encode(sum_losses(np.asarray(losses))) / STEPS_PER_PATIENT


def compute_step_distances():
    encodings = np.array([encode_patients([curve]) for curve in STEP_CURVES])
    return np.linalg.norm(encodings[:, None] - encodings, axis=2)


def test_the_sensitivity_is_the_largest_distance_between_two_step_curves():
    assert compute_sensitivity(LEVEL_COUNT) == pytest.approx(compute_step_distances().max(), 1e-5)


@given(arrays(float, (4, LEVEL_COUNT), elements=st.floats(-1, 2)))
def test_replacing_a_patient_stays_within_the_sensitivity_even_for_invalid_curves(losses):
    difference = encode_patients(losses[[0, 1, 2]]) - encode_patients(losses[[0, 1, 3]])
    assert np.linalg.norm(difference) <= compute_sensitivity(LEVEL_COUNT) + 1e-5


def test_decoding_without_noise_recovers_the_loss_sum():
    losses = -np.sort(-np.random.default_rng(0).random((30, LEVEL_COUNT)))
    noiseless = replace(MECHANISM, site_scale=0)
    total = noiseless.simulate_total(sum_losses(losses), np.random.default_rng(0))
    np.testing.assert_allclose(noiseless.decode(total), losses.sum(axis=0), atol=1e-4)


def test_the_decoded_noise_has_the_stated_standard_deviations():
    rng, zeros = np.random.default_rng(0), np.zeros(LEVEL_COUNT, np.int64)
    noise = [MECHANISM.decode(MECHANISM.simulate_total(zeros, rng)) for _ in range(4000)]
    np.testing.assert_allclose(np.std(noise, axis=0), MECHANISM.standard_deviations, rtol=0.05)


@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 100])
@pytest.mark.parametrize("delta", [1e-12, 1e-6, 0.01])
def test_the_accountant_is_safe_by_the_exact_profile_of_the_gaussian(epsilon, delta):
    rho = compute_rho(Privacy(epsilon, delta))
    shift = np.sqrt(2 * rho)
    lower_tail, upper_tail = stats.norm.logcdf(np.array([-0.5, 0.5]) * shift - epsilon / shift)
    assert np.exp(upper_tail) - np.exp(epsilon + lower_tail) <= delta  # Balle and Wang, 2018
    assert compute_epsilon(rho, delta) == pytest.approx(epsilon, 1e-4)


@pytest.mark.parametrize(
    ("site_count", "colluding_sites", "honest_count"), [(5, 0, 5), (5, 3, 2), (1, 1, 1), (2, 9, 1)]
)
def test_the_honest_sites_alone_supply_the_variance_for_all_structures(
    site_count, colluding_sites, honest_count
):
    privacy = Privacy(3, colluding_sites=colluding_sites)
    mechanism = GaussianMechanism.from_privacy(privacy, 200, site_count, structure_count=3)
    variance = honest_count * (mechanism.site_scale / STEPS_PER_PATIENT) ** 2
    total_rho = 3 * compute_sensitivity(200) ** 2 / (2 * variance)
    assert 0.9999 * compute_rho(privacy) <= total_rho <= compute_rho(privacy)


def estimate_epsilon(mechanism, delta, trial_count=20_000):
    """Return the epsilon that a membership attack proves, with 99.9% confidence per threshold.

    The attacker knows all other patients, picks the two most distant curves for the target, and
    applies the likelihood-ratio test to the total.
    """
    rng, distances = np.random.default_rng(0), compute_step_distances()
    others = -np.sort(-rng.random((20, LEVEL_COUNT)))
    candidates = STEP_CURVES[list(np.unravel_index(distances.argmax(), distances.shape))]
    sums = [sum_losses(np.vstack([others, candidate])) for candidate in candidates]
    absent, present = map(mechanism.encode, sums)
    reference = replace(mechanism, site_scale=0).simulate_total(sums[0], rng)
    direction = (present - absent).astype(float)
    negatives, positives = (
        np.array([mechanism.simulate_total(loss_sum, rng) - reference for _ in range(trial_count)])
        @ direction
        for loss_sum in sums
    )
    thresholds = np.quantile(negatives, [0.5, 0.9, 0.99, 0.999])[:, None]
    false_count, true_count = (
        (scores > thresholds).sum(axis=1) for scores in (negatives, positives)
    )
    false_rate = stats.beta.ppf(0.999, false_count + 1, trial_count - false_count)
    true_rate = stats.beta.ppf(0.001, true_count, trial_count - true_count + 1)
    return np.log((true_rate - delta) / false_rate).max()


@pytest.mark.parametrize("epsilon", [1, 3])
def test_a_membership_attack_stays_within_epsilon_and_exceeds_it_with_less_noise(epsilon):
    privacy = Privacy(epsilon, colluding_sites=1)
    mechanism = GaussianMechanism.from_privacy(privacy, LEVEL_COUNT, site_count=4)
    after_collusion = replace(mechanism, site_count=3)  # the attacker subtracts one site's noise
    assert 0 < estimate_epsilon(after_collusion, privacy.delta) <= epsilon
    for fraction in (0.2, 0):
        weakened = replace(after_collusion, site_scale=fraction * mechanism.site_scale)
        assert estimate_epsilon(weakened, privacy.delta, 5000) > epsilon


def test_the_tail_correction_covers_the_remaining_one_percent_on_the_finest_grid():
    excess = np.linspace(0, 5, 501)
    cutoff = mechanism_module._Z + excess
    expected_overshoot = stats.norm.pdf(cutoff) - cutoff * stats.norm.sf(cutoff)
    bound = stats.norm.sf(mechanism_module._Z) * excess + MAX_LEVELS * expected_overshoot
    assert bound.min() <= mechanism_module._TAIL_CORRECTION


def simulate_choices(pool, chances, sizes, strategy, epsilon, draw_count):
    """Yield each draw with its private choice."""
    rng = np.random.default_rng(0)
    for seed in range(draw_count):
        draw, question = Draw.of(pool, chances, sizes, rng), Question(privacy=Privacy(epsilon))
        yield draw, draw.choose(strategy, ALPHA, replace(question, noise_seed=seed).simulate_noise)


def remove_correction(monkeypatch):
    monkeypatch.setattr(mechanism_module, "_Z", 0)
    monkeypatch.setattr(mechanism_module, "_TAIL_CORRECTION", 0)


def estimate_risk(pool, chances, sizes, strategy, epsilon):
    """Return the mean true risk of the mixture over calibrations, and its standard error."""
    risks = [
        np.average(draw.true("risk", choice), weights=np.add(sizes, 1))
        for draw, choice in simulate_choices(pool, chances, sizes, strategy, epsilon, 600)
    ]
    return np.mean(risks), stats.sem(risks)


@pytest.mark.parametrize("shape", ["smooth", "binary", "heavy"])
@pytest.mark.parametrize(
    ("strategy", "site_risks"), [(Mixture(), [0.04, 0.3, 0.5]), (Pooled(), [0.1] * 3)], ids=str
)
def test_the_mean_true_risk_is_at_most_alpha_with_noise(shape, strategy, site_risks):
    pool = synthetic_losses(shape, 150, LEVEL_COUNT)
    risk, error = estimate_risk(pool, pool.tilted(site_risks), [300, 60, 5], strategy, 3)
    assert ALPHA / 3 < risk <= ALPHA + 2 * error  # the lower limit rules out the whole image


@pytest.mark.parametrize("strategy", [Mixture(), Pooled()], ids=str)
def test_without_the_correction_noise_certifies_a_set_that_misses_too_much(strategy, monkeypatch):
    loss = np.zeros((10, 1, 3))
    loss[:, :, 0], loss[:6, :, 1] = 1, 1  # the only useful set has a true risk of 0.6
    pool = Pool.with_curves(loss, 1 - loss, 1 - loss, origin=np.zeros(10, int))
    estimate = partial(estimate_risk, pool, np.full((2, 10), 0.1), [15, 15], strategy, 0.1)
    risk, error = estimate()
    assert risk + 3 * error <= ALPHA
    remove_correction(monkeypatch)
    risk, error = estimate()
    assert risk - 3 * error > ALPHA


@pytest.mark.parametrize("strategy", [Mixture(), Pooled(), Shrinkage()], ids=str)
def test_noise_shrinks_a_set_in_at_most_one_percent_of_runs(strategy, monkeypatch):
    pool = synthetic_losses("smooth", 150, LEVEL_COUNT)

    def estimate_shrink_rate():
        choices = simulate_choices(pool, pool.tilted([0.1] * 3), [200, 50, 10], strategy, 3, 600)
        return np.mean([c.levels[-1] < d.choose(strategy, ALPHA).levels[-1] for d, c in choices])

    assert estimate_shrink_rate() <= 0.01
    remove_correction(monkeypatch)
    assert estimate_shrink_rate() > 0.1


def test_the_cost_of_mixture_on_the_real_case_federation(shared):
    rows = measure_costs(polyps(shared, ("su",), Scoring()), CALIBRATION_SIZES, [Mixture()], 100)
    ratios = {row["epsilon"]: row["ratio"] for row in rows}
    assert 1 < ratios[8] <= 1.15 and ratios[8] < ratios[3] <= 1.5
