import json
import re
import shutil

import numpy as np
import pytest

from tests.helpers import ROOT, fedcrc, stored, write_sites

SIZES = {"north": 30, "south": 30}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    fedcrc("calibrate", *write_sites(root / "in", SIZES), f"out={root}/out")
    return root


def test_new_cases_like_the_old_pass(first, tmp_path, capsys):
    data = write_sites(tmp_path / "in", SIZES, seed=1)
    fedcrc("evaluate", f"calibration={first}/out", *data, f"out={tmp_path}/out")
    assert "calibrated on" not in capsys.readouterr().out
    for site in stored(tmp_path / "out/result.json")["runs"][0]["sites"].values():
        assert site["interval"][0] < site["figures"]["risk"] < site["interval"][1]


def test_a_site_that_has_drifted_is_named_and_sets_the_exit_status(first, tmp_path, capsys):
    write_sites(tmp_path, {"north": 30}, seed=1)
    data = write_sites(tmp_path, {"south": 30}, seed=2, change=lambda v: v**12 * (v > 0.9))
    fedcrc("evaluate", f"calibration={first}/out", *data, status=3)
    assert "Over α, beyond doubt: south." in capsys.readouterr().out


def test_old_cases_hide_no_drift_even_with_only_the_calibrations_file(
    first, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("FEDCRC_CACHE", str(tmp_path / ".other"))
    shutil.copy(first / "out/calibration.json", tmp_path / "moved.json")
    write_sites(tmp_path, {"north": 30})  # those calibrated on
    data = write_sites(tmp_path, {"north": 5}, seed=1, change=lambda v: v**12 * (v > 0.9))
    fedcrc("evaluate", f"calibration={tmp_path}/moved.json", *data, status=3)
    shown = capsys.readouterr().out
    assert "calibrated on: 30 cases" in shown and "with the structure: south" in shown


@pytest.mark.parametrize("failure", [lambda v: 0 * v, lambda v: np.roll(v, 22, 1)])
def test_a_model_that_fails_wholly_is_an_alarm_beside_a_site_without_tumour(
    first, tmp_path, failure
):
    data = write_sites(tmp_path, {"north": 1, "south": 10}, seed=1, change=failure)
    np.save(tmp_path / "north/masks/patient1x0.npy", np.zeros((40, 48), bool))
    fedcrc("evaluate", f"calibration={first}/out", *data, status=3)


def test_a_drift_too_small_for_any_one_site_shows_over_all_patients(tmp_path, capsys):
    names = [f"s{k}" for k in range(12)]
    old = write_sites(tmp_path / "old", dict.fromkeys(names, 10))
    fedcrc("calibrate", *old, "strategy=pooled", f"out={tmp_path}/out")
    new = write_sites(tmp_path / "new", dict.fromkeys(names, 2), seed=1, change=lambda v: v**8)
    fedcrc("evaluate", f"calibration={tmp_path}/out", *new, status=3)
    shown = capsys.readouterr().out
    assert "which is over α beyond doubt" in shown


def test_calibration_cases_alone_are_no_test(first, tmp_path, capsys):
    fedcrc(
        "evaluate", f"calibration={first}/out", "data=folders", f"data.root={first}/in", status=1
    )
    assert "are no test" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("count", "power", "status", "verdict"),
    [
        (120, 1, 0, "holds"),
        (6, 1, 0, r"not yet known: about \d+ more cases would tell"),
        (3, 5, 4, r"not yet known: about \d+ more cases? would tell"),
        (40, 5, 3, "over α"),
    ],
)
def test_each_verdict_has_its_words_and_status_after_the_measured_figure(
    first, tmp_path, capsys, count, power, status, verdict
):
    data = write_sites(tmp_path / "in", {"north": count}, seed=4, change=lambda v: v**power)
    capsys.readouterr()
    fedcrc("evaluate", f"calibration={first}/out", *data, f"out={tmp_path}/out", status=status)
    shown = capsys.readouterr().out
    risk = stored(tmp_path / "out/result.json")["runs"][0]["sites"]["north"]["figures"]["risk"]
    assert f"{risk:.1%} of the structure is missed" in shown.partition(";")[0]
    assert re.search(rf"^north .*x +{verdict}", shown, re.M)


def test_a_calibration_without_a_record_of_its_cases_is_never_said_to_hold(first, tmp_path, capsys):
    calibration = stored(first / "out/calibration.json")
    kept = stored(ROOT / "tests/stored/1/calibration.json").keys()
    (tmp_path / "old.json").write_text(json.dumps({key: calibration[key] for key in kept}))
    data = write_sites(tmp_path / "in", {"north": 120}, seed=4)
    fedcrc("evaluate", f"calibration={tmp_path}/old.json", *data)
    shown = capsys.readouterr().out
    assert "Not yet known: north" in shown and "no record of its cases" in shown
    old = ["data=folders", f"data.root={first}/in"]
    fedcrc("evaluate", f"calibration={tmp_path}/old.json", *old, status=1)


def test_calibration_cases_that_were_predicted_anew_earn_nothing_and_hide_nothing(
    first, tmp_path, capsys
):
    data = write_sites(tmp_path, SIZES, change=lambda v: np.sqrt(v * (v > 0.01)))
    fedcrc("evaluate", f"calibration={first}/out", *data)
    shown = capsys.readouterr().out
    assert "masks that were calibrated on (30 at north, 30 at south)" in shown
    write_sites(tmp_path, {"north": 5}, seed=1, change=lambda v: v**12 * (v > 0.9))
    fedcrc("evaluate", f"calibration={first}/out", *data, status=3)


def test_our_own_outlines_are_no_truth_even_when_saved_anew(first, tmp_path, capsys):
    data = write_sites(tmp_path, {"north": 8}, seed=5)
    shutil.rmtree(masks := tmp_path / "north/masks")
    calibration = f"calibration={first}/out"
    fedcrc("apply", calibration, "site=north", f"input={tmp_path}/north/unet", f"out={masks}")
    for path in masks.glob("*.npy"):
        np.save(path, np.load(path))
    fedcrc("evaluate", calibration, *data, status=1)
    assert "equal fedcrc's own outlines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sites", "options", "words", "message"),
    [
        ({"east": 5}, {}, [], "has no site east"),
        ({"north": 5}, {"models": ["other"]}, ["data.model=other"], "is for unet, not other"),
        ({"north": 5}, {"change": lambda values: 1 - values}, [], "may be inverted"),
        ({"north": 5}, {}, ["data.labels=[0]"], "labels that count"),
        ({"north": 5}, {}, ["data.labels=[1]"], "labels that count"),
        ({"north": 5}, {"change": np.round}, [], "holds hard masks"),
        ({"north": 5}, {"ending": ".nii.gz", "shape": (16, 16, 18)}, [], "holds 3-D maps"),
    ],
)
def test_cases_must_fit_the_calibration(first, tmp_path, capsys, sites, options, words, message):
    data = write_sites(tmp_path, sites, seed=3, **options)
    fedcrc("evaluate", f"calibration={first}/out", *data, *words, status=1)
    assert message in capsys.readouterr().err
