"""Contours of one ROI, as DICOM PS3.3 C.8.8.6.3 combines them."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydicom import dcmread

from fedcrc import FedcrcError
from fedcrc.data.dicom.export import series_at
from fedcrc.data.dicom.rasterization import fill_closed, fill_xor
from fedcrc.data.dicom.slice_gaps import has_skipped_slices
from simulations.synthetic_series import SHAPE, item, lps, write_series
from tests.dicom import read_mask, write_rtstruct

PLANE_SHAPE = (16, 16)
INTERVALS = st.lists(st.integers(0, 16), min_size=2, max_size=2, unique=True).map(sorted)
BOXES = st.tuples(INTERVALS, INTERVALS)


def trace_box(box):
    (top, bottom), (left, right) = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)]) - 0.5


def fill_box(box):
    plane = np.zeros(PLANE_SHAPE, bool)
    plane[slice(*box[0]), slice(*box[1])] = True
    return plane


def create_square(low, high, slice_index=3):
    return [(x, y, slice_index) for x, y in ((low, low), (high, low), (high, high), (low, high))]


@pytest.fixture
def rasterize(tmp_path):
    def write_and_read(contours, affine=None, modify=None, **options):
        slices = write_series(tmp_path / "CT", affine)
        path = write_rtstruct(tmp_path / "rs", slices, {"GTV": contours}, affine, **options)
        if modify:
            modify(dataset := dcmread(path))
            dataset.save_as(path)
        return read_mask(path, series_at(tmp_path / "CT"), "GTV")

    return write_and_read


@given(st.lists(BOXES, min_size=2, max_size=3), st.integers(0, 3), st.booleans())
def test_intersecting_and_repeated_contours_give_their_union(boxes, shift, is_reversed):
    planes = [fill_box(box) for box in boxes]
    assume(not any(np.all(a <= b) and np.any(a < b) for a in planes for b in planes))
    contours = [trace_box(box) for box in boxes]
    contours.append(np.roll(contours[0], shift, axis=0)[:: -1 if is_reversed else 1].copy())
    fill_closed(contours, actual := np.zeros(PLANE_SHAPE, bool))
    assert np.array_equal(actual, np.any(planes, axis=0))


@given(st.lists(BOXES, min_size=1, max_size=4))
def test_xor_contours_give_their_parity(boxes):
    fill_xor([trace_box(box) for box in boxes], actual := np.zeros(PLANE_SHAPE, bool))
    assert np.array_equal(actual, np.sum([fill_box(box) for box in boxes], axis=0) % 2)


def test_a_hole_is_cut_from_its_own_contour_only():
    ring, hole, overlap = ((0, 12), (0, 12)), ((3, 9), (3, 9)), ((5, 7), (6, 16))
    for boxes in ((ring, hole, overlap), (hole, overlap, ring, hole, ring)):
        fill_closed([*map(trace_box, boxes)], actual := np.zeros(PLANE_SHAPE, bool))
        assert np.array_equal(actual, fill_box(ring) & ~fill_box(hole) | fill_box(overlap))


@pytest.mark.filterwarnings("ignore:The value length")
@pytest.mark.parametrize(
    ("geometric_type", "expected_count"),
    [("CLOSED_PLANAR", 92), ("INTERPOLATED_PLANAR", 92), ("CLOSEDPLANAR_XOR", 56)],
)
def test_the_geometric_type_decides_how_contours_combine(rasterize, geometric_type, expected_count):
    contours = [create_square(1.5, 9.5), create_square(3.5, 11.5)]
    assert rasterize(contours, kind=geometric_type).sum() == expected_count


@pytest.mark.parametrize("decimal_count", [1, 2])
def test_rounded_contours_through_voxel_centres_keep_every_voxel(rasterize, decimal_count):
    def round_coordinates(dataset):
        for contour in dataset.ROIContourSequence[0].ContourSequence:
            contour.ContourData = [f"{value:.{decimal_count}f}" for value in contour.ContourData]

    affine = lps(spacing=(0.976562, 0.976562, 2))
    assert rasterize([create_square(3, 14)], affine, round_coordinates).sum() == 12**2


def test_points_beside_closed_contours_are_voxels(rasterize):
    def mark_point(dataset):
        dataset.ROIContourSequence[0].ContourSequence[1].ContourGeometricType = "POINT"

    mask = rasterize([create_square(2, 5), [(9, 8, 4)]], modify=mark_point)
    assert mask.sum() == 4**2 + 1 and mask[9, 8, 4]


def test_an_roi_of_points_alone_is_not_drawn(rasterize):
    assert not rasterize([[(9, 8, 4)]], kind="POINT").any()


def test_a_contour_slightly_outside_the_image_is_clipped(rasterize):
    assert rasterize([create_square(-3.5, 4.5)]).sum() == 5**2


def test_rois_with_one_number_are_never_merged(rasterize):
    def add_roi(dataset):
        dataset.StructureSetROISequence.append(item(ROINumber=1, ROIName="Body"))

    with pytest.raises(FedcrcError, match="ROINumber"):
        rasterize([create_square(2, 5)], modify=add_roi)


@pytest.mark.parametrize("slice_indices", [(0, 2, 4, 6), (0, 2, 5, 6, 9), (1, 4, 11)])
def test_contours_on_some_slices_are_refused_at_any_interval(rasterize, slice_indices):
    with pytest.raises(FedcrcError):
        rasterize([create_square(2, 9, index) for index in slice_indices])


def test_separate_single_slice_lesions_are_read(rasterize):
    lesions = [create_square(2, 5, 1), create_square(8, 11, 4), create_square(14, 17, 7)]
    mask = rasterize(lesions)
    assert mask.sum() == 3 * 4**2 and not has_skipped_slices(mask.T)


def test_one_skipped_slice_is_told_from_two_tapering_lesions():
    cylinder = np.zeros(SHAPE[::-1], bool)
    cylinder[1:10, 4:14, 4:14] = True
    assert not has_skipped_slices(cylinder)
    cylinder[5] = False
    assert has_skipped_slices(cylinder)
    z, y, x = np.indices(cylinder.shape)
    spheres = [(2.5 * (z - centre)) ** 2 + (y - 10) ** 2 + (x - 10) ** 2 < 28 for centre in (2, 8)]
    assert not has_skipped_slices(spheres[0] | spheres[1])
