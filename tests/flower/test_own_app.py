"""Calibration in a Flower app of the user's own, on Flower's records and an in-process Grid."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy

import fedcrc
from fedcrc import FedcrcError
from fedcrc.core.levels import Scoring
from fedcrc.federation.calibration import pick
from fedcrc.flower.inline import InlineGrid
from fedcrc.testing import example_cases
from tests import organs

SIZES = {"north": 40, "south": 25, "east": 6}
WEIGHTS = ArrayRecord([np.array([2.0])])


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def site_of(index, power=2.0, spacing=(2, 2, 2), count=None, **settings):
    name, size = list(SIZES.items())[index]
    site = fedcrc.Site(name, **settings)
    for values, mask in example_cases(count or size, index):
        site.add(values**power, mask, spacing)
    return site


def grid_of(south=None, calls=None, **every):
    """`south` makes that one site otherwise."""

    def make_site(arrays, context):
        index = context.node_config["partition-id"]
        (calls if calls is not None else []).append(index)
        if south and index == 1:
            return south()
        return site_of(index, float(arrays.to_numpy_ndarrays()[0][0]), **every)

    fedcrc.flower.register(app := ClientApp(), make_site)
    return InlineGrid(app, len(SIZES))


@pytest.mark.parametrize("strategy", ["hierarchical", "local", fedcrc.Shrinkage("loso")])
def test_it_is_the_calibration_of_the_weights_sent_and_each_node_keeps_its_own(strategy):
    made = fedcrc.flower.calibrate(
        grid_of(calls=(calls := [])), list(SIZES), WEIGHTS, 0.15, strategy
    )
    here = fedcrc.calibrate(map(site_of, range(3)), strategy, 0.15)
    assert made == replace(here, calibrated_on={}, doubts={}) and sorted(calls) == [0, 1, 2]
    for name in SIZES:
        own = fedcrc.load(f"calibrations/{name}")
        assert own.sites == {name: here.sites[name]}
        assert own.calibrated_on == {name: here.calibrated_on[name]}
        assert own.doubts == {name: here.doubts[name]}


def test_a_later_calibration_of_other_weights_keeps_the_earlier_one(tmp_path):
    grid = grid_of()
    both = [
        fedcrc.flower.calibrate(grid, SIZES, own) for own in (WEIGHTS, ArrayRecord([np.ones(1)]))
    ]
    kept = [fedcrc.load(path).sites["north"] for path in sorted(tmp_path.glob("*/north/*.json"))]
    first, second = (made.sites["north"] for made in both)
    assert kept == [first, second, second] and first != second


def test_a_node_with_very_few_patients_sends_no_curve():
    made = fedcrc.flower.calibrate(grid_of(lambda: site_of(1, count=2)), SIZES, WEIGHTS)
    assert made.sites["south"].withheld and set(made.curves) == {"north", "east"}
    assert made.sites["south"].status == "undisclosed" and not made.sites["south"].n
    assert fedcrc.load("calibrations/south").sites["south"].n == 2


def test_other_sets_are_given_at_both_ends(caplog):
    grid = grid_of(sets="threshold", grid="uniform")
    made = fedcrc.flower.calibrate(grid, SIZES, WEIGHTS, sets="threshold", levels="uniform")
    assert (made.unit, made.grid.name) == (None, "uniform")
    with pytest.raises(FedcrcError, match="east, north, south could not score"):
        fedcrc.flower.calibrate(grid, SIZES, WEIGHTS)
    assert "Give Site the same `sets`" in caplog.text


def by_start(start):
    def run(grid, strategy):
        config = ConfigRecord({"alpha": 0.1, "sites": list(SIZES)})
        return (start or type(strategy).start)(strategy, grid, WEIGHTS, train_config=config).arrays

    return run


def by_calibrate(grid, strategy):
    return fedcrc.flower.calibrate(grid, SIZES, WEIGHTS, strategy=strategy)


STARTS = [by_start(None), by_start(Strategy.start)]


class NoneIfFew(fedcrc.Local):
    def choose(self, sites, alpha):
        levels = super().choose(sites, alpha).levels
        return fedcrc.Choice(
            [at if n > 8 else None for at, n in zip(levels, sites.count, strict=True)]
        )


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("strategy", [fedcrc.Local(), NoneIfFew()])
def test_start_and_flowers_own_loop_give_no_level_to_an_uncertified_site(start, strategy):
    made = fedcrc.calibrate(map(site_of, range(3)), strategy)
    levels = {name: tuple(array.numpy()) for name, array in start(grid_of(), strategy).items()}
    assert levels == {name: pick(made, Scoring(), name) for name in ("north", "south")}


def test_start_refuses_a_key_that_it_does_not_know():
    with pytest.raises(FedcrcError, match="alhpa is no setting"):
        config = ConfigRecord({"alhpa": 0.02, "sites": list(SIZES)})
        fedcrc.Local().start(grid_of(), WEIGHTS, train_config=config)


def lost():
    raise OSError("/patients/jane-doe.nii.gz is gone")


@pytest.mark.parametrize("run", [by_calibrate, *STARTS])
@pytest.mark.parametrize(
    ("south", "cause"),
    [
        (lambda: site_of(1, spacing=None), "differ in the unit of margins"),
        (lambda: site_of(1, labels=[1]), "differ in the labels"),
        (lost, "^Site south failed with an error"),
        (lambda: None, "^Site south could not score its cases"),
        (
            lambda: site_of(0),
            "^Site south did not .*\nSite north is the name of more than one node",
        ),
    ],
)
def test_no_way_in_makes_a_calibration_from_sites_that_differ_or_fail(run, south, cause, tmp_path):
    with pytest.raises(FedcrcError, match=cause) as caught:
        run(grid_of(south), fedcrc.Pooled())
    assert "jane" not in str(caught.value) and not list(tmp_path.glob("*/*/*.json"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sites": "north"}, "must list the names"),
        ({"sites": ["north", "north"]}, "each once"),
        ({"sites": ["north", "West"]}, "No node answered as West"),
        ({"arrays": {"weight": 1}}, "ArrayRecord"),
        ({"alpha": 10}, "alpha=10 is not valid"),
        ({"min_cases": 1}, "`register`"),
    ],
)
def test_a_slip_at_the_server_is_a_message(arguments, cause):
    with pytest.raises(FedcrcError, match=cause):
        fedcrc.flower.calibrate(grid_of(), **{"sites": SIZES, "arrays": WEIGHTS} | arguments)


def test_a_node_with_several_structures_stores_them_all(tmp_path):
    def make_site(*_):
        site = fedcrc.Site("north", structures=organs.NUMBERED)
        for labels, logits in map(organs.organs, range(12)):
            site.add(organs.softmax(logits), labels)
        return site

    fedcrc.flower.register(app := ClientApp(), make_site, tmp_path)
    given = {
        "alpha": 0.2,
        "strategy": "local",
        "loss": "lesions",
        "structures": ["liver", "spleen"],
    }
    made = fedcrc.flower.calibrate(fedcrc.testing.InlineGrid(app, 1), ["north"], **given)
    expected = fedcrc.calibrate([make_site()], **given)
    assert fedcrc.load(tmp_path / "north") == expected and made.to_frame().equals(
        expected.to_frame()
    )


def test_a_node_refuses_a_set_that_differs_by_few_patients():
    def calibrate(case_count, power):
        app, site = ClientApp(), fedcrc.Site("north")
        for values, mask in list(example_cases(35))[:case_count]:
            site.add(values**power, mask)
        fedcrc.flower.register(app, lambda *_: site)
        return fedcrc.flower.calibrate(InlineGrid(app, 1), ["north"]).sites["north"].n

    assert [calibrate(30, power) for power in (2, 1)] == [30, 30]
    for power in (2, 3):
        with pytest.raises(FedcrcError):
            calibrate(31, power)
    assert calibrate(35, 2) == 35
