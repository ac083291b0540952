"""`privacy` in calibrate, sweep and plan, on simulated sites."""

from dataclasses import dataclass

import pytest

import fedcrc
from fedcrc import FedcrcError, Privacy, Synthetic
from fedcrc.strategies.registry import NAMES
from fedcrc.workflows.settings import Settings
from tests.helpers import fedcrc as run_command

SITES = Synthetic(sizes=[200, 100, 3], truth_cases=0)
SUPPORTED = ("mixture", "pooled", "shrinkage")


def get_levels(calibration):
    return [(site.threshold, site.margin) for site in calibration.sites.values()]


def test_the_seed_fixes_the_noise_and_the_file_keeps_the_parameters(tmp_path):
    first, repeated, other = (
        fedcrc.calibrate(SITES, "mixture", privacy=3, seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated and get_levels(first) != get_levels(other)
    first.save(tmp_path)
    loaded = fedcrc.load(tmp_path)
    assert (loaded.privacy, loaded.noise_seed) == (Privacy(3), 1)
    exact = fedcrc.calibrate(SITES, "mixture")
    assert (exact.privacy, exact.noise_seed) == (None, None)


def test_a_site_under_its_minimum_gets_the_noisy_level_too():
    calibration = fedcrc.calibrate(SITES, "mixture", privacy=3, min_cases=5)
    assert [site.withheld for site in calibration.sites.values()].count(True) == 1
    (level,) = set(get_levels(calibration))
    assert level != get_levels(fedcrc.calibrate(SITES, "mixture", min_cases=5))[0]


def test_a_quoted_epsilon_is_the_number():
    assert Settings(strategy="pooled", privacy={"epsilon": "3.5"}).privacy == Privacy(3.5)


def test_a_single_site_gets_noise_too():
    site = Synthetic(sizes=[60], truth_cases=0)
    assert fedcrc.calibrate(site, "pooled").to_frame().status.tolist() == ["calibrated"]
    private = fedcrc.calibrate(site, "pooled", privacy=0.1)
    assert private.to_frame().status.tolist() == ["uncertified"]


def test_a_sweep_has_a_row_for_each_epsilon_and_sets_grow_as_it_falls(tmp_path):
    epsilons = [None, 20, 4]
    sites = Synthetic(sizes=[400, 200], truth_cases=0)
    result = fedcrc.sweep(sites, "mixture", privacy=epsilons, repeats=4)
    rows = result.rows("configuration")
    assert [row["privacy.epsilon"] for row in rows] == epsilons
    assert rows[0]["stretch"] < rows[1]["stretch"] < rows[2]["stretch"]
    assert [run.calibration.noise_seed for run in result.runs[-4:]] == [42, 43, 44, 45]
    overrides = "data.sizes=[400,200] data.truth_cases=0 repeats=4 engine=inline strategy=mixture"
    run_command(
        "sweep",
        *overrides.split(),
        "privacy.epsilon=null,20,4",
        "privacy.delta=1e-6",
        f"out={tmp_path / 'a'}",
    )
    stretches = [row["stretch"] for row in fedcrc.load(tmp_path / "a").rows("configuration")]
    assert stretches == [row["stretch"] for row in rows]


def test_the_dial_has_the_noise_of_its_run():
    sites = Synthetic(sizes=[400, 200], truth_cases=0)
    result = fedcrc.sweep(sites, "mixture", privacy=[None, 3], partition="sites", dial=[1])
    sizes = [run.verdict.true_stretch for run in result.runs]
    assert [run.dial[0].true_stretch for run in result.runs] == pytest.approx(sizes)
    assert sizes[0] < sizes[1]


def test_a_projection_averages_over_the_noise():
    site = Synthetic(sizes=[60], truth_cases=0)
    chances = fedcrc.plan(site, "pooled", privacy=8, more=[1]).to_frame().certified
    assert 0 < chances[0] < 1


@dataclass(frozen=True)
class CustomMixture(fedcrc.Mixture):
    """A subclass could read exact rows."""


@pytest.mark.parametrize(
    "strategy",
    [*(name for name in NAMES if name not in SUPPORTED), fedcrc.Shrinkage("loso"), CustomMixture()],
)
def test_other_strategies_are_refused_by_name(strategy):
    with pytest.raises(FedcrcError, match=Settings(strategy=strategy).strategy.name):
        Settings(strategy=strategy, privacy=3)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"privacy": 3, "review": 0.1}, "review"),
        *(({"privacy": value}, "privacy.epsilon") for value in (0, -1, True, float("inf"), "3,5")),
        ({"privacy": {"delta": 1e-5}}, "privacy.epsilon"),
        ({"privacy": {"epsilon": 3, "delta": 0}}, "privacy.delta"),
    ],
)
def test_invalid_settings_name_their_key(settings, key):
    with pytest.raises(FedcrcError, match=key):
        fedcrc.calibrate(SITES, "mixture", **settings)


def test_delta_without_epsilon_is_refused_in_a_file_too(tmp_path):
    run_command("calibrate", "strategy=pooled", "privacy.delta=1e-6", f"out={tmp_path}/a", status=1)
    (path := tmp_path / "run.yaml").write_text("strategy: pooled\nprivacy: {delta: 1e-6}\n")
    run_command("calibrate", "--config", path, f"out={tmp_path}/a", status=1)
    assert not (tmp_path / "a").exists()


def test_a_users_own_app_refuses_privacy_since_its_curves_are_unmasked():
    with pytest.raises(FedcrcError, match="privacy"):
        fedcrc.flower.calibrate(None, ["north"], strategy="mixture", privacy=3)
