"""Answers that an independent implementation gave on the real polyp maps, without copies."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import fedcrc
from fedcrc.cli.main import run
from fedcrc.core.levels import Grid, Scoring, Sets
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.data.synthetic import FETS_SIZES
from fedcrc.strategies.hierarchical import Hierarchical
from fedcrc.strategies.ltt_ensemble import LttEnsemble
from fedcrc.strategies.shrinkage import Shrinkage
from simulations import draws
from simulations.draws import ALPHA
from simulations.misfit import SCENARIOS
from simulations.real_cases import SCORINGS, federations

CENTRES = ("clinicdb", "colondb", "kvasir")
THRESHOLDS = {  # in 199ths
    ("pooled", 0.1): [None, None, None],
    ("pooled", 0.2): [191, 191, 191],
    ("mixture", 0.1): [None, None, None],
    ("mixture", 0.2): [189, 189, 189],
    ("local", 0.1): [192, None, 102],
    ("local", 0.2): [199, 67, 199],
    ("equal_weight", 0.1): [24, 24, 24],
    ("equal_weight", 0.2): [198, 198, 198],
    ("shrinkage", 0.1): [158, None, 40],
    ("shrinkage", 0.2): [199, 74, 199],
    ("hierarchical", 0.1): [79, None, 3],
    ("hierarchical", 0.2): [199, 17, 197],
}

polyps = cache(draws.polyps)


def centres(pool):
    """Each centre as a site that calibrates on all its cases."""
    picks = (pool.origin == np.arange(3)[:, None]).astype(int)
    return draws.Draw(pool, pool.mixed(np.eye(3)), picks)


@pytest.fixture
def losses(shared):
    pool = polyps(shared, ("su",), SCORINGS["threshold"])
    return {name: pool.loss[pool.origin == k, 0] for k, name in enumerate(CENTRES)}


@pytest.mark.parametrize(("strategy", "alpha"), THRESHOLDS)
def test_thresholds_are_the_known_ones(losses, strategy, alpha):
    levels = fedcrc.choose_levels(losses, strategy, alpha).values()
    assert [None if i is None else 199 - i for i in levels] == THRESHOLDS[strategy, alpha]


@pytest.mark.parametrize("strategy", ["local", "shrinkage", "hierarchical"])
@pytest.mark.parametrize("alpha", [0.1, 0.2])
def test_the_commands_rounding_moves_a_threshold_a_little_down_and_never_up(
    shared, losses, tmp_path, strategy, alpha
):
    data = ["data=folders", f"data.root={shared / 'polyps'}", "data.model=su"]
    settings = ["sets=threshold", "grid=uniform", f"alpha={alpha}", f"strategy={strategy}"]
    assert run(["calibrate", *data, *settings, f"out={tmp_path}"]) == 0
    sites = json.loads((tmp_path / "calibration.json").read_text())["sites"]
    assert (sites["colondb"]["n"], sites["colondb"]["copies"]) == (350, 30)
    for name, level in fedcrc.choose_levels(losses, strategy, alpha).items():
        exact = 0 if level is None else 199 - level
        assert exact - 2 <= round(199 * (sites[name]["threshold"] or 0)) <= exact


def test_pooled_fails_the_unseen_centre(losses):
    levels = fedcrc.choose_levels(losses, "pooled", 0.2)
    clinicdb, colondb, kvasir = (losses[name][:, levels[name]].mean() for name in CENTRES)
    assert [clinicdb, kvasir] == pytest.approx([0.0807, 0.1242], abs=5e-5) and colondb > 0.23


def test_the_defaults_certify_the_unseen_centre_with_a_margin(shared):
    draw = centres(polyps(shared, ("su",), Scoring()))
    choice = draw.choose(Hierarchical(), ALPHA)
    assert 0.07 < draw.true("risk", choice)[1] < 0.09
    assert draw.true("stretch", choice)[1] < 6.5


def test_review_takes_the_unseen_centre_from_six_times_to_a_third_over(shared):
    site = fedcrc.calibrate(shared / "polyps", model="su", review=0.1).sites["colondb"]
    assert 46 <= 350 - site.n <= 49 and site.stretch < 1.35 and site.fnr < 0.085


def test_review_keeps_the_real_case_federation_safe_with_far_smaller_sets(shared):
    kept = (draw.reviewed(0.1) for draw in federations(polyps(shared, ("su",), Scoring()), 400))
    ours = draws.judged(kept, {"": Hierarchical()}, FETS_SIZES)[""]
    assert ours["sites_over"] <= 0.7 and ours["patients_over"] <= 0.03 and ours["stretch"] <= 1.65


@pytest.mark.parametrize(("cases", "most"), [(20, 0.2), (200, 0.06)])
def test_a_far_worse_site_is_seldom_over(shared, cases, most):
    every = SCENARIOS[f"one far worse, {cases} cases"].draws(
        polyps(shared, ("su",), Scoring()), 1000, 0
    )
    assert np.mean([draw.over(draw.choose(Hierarchical(), ALPHA))[0] for draw in every]) <= most


def frames_with_copies(shared, models, scoring):
    """How often each case is among the files, since the known figures count every frame."""
    sites = find_sites(Files(root=shared / "polyps", models=models, skip_unpaired=True), True)
    score_sites(sites, [scoring])
    return [
        1 + list(own.census.copies.values()).count(case.name)
        for own in sites
        for case in own.originals
    ]


def test_a_blend_passes_where_neither_model_does_and_marks_less_where_they_do(shared):
    strategy = LttEnsemble(p_value="hoeffding_bentkus")
    scoring = Scoring(Sets("threshold"), Grid("uniform", 101), strategy.trajectories(2))
    draw = centres(polyps(shared, ("pranet", "su"), scoring))
    frames = frames_with_copies(shared, ("pranet", "su"), scoring)
    sites = replace(draw, picks=draw.picks * frames).summaries
    assert sites.total == 521

    su, _, even, _, pranet = strategy.choose(sites, 0.1).tested
    assert su.level == pranet.level == 100
    assert even.chosen
    assert even.fpr == pytest.approx(0.096, abs=5e-4)

    su, *blends, pranet = strategy.choose(sites, 0.15).tested
    (best,) = (blend for blend in blends if blend.chosen)
    assert [best.fpr, pranet.fpr, su.fpr] == pytest.approx([0.028, 0.082, 0.033], abs=5e-4)


def test_the_defaults_keep_the_real_case_federation_safe_with_small_sets(shared):
    def judged(sets, strategy):
        pool = polyps(shared, ("su",), SCORINGS[sets])
        return draws.judged(federations(pool, 600), {"": strategy}, FETS_SIZES)[""]

    ours, paper = judged("margin", Hierarchical()), judged("threshold", Shrinkage())
    assert ours["sites_over"] <= 0.9 < paper["sites_over"]
    assert ours["patients_over"] <= 0.05 < paper["patients_over"]
    assert ours["stretch"] <= 4.2 < paper["stretch"]
