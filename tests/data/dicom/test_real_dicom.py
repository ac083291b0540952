"""Real files, against what other tools make of them."""

import numpy as np
import pytest

from fedcrc.data import formats
from fedcrc.data.dicom.export import series_at
from fedcrc.data.dicom.writing import Outlined, write
from fedcrc.data.masks import mask_of
from simulations.dicom import differences, real_cases
from tests.dicom import by_itk, read_mask, tool


@pytest.fixture
def files(shared):
    return shared / "dicom"


@pytest.mark.parametrize(
    ("name", "segment", "reference", "label"),
    [
        ("liver", "Liver", "liver_seg", 1),
        ("sparse-labelmap-noppv", "Liver", "sparse_labelmap_noppv_seg", 1),
        ("partial_overlaps", "GREEN", "partial_overlaps-1", 1),
        ("partial_overlaps", "ORANGE", "partial_overlaps-2", 2),
        ("partial_overlaps", "PURPLE", "partial_overlaps-3", 3),
        ("partial_overlaps", "light blue", "partial_overlaps-1", 4),
        ("partial_overlaps", "5", "partial_overlaps-1", 5),
    ],
)
def test_each_segmentation_equals_the_nrrd_beside_it(files, name, segment, reference, label):
    path, expected = files / f"seg/{name}.dcm", formats.read(files / f"seg/{reference}.nrrd").volume
    found = mask_of(formats.read(path, grid=expected), (segment,))[0].array
    assert found.any() and np.array_equal(found, expected.array == label)
    if "sparse" not in name:
        assert np.array_equal(read_mask(path, series_at(files / "seg/ct-3slice"), segment), found)


def test_each_structure_set_equals_plastimatchs_but_on_its_contours(files, tmp_path):
    rows = [row for case in real_cases(files, tmp_path) for row in differences(*case, tmp_path)]
    assert len(rows) == 13 and all(
        row["voxels"] and row["farthest"] < 0.005 for row in rows
    )  # rounding


@pytest.mark.parametrize("kind", ["rtstruct", "seg"])
def test_an_outline_on_a_real_series_is_valid_and_is_read_back(files, tmp_path, kind):
    series = series_at(folder := files / "rtstruct/pat_2")
    mask = read_mask(next(folder.glob("*RS*")), series)
    write(kind, series, [Outlined.of("gtv", "", False, mask)], path := tmp_path / "out.dcm")
    assert "Error" not in tool("dciodvfy", path)
    if kind == "seg":
        tool("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", tmp_path)
    else:
        tool(
            "plastimatch",
            "convert",
            "--input",
            path,
            "--referenced-ct",
            folder,
            "--output-prefix",
            tmp_path,
        )
    assert np.array_equal(
        by_itk(tmp_path / ("1.nrrd" if kind == "seg" else "gtv.mha"), series), mask
    )
