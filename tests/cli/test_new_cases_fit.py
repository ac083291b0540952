"""`apply` and `evaluate` hold new cases against what the calibration keeps of its census."""

import numpy as np
import pytest
from PIL import Image

from fedcrc import FedcrcError, Site, apply, calibrate
from tests.data.files import save
from tests.helpers import blob, fedcrc, stored, write_sites

SHAPE = (18, 20, 16)


def write(root, count, seed, spacing=0.4, change=lambda v: v):
    """Maps so tight that they need a margin."""
    rng, affine = np.random.default_rng(seed), np.diag([spacing] * 3 + [1])
    for i in range(count):
        values, mask = blob(rng, SHAPE)
        save(root / f"a/masks/c{i}.nii.gz", mask, affine)
        save(root / f"a/unet/c{i}.nii.gz", change(values * (values > 0.5)), affine)
    return ["data=folders", f"data.root={root}"]


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    root = tmp_path_factory.mktemp("tight")
    data = write(root / "in", 40, 0)
    write(root / "in", 1, 0, spacing=1.0)  # one odd header must not vouch for its spacing
    fedcrc("calibrate", *data, f"out={root}/out")
    assert stored(root / "out/calibration.json")["sites"]["a"]["margin"] > 0
    return f"calibration={root}/out"


def images(values):
    return np.random.default_rng(0).normal(0.5 - 0.3 * values, 0.03).astype("f4")


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": lambda v: np.rint(v * 100).astype("u1")}, "another scale"),
        ({"change": lambda v: np.rint(v * 1000).astype("u2")}, "another scale"),
        ({"change": images}, "may be the images"),
        ({"change": lambda v: 1 - v}, "may be inverted"),
        ({"spacing": 1.0}, "is another outline than at the calibrated 0.4 x 0.4 x 0.4 mm"),
        ({"spacing": 0.0004}, "Check the headers"),
    ],
)
def test_unlike_cases_are_refused_in_one_message(
    calibration, tmp_path, capsys, options, cause, count
):
    data = write(tmp_path / "new", count, 1, **options)
    fedcrc("apply", calibration, f"input={tmp_path}/new/a/unet", f"out={tmp_path}/m", status=1)
    fedcrc("evaluate", calibration, *data, status=1)
    said = capsys.readouterr().err.splitlines()
    assert [cause in line for line in said] == [True, True] and not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "options", [{"spacing": 0.39}, {"change": lambda v: np.rint(v * 255).astype("u1")}]
)
def test_the_same_maps_in_another_type_or_a_near_spacing_are_drawn(calibration, tmp_path, options):
    write(tmp_path, 6, 1, **options)
    fedcrc("apply", calibration, f"input={tmp_path}/a/unet", f"out={tmp_path}/m")
    assert len(list(tmp_path.glob("m/c*"))) == 6


def test_one_centres_real_maps_pass_under_anothers_calibration_and_its_images_do_not(
    shared, tmp_path
):
    polyps = shared / "polyps"
    fedcrc(
        "calibrate",
        "data=folders",
        f"data.root={polyps}/clinicdb",
        "data.model=su",
        f"out={tmp_path}/c",
    )
    for centre in ("kvasir", "colondb"):
        written = apply(tmp_path / "c", polyps / centre / "su", tmp_path / centre)
        assert len(written.rows) >= 100
    assert written.drift  # the centre that the model has not seen
    for path in sorted(polyps.glob("kvasir/images/*"))[:10]:
        save(tmp_path / f"grey/{path.stem}.png", np.asarray(Image.open(path).convert("L")))
    fedcrc(
        "apply",
        f"calibration={tmp_path}/c",
        f"input={tmp_path}/grey",
        f"out={tmp_path}/m",
        status=1,
    )


def test_a_few_images_among_the_maps_are_listed_for_review(calibration, tmp_path, capsys):
    write(tmp_path, 6, 1)
    write(tmp_path, 1, 1, change=images)
    fedcrc("apply", calibration, f"input={tmp_path}/a/unet", f"out={tmp_path}/m")
    assert "failed predictions: c0." in capsys.readouterr().out


def test_real_spacings_pass_under_their_own_calibration(shared, tmp_path):
    hard = ["data.values=labels", "data.labels=all"]
    fedcrc(
        "calibrate",
        "data=folders",
        f"data.root={shared}/picai",
        *hard,
        "alpha=0.3",
        f"out={tmp_path}/c",
    )
    assert 0 < stored(tmp_path / "c/calibration.json")["sites"]["PCNN"]["margin"] < 0.78  # a voxel
    for site in ("PCNN", "RUMC"):
        words = [f"site={site}", f"input={shared}/picai/{site}/bosma22a", f"out={tmp_path}/{site}"]
        fedcrc("apply", f"calibration={tmp_path}/c", *words)


def test_hard_predictions_that_renumber_a_label_are_refused(tmp_path, capsys):
    def hard(label):
        return lambda v: np.where(v > 0.5, label, 1).astype("u1")  # within an organ, 1

    data = write_sites(tmp_path / "in", {"a": 30}, change=hard(2))
    fedcrc("calibrate", *data, "data.values=labels", "data.channels=[2]", f"out={tmp_path}/c")
    for label, status in ((1, 0), (3, 1)):
        write_sites(tmp_path / str(label), {"a": 2}, seed=1, change=hard(label))
        words = [f"input={tmp_path}/{label}/a/unet", f"out={tmp_path}/m{label}"]
        fedcrc("apply", f"calibration={tmp_path}/c", *words, status=status)
    assert "never hold label 2, but hold label 3" in capsys.readouterr().err


def test_a_declared_version_must_match_at_apply_and_evaluate_and_between_sites(tmp_path, capsys):
    data = write_sites(tmp_path / "in", {"a": 30, "b": 30})
    (tmp_path / "in/a/unet/model_version.txt").write_text("1.10\r\n", "utf-8-sig")
    fedcrc("calibrate", *data, f"out={tmp_path}/c", status=1)
    assert "differ in their models' versions: 1.10 at a" in capsys.readouterr().err
    fedcrc("calibrate", *data, "data.model_version=1.10", f"out={tmp_path}/c")
    new = write_sites(tmp_path / "new", {"a": 5}, seed=1)
    apply = ["apply", "site=a", f"input={tmp_path}/new/a/unet", f"out={tmp_path}/m"]
    for command in (["evaluate", *new], apply):
        fedcrc(*command, f"calibration={tmp_path}/c", status=1)
        assert "add data.model_version=1.10" in capsys.readouterr().err
        fedcrc(*command, f"calibration={tmp_path}/c", "data.model_version=1.1", status=1)
        assert "is of version 1.1." in capsys.readouterr().err
        fedcrc(*command, f"calibration={tmp_path}/c", "data.model_version=1.10")


@pytest.mark.parametrize("transform", [lambda v: 1 - v, lambda v: v / 2, lambda v: v / 255])
def test_predict_refuses_one_inverted_or_rescaled_map_of_a_large_structure(transform):
    rng, site = np.random.default_rng(0), Site("north")
    distances = np.linalg.norm(np.indices((48, 48)) - 23.5, axis=0)
    for radius in rng.uniform(17, 20, 12):
        values = 1 / (1 + np.exp(distances - radius + rng.normal(0, 0.5, distances.shape)))
        site.add(values, distances < radius)
    calibration = calibrate([site], "local", 0.2)
    assert calibration.predict(values).mask[24, 24]
    with pytest.raises(FedcrcError):
        calibration.predict(transform(values))
