"""Where DICOM's voxels lie: series, contours and frames, in and out."""

from contextlib import suppress

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from pydicom import dcmread
from scipy import ndimage
from scipy.spatial.transform import Rotation

from fedcrc import FedcrcError
from fedcrc.data import formats
from fedcrc.data.dicom.contours import trace
from fedcrc.data.dicom.export import series_at
from fedcrc.data.dicom.rasterization import fill_closed, fill_xor
from fedcrc.data.dicom.writing import Outlined, write
from simulations.synthetic_series import AXIAL, SHAPE, lps, stored, write_series
from tests import dicom
from tests.dicom import by_itk, read_mask, tool, write_rtstruct, write_seg

OBLIQUE = Rotation.from_euler("xyz", [20, -35, 10], degrees=True).as_matrix()
FACINGS = {
    "supine": AXIAL,
    "feet first": dicom.FEET_FIRST,
    "prone": dicom.PRONE,
    "oblique": OBLIQUE,
}
SEEDS = st.integers(0, 2**32 - 1)


def holey(seed, shape=SHAPE):
    """Islands in holes, single voxels, corners that touch, and voxels on the border."""
    rng = np.random.default_rng(seed)
    return ndimage.uniform_filter(rng.random(shape), rng.integers(1, 4)) > rng.uniform(0.4, 0.55)


def square(low, high, k=3):
    return [(low, low, k), (high, low, k), (high, high, k), (low, high, k)]


@given(SEEDS)
def test_contours_enclose_exactly_the_pixels_with_one_for_each_island(seed):
    plane = holey(seed, (17, 23))
    contours, back = trace(plane), np.zeros_like(plane)
    if contours:
        fill_closed(contours, back)
    areas = [
        (c[:, 0] * np.roll(c[:, 1], -1) - np.roll(c[:, 0], -1) * c[:, 1]).sum() / 2
        for c in contours
    ]
    assert np.array_equal(back, plane) and sum(areas) == plane.sum()
    assert len(contours) == ndimage.label(plane)[1]


@given(SEEDS)
def test_filling_agrees_with_matplotlib_on_any_polygons(seed):
    rng, centres = np.random.default_rng(seed), np.indices((15, 20))[::-1].reshape(2, -1).T
    contours = [rng.uniform(-4, 24, (rng.integers(3, 9), 2)) for _ in range(rng.integers(1, 4))]
    fill_xor(contours, plane := np.zeros((15, 20), bool))
    inside = np.sum([Polygon(c).contains_points(centres) for c in contours], axis=0) % 2 == 1
    assert np.all(plane.ravel() >= inside) and np.sum(plane.ravel() != inside) <= 3  # on an edge


@settings(max_examples=25, deadline=None)
@given(SEEDS, st.sampled_from(["rtstruct", "seg"]))
def test_random_masks_go_through_random_orientations_and_back(tmp_path_factory, seed, kind):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("round")
    shape = (*rng.integers(3, 20, 2).tolist(), int(rng.integers(1, 6)))
    affine = lps(
        Rotation.random(random_state=seed).as_matrix(),
        rng.uniform(0.3, 5, 3),
        rng.uniform(-900, 900, 3),
    )
    write_series(folder / "CT", affine, shape)
    series, masks = series_at(folder / "CT"), {"a": holey(seed, shape), "b": holey(seed + 1, shape)}
    assert np.allclose(series.lps, affine, atol=1e-4)
    write(kind, series, [Outlined.of(n, "", False, m) for n, m in masks.items()], folder / "out")
    assert all(np.array_equal(read_mask(folder / "out", series, n), m) for n, m in masks.items())


