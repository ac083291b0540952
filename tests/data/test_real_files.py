import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from fedcrc.core.case import Inputs
from fedcrc.data import formats
from fedcrc.data.layouts.brats import read_partition
from fedcrc.data.pairing import find_new_cases
from fedcrc.data.settings import Files
from tests.data.files import find, only_case, save


def test_polyps_pair_and_give_their_known_dice(shared):
    (clinic, colon, kvasir), (problem,) = find(root=shared / "polyps", model="pranet")
    assert [len(site.cases) for site in (clinic, colon, kvasir)] == [62, 359, 100]
    assert all(f" {frame}.png" in problem for frame in range(77, 98))
    pairs = [(v.maps[0] >= 128, v.mask) for v in (case.load() for case in clinic.cases.values())]
    dice = np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])
    assert dice == pytest.approx(0.905, abs=0.0005)
    assert next(iter(kvasir.cases.values())).picture().shape == (
        *next(iter(kvasir.cases.values())).load().mask.shape,
        3,
    )
    assert next(iter(colon.cases.values())).picture() is None


def test_fets_has_twenty_sites_of_six_or_more(shared):
    sizes = [len(s) for s in read_partition(shared / "partitioning_1.csv").values()]
    assert (len(sizes), sum(sizes), sum(n >= 6 for n in sizes)) == (23, 1251, 20)


def test_brats_regions_select_their_labels_and_channels(shared, tmp_path):
    (seg,) = (shared / "brats/case").glob("*_seg.nii.gz")
    subject = seg.name.removesuffix("_seg.nii.gz")
    (tmp_path / subject).symlink_to(seg.parent)
    labels = np.asarray(nib.load(seg).dataobj)
    regions = {"core": [1, 4], "whole_tumour": [1, 2, 4], "enhancing": [4]}
    truths = [np.isin(labels, chosen) for chosen in regions.values()]
    save(tmp_path / f"maps/{subject}.npy", np.stack(truths))
    for region, truth in zip(regions, truths, strict=True):
        case = only_case(tmp_path, kind="brats", predictions=tmp_path / "maps", region=region)
        voxels = case.load()
        assert np.array_equal(voxels.mask, truth)
        assert np.array_equal(voxels.maps[0] > 0, truth)
        assert (voxels.spacing, voxels.held.labels) == ((1, 1, 1), ("1", "2", "4"))
    assert case.picture().shape == (240, 240, 155)


def test_hippocampus_reads_as_in_nibabel_and_its_strays_are_named(shared):
    folder = shared / "hippocampus"
    problems = " ".join(find(kind="nnunet", root=folder / "images", masks=folder / "labels")[1])
    assert all(f"hippocampus_{number}" in problems for number in ("118", "010", "281"))
    with pytest.raises(ValueError, match="Rename that to masks"):
        find(root=folder)
    for path in sorted(folder.glob("*/*.nii.gz"))[::20]:
        volume, image = formats.read(path).volume, nib.load(path)
        assert np.array_equal(volume.array, image.dataobj)
        assert np.array_equal(volume.affine, image.affine)


def test_a_resampled_oblique_softmax_is_clipped_and_keeps_its_place(shared, tmp_path):
    (source,) = (shared / "formats").glob("ProstateX*")
    prediction = find_new_cases(source, Inputs(), Files())[0].load()
    assert (prediction.maps[0].min(), prediction.spacing) == (0, (0.5, 0.5, 3))
    path = prediction.save(prediction.maps[0] >= 0.2, tmp_path)
    assert np.array_equal(nib.load(path).affine, nib.load(source).affine)


def test_slicer_segments_are_chosen_by_name_and_meet_a_reoriented_map(shared, tmp_path):
    source = shared / "formats/SegmentationOverlapping.seg.nrrd"
    layers = sitk.ReadImage(str(source))
    (tmp_path / "masks").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "masks/a.seg.nrrd").symlink_to(source)
    for name, layer, label in (("overlapping sphere", 1, 1), ("ribs", 0, 1), ("5", 0, 5)):
        truth = sitk.Cast(sitk.VectorIndexSelectionCast(layers, layer) == label, sitk.sitkFloat32)
        sitk.WriteImage(sitk.DICOMOrient(truth, "PIL"), str(tmp_path / "model/a.nii"))
        voxels = only_case(tmp_path, labels=name).load()
        assert voxels.mask.any()
        assert np.array_equal(voxels.mask, voxels.maps[0])
