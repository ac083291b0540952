import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from fedcrc.core.case import Inputs
from fedcrc.data.pairing import find_new_cases
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError
from tests.data.files import AFFINE, blob, find, only_case, save, save_nnunet

TURNED = AFFINE[:, [1, 0, 2, 3]] * [-1, 1, 1, 1]


def applied(source, out, threshold=0.5, networks=None, **inputs):
    (case,) = find_new_cases(source, Inputs(**inputs), Files(networks=networks or {}))
    prediction = case.load()
    out.mkdir(exist_ok=True)
    return prediction, prediction.save(prediction.maps[0] >= threshold, out)


def geometry(path):
    image = sitk.ReadImage(str(path))
    return image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection()


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("shape", [(12, 10, 8), (12, 1, 8), (12, 9)])
def test_itk_opens_the_mask_on_the_input(tmp_path, ending, shape):
    probabilities, mask = blob(shape)
    source = save(tmp_path / f"model/a_pred{ending}", probabilities, TURNED)
    prediction, path = applied(source.parent, tmp_path / "out")
    assert list(path.parent.iterdir()) == [tmp_path / "out" / source.name]
    assert geometry(path) == geometry(source)
    before, after = (sitk.GetArrayFromImage(sitk.ReadImage(str(p))) for p in (source, path))
    assert after.dtype == np.uint8
    assert np.array_equal(after, before >= 0.5)
    save(tmp_path / "masks/a.npy", mask)
    assert prediction.spacing == only_case(tmp_path, model="model").load().spacing


@pytest.mark.parametrize("ending", [".png", ".bmp", ".tif", ".jpg"])
def test_pictures_become_lossless_black_and_white(tmp_path, ending):
    source = save(tmp_path / f"a{ending}", (blob((12, 9))[0] * 255).astype(np.uint8))
    prediction, path = applied(source, tmp_path / "out", 128)
    assert path.name == source.name.replace(".jpg", ".png")
    assert prediction.spacing is None
    assert np.array_equal(Image.open(path), (np.asarray(Image.open(source)) >= 128) * 255)


def test_arrays_keep_their_format_and_lose_their_channels(tmp_path):
    probabilities, _ = blob()
    classes = np.stack([1 - probabilities, probabilities])
    for ending, opened in ((".npy", np.load), (".npz", lambda path: np.load(path)["mask"])):
        _, path = applied(save(tmp_path / f"a{ending}", classes), tmp_path / "out", channels=(1,))
        assert np.array_equal(opened(path), probabilities >= 0.5)


def test_nnunet_output_becomes_a_nifti_on_the_scan(tmp_path):
    probabilities, _ = blob((6, 6, 6))
    save_nnunet(tmp_path / "in", "a", probabilities, TURNED)
    prediction, path = applied(tmp_path / "in", tmp_path / "out", channels=(1,))
    assert prediction.spacing == (1.1, 0.7, 3.0)
    assert geometry(path) == geometry(tmp_path / "in/a.nii.gz")
    assert np.array_equal(nib.load(path).dataobj, probabilities >= 0.5)


def test_no_description_or_scaling_is_passed_on(tmp_path):
    image = nib.Nifti1Image(blob()[0], AFFINE, dtype=np.int16)
    image.header["descrip"] = b"Jane Doe"
    nib.save(image, tmp_path / "a.nii")
    _, path = applied(tmp_path / "a.nii", tmp_path / "out")
    assert b"Jane" not in path.read_bytes()
    assert set(nib.load(path).get_fdata().flat) == {0, 1}


def test_an_ensemble_needs_every_model_for_every_case(tmp_path):
    inputs = Inputs(("one", "two"), (None, None))
    save(tmp_path / "one/a.npy", blob()[0])
    with pytest.raises(FedcrcError, match="no folder called two"):
        find_new_cases(tmp_path, inputs, Files())
    save(tmp_path / "two/a.nii", blob(seed=1)[0])
    assert np.array_equal(
        find_new_cases(tmp_path, inputs, Files())[0].load().maps[1], blob(seed=1)[0]
    )
    save(tmp_path / "two/b.nii", blob()[0])
    with pytest.raises(FedcrcError, match=r"from one for 1 case\(s\): b"):
        find_new_cases(tmp_path, inputs, Files())


def test_a_network_reads_modalities_in_its_order_beside_saved_maps(tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("monai")
    weight = torch.tensor([2.0, -1.0]).reshape(1, 2, 1, 1, 1)
    torch.save({"conv.weight": weight, "conv.bias": torch.zeros(1)}, tmp_path / "weights.pt")
    layer = {"spatial_dims": 3, "in_channels": 2, "out_channels": 1, "kernel_size": 1}
    network = {
        "architecture": {"_target_": "monai.networks.blocks.Convolution", "conv_only": True}
        | layer,
        "weights": tmp_path / "weights.pt",
        "preprocessing": [],
        "activation": "sigmoid",
        "modalities": ["t2", "t1"],
    }
    (t1, mask), (t2, _) = blob(), blob(seed=1)
    root = tmp_path / "site"
    for name, array in {"images/a_t1": t1, "images/a_t2": t2, "masks/a": mask, "old/a": t1}.items():
        save(root / f"{name}.nii.gz", array, TURNED)
    case = only_case(root, networks={"net": network}, models=["net", "old"])
    assert np.allclose(case.load().maps[0], 1 / (1 + np.exp(t1 - 2 * t2)), atol=1e-6)
    assert np.array_equal(case.picture(), t2)
    assert [bool(f) for f in case.inputs.fingerprints] == [True, False]

    networks = {"net": case.sources[0].network}
    prediction, path = applied(root, tmp_path / "out", 0.6, networks, models=("net", "old"))
    assert path.name == "a.nii.gz"
    assert geometry(path) == geometry(root / "images/a_t2.nii.gz")
    assert np.array_equal(nib.load(path).dataobj, prediction.maps[0] >= 0.6)

    (root / "images/a_t1.nii.gz").unlink()
    assert "no t1 image" in find(root=root, networks={"net": network})[1][0]
