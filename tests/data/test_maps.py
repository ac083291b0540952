import numpy as np
import pytest
from scipy.special import logit

from fedcrc.data.maps import checked_map
from fedcrc.errors import FedcrcError
from tests.data.files import blob, load, only_case, save, save_nnunet


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_probabilities_are_not_copied_and_overshoot_is_clipped(dtype):
    fine = np.array([[0, 0.5, 1]], dtype)
    assert checked_map(fine, "probabilities", "a") is fine
    rough = np.array([[-0.039, -0.0, 0.5, 1.01]], dtype)
    assert checked_map(rough, "probabilities", "a").tobytes() == fine[:, [0, 0, 1, 2]].tobytes()
    assert rough[0, 0] < 0


def test_logits_give_their_probabilities():
    probabilities = np.array([[1e-30, 0.001, 0.5, 0.9, 1 - 1e-9]])
    assert np.allclose(checked_map(logit(probabilities), "logits", "a"), probabilities, atol=0)
    assert checked_map(np.array([[-900, 900]], "f2"), "logits", "a").tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("numbers", "dtype", "values", "message"),
    [
        ([-11, 9], "f4", "probabilities", "data.values=logits"),
        ([0, 255], "f4", "probabilities", "divide them by 255"),
        ([0, np.nan], "f2", "probabilities", "NaN"),
        ([-3, np.inf], "f4", "logits", "infinity"),
        ([0, 4], "i8", "probabilities", "data.values=labels"),
        ([0.1, 0.9], "f4", "logits", "look like probabilities"),
        ([0.1, 0.9], "f4", "labels", "fractions"),
        (range(256), "u1", "labels", "shades of grey"),
    ],
)
def test_values_of_another_kind_are_refused(numbers, dtype, values, message):
    with pytest.raises(FedcrcError, match=f"here.*{message}"):
        checked_map(np.array([numbers], dtype), values, "here")


def test_hard_predictions_follow_the_labels_unless_channels_name_others(tmp_path):
    labels = np.array([[0, 1], [2, 4]], np.int16)
    for settings, expected in [
        ({}, [0, 255, 255, 255]),
        ({"region": "core"}, [0, 255, 0, 255]),
        ({"labels": 4, "channels": 2}, [0, 0, 255, 0]),
    ]:
        voxels = load(tmp_path, labels, labels, values="labels", **settings)
        assert voxels.maps[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("shape", "axis", "ending"),
    [((12, 10, 8), a, e) for a in (0, -1) for e in (".npy", ".nii.gz")]
    + [((12, 10, 8), -1, ".nrrd"), ((12, 9), 0, ".npy"), ((12, 9), -1, ".npy")],
)
def test_chosen_channels_add_up_and_none_is_guessed(tmp_path, shape, axis, ending):
    probabilities, mask = blob(shape)
    classes = np.stack([1 - probabilities, probabilities / 4, probabilities * 0.75], axis)
    voxels = load(tmp_path, classes, mask, (ending, ".npy"), channels=[1, 2])
    assert np.array_equal(voxels.maps[0], probabilities)
    with pytest.raises(FedcrcError, match=r"shape \(.*data\.channels"):
        only_case(tmp_path).load()
    with pytest.raises(FedcrcError, match="no channel 3"):
        only_case(tmp_path, channels=3).load()


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (3, {"channels": [0, 1]}, "sigmoid"),
        (3, {"channels": 1, "values": "logits"}, "activation=softmax or"),
        (4, {"region": "core"}, "expects three"),
    ],
)
def test_channels_with_two_readings_are_refused(tmp_path, count, settings, message):
    probabilities, mask = blob()
    with pytest.raises(FedcrcError, match=message):
        load(tmp_path, np.stack([probabilities] * count), mask, **settings)


def test_nnunet_cube_lines_up_without_its_hard_mask(tmp_path):
    probabilities, mask = blob((6, 6, 6))
    save(tmp_path / "masks/a.nii.gz", mask)
    (tmp_path / "model").mkdir()
    classes = np.stack([1 - probabilities.T, probabilities.T]).astype("f2")
    np.savez(tmp_path / "model/a.npz", softmax=classes)
    assert np.array_equal(only_case(tmp_path, channels=1).load().maps[0], probabilities)
    np.savez(tmp_path / "model/a.npz", softmax=classes[:, 1:])
    with pytest.raises(FedcrcError, match="cropped"):
        only_case(tmp_path, channels=1).load()


def test_nnunet_probabilities_must_fit_their_hard_mask(tmp_path):
    probabilities, mask = blob((24, 20, 16))
    save(tmp_path / "masks/a.nii.gz", mask)
    save_nnunet(tmp_path / "model", "a", probabilities)
    classes = np.stack([1 - probabilities.T, probabilities.T])
    for changed, message in ((classes[..., ::-1], "reorients"), (classes[:, 2:], "cropped")):
        np.savez(tmp_path / "model/a.npz", probabilities=changed)
        with pytest.raises(FedcrcError, match=message):
            only_case(tmp_path, channels=1).load()


def test_two_dimensional_nnunet_output_lines_up_with_a_square_picture(tmp_path):
    probabilities, mask = blob((9, 9))
    save(tmp_path / "masks/a.png", mask)
    save(tmp_path / "model/a.png", (probabilities > 0.5).astype(np.uint8))
    (tmp_path / "model/a.pkl").touch()
    classes = np.stack([1 - probabilities, probabilities])[:, None]
    np.savez(tmp_path / "model/a.npz", probabilities=classes)
    assert np.array_equal(only_case(tmp_path, channels=1).load().maps[0], probabilities)
