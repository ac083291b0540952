"""What a release stored opens whole. tests/stored holds synthetic samples of each format."""

import json

import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from fedcrc import Loss, MultiCalibration, load
from fedcrc.core.case import Voxels
from fedcrc.data.checks.survey import survey
from fedcrc.deployment.coordinator import Federation
from fedcrc.deployment.identity import Enrolment, Invitation
from fedcrc.deployment.ledger import Ledger
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.results import Result
from fedcrc.storage import read_json
from fedcrc.validation import plain
from tests.helpers import ROOT, blob, fedcrc, stored

V1 = ROOT / "tests/stored/1"
KINDS = {
    "calibration": Calibration,
    "result": Result,
    "ledger": Ledger,
    "federation": Federation,
    "invitation": Invitation,
    "enrolment": Enrolment,
}


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part, strict=False))
    return whole == part


@pytest.mark.parametrize("name", KINDS)
def test_every_stored_value_is_read(name):
    values = stored(V1 / f"{name}.json")
    assert values.pop("format_version") == 1
    for run in values.get("runs", ()):
        for one in filter(None, (*run["trials"], *run["calibration"]["candidates"])):
            one["risk"] = one.pop("fnr")
    assert holds(plain(read_json(V1 / f"{name}.json", KINDS[name])), values)


@pytest.mark.parametrize("name", ["calibration", "result", "ledger"])
def test_every_value_of_version_2_is_read(name):
    values = stored(path := ROOT / f"tests/stored/2/{name}.json")
    assert values.pop("format_version") == 2
    assert holds(plain(read_json(path, KINDS[name], MultiCalibration)), values)


def test_version_1_controlled_the_voxels_of_one_structure(tmp_path):
    result = load(V1 / "result.json")
    for rows in (result.to_frame(), result.to_frame("run")):
        assert rows.risk.equals(rows.fnr) and rows.risk.notna().any() and rows.lesions.isna().all()
    assert {(run.calibration.loss, run.calibration.structure) for run in result.runs} == {
        (Loss(), "")
    }
    result.save(tmp_path)
    assert load(tmp_path) == result and stored(tmp_path / "result.json")["format_version"] == 2


def test_the_checks_of_version_1_stay_on_record(tmp_path):
    old = stored(V1 / "ledger.json") | {"checks": ["a"]}
    (tmp_path / "ledger.json").write_text(json.dumps(old))
    assert Ledger.read(tmp_path).checks == (("", "a"),)


def test_a_margin_of_version_1_is_drawn_as_it_was():
    made, spacing = load(V1 / "margins.json"), (1.0, 1.5, 2.0)
    site, (values, _) = made.sites["north"], blob(np.random.default_rng(5), (20, 20, 20), 20)
    expected = distance_transform_edt(values < site.threshold, spacing) <= site.margin
    assert site.margin > 1 and np.array_equal(made.predict(values, spacing=spacing).mask, expected)


def test_a_stored_calibration_draws_the_outline_that_it_names(tmp_path):
    site = stored(V1 / "calibration.json")["sites"]["north"]
    values = np.linspace(0, 1, 1200).reshape(30, 40) ** 4
    np.save(tmp_path / "x.npy", values)
    fedcrc(
        "apply", f"calibration={V1}", "site=north", f"input={tmp_path}/x.npy", f"out={tmp_path}/m"
    )
    assert np.array_equal(np.load(tmp_path / "m/x.npy"), values >= site["threshold"])


def test_a_stored_result_is_redrawn(tmp_path):
    (tmp_path / "result.json").write_bytes((V1 / "result.json").read_bytes())
    fedcrc("report", tmp_path)
    assert "ltt_ensemble" in (tmp_path / "report.html").read_text("utf-8")


def test_cases_keep_the_digests_that_ledgers_know_them_by():
    values = np.arange(120, dtype=np.uint8).reshape(4, 5, 6)
    assert (
        survey(Voxels((values,), values % 7 == 0))[0].digest == "d04ebb3cb0009399be812b8a81403e98"
    )
