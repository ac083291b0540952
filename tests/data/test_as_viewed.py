"""A reader returns what a viewer shows, on the axes that the file names."""

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from fedcrc.core.case import Inputs
from fedcrc.data import formats
from fedcrc.data.masks import mask_of
from fedcrc.data.pairing import find_new_cases
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError
from tests.data.files import AFFINE, blob, load, only_case, save, save_nnunet

Y, X = np.mgrid[:60, :80]
DISC = (Y - 22) ** 2 + (X - 25) ** 2 < 15**2
SQUARE = (abs(Y - 40) < 9) & (abs(X - 60) < 9)
WHITE = DISC.astype("u1") * 255


def read(path, labels=None):
    return mask_of(formats.read(path), labels)[0].array


def with_palette(path, indices, palette, **options):
    picture = Image.fromarray(indices.astype("u1"))
    picture.putpalette(np.ravel(palette).tolist())
    picture.save(path, **options)


def save_gif(path, grey, **options):
    Image.fromarray(grey).save(path, optimize=False, **options)


WRITERS = {
    "white_first.png": lambda p: with_palette(p, ~DISC, [[255] * 3, [0] * 3]),
    "white_first.gif": lambda p: with_palette(p, ~DISC, [[255] * 3, [0] * 3]),
    "red_first.png": lambda p: with_palette(p, ~DISC * 2, [[200, 0, 0], [9] * 3, [0] * 3]),
    "clear_entry.png": lambda p: with_palette(p, ~DISC, [[255] * 3, [255] * 3], transparency=1),
    "clear_entry.gif": lambda p: with_palette(p, DISC, [[0, 255, 0], [0] * 3], transparency=0),
    "clear_grey.gif": lambda p: save_gif(p, WHITE | 77, transparency=77),
    "clear_grey.png": lambda p: Image.fromarray(WHITE | 77).save(p, transparency=77),
    "clear_colour.png": lambda p: Image.fromarray(
        np.dstack([WHITE | 255, WHITE, WHITE | 255])
    ).save(p, transparency=(255, 0, 255)),
    "white_under_clear.png": lambda p: save(p, np.dstack([~WHITE] * 3 + [WHITE])),
    "grey_and_alpha.png": lambda p: save(p, np.dstack([WHITE | 255, WHITE])),
    "deep_label.png": lambda p: p.write_bytes(
        imagecodecs.png_encode(np.dstack([DISC] * 3).astype("u2"))
    ),
    "deep_red.png": lambda p: p.write_bytes(
        imagecodecs.png_encode((DISC[..., None] * [65535, 0, 0]).astype("u2"))
    ),
    "white_is_zero.tif": lambda p: tifffile.imwrite(p, ~WHITE, photometric="miniswhite"),
    "fax.tif": lambda p: tifffile.imwrite(p, ~DISC, photometric="miniswhite", metadata=None),
    "booleans.tif": lambda p: tifffile.imwrite(p, DISC),
    "planar.tif": lambda p: tifffile.imwrite(
        p, np.stack([WHITE] * 3), photometric="rgb", planarconfig="separate"
    ),
    "clear.tif": lambda p: Image.fromarray(np.dstack([WHITE | 255] * 3 + [WHITE])).save(p),
    "palette.tif": lambda p: with_palette(p, ~DISC, [[255] * 3, [0] * 3]),
    "red.jpg": lambda p: Image.fromarray(np.dstack([WHITE, 0 * WHITE, 0 * WHITE])).save(
        p, quality=95, subsampling=0
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_to_store_a_picture_of_one_mask_agrees(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert np.array_equal(read(tmp_path / name), DISC)


def test_a_wholly_clear_mask_is_empty_unless_it_hides_a_picture(tmp_path):
    assert not read(save(tmp_path / "a.png", np.dstack([WHITE | 255] * 3 + [0 * WHITE]))).any()
    with pytest.raises(FedcrcError, match="wholly transparent"):
        read(save(tmp_path / "a.png", np.dstack([WHITE] * 3 + [0 * WHITE])))


@pytest.mark.parametrize("colour", [(255, 0, 0), (128, 0, 0), (20, 160, 90), (200, 200, 200)])
@pytest.mark.parametrize("named", [False, True])
def test_soft_edges_are_cut_at_half_in_any_colour(tmp_path, colour, named):
    soft = gaussian_filter(DISC * 1.0, 1.2)
    path = save(tmp_path / "a.png", np.rint(soft[..., None] * colour).astype("u1"))
    mask = read(path, (f"#{bytes(colour).hex()}",) if named else None)
    assert mask[soft > 0.505].all() and not mask[soft < 0.495].any()


def test_two_colours_with_soft_edges_are_refused(tmp_path):
    soft = np.dstack([gaussian_filter(shape * 255.0, 1.2) for shape in (DISC, SQUARE, 0 * DISC)])
    with pytest.raises(FedcrcError, match="several classes"):
        read(save(tmp_path / "a.png", soft.astype("u1")), ("#ff0000",))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", [".png", ".jpg", ".tif"])
def test_a_turned_picture_and_its_outline_show_alike(tmp_path, ending, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(WHITE).save(tmp_path / "shown.png", exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "shown.png"))) > 0
    path = tmp_path / f"a{ending}"
    if ending == ".tif":
        tifffile.imwrite(path, WHITE, extratags=[(0x0112, "H", 1, orientation)])
    else:
        Image.fromarray(WHITE).save(path, exif=exif, quality=95)
    assert np.array_equal(read(path), shown)
    new = find_new_cases(path, Inputs(), Files())[0].load()
    (tmp_path / "out").mkdir()
    written = Image.open(new.save(new.maps[0] > 127, tmp_path / "out"))
    assert np.array_equal(np.asarray(ImageOps.exif_transpose(written)) > 0, shown)


def test_whole_labels_behind_a_slope_are_read_and_resampled_ones_are_not(tmp_path):
    labels = np.arange(118.0).repeat(8).reshape(-1, 2, 4).T
    nib.save(nib.Nifti1Image(labels, AFFINE, dtype="u1"), tmp_path / "a.nii")
    assert np.array_equal(read(tmp_path / "a.nii", ("90",)), labels == 90)
    nib.save(nib.Nifti1Image(labels / 5, AFFINE, dtype="u1"), tmp_path / "a.nii")
    with pytest.raises(FedcrcError, match="not labels"):
        read(tmp_path / "a.nii", ("9",))


def nrrd_with_channels_first(path, array):
    sizes = " ".join(map(str, array.shape))
    header = f"NRRD0004\ntype: float\ndimension: 4\nsizes: {sizes}\nspacings: nan 0.7 1.1 3\n"
    path.write_bytes(f"{header}endian: little\nencoding: raw\n\n".encode() + array.tobytes("F"))


@pytest.mark.parametrize("name", ["zcyx.tif", "pages.tif", "nan.nrrd", "long.nii.gz"])
def test_axes_are_as_the_file_says(tmp_path, name):
    probabilities, mask = blob((9, 10, 12))
    channels = np.stack([probabilities / 2, probabilities, *[0 * probabilities] * 12])
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / f"a.{name.partition('.')[2]}"
    if name == "zcyx.tif":
        tifffile.imwrite(path, channels.swapaxes(0, 1), imagej=True, metadata={"axes": "ZCYX"})
    elif name == "pages.tif":
        for plane in probabilities:
            tifffile.imwrite(path, plane, append=True)
    elif name == "nan.nrrd":
        nrrd_with_channels_first(path, channels)
    else:
        save(path, np.moveaxis(channels, 0, -1))
    save(tmp_path / "masks/a.npy", mask)
    voxels = only_case(tmp_path, channels=None if name == "pages.tif" else 1).load()
    assert np.array_equal(voxels.maps[0], probabilities)
    assert voxels.spacing == (None if name.endswith(".tif") else (0.7, 1.1, 3))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("ending", [".npy", ".nii.gz"])
@pytest.mark.parametrize("shape", [(20, 24), (12, 10, 9)])
def test_one_hot_arrays_are_channels_and_never_slices(tmp_path, shape, ending, axis):
    probabilities, mask = blob(shape)
    pair = np.stack([1 - probabilities, probabilities], axis), np.stack([~mask, mask], axis)
    with pytest.raises(FedcrcError, match="2 channels"):
        load(tmp_path, *pair, (ending, ending))
    voxels = only_case(tmp_path, channels=1).load()
    assert np.array_equal(voxels.maps[0], probabilities) and np.array_equal(voxels.mask, mask)


def test_a_short_axis_that_could_be_either_is_settled_by_a_setting(tmp_path):
    probabilities, mask = blob((3, 20, 24))
    with pytest.raises(FedcrcError, match=r"channels or slices.*data.slices=true"):
        load(tmp_path, probabilities, mask)
    assert np.array_equal(only_case(tmp_path, slices=True).load().mask, mask)
    assert np.array_equal(only_case(tmp_path, channels=1, labels=1).load().mask, mask[1])


@pytest.mark.parametrize("name", ["viridis", "jet", "magma"])
def test_no_band_of_a_colour_map_is_taken_for_probabilities(tmp_path, name):
    from matplotlib import colormaps

    soft = gaussian_filter(DISC * 1.0, 3)
    for channels in (None, 1):
        with pytest.raises(FedcrcError, match="is in colour"):
            load(
                tmp_path,
                colormaps[name](soft, bytes=True),
                DISC,
                (".png", ".npy"),
                channels=channels,
            )
    bands = np.rint(np.dstack([0 * soft, soft, soft**4]) * 255).astype("u1")
    voxels = load(tmp_path, bands, DISC, (".png", ".npy"), channels=1)
    assert np.array_equal(voxels.maps[0], bands[..., 1])


def test_a_cropped_label_map_is_placed_only_where_its_origin_says(tmp_path):
    probabilities, mask = blob()
    save(tmp_path / "model/a.nii.gz", probabilities)
    moved = AFFINE.copy()
    moved[:, 3] = AFFINE @ [1, 1, 1, 1]
    save(tmp_path / "masks/a.nii.gz", mask[1:8, 1:7, 1:6], moved)
    assert np.array_equal(only_case(tmp_path).load().mask, mask)
    for array, affine, cause in (
        (mask[1:8, 1:7, 1:6], AFFINE, "cropped"),
        (mask, moved, "1 voxels apart"),
    ):
        save(tmp_path / "masks/a.nii.gz", array, affine)
        with pytest.raises(FedcrcError, match=cause):
            only_case(tmp_path).load()


def test_a_skew_sform_lines_up_by_its_qform_and_one_that_lies_elsewhere_is_named(tmp_path):
    probabilities, mask = blob((40, 40, 8))
    save(tmp_path / "masks/a.nii.gz", mask)
    (tmp_path / "model").mkdir()

    def with_sform(row, column, change):
        image, sform = nib.Nifti1Image(probabilities, AFFINE), AFFINE.copy()
        sform[row, column] += change
        image.set_qform(AFFINE, 1)
        image.set_sform(sform, 1)
        nib.save(image, tmp_path / "model/a.nii.gz")
        return only_case(tmp_path).load()

    assert np.array_equal(with_sform(0, 1, 0.008).mask, mask)
    with pytest.raises(FedcrcError, match="an sform and a qform that disagree"):
        with_sform(0, 3, 5)


@pytest.mark.parametrize("regions", [False, True])
def test_nnunets_mirrored_probabilities_show_in_a_small_lesion_inside_a_midline_organ(
    tmp_path, regions
):
    labels = np.zeros((24, 20, 16), "u1")
    labels[4:20, 4:16, 4:12], labels[6:8, 8:10, 7] = 1, 2
    classes = [labels > 0, labels == 2] if regions else [labels == i for i in range(3)]
    probabilities = np.stack([0.9 * one.T + 0.1 / 3 for one in classes]).astype("f4")
    save(tmp_path / "masks/a.nii.gz", labels)
    save_nnunet(tmp_path / "model", "a", np.zeros(labels.shape))
    save(tmp_path / "model/a.nii.gz", labels)
    settings = {"labels": 2, "channels": len(classes) - 1}
    np.savez(tmp_path / "model/a.npz", probabilities=probabilities)
    assert np.array_equal(only_case(tmp_path, **settings).load().maps[0] > 0.5, labels == 2)
    np.savez(tmp_path / "model/a.npz", probabilities=probabilities[..., ::-1])
    with pytest.raises(FedcrcError, match="reorients"):
        only_case(tmp_path, **settings).load()


@pytest.mark.parametrize(
    "ending", [".nii.gz", ".nrrd", ".mha", ".npy", ".npz", ".png", ".bmp", ".tif"]
)
def test_an_outline_of_ours_is_no_truth_until_somebody_has_corrected_it(tmp_path, ending):
    values, _ = blob((12, 9) if ending in (".png", ".bmp") else (12, 10, 8))
    source = save(tmp_path / f"model/a{ending}", (values * 255).astype("u1"))
    new = find_new_cases(source, Inputs(), Files())[0].load()
    (tmp_path / "masks").mkdir()
    path = new.save(values > 0.5, tmp_path / "masks")
    with pytest.raises(FedcrcError, match="`fedcrc apply` wrote"):
        only_case(tmp_path).load()
    if ending in (".nii.gz", ".nrrd", ".mha"):  # as a viewer does, which keeps the header
        image = sitk.ReadImage(str(path))
        image[0, 0, 0] = 1 - image[0, 0, 0]
        sitk.WriteImage(image, str(path))
        assert (only_case(tmp_path).load().mask != (values > 0.5)).sum() == 1