@pytest.mark.parametrize("facing", FACINGS)
def test_others_files_are_read_in_any_position(tmp_path, facing):
    affine, mask = lps(FACINGS[facing]), holey(0)
    mask[:, :, [0, 4, 5]] = False  # frames that are left out
    pixels = np.random.default_rng(0).integers(-1000, 2000, SHAPE)
    slices = write_series(tmp_path / "CT", affine, pixels=pixels)
    series, parts = series_at(tmp_path / "CT"), {"other": ~mask, "GTV": mask}
    for path in (
        write_rtstruct(tmp_path / "rs", slices, parts, affine),
        write_seg(tmp_path / "binary", slices, {"overlapping": np.roll(mask, 1, 0), "GTV": mask}),
        write_seg(tmp_path / "map", slices, parts, "LABELMAP"),
        write_seg(
            tmp_path / "fractions",
            slices,
            {"GTV": 0.7 * mask},
            "FRACTIONAL",
            max_fractional_value=100,
        ),
    ):
        assert np.array_equal(read_mask(path, series, "gtv"), mask), path.name
    assert np.array_equal(formats.read(tmp_path / "CT").volume.array, pixels)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "CT")))
    assert np.allclose(
        theirs.TransformIndexToPhysicalPoint((3, 5, 7)), (series.lps @ [3, 5, 7, 1])[:3]
    )


@pytest.mark.parametrize("facing", FACINGS)
def test_plastimatch_and_dcmqi_read_back_what_is_written_and_dciodvfy_passes_it(tmp_path, facing):
    write_series(tmp_path / "CT", lps(FACINGS[facing]), shape := (27, 21, 6))
    series, masks = series_at(tmp_path / "CT"), [holey(1, shape), holey(2, shape)]
    outlines = [Outlined.of(f"part{i}", "Words.", False, m) for i, m in enumerate(masks)]
    outlines.append(Outlined.of("Schädel", "", True, np.zeros(shape, bool)))
    (tmp_path / "segments").mkdir()
    for kind in ("rtstruct", "seg"):
        write(kind, series, outlines, tmp_path / f"{kind}.dcm")
        said = tool("dciodvfy", tmp_path / f"{kind}.dcm")
        assert ("RTStructureSet" if kind == "rtstruct" else "Segmentation") in said
        assert not [line for line in said.splitlines() if line.startswith("Error")]
        assert dcmread(tmp_path / f"{kind}.dcm").PatientName == "Müller^Synthetica"
    tool(
        "segimage2itkimage",
        "--inputDICOM",
        tmp_path / "seg.dcm",
        "--outputDirectory",
        tmp_path / "segments",
    )
    tool("plastimatch", "convert", "--input", tmp_path / "CT", "--output-img", tmp_path / "ct.nrrd")
    for i, mask in enumerate(masks):
        assert np.array_equal(by_itk(tmp_path / f"segments/{i + 1}.nrrd", series), mask)
    for rule in ([], ["--xor-contours"]):
        where = (
            "--fixed",
            tmp_path / "ct.nrrd",
            "--output-prefix",
            out := tmp_path / f"by{len(rule)}",
        )
        tool("plastimatch", "convert", "--input", tmp_path / "rtstruct.dcm", *where, *rule)
        assert all(
            np.array_equal(by_itk(out / f"part{i}.mha", series), m) for i, m in enumerate(masks)
        )


@pytest.fixture
def slices(tmp_path):
    return write_series(tmp_path / "CT")


def drawn(tmp_path, slices, contours, **more):
    path = write_rtstruct(tmp_path / "rs", slices, {"GTV": contours}, **more)
    return read_mask(path, series_at(tmp_path / "CT"))


def test_holes_islands_repeats_and_contours_through_centres(tmp_path, slices):
    ring, hole, island = square(1.5, 18.5), square(4.5, 15.5), square(8.5, 10.5)
    assert drawn(tmp_path, slices, [island, ring, hole, ring]).sum() == 17**2 - 11**2 + 2**2
    assert drawn(tmp_path, slices, [ring, hole], kind="CLOSEDPLANAR_XOR").sum() == 17**2 - 11**2
    assert drawn(tmp_path, slices, [square(2, 5), [(9, 9, 3)]]).sum() == 4**2 + 1
    assert drawn(tmp_path, slices, [square(-0.5, 3.5)]).sum() == 4**2


