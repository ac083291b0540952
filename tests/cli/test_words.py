"""A result claims what it has earned."""

import re
from datetime import date

import numpy as np
import pytest

from tests.helpers import fedcrc, save, stored, write_sites


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("in"), {"large": 150, "small": 12})


@pytest.mark.parametrize(
    ("settings", "theorem"),
    [
        (["strategy=hierarchical"], False),
        (["strategy.strict=true"], False),
        (["strategy=shrinkage"], False),
        (["strategy=local"], True),
        (["strategy=mixture"], True),
    ],
)
def test_only_a_theorem_is_called_a_guarantee(data, tmp_path, capsys, settings, theorem):
    fedcrc("calibrate", *data, *settings, f"out={tmp_path}/c")
    new = f"input={data[1].partition('=')[2]}/large/unet"
    fedcrc("apply", f"calibration={tmp_path}/c", "site=large", new, f"out={tmp_path}/m")
    shown, page = capsys.readouterr().out, (tmp_path / "c/report.html").read_text("utf-8")
    assert (shown.count("Guarantee"), shown.count("Aim:")) == ((2, 0) if theorem else (0, 2))
    assert ("Guarantee" in page) == theorem and "protected" not in shown + page


def test_a_site_is_told_how_much_rests_on_its_own_cases(data, tmp_path, capsys):
    fedcrc("calibrate", *data, f"out={tmp_path}")
    shown, small = capsys.readouterr().out, stored(tmp_path / "calibration.json")["sites"]["small"]
    assert re.search(rf"small .* {small['weight']:.1%} own cases", shown)
    assert "borrowed" not in shown.lower()


def test_outlines_that_are_too_large_are_said_first_with_their_volume(tmp_path, capsys):
    def bloated(values):
        return np.where(np.arange(20)[:, None] < 16, np.float32(0.9), values)

    data = write_sites(tmp_path / "in", {"a": 30}, ".nii.gz", shape=(18, 20, 16), change=bloated)
    fedcrc("calibrate", *data, f"out={tmp_path}/c")
    volume = 18 * 16 * 16 * 3 / 1000
    shown = capsys.readouterr().out
    assert re.match(rf"The outlines are too large to be of use.*x \({volume:.0f} ml\) at a", shown)
    assert "<h1>The outlines are too large" in (tmp_path / "c/report.html").read_text("utf-8")
    fedcrc("apply", f"calibration={tmp_path}/c", f"input={tmp_path}/in/a/unet", f"out={tmp_path}/m")
    shown = capsys.readouterr().out
    assert shown.startswith("The outlines are too large") and f"{volume:.0f} ml" in shown


def test_a_report_has_its_date_labels_and_channels(tmp_path):
    data = write_sites(tmp_path / "in", {"a": 30}, change=lambda v: np.stack([1 - v, v]))
    fedcrc("calibrate", *data, "data.labels=[1]", "data.channels=[1]", f"out={tmp_path}/c")
    page = (tmp_path / "c/report.html").read_text("utf-8")
    day = stored(tmp_path / "c/result.json")["date"]
    assert (date.today() - date.fromisoformat(day)).days <= 1
    assert all(part in page for part in (day, "data.labels=1 ", "data.channels=1 "))


def test_a_case_that_is_missed_wholly_counts_though_its_patient_has_others(data, tmp_path, capsys):
    fedcrc("calibrate", *data, f"out={tmp_path}/c")
    write_sites(tmp_path, {"new": 6}, seed=1)
    for i in (0, 1, 3):
        save(tmp_path / f"new/unet/patient1x{i}.npy", np.zeros((40, 48), "f4"))
    rows = [
        f"large,new/masks/patient1x{i}.npy,new/unet/patient1x{i}.npy,{i // 3}" for i in range(6)
    ]
    (tmp_path / "m.csv").write_text("\n".join(["site,mask,prediction,patient", *rows]))
    new = ["data=manifest", f"data.manifest={tmp_path}/m.csv"]
    fedcrc("evaluate", f"calibration={tmp_path}/c", *new, status=4)
    assert "Cases missed wholly: 3." in capsys.readouterr().out
