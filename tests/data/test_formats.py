import gzip
import subprocess
import sys
import tempfile
from itertools import permutations
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

from fedcrc.core.case import Voxels
from fedcrc.core.levels import Scoring
from fedcrc.core.sets import score
from fedcrc.data import formats
from fedcrc.errors import FedcrcError
from tests.data.files import AFFINE, blob, load, only_case, save, save_nnunet

PLACED = [".nii", ".nii.gz", ".nrrd", ".mha"]
PLAIN = [".npy", ".npz", ".tif"]
orientations = st.tuples(
    st.sampled_from(list(permutations(range(3)))), st.tuples(*[st.sampled_from([1, -1])] * 3)
).map(np.column_stack)


def turned(array, affine, orientation):
    moved = affine @ nib.orientations.inv_ornt_aff(orientation, array.shape)
    return nib.orientations.apply_orientation(array, orientation).copy(), moved


@given(
    shape=st.sampled_from([(6, 6, 6), (9, 5, 7)]),
    endings=st.tuples(st.sampled_from([*PLACED, "nnunet"]), st.sampled_from(PLACED)),
    turns=st.tuples(orientations, orientations),
    types=st.tuples(st.sampled_from(["f4", "f8"]), st.sampled_from(["u1", "i2", "f4"])),
    tilt=st.sampled_from([0, 17]),
)
def test_every_format_and_orientation_gives_the_same_counts(shape, endings, turns, types, tilt):
    probabilities, mask = blob(shape)
    affine = AFFINE.copy()
    affine[:3] = Rotation.from_euler("xz", [tilt, tilt], degrees=True).as_matrix() @ affine[:3]
    stored = turned(probabilities.astype(types[0]), affine, turns[0])
    with tempfile.TemporaryDirectory() as folder:
        root, channels = Path(folder), None
        if endings[0] == "nnunet":
            save_nnunet(root / "model", "a", *stored)
            channels = [1]
        else:
            save(root / f"model/a{endings[0]}", *stored)
        save(root / f"masks/a{endings[1]}", *turned(mask.astype(types[1]), affine, turns[1]))
        voxels = only_case(root, channels=channels).load()
    assert np.array_equal(voxels.maps[0], stored[0])
    assert np.array_equal(voxels.mask, turned(mask, affine, turns[0])[0])
    expected = score(Voxels((probabilities,), mask, (0.7, 1.1, 3.0)), Scoring())
    assert np.array_equal(score(voxels, Scoring()).counts, expected.counts)


@given(
    shape=st.sampled_from([(9, 7), (9, 5, 7)]),
    endings=st.tuples(st.sampled_from(PLAIN), st.sampled_from(PLAIN)),
    dtype=st.sampled_from(["f2", "f4", "f8", ">f4"]),
    white=st.sampled_from([np.True_, np.uint8(1), np.uint8(255), np.uint16(65535), np.float32(1)]),
)
def test_formats_without_geometry_give_the_same_counts(shape, endings, dtype, white):
    probabilities, mask = blob(shape)
    with tempfile.TemporaryDirectory() as folder:
        voxels = load(Path(folder), probabilities.astype(dtype), mask * white, endings)
    assert voxels.spacing is None
    expected = score(Voxels((probabilities,), mask), Scoring())
    assert np.array_equal(score(voxels, Scoring()).counts, expected.counts)


@pytest.mark.parametrize("ending", [".png", *PLAIN, *PLACED])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_grey_maps_pair_with_a_png_mask(tmp_path, ending, dtype):
    probabilities, mask = blob((12, 9))
    grey = (probabilities * np.iinfo(dtype).max).astype(dtype)
    voxels = load(tmp_path, grey, mask, (ending, ".png"))
    assert voxels.maps[0].dtype == dtype
    assert np.array_equal(voxels.maps[0], grey)
    assert np.array_equal(voxels.mask.view(np.uint8), mask)


def test_compressed_tiff_and_grey_palette_png_keep_their_values(tmp_path):
    probabilities, mask = blob((12, 9))
    grey = (probabilities * 255).astype(np.uint8)
    save(tmp_path / "masks/a.png", mask)
    for name in ("lzw", "palette"):
        (tmp_path / name).mkdir()
    Image.fromarray(grey).save(tmp_path / "lzw/a.tiff", compression="tiff_lzw")
    indexed = Image.fromarray(255 - grey)
    indexed.putpalette([255 - i for i in range(256) for _ in range(3)])
    indexed.save(tmp_path / "palette/a.PNG")
    for values in only_case(tmp_path, models=["lzw", "palette"]).load().maps:
        assert np.array_equal(values, grey)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_scaled_big_endian_nifti_with_an_extension_reads_as_in_nibabel(tmp_path, kind):
    header = kind.header_class(endianness=">")
    image = kind(blob()[0], AFFINE, header, dtype=np.int16)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note"))
    nib.save(image, path := tmp_path / "a.nii.gz")
    volume = formats.read(path).volume
    assert np.allclose(volume.array, nib.load(path).get_fdata(), atol=1e-6)
    assert np.allclose(volume.affine, AFFINE)


@pytest.mark.parametrize(
    ("affine", "zooms", "unit", "spacing"),
    [
        (np.diag([0.001, 0.002, 0.003, 1]), None, "meter", (1, 2, 3)),
        (np.diag([500, 500, 250, 1]), None, "micron", (0.5, 0.5, 0.25)),
        (None, (1, 1, 1), "unknown", None),
        (None, (1, 1, 1), "mm", (1, 1, 1)),
        (None, (2, 2, 5), "unknown", (2, 2, 5)),
    ],
)
def test_nifti_spacing_is_in_millimetres_or_unknown(tmp_path, affine, zooms, unit, spacing):
    image = nib.Nifti1Image(blob()[0], affine)
    image.header.set_xyzt_units(unit, "sec")
    if zooms:
        image.header.set_zooms(zooms)
    nib.save(image, tmp_path / "a.nii")
    assert formats.read(tmp_path / "a.nii").volume.spacing == spacing


