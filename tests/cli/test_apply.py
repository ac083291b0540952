import json
import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.helpers import SMALL, fedcrc, save, stored, write_sites

SHAPE = (18, 20, 16)


def read(path):
    if path.suffix == ".png":
        return np.asarray(Image.open(path).convert("L")) > 127
    return (np.load(path) if path.suffix == ".npy" else nibabel.load(path).get_fdata()) > 0


def measured(written, masks):
    """Mean FNR and stretch, from the files alone. Copies count once."""
    every = [(read(written / path.name), read(path)) for path in sorted(masks.iterdir())]
    pairs = {(c.tobytes(), m.tobytes()): (c, m) for c, m in every}.values()
    return [*np.mean([((m & ~c).sum() / m.sum(), c.sum() / m.sum()) for c, m in pairs], axis=0)]


def calibrated(out, site):
    figures = stored(out / "result.json")["runs"][0]["sites"][site]["figures"]
    risk, stretch, step = figures["risk"], figures["stretch"], 0.01 / figures["n"]
    # They left the site rounded up.
    return [
        pytest.approx(risk - step / 2, abs=step / 2),
        pytest.approx(stretch - 0.005, abs=0.005 + step),
    ]


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Maps so tight that the calibration needs a margin in millimetres."""
    root = tmp_path_factory.mktemp("volumes")
    data = write_sites(
        root / "in",
        {"north": 25, "tiny": 2},
        ".nii.gz",
        shape=SHAPE,
        change=lambda v: v * (v > 0.5),
    )
    fedcrc("calibrate", *data, "strategy=local", f"out={root}/out")
    assert stored(root / "out/calibration.json")["sites"]["north"]["margin"] > 0
    return root


def test_colondb_masks_miss_what_was_calibrated(shared, tmp_path):
    polyps, out = shared / "polyps", tmp_path / "out"
    fedcrc("calibrate", "data=folders", f"data.root={polyps}", "data.model=su", f"out={out}")
    sites = stored(out / "calibration.json")["sites"]
    assert [site["status"] for site in sites.values()] == ["calibrated"] * 3

    apply = ["apply", f"calibration={out}/calibration.json", "site=colondb", f"out={tmp_path}/m"]
    fedcrc(*apply, f"input={polyps}/colondb/pranet", status=1)
    fedcrc(*apply, f"input={polyps}/colondb/su")

    fnr, stretch = measured(tmp_path / "m", polyps / "colondb/masks")
    assert [fnr, stretch] == calibrated(out, "colondb")
    assert fnr <= 0.1 and stretch <= 6.5


def test_volumes_keep_their_geometry_and_miss_what_was_calibrated(volumes, tmp_path):
    north = volumes / "in/north"
    fedcrc(
        "apply",
        f"calibration={volumes}/out",
        "site=north",
        f"input={north}/unet",
        f"out={tmp_path}",
    )
    assert measured(tmp_path, north / "masks") == calibrated(volumes / "out", "north")
    written, given = (nibabel.load(f / "patient0x0.nii.gz") for f in (tmp_path, north / "unet"))
    assert np.array_equal(written.affine, given.affine)


@pytest.mark.parametrize("family", ["blends", "votes"])
def test_the_chosen_ensemble_is_rebuilt(tmp_path, family):
    data = write_sites(tmp_path / "in", {"a": 60}, ".png", models=("m1", "m2"))
    words = [
        "strategy=ltt_ensemble",
        f"strategy.family={family}",
        "strategy.blends=[[0.3,0.7],[0.6,0.4]]",
    ]
    fedcrc("calibrate", *data, *words, "alpha=0.15", f"out={tmp_path}/out")
    fedcrc("apply", f"calibration={tmp_path}/out", f"input={tmp_path}/in/a", f"out={tmp_path}/m")
    assert measured(tmp_path / "m", tmp_path / "in/a/masks") == calibrated(tmp_path / "out", "a")


def test_hard_masks_get_margins_alone(tmp_path, capsys):
    data = write_sites(tmp_path / "in", {"a": 30}, change=lambda v: (v > 0.5).astype(np.uint8))
    fedcrc("calibrate", *data, "data.values=labels", f"out={tmp_path}/out")
    assert "the predicted mask, plus" in capsys.readouterr().out
    fedcrc(
        "apply", f"calibration={tmp_path}/out", f"input={tmp_path}/in/a/unet", f"out={tmp_path}/m"
    )
    assert measured(tmp_path / "m", tmp_path / "in/a/masks") == calibrated(tmp_path / "out", "a")


@pytest.mark.parametrize("strategy", ["hierarchical", "new_site"])
def test_a_hospital_without_labels_is_served(tmp_path, strategy):
    data = write_sites(tmp_path / "in", {f"s{k}": 8 for k in range(11)})
    shutil.rmtree(tmp_path / "in/s0/masks")
    fedcrc("calibrate", *data, f"strategy={strategy}", "alpha=0.2", f"out={tmp_path}/out")
    site = stored(tmp_path / "out/calibration.json")["sites"]["s0"]
    assert (site["n"], site["status"], site["basis"]) == (0, "calibrated", "borrowed")
    apply = ["apply", f"calibration={tmp_path}/out", f"input={tmp_path}/in/s0/unet"]
    fedcrc(*apply, "site=s0", f"out={tmp_path}/known")
    fedcrc(*apply, "site=elsewhere", f"out={tmp_path}/new", status=1)
    fedcrc(*apply, "site=elsewhere", "new_site=true", f"out={tmp_path}/new")
    assert np.array_equal(*(read(tmp_path / f / "patient0x0.npy") for f in ("known", "new")))


@pytest.mark.parametrize(
    ("name", "change", "words", "message"),
    [
        (
            "x.nii.gz",
            lambda v: v,
            ["site=tiny"],
            "uncertified, so it gets no outline: this strategy needs 9",
        ),
        ("x.nii.gz", lambda v: v, ["site=nort"], "Did you mean north?"),
        ("x.nii.gz", lambda v: v, [], "Add site=NAME"),
        ("x.npy", lambda v: v, ["site=north"], "no voxel spacing"),
        ("x.nii.gz", lambda v: 20 * v - 10, ["site=north"], "data.values=logits"),
        ("x.nii.gz", lambda v: v[..., 6], ["site=north"], "holds 2-D maps"),
        ("x.nii.gz", lambda v: np.stack([v, v], -1), ["site=north"], "set when calibrating"),
        ("x.nii.gz", np.round, ["site=north"], "holds hard masks"),
        ("x.nii.gz", np.round, ["site=north", "data.values=labels"], "does not hold for labels"),
    ],
)
def test_input_that_does_not_fit_is_refused(
    volumes, tmp_path, capsys, name, change, words, message
):
    values = nibabel.load(volumes / "in/north/unet/patient0x0.nii.gz").get_fdata()
    save(tmp_path / "new" / name, change(values))
    fedcrc(
        "apply",
        f"calibration={volumes}/out",
        *words,
        f"input={tmp_path}/new",
        f"out={tmp_path}/m",
        status=1,
    )
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("m/*"))


def test_cases_with_nothing_predicted_are_listed_for_review(volumes, tmp_path, capsys):
    save(tmp_path / "new/blank.nii.gz", np.zeros(SHAPE, np.float32))
    fedcrc(
        "apply",
        f"calibration={volumes}/out",
        "site=north",
        f"input={tmp_path}/new",
        f"out={tmp_path}/m",
    )
    assert "masks are empty: blank" in capsys.readouterr().out


def test_a_synthetic_calibration_is_not_applied(volumes, tmp_path, capsys):
    fedcrc("calibrate", *SMALL, f"out={tmp_path}")
    fedcrc(
        "apply",
        f"calibration={tmp_path}",
        "site=site-01",
        f"input={volumes}/in/north/unet",
        status=1,
    )
    assert "made on synthetic data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "no calibration file"),
        (lambda text: "[]", "no format_version"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "Upgrade fedcrc"),
        (
            lambda text: text.replace('"threshold": 0.002', '"threshold": 2'),
            "less than or equal to 1",
        ),
        (lambda text: text.replace('"unit": "mm"', '"unit": null'), "needs a unit"),
    ],
)
def test_a_damaged_calibration_is_refused(volumes, tmp_path, capsys, damage, message):
    (tmp_path / "c.json").write_text(damage((volumes / "out/calibration.json").read_text()))
    fedcrc(
        "apply",
        f"calibration={tmp_path}/c.json",
        "site=north",
        f"input={volumes}/in/north/unet",
        status=1,
    )
    assert message in capsys.readouterr().err


def test_one_hard_mask_among_probabilities_stops_all(volumes, tmp_path, capsys):
    shutil.copytree(volumes / "in/north/unet", tmp_path / "new")
    save(tmp_path / "new/z.nii.gz", read(volumes / "in/north/masks/patient0x0.nii.gz") * 1.0)
    words = ["site=north", f"input={tmp_path}/new", f"out={tmp_path}/m"]
    fedcrc("apply", f"calibration={volumes}/out", *words, status=1)
    assert "z.nii.gz holds hard masks" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new"]


def test_another_sites_folder_is_refused(volumes, capsys):
    words = ["site=north", f"input={volumes}/in/tiny/unet"]
    fedcrc("apply", f"calibration={volumes}/out", *words, status=1)
    assert "looks like site tiny's" in capsys.readouterr().err


def test_what_gets_no_mask_is_listed(volumes, tmp_path, capsys):
    shutil.copytree(volumes / "in/tiny/unet", tmp_path / "new")
    for name in ("c.mhd", "README.md"):
        (tmp_path / "new" / name).touch()
    words = ["site=north", f"input={tmp_path}/new", f"out={tmp_path}/m"]
    fedcrc("apply", f"calibration={volumes}/out", *words)
    assert "does not read: c.mhd." in capsys.readouterr().out


def test_images_are_not_taken_for_a_networks_maps(volumes, tmp_path, capsys):
    calibration = stored(volumes / "out/calibration.json")
    calibration["sites"]["north"]["inputs"]["fingerprints"] = ["0" * 32]
    (tmp_path / "c.json").write_text(json.dumps(calibration))
    words = ["site=north", f"input={volumes}/in/north/unet", f"out={tmp_path}/m"]
    fedcrc("apply", f"calibration={tmp_path}/c.json", *words, status=1)
    assert "ran the network unet" in capsys.readouterr().err
    fedcrc("apply", f"calibration={tmp_path}/c.json", *words, "saved_maps=true")
