import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedcrc.data.models.network import Network
from fedcrc.data.models.runner import predict
from fedcrc.errors import FedcrcError
from fedcrc.parallel import threaded

torch = pytest.importorskip("torch")


def identity(workshop, *steps, **settings):
    """A model whose probabilities are its input, so that the right map is the image itself."""
    torch.save({}, weights := workshop.folder / "none.pt")
    architecture = {"_target_": "torch.nn.Identity"}
    settings = {"activation": "none", **settings}
    return Network(architecture=architecture, weights=weights, preprocessing=steps, **settings)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-2.0, -0.5, 1.0, 3.0])] * 3),
    st.tuples(*[st.integers(3, 12)] * 3),
)
def test_a_map_returns_to_the_images_own_grid(workshop, axes, steps, shape):
    affine = np.eye(4)
    affine[:3, :3] = np.diag(steps)[list(axes)]
    array = np.random.default_rng(0).random(shape, dtype=np.float32)
    network = identity(
        workshop,
        {"_target_": "Orientation", "axcodes": "LPS"},
        {"_target_": "DivisiblePadd", "keys": "image", "k": 4},
        window=(8, 8, 8),
    )
    volume = predict(network, (workshop.image(array=array, affine=affine),))
    assert volume.array.dtype == np.float32
    np.testing.assert_allclose(volume.array[..., 0], array, atol=1e-6)
    np.testing.assert_allclose(volume.affine, affine)


def test_voxels_that_are_cropped_away_get_probability_zero(workshop):
    network = identity(
        workshop, {"_target_": "CenterSpatialCrop", "roi_size": 4}, activation="sigmoid"
    )
    found = predict(network, (workshop.image(array=np.zeros((8, 8, 8), np.float32)),)).array
    assert np.array_equal(found[..., 0], np.pad(np.full((4, 4, 4), 0.5), 2))


def test_intensity_steps_are_not_undone_on_the_probabilities(workshop):
    array = np.random.default_rng(0).normal(100, 20, (6, 7, 8)).astype(np.float32)
    network = identity(workshop, {"_target_": "NormalizeIntensity"}, activation="sigmoid")
    expected = 1 / (1 + np.exp(-(array - array.mean()) / array.std()))
    found = predict(network, (workshop.image(array=array),)).array
    np.testing.assert_allclose(found[..., 0], expected, atol=1e-5)


def test_modalities_stored_in_different_orientations_are_lined_up(workshop):
    array = np.random.default_rng(0).random((6, 7, 8), dtype=np.float32)
    flipped = np.diag([-1.0, 1, 1, 1])
    flipped[0, 3] = 5
    images = (
        workshop.image("a.nii.gz", array=array),
        workshop.image("b.nii.gz", array=array[::-1], affine=flipped),
    )
    found = predict(identity(workshop, modalities=("a", "b")), images).array
    assert np.array_equal(found, np.stack([array, array], axis=-1))


def test_modalities_on_different_grids_are_refused(workshop):
    images = (workshop.image("a.nii.gz"), workshop.image("b.nii.gz", affine=np.diag([2, 2, 2, 1])))
    with pytest.raises(FedcrcError, match=r"b\.nii\.gz"):
        predict(identity(workshop, modalities=("a", "b")), images)


def test_maps_are_the_same_bit_for_bit_whatever_the_threads(workshop):
    steps = [{"_target_": "Spacing", "pixdim": 1.3}, {"_target_": "NormalizeIntensity"}]
    network = workshop.network(preprocessing=steps, window=[16, 16, 16], cases_at_once=4)
    images = [(workshop.image(f"{i}.nii.gz", (24 + i, 20, 30), seed=i),) for i in range(8)]
    alone = [predict(network, image).array for image in images]
    torch.set_num_threads(4)
    together = threaded(lambda image: predict(network, image).array, images, workers=4)
    assert all(np.array_equal(a, b) for a, b in zip(alone, together, strict=True))


def test_new_weights_at_the_same_path_are_used_at_once(workshop):
    images = (workshop.image(),)
    before = predict(workshop.network(seed=0), images).array
    assert not np.allclose(predict(workshop.network(seed=1), images).array, before)


@pytest.mark.parametrize(
    ("changes", "shape", "cause"),
    [
        ({"activation": "softmax"}, (8, 8, 8), "always 1"),
        ({"activation": "none"}, (8, 8, 8), "not probabilities"),
        ({}, (8, 8, 8, 2), "takes 1 input channel"),
        ({}, (8, 8), "is 3-D"),
        ({}, (9, 9, 9), r"failed on .*image\.nii\.gz.*window"),
        (
            {"preprocessing": [{"_target_": "Transpose", "indices": [0, 2, 1, 3]}]},
            (8, 10, 8),
            "cannot undo",
        ),
        ({"preprocessing": [{"name": "Flip"}]}, (8, 8, 8), "needs _target_"),
    ],
)
def test_a_model_that_does_not_fit_says_why(workshop, changes, shape, cause):
    with pytest.raises(FedcrcError, match=cause):
        predict(workshop.network(**changes), (workshop.image(shape=shape),))


def test_an_image_with_nan_is_refused(workshop):
    image = workshop.image(array=np.full((8, 8, 8), np.nan, np.float32))
    with pytest.raises(FedcrcError, match=r"image\.nii\.gz"):
        predict(workshop.network(), (image,))


def test_resampling_needs_an_image_with_a_spacing(workshop):
    np.save(path := workshop.folder / "image.npy", np.zeros((8, 8, 8), np.float32))
    with pytest.raises(FedcrcError, match="no spacing"):
        predict(identity(workshop, {"_target_": "Spacing", "pixdim": 2.0}), (path,))
