"""Measured from the files that `apply` writes, each loss is the one that was calibrated."""

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fedcrc
from fedcrc.core.loss import LOSSES
from tests.helpers import plain_losses
from tests.organs import read


def agrees(made, site, pairs):
    losses = [plain_losses(mask, outline) for mask, outline in pairs if mask.any()]
    own, means = made.sites[site], {k: np.mean([one[k] for one in losses]) for k in LOSSES}
    assert own.n == len(losses) and means[made.loss.name] <= made.alpha
    rounded_up = np.subtract([own.fnr, own.lesions, own.patients], [*means.values()]) * own.n
    assert np.all((rounded_up > -1e-9) & (rounded_up < 0.01))


@pytest.fixture(scope="module")
def prostates(shared, tmp_path_factory):
    """Every fourth case of both centres, which keeps the test short."""
    root = tmp_path_factory.mktemp("picai")
    for folder in (shared / "picai").glob("*/*"):
        (own := root / folder.parent.name / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[::4]:
            (own / file.name).symlink_to(file)
    return root


@pytest.mark.parametrize("loss", LOSSES)
def test_prostate_lesions(prostates, tmp_path, loss):
    root = prostates
    made = fedcrc.calibrate(root, "local", 0.3, loss=loss, values="labels", labels="all")
    for site in made.sites:
        fedcrc.apply(made, root / site / "bosma22a", tmp_path / site, site)
        files = (tmp_path / site).glob("*.gz")
        agrees(made, site, ((read(root / site / "masks" / f.name) > 0, read(f) > 0) for f in files))


@pytest.mark.parametrize("loss", LOSSES)
def test_polyps(shared, tmp_path, loss):
    def picture(path):
        return np.asarray(Image.open(path).convert("L")) > 127

    root = shared / "polyps/kvasir"
    made = fedcrc.calibrate(root, "local", 0.05, loss=loss, model="su")
    fedcrc.apply(made, root / "su", tmp_path)
    agrees(
        made,
        "kvasir",
        ((picture(root / "masks" / f.name), picture(f)) for f in tmp_path.glob("*.png")),
    )


@pytest.fixture(scope="module")
def hippocampus(shared, tmp_path_factory):
    """Real labels, and an atlas of ten others, stretched to each one's size, as the model."""
    root, files = tmp_path_factory.mktemp("site"), sorted((shared / "hippocampus/labels").iterdir())

    def resized(array, shape):
        return ndimage.zoom(array, [*np.divide(shape, array.shape[:3]), 1], order=1)

    atlas = np.mean(
        [resized(np.eye(3)[read(f).astype(int)], (32, 48, 32)) for f in files[:10]], axis=0
    )
    for folder in ("masks", "atlas"):
        (root / folder).mkdir()
    for file in files[10:50]:
        (root / "masks" / file.name).symlink_to(file)
        image = nibabel.load(file)
        values = resized(atlas, image.shape).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(values, image.affine), root / "atlas" / file.name)
    return root


@pytest.mark.parametrize("loss", LOSSES)
def test_the_two_parts_of_the_hippocampus(hippocampus, tmp_path, loss):
    parts = {"anterior": {"labels": 1, "channels": 1}, "posterior": {"labels": 2, "channels": 2}}
    made = fedcrc.calibrate(hippocampus, "local", loss=loss, structures=parts)
    fedcrc.apply(made, hippocampus / "atlas", tmp_path)
    for label, (name, own) in enumerate(made.structures.items(), 1):
        files = (tmp_path / name).iterdir()
        pairs = ((read(hippocampus / "masks" / f.name) == label, read(f) > 0) for f in files)
        agrees(own, hippocampus.name, pairs)


def test_totalsegmentators_header_and_files_name_the_same_organs(shared, tmp_path):
    folder = shared / "totalsegmentator"
    for name, source in (("masks/a.nii.gz", "example_seg.nii.gz"), ("fast/a", "example_seg_fast")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).symlink_to(folder / source)
    found = fedcrc.check(tmp_path, values="labels", structures=["liver", "spleen", "kidney_left"])
    whole = read(folder / "example_seg.nii.gz")
    for row, label in zip(found.rows, (5, 1, 3), strict=True):
        own = read(folder / f"example_seg_fast/{row['structure']}.nii.gz") > 0
        dice = 2 * (own & (whole == label)).sum() / (own.sum() + (whole == label).sum())
        assert row["dice"] == pytest.approx(dice) and dice > 0.8
    assert not found.problems
