from functools import cache

import numpy as np
import pytest

from fedcrc import FedcrcError
from fedcrc.strategies.choice import Summaries
from fedcrc.strategies.ltt_ensemble import LttEnsemble
from fedcrc.strategies.p_values import P_VALUES, hinge
from simulations.draws import ALPHA, POOLS, Draw, Pool, synthetic_losses

DRAWS, DELTA, LEVELS = 200, 0.1, 40
TESTINGS = ("fixed_sequence", "bonferroni", "holm")
BLENDS = LttEnsemble().trajectories(2)


@cache
def federations(shape, review=0):
    """Five equally good trajectories that err on different cases: choosing among them overfits."""
    rng, one = np.random.default_rng(0), synthetic_losses(shape, 300, 400)
    # The levels crowd around the one whose risk is alpha, where a test is most easily wrong.
    risk = one.loss[:, 0].mean(axis=0)
    levels = [*np.searchsorted(-risk, -np.linspace(0.12, 0.02, LEVELS - 1)), -1]
    loss = np.stack([rng.permutation(one.loss[:, 0, levels]) for _ in BLENDS], axis=1)
    fpr = np.broadcast_to(np.linspace(0, 1, LEVELS), loss.shape)
    pool = Pool.with_curves(loss, fpr, fpr, trajectories=BLENDS, origin=one.origin, doubt=one.doubt)
    chances = np.vstack([np.full(300, 1 / 300), pool.tilted([0.12, 0.4])])
    return [Draw.of(pool, chances, [400, 60, 2], rng).reviewed(review) for _ in range(DRAWS)]


def failures(strategy, shape, review=0):
    """How often the promise fails, at the worst site if it is per site, and a level is given."""
    over, certified = [], []
    for draw in federations(shape, review):
        choice = draw.choose(strategy, ALPHA)
        risks = draw.true("risk", choice)
        mixed = np.average(risks, weights=draw.picks.sum(axis=1))
        over.append(np.atleast_1d(risks if strategy.per_site else mixed) > ALPHA)
        certified.append(choice.levels[0] < LEVELS - 1)
    return np.mean(over, axis=0).max(), np.mean(certified)


@pytest.mark.parametrize("shape", POOLS)
@pytest.mark.parametrize("per_site", [False, True])
@pytest.mark.parametrize("testing", TESTINGS)
def test_the_true_risk_is_over_alpha_with_probability_at_most_delta(testing, per_site, shape):
    over, certified = failures(LttEnsemble(testing=testing, per_site=per_site), shape)
    assert over <= DELTA
    assert certified > 0.9


@pytest.mark.parametrize("shape", ["binary", "lesions"])
@pytest.mark.parametrize("per_site", [False, True])
def test_so_it_is_with_review_for_the_cases_kept(per_site, shape):
    over, certified = failures(LttEnsemble(per_site=per_site), shape, 0.1)
    assert over <= DELTA
    assert certified > 0.9


@pytest.mark.parametrize("p_value", ["hoeffding_bentkus", "prw"])
def test_so_it_is_with_the_other_p_values(p_value):
    over, certified = failures(LttEnsemble(p_value=p_value), "binary")
    assert over <= DELTA
    assert certified > 0.9


@pytest.mark.parametrize("per_site", [False, True])
@pytest.mark.parametrize("testing", TESTINGS)
def test_it_fails_if_every_test_gets_the_whole_delta(testing, per_site, monkeypatch):
    tests = len(BLENDS) * (1 if testing == "fixed_sequence" else LEVELS - 1)
    monkeypatch.setitem(P_VALUES, "hinge", lambda *given: hinge(*given) / tests)
    assert failures(LttEnsemble(testing=testing, per_site=per_site), "binary")[0] > DELTA


def one_site(risks, fprs, n=100):
    arrays = {"risk": np.array([risks], float), "fpr": np.array([fprs], float)}
    return Summaries(("a",), np.array([n]), len(risks[0]), arrays, BLENDS)


def test_of_all_that_pass_the_least_fpr_is_chosen():
    risks = [[0.5, 0.5, 0], [0.5, 0, 0], [0, 0, 0], [0.5, 0, 0], [0, 0, 0]]
    fprs = [[0, 0, 1], [0, 0.3, 1], [0.4, 0.5, 1], [0, 0.2, 1], [0.25, 0.3, 1]]
    choice = LttEnsemble().choose(one_site(risks, fprs), ALPHA)
    assert (choice.trajectories[0], choice.levels[0]) == (3, 1)
    assert [tested.level for tested in choice.tested] == [2, 1, 0, 1, 0]


def test_a_model_shown_only_for_comparison_is_never_chosen():
    strategy = LttEnsemble(blends=((0.5, 0.5),))
    arrays = {"risk": np.array([[[0.5, 0], [0, 0], [0, 0]]]), "fpr": np.zeros((1, 3, 2))}
    sites = Summaries(("a",), np.array([100]), 2, arrays, strategy.trajectories(2))
    choice = strategy.choose(sites, ALPHA)
    assert choice.levels[0] == 1
    assert [(t.level, t.chosen) for t in choice.tested] == [(1, False), (0, False), (0, False)]


def test_each_trajectory_is_tested_at_its_own_share():
    sites = one_site([[0.05, 0]] * 5, [[0.1, 1]] * 5)  # p = 0.0914
    choice = LttEnsemble(shares=(0.002, 0.002, 0.092, 0.002, 0.002)).choose(sites, ALPHA)
    assert [tested.level for tested in choice.tested] == [1, 1, 0, 1, 1]


def test_shares_whose_mean_is_delta_are_refused():
    with pytest.raises(FedcrcError, match="add up to delta"):
        LttEnsemble(shares=(0.1,) * 5).trajectories(2)


@pytest.mark.parametrize("testing", TESTINGS)
def test_the_stated_shortage_is_where_flawless_cases_begin_to_pass(testing):
    strategy = LttEnsemble(testing=testing)
    for n in range(30, 60):
        sites = one_site([[0] * 5] * 5, [[0.1] * 5] * 5, n)
        uncertified = strategy.choose(sites, ALPHA).levels[0] == 4
        assert uncertified == bool(strategy.shortage(n, sites, ALPHA))