NRRD = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: {}\nencoding: raw\n{}\n"
MHA = "ObjectType = Image\nNDims = 3\nDimSize = {}\nElementType = MET_UCHAR\n{}ElementDataFile = LOCAL\n"  # noqa: E501
IN_MICRONS = (
    'space: RAS\nspace directions: (500,0,0) (0,500,0) (0,0,2000)\nspace units: "um" "um" "um"\n'
)


@pytest.mark.parametrize(
    ("name", "template", "fields", "spacing"),
    [
        ("a.nrrd", NRRD, "", None),
        ("a.nrrd", NRRD, "spacings: 1 2 3\n", (1, 2, 3)),
        ("a.nrrd", NRRD, IN_MICRONS, (0.5, 0.5, 2)),
        ("a.mha", MHA, "", None),
        ("a.mha", MHA, "ElementSpacing = 1 2 3\n", (1, 2, 3)),
    ],
)
def test_itk_spacing_counts_only_where_stated(tmp_path, name, template, fields, spacing):
    (tmp_path / name).write_bytes(template.format("2 3 4", fields).encode() + bytes(24))
    assert formats.read(tmp_path / name).volume.spacing == spacing


def test_a_single_slice_is_two_dimensional(tmp_path):
    probabilities, mask = blob((12, 9))
    voxels = load(tmp_path, probabilities[None], mask[:, None], (".npy", ".nii"))
    assert np.array_equal(voxels.mask, mask)
    assert voxels.maps[0].shape == (12, 9)
    assert voxels.spacing == (0.7, 3.0)


@pytest.mark.parametrize("change", [(0, 3, 0.35), (2, 3, 3), (1, 1, 0.1), (0, 1, 0.1)])
def test_another_origin_spacing_or_tilt_shows_both_geometries(tmp_path, change):
    probabilities, mask = blob()
    other = AFFINE.copy()
    other[change[:2]] += change[2]
    save(tmp_path / "model/a.nii", probabilities)
    save(tmp_path / "masks/a.nii", mask, other)
    with pytest.raises(FedcrcError, match=r"masks.*spacing.*origin.*model.*spacing.*origin"):
        only_case(tmp_path).load()


def test_a_transposed_array_is_refused(tmp_path):
    probabilities, mask = blob()
    with pytest.raises(FedcrcError, match=r"\(12, 10, 8\).*\(8, 10, 12\).*transposed"):
        load(tmp_path, probabilities.T, mask, (".npy", ".nii"))


def test_an_ensemble_is_lined_up_though_its_first_model_has_no_geometry(tmp_path):
    probabilities, mask = blob()
    save(tmp_path / "first/a.npy", probabilities)
    save(tmp_path / "second/a.nii", probabilities)
    save(tmp_path / "masks/a.nii", *turned(mask, AFFINE, np.array([[0, -1], [1, -1], [2, 1]])))
    assert np.array_equal(only_case(tmp_path, models=["first", "second"]).load().mask, mask)


@pytest.mark.parametrize("ending", [*PLACED, *PLAIN, ".png", ".jpg"])
@pytest.mark.parametrize("kept", [0, 0.6, 0.9])
def test_a_truncated_file_is_named(tmp_path, ending, kept):
    shape = (60, 50) if ending in (".png", ".jpg") else (20, 20, 20)
    path = save(tmp_path / f"a{ending}", (blob(shape)[0] * 255).astype(np.uint8))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(FedcrcError, match=f"a{ending}.*truncated"):
        formats.read(path)


@pytest.mark.parametrize("ending", [".nii.gz", ".npz", ".nrrd", ".mha"])
def test_a_damaged_byte_in_a_compressed_file_is_noticed(tmp_path, ending):
    noise = np.random.default_rng(0).integers(0, 256, (20, 20, 20), np.uint8)
    path = save(tmp_path / f"a{ending}", noise)
    damaged = bytearray(path.read_bytes())
    damaged[-2000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(FedcrcError, match="corrupt"):
        formats.read(path)


def test_pickles_and_detached_voxels_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}, {}]]), allow_pickle=True)
    with pytest.raises(FedcrcError, match="pickled"):
        formats.read(tmp_path / "a.npy")
    sitk.WriteImage(sitk.Image(3, 3, sitk.sitkUInt8), str(tmp_path / "a.mhd"))
    with pytest.raises(FedcrcError, match="another file"):
        formats.read((tmp_path / "a.mhd").rename(tmp_path / "a.mha"))


CAPPED = """
import resource, sys, pathlib, nibabel, psutil, SimpleITK
from fedcrc.data import formats
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        formats.read(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_huge_headers_are_refused_before_memory_is_taken(tmp_path):
    for name, side in (("beyond", 5000), ("within", 1200)):
        header = nib.Nifti1Header()
        header.set_data_shape((side,) * 3)
        (tmp_path / f"{name}.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(99)))
        for ending, template in ((".nrrd", NRRD), (".mha", MHA)):
            (tmp_path / f"{name}{ending}").write_text(template.format(f"{side} " * 3, "") + "x")
        with (tmp_path / f"{name}.npy").open("wb") as file:
            fields = {"descr": "<f4", "fortran_order": False, "shape": (side,) * 3}
            np.lib.format.write_array_header_1_0(file, fields)
    command = [sys.executable, "-c", CAPPED, tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["above the limit" in line for line in lines] == [True] * 4 + [False] * 4
    assert all("has only" in line for line in lines[4:])
