import re

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedcrc.federation.calibration import Calibration, site_outline
from fedcrc.storage import read_json
from tests.helpers import blob, fedcrc, save, write_sites


def test_every_problem_is_listed_in_one_go_and_then_the_counts(tmp_path, capsys):
    data = write_sites(tmp_path, {"a": 12, "b": 6})
    (tmp_path / "a/unet/patient0x0.npy").unlink()
    (tmp_path / "a/unet/patient0x1.npy").write_bytes(b"not an array")
    save(tmp_path / "b/unet/patient0x2.npy", np.full((40, 48), np.nan))
    save(tmp_path / "b/unet/patient0x3.npy", np.zeros((7, 7)))
    save(tmp_path / "b/masks/patient0x4.npy", np.zeros((40, 48), bool))

    fedcrc("check", *data, status=1)

    shown = capsys.readouterr().out
    assert "4 problems" in shown and all(f"patient0x{i}" in shown for i in range(4))
    assert re.search(r"a +unet +10 +10 +0 +0\.\d+", shown)
    assert re.search(r"b +unet +4 +4 +1 +0\.\d+", shown)


@pytest.mark.parametrize("count", [5, 25, 40])
@pytest.mark.parametrize("settings", [[], ["strategy=local", "alpha=0.2"]])
def test_check_shows_the_outline_that_calibrate_gives(tmp_path, capsys, count, settings):
    data = write_sites(tmp_path / "in", {"a": count}, change=lambda v: v * (v > 0.3))
    fedcrc("check", *data, *settings)
    checked = " ".join(capsys.readouterr().out.split())
    fedcrc("calibrate", *data, *settings, f"out={tmp_path}/out")
    made = read_json(tmp_path / "out/calibration.json", Calibration)
    assert site_outline(made, made.sites["a"])[:40] in checked
    assert ("uncertified" in checked) == (made.sites["a"].status == "uncertified")


def test_the_census_shows_labels_values_spacing_and_what_was_passed_over(tmp_path, capsys):
    data = write_sites(tmp_path, {"a": 3}, ".nii.gz", shape=(16, 18, 20), models=("m1", "m2"))
    (tmp_path / "a/m1/backup.zip").touch()
    (tmp_path / "old-run").mkdir()
    fedcrc("check", *data)
    shown = capsys.readouterr().out
    expected = (
        "1 (in 3)",
        "m1: float, 0 to",
        "m2: float",
        "1 x 1.5 x 2 mm",
        "backup.zip",
        "old-run",
    )
    assert [part for part in expected if part not in shown] == []


@pytest.mark.parametrize(
    "settings",
    [
        ["polyps", "data.model=pranet", "data.skip_unpaired=true"],
        ["retina"],
        ["lgg"],
        ["picai", "data.values=labels", "data.labels=all"],
    ],
    ids=lambda settings: settings[0],
)
def test_real_data_raises_no_false_alarm(shared, settings):
    fedcrc("check", "data=folders", f"data.root={shared / settings[0]}", *settings[1:])


def test_the_polyp_centres_have_their_published_dice_and_colondbs_repeats(shared, capsys):
    fedcrc("check", "data=folders", f"data.root={shared}/polyps", "data.model=su")
    shown = capsys.readouterr().out
    assert re.findall(r" 0 +(0\.\d{3}) ", shown) == ["0.928", "0.787", "0.917"]  # 0.789 with copies
    assert "colondb has 30 repeated cases" in shown


def test_a_region_refuses_masks_that_number_enhancing_tumour_3(tmp_path, capsys):
    data = write_sites(tmp_path, {"old": 3, "new": 3}, ".nii.gz", shape=(16, 18, 20))
    for path in tmp_path.glob("*/masks/*"):
        mask = np.asarray(nibabel.load(path).dataobj).copy()
        mask[:7] *= 4 if path.parents[1].name == "old" else 3
        save(path, mask)
    fedcrc("check", *data, "data.region=core", "data.channels=[0]", status=1)
    assert "but hold label 3" in capsys.readouterr().out
    fedcrc("check", *data, "data.region=core", "data.channels=[0]", "data.labels=[1,3,4]")


@pytest.mark.parametrize(("grey", "status"), [(128, 1), (200, 0), (255, 0)])
def test_a_jpeg_mask_of_middle_grey_is_refused(tmp_path, grey, status):
    values, mask = blob(np.random.default_rng(0), (96, 112))
    save(tmp_path / "a/unet/x.npy", values)
    (tmp_path / "a/masks").mkdir()
    Image.fromarray(mask * np.uint8(grey)).save(tmp_path / "a/masks/x.jpg")
    fedcrc("check", "data=folders", f"data.root={tmp_path}", status=status)


def test_a_case_at_two_sites_is_found_in_another_orientation(tmp_path, capsys):
    data = write_sites(tmp_path, {"a": 1}, ".nii.gz", shape=(16, 18, 20))
    for folder in ("masks", "unet"):
        image = nibabel.load(tmp_path / "a" / folder / "patient0x0.nii.gz")
        (tmp_path / "b" / folder).mkdir(parents=True)
        turned = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
        nibabel.save(turned, tmp_path / "b" / folder / "other.nii.gz")
    fedcrc("check", *data, status=1)
    assert "would count double" in capsys.readouterr().out
