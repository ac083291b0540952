import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.ndimage import gaussian_filter

from fedcrc.data import formats
from fedcrc.data.masks import mask_of
from fedcrc.errors import FedcrcError
from tests.data.files import AFFINE, blob, itk_image, only_case, save

Y, X = np.mgrid[:90, :120]
DISC = (Y - 40) ** 2 + (X - 35) ** 2 < 22**2
SQUARE = (abs(Y - 50) < 17) & (abs(X - 90) < 17)


def read(path, array=None, labels=None):
    if array is not None:
        save(path, array)
    return mask_of(formats.read(path), labels)[0].array.squeeze()


def grey(disc, square=0):
    return (DISC * disc + SQUARE * square).astype(np.uint8)


def colour(disc, square=(0, 0, 0)):
    return np.stack([grey(a, b) for a, b in zip(disc, square, strict=True)], axis=-1)


@pytest.mark.parametrize(
    "array",
    [
        DISC,
        grey(1),
        grey(255),
        colour([255] * 3),
        colour([128, 0, 0]),
        np.dstack([colour([255] * 3), np.full_like(grey(0), 255)]),
        np.dstack([colour([0] * 3), grey(255)]),
        np.dstack([np.full_like(colour([0] * 3), 255), grey(255)]),
        (grey(248) + np.random.default_rng(0).integers(0, 8, DISC.shape)).astype(np.uint8),
    ],
)
def test_ways_to_draw_one_mask_agree(tmp_path, array):
    assert np.array_equal(read(tmp_path / "a.png", array), DISC)


@pytest.mark.parametrize("quality", [30, 75, 95])
def test_jpeg_noise_is_not_tumour_even_once_saved_as_png(tmp_path, quality):
    Image.fromarray(grey(255)).save(tmp_path / "a.jpg", quality=quality)
    assert np.array_equal(read(tmp_path / "a.jpg"), DISC)
    decoded = np.asarray(Image.open(tmp_path / "a.jpg"))
    assert np.array_equal(read(tmp_path / "a.png", decoded), DISC)
    assert np.array_equal(read(tmp_path / "a.png", labels=("255",)), DISC)


@pytest.mark.parametrize("sigma", [0.3, 1, 4])
def test_soft_edges_are_cut_at_half(tmp_path, sigma):
    soft = gaussian_filter(DISC.astype(float), sigma)
    assert np.array_equal(read(tmp_path / "a.npy", soft), soft >= 0.5)
    assert np.array_equal(read(tmp_path / "a.png", np.rint(soft * 255).astype("u1")), soft >= 0.5)


@pytest.mark.parametrize("level", [1, 2, 29, 76, 127, 128, 200])
def test_a_flat_grey_class_is_kept_and_can_be_chosen(tmp_path, level):
    assert np.array_equal(read(tmp_path / "a.png", grey(255, level)), DISC | SQUARE)
    assert np.array_equal(read(tmp_path / "a.png", labels=(str(level),)), SQUARE)


def test_many_classes_beside_255_are_kept(tmp_path):
    labels = np.repeat([*range(12), 255], 6)[:, None].repeat(20, 1).astype(np.uint8)
    assert np.array_equal(read(tmp_path / "a.png", labels), labels > 0)


def test_colours_are_all_kept_or_chosen_by_code(tmp_path):
    path = save(tmp_path / "a.png", colour([255, 0, 0], [0, 0, 90]))
    assert np.array_equal(read(path), DISC | SQUARE)
    assert np.array_equal(read(path, labels=("#00005a",)), SQUARE)


def test_a_coloured_palettes_indices_can_be_the_labels(tmp_path):
    picture = Image.fromarray(grey(1, 2))
    picture.putpalette([0, 0, 0, 255, 255, 255, 9, 9, 200])
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path / "a.png"), DISC | SQUARE)
    assert np.array_equal(read(tmp_path / "a.png", labels=("2",)), SQUARE)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("a.jpg", grey(255, 85), "drop a class"),
        ("a.jpg", grey(1), "as PNG"),
        ("a.npy", grey(3, 1) / 3, "drop a class"),
        ("a.npy", gaussian_filter(grey(4) * 1.0, 1), "nearest-neighbour"),
        ("a.npy", (X * Y - 1000).astype("i2"), "not an image"),
        ("a.npy", DISC / 255, "divided by 255"),
        ("a.npy", np.where(DISC, 1, np.nan), "NaN"),
        ("a.png", grey(255) + (Y == 80).astype("u1"), "noise or a label"),
        ("a.npy", np.ones((5, 5, 5, 5, 2), "u1"), "one 2-D or 3-D case"),
    ],
)
def test_a_mask_with_two_readings_is_refused(tmp_path, name, array, message):
    with pytest.raises(FedcrcError, match=message):
        read(tmp_path / name, array)


def save_segments(path, layers, start):
    affine = AFFINE.copy()
    affine[:, 3] = AFFINE @ [*start, 1]
    image = itk_image(layers.astype(np.uint8), affine)
    for i, name in enumerate(["Tumour", "Oedema"]):
        for key, value in {"ID": name, "Name": name, "LabelValue": 1, "Layer": i}.items():
            image.SetMetaData(f"Segment{i}_{key}", str(value))
    path.parent.mkdir(exist_ok=True)
    sitk.WriteImage(image, str(path))


def test_a_cropped_layered_segmentation_is_placed_by_its_geometry(tmp_path):
    probabilities, mask = blob()
    other = np.roll(mask, 2, axis=0)
    layers = np.stack([mask, other], axis=-1)[1:9, 1:6, 1:5]
    save(tmp_path / "model/a.nii.gz", probabilities)
    save_segments(tmp_path / "masks/a.seg.nrrd", layers, (1, 1, 1))
    assert np.array_equal(only_case(tmp_path).load().mask, mask | other)
    voxels = only_case(tmp_path, labels=["oedema", "Cyst"]).load()
    assert np.array_equal(voxels.mask, other)
    assert voxels.held.labels == ("Tumour", "Oedema")
    with pytest.raises(FedcrcError, match="segment names"):
        only_case(tmp_path, labels=1).load()
    save_segments(tmp_path / "masks/a.seg.nrrd", layers, (-1, 1, 1))
    with pytest.raises(FedcrcError, match="does not line up"):
        only_case(tmp_path).load()
