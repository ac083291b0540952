import numpy as np

from fedcrc.core.levels import Scoring
from fedcrc.data.building import score_sites
from fedcrc.data.phantoms import phantoms
from fedcrc.data.synthetic import Synthetic
from tests.helpers import fedcrc, stored


def test_pooled_on_plain_thresholds_resembles_the_published_row(tmp_path):
    words = ["strategy=pooled", "sets=threshold", "grid=uniform", "seed=range(20)"]
    fedcrc("sweep", *words, "data.truth_cases=0", "engine=inline", f"out={tmp_path}")
    verdicts = [run["verdict"] for run in stored(tmp_path / "result.json")["runs"]]
    over, worst, stretch = np.mean([(v["over"], v["worst_fnr"], v["stretch"]) for v in verdicts], 0)
    assert 6.5 <= over <= 9.5 and 0.15 <= worst <= 0.22 and 1.3 <= stretch <= 1.7


def test_the_true_risk_is_that_of_the_sites_own_population():
    sites = (population := Synthetic(sizes=(1000, 1000, 1000), shift=3)).find(False)
    tables, truth = score_sites(sites, [Scoring()]), population.truth(sites, [Scoring()])
    true = np.array([site[Scoring()][0, 100, 0] for site in truth.values()])
    seen = np.array([own[Scoring()].measure("loss")[:, 0, 100].mean() for own in tables.values()])
    assert np.ptp(true) > 0.05 and 0 < np.abs(true - seen).max() < 0.02


def test_without_shift_all_sites_are_alike():
    population = Synthetic(sites=5, shift=0, truth_cases=20)
    truth = population.truth(population.find(False), [Scoring()])
    assert len({own[Scoring()].tobytes() for own in truth.values()}) == 1


def test_tumours_vary_in_size_and_a_few_are_mostly_missed():
    cases = list(phantoms((0,), 1000, (24, 20, 28), 1.0, ("a",)))
    sizes = np.array([case.mask.sum() for case in cases])
    missed = np.mean([(case.maps[0][case.mask] < 0.05).mean() > 0.5 for case in cases])
    assert sizes.min() > 0 and sizes.max() > 10 * sizes.min()
    assert 0.003 < missed < 0.05


def test_a_model_is_the_same_alone_and_in_an_ensemble():
    alone, together = (next(phantoms((3,), 1, (16, 16, 16), 1.0, m)) for m in (("b",), ("a", "b")))
    assert np.array_equal(alone.maps[0], together.maps[1])
    assert not np.array_equal(*together.maps)
