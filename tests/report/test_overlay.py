import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

from fedcrc.cli.main import run
from fedcrc.report import overlay

CASES = 24
SPACING = (1.0, 2.0, 5.0)


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.diag([*SPACING, 1])), path)


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """At north, case i misses i of its 400 voxels, all in slice 3, and has 20 extra there."""
    root, rng = tmp_path_factory.mktemp("ward"), np.random.default_rng(0)
    for site, count, offset in (("north", CASES, 0), ("tiny", 2, 1)):
        for i in range(count):
            mask = np.zeros((40, 20, 8), np.uint8)
            mask[4 + offset : 14 + offset, 2:12, 1:5] = 1
            scores = 0.9 * mask.astype(np.float32)
            scores[4:14, 2:12, 3][np.unravel_index(np.arange(i), (10, 10))] = 0
            scores[20:25, 2:6, 3] = 0.95
            save(root / "data" / site / "masks" / f"c{i}.nii.gz", mask)
            save(root / "data" / site / "net" / f"c{i}.nii.gz", scores)
            save(root / "data" / site / "images" / f"c{i}.nii.gz", rng.random(mask.shape))
    data = ["data=folders", f"data.root={root / 'data'}"]
    assert run(["calibrate", *data, "strategy=local", f"out={root / 'run'}"]) == 0
    return root


def draw(ward, out, *more):
    given = [f"calibration={ward / 'run'}", f"data.root={ward / 'data'}", f"out={out}"]
    return run(["overlay", *given, *more])


def extent(pixels):
    return np.ptp(np.argwhere(pixels), axis=0) + 1


def test_the_worst_cases_are_drawn_to_scale_in_two_colours(ward, tmp_path, capsys):
    assert draw(ward, tmp_path, "site=north", "count=2") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-c23.png", "2-c22.png"]
    assert "5.5%" in capsys.readouterr().out  # 22 of 400
    red, _, blue = np.asarray(Image.open(tmp_path / "2-c22.png"), int)[100:, :, :3].T
    missed, extra = red - blue > 80, blue - red > 60
    wide, tall = extent(extra)
    assert wide / tall == pytest.approx((5 * 1.0) / (4 * 2.0), rel=0.05)
    assert missed.sum() / extra.sum() == pytest.approx(22 / 20, rel=0.2)  # less the edge's line


def test_the_probabilities_stand_in_for_an_image_that_cannot_be_read(ward, tmp_path, capsys):
    shutil.copytree(ward / "data" / "north", tmp_path / "north")
    (tmp_path / "north/images/c23.nii.gz").write_bytes(b"cut short")
    assert draw(ward, tmp_path / "out", "site=north", "count=1", f"data.root={tmp_path}") == 0
    assert "so the prediction is shown" in capsys.readouterr().out
    assert (tmp_path / "out/1-c23.png").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "Add site=NAME"),
        (["site=nroth"], "Did you mean north?"),
        (["site=tiny"], "uncertified"),
        (["site=north", "data.model=other"], "The calibration is for net"),
        (["site=north", "data.labels=1"], "the labels that count"),
        (["site=north", "count=0"], "count=0 is not valid"),
    ],
)
def test_what_does_not_fit_the_calibration_is_refused(ward, tmp_path, capsys, settings, message):
    assert draw(ward, tmp_path / "out", *settings) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_pictures_never_go_into_the_coordinators_folder(ward, capsys):
    assert draw(ward, ward / "run", "site=north") == 1
    assert "Give a new or empty folder" in capsys.readouterr().err


def test_the_slice_shows_most_of_what_is_missed_in_the_plane_acquired():
    truth = np.ones((6, 6, 6), bool)
    outline = truth.copy()
    outline[2, :, 1:4] = outline[0, 0, 3] = False
    assert overlay.telling_slice(truth, outline, (1, 1, 1)) == (0, 2)
    assert overlay.telling_slice(truth, outline, (1, 1, 4)) == (2, 3)


def test_with_nothing_missed_the_slice_shows_the_most_extra():
    truth = np.zeros((6, 6, 6), bool)
    truth[:, :, 1] = True
    outline = truth.copy()
    outline[:3, :3, 4] = True
    assert overlay.telling_slice(truth, outline, (1, 1, 4)) == (2, 4)


def test_a_flat_picture_keeps_its_rows_and_integer_maps_their_scale():
    truth = np.eye(2, 3, dtype=bool)
    seen = overlay.view(truth, truth, (2.0, 1.0), None, truth * np.uint8(51))
    assert (seen.aspect, seen.truth.tolist()) == (2, truth.tolist())
    assert seen.ground == pytest.approx(0.2 * truth)
