"""Writes synthetic cases with the field's own libraries, and loads them through fedcrc."""

from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image

from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.errors import gathering
from fedcrc.validation import parse

AFFINE = np.array([[0.7, 0, 0, -20], [0, 1.1, 0, 12.5], [0, 0, 3, 40], [0, 0, 0, 1]])
LPS = np.diag([-1.0, -1, 1, 1])


def blob(shape=(12, 10, 8), seed=0):
    """Probabilities in steps of 1/256, which every float type holds exactly, and a mask."""
    mask = np.zeros(shape, bool)
    mask[tuple(slice(1, n // 2 + 1) for n in shape)] = True
    noise = np.random.default_rng(seed).integers(0, 129, shape)
    return ((128 * mask + noise) / 256).astype(np.float32), mask


def save(path, array, affine=AFFINE):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if array.dtype == bool and path.suffix not in (".npy", ".npz", ".png", ".tif"):
        array = array.astype(np.uint8)
    if ".nii" in path.name:
        nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    elif path.suffix in (".nrrd", ".mha"):
        sitk.WriteImage(itk_image(array, affine), str(path), useCompression=True)
    elif path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".npz":
        np.savez_compressed(path, array)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array, photometric="minisblack")
    else:
        Image.fromarray(array).save(path)
    return path


def itk_image(array, affine=AFFINE):
    if array.ndim == 2:
        return sitk.GetImageFromArray(array)
    order = (2, 1, 0, *range(3, array.ndim))
    image = sitk.GetImageFromArray(array.transpose(order), isVector=array.ndim == 4)
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    return image


def save_nnunet(folder, name, probabilities, affine=AFFINE):
    """The three files that nnU-Net v2 writes for a case."""
    classes = np.stack([1 - probabilities, probabilities], axis=-1)
    save(folder / f"{name}.nii.gz", classes.argmax(-1).astype(np.uint8), affine)
    np.savez_compressed(folder / f"{name}.npz", probabilities=np.ascontiguousarray(classes.T))
    (folder / f"{name}.pkl").write_bytes(b"never opened")


def find(ensemble=False, **settings):
    with gathering() as problems:
        sites, found = find_sites(parse(Files, settings, "data"), ensemble), list(problems)
        problems.clear()
    return sites, found


def only_case(root, **settings):
    (site,), problems = find(root=root, **settings)
    assert not problems
    (case,) = site.cases.values()
    return case


def load(root, prediction, mask, endings=(".npy", ".npy"), **settings):
    save(root / "model" / f"a{endings[0]}", prediction)
    save(root / "masks" / f"a{endings[1]}", mask)
    return only_case(root, **settings).load()