@pytest.mark.parametrize(
    ("contours", "more", "words"),
    [
        ([square(2, 5, 3.5)], {}, "between the slices"),
        ([square(2, 5, 12)], {}, "beyond the ends"),
        ([square(-50, 50)], {}, "beyond the ends"),
        ([[(3, 2, 1), (3, 8, 1), (3, 8, 6)]], {}, "across the slices"),
        ([square(2, 5)], {"kind": "OPEN_PLANAR"}, "open lines"),
        ([square(2, 5)], {"PatientID": "somebody else"}, "different patients"),
        (
            [square(2, 5, 1), square(2, 5, 4)],
            {"ReferencedFrameOfReferenceSequence": []},
            "every few slices",
        ),
    ],
)
def test_contours_that_do_not_fit_are_refused_by_name(tmp_path, slices, contours, more, words):
    with pytest.raises(FedcrcError, match=words):
        drawn(tmp_path, slices, contours, **more)


@pytest.mark.parametrize("writer", [write_rtstruct, write_seg])
def test_another_frame_of_reference_is_refused(tmp_path, slices, writer):
    path = writer(tmp_path / "object", write_series(tmp_path / "MR"), {"GTV": holey(0)})
    with pytest.raises(FedcrcError, match="another frame of reference"):
        read_mask(path, series_at(tmp_path / "CT"))


def test_a_segmentation_of_thicker_slices_is_not_read_as_stripes(tmp_path, slices):
    frame = {"FrameOfReferenceUID": slices[0].FrameOfReferenceUID}
    coarse = write_series(tmp_path / "thick", lps(spacing=(1, 1.5, 4)), (*SHAPE[:2], 6), **frame)
    path = write_seg(tmp_path / "seg", coarse, {"GTV": holey(0)[:, :, :6]})
    with pytest.raises(FedcrcError, match="thicker slices"):
        read_mask(path, series_at(tmp_path / "CT"))


def tilted():
    affine = lps()
    affine[1, 2] = 2 * np.tan(np.radians(15))
    return affine


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"heights": [*range(5), *range(6, 13)]}, "1 missing slice"),
        ({"heights": [*range(6), *(5 + 1.5 * np.arange(1, 7))]}, "uneven spacing, from 2 to 3 mm"),
        ({"heights": np.arange(12) // 2}, "several images at one position"),
        ({"affine": tilted()}, "gantry tilt, of 15.0 degrees"),
        ({"NumberOfFrames": 3}, "multi-frame"),
        ({"PixelSpacing": [0, 0]}, "no image can have"),
    ],
)
def test_a_series_that_is_no_even_grid_is_refused_by_name(tmp_path, given, words):
    write_series(tmp_path, **given)
    with pytest.raises(FedcrcError, match=words):
        series_at(tmp_path)


def test_positions_that_are_rounded_and_a_scout_view_do_no_harm(tmp_path):
    first = write_series(
        tmp_path, lps(spacing=(1, 1, 1.25)), heights=np.round(np.arange(12) * 1.25, 1) / 1.25
    )[0]
    first.update({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SOPInstanceUID": "1.2.3"})
    first.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    stored(first, tmp_path / "scout")
    assert series_at(tmp_path).shape == SHAPE


@pytest.mark.filterwarnings("ignore:Unknown encoding", "ignore:Invalid value for VR")
@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("writer", [write_rtstruct, write_seg])
def test_a_file_that_is_cut_short_is_never_a_smaller_mask(
    tmp_path, slices, writer, undefined_lengths
):
    mask = np.zeros(SHAPE, bool)
    mask[5:9, 5:8, 2:7] = True
    data = dcmread(writer(tmp_path / "whole", slices, {"GTV": mask}))
    for element in data.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = undefined_lengths
            for one in element.value:
                one.is_undefined_length_sequence_item = undefined_lengths
    data.save_as(tmp_path / "whole")
    content, series = (tmp_path / "whole").read_bytes(), series_at(tmp_path / "CT")
    for length in range(140, len(content), 37):
        (path := tmp_path / f"cut{length}").write_bytes(content[:length])
        with suppress(FedcrcError):
            assert np.array_equal(read_mask(path, series, "GTV"), mask), length
