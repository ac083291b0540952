"""Synthetic cases with three structures, in each of the ways that they are stored."""

import json

import nibabel
import numpy as np
import SimpleITK
from scipy import ndimage

from tests.helpers import save

NAMES = ("liver", "spleen", "left_kidney")
SHAPE, SPACING = (40, 14, 12), (1.0, 1.5, 2.0)
NUMBERED = {name: {"labels": i, "channels": i} for i, name in enumerate(NAMES, 1)}
WORDS = [f"structures.{n}.{key}={i}" for n, own in NUMBERED.items() for key, i in own.items()]


def organs(seed):
    """A label map, in which the liver has a second part; and logits with channels last."""
    rng, grid = np.random.default_rng(seed), np.moveaxis(np.indices(SHAPE), 0, -1)
    labels, logits = np.zeros(SHAPE, np.uint8), np.zeros((*SHAPE, 4), np.float32)
    for label, x in enumerate((7, 19, 31), 1):
        centre, radius = np.array([x, 6, 5]) + rng.uniform(-1, 1, 3), rng.uniform(2.5, 4)
        labels[np.linalg.norm(grid - centre, axis=-1) <= radius] = label
        seen = np.linalg.norm(grid - centre - rng.normal(0, 0.7, 3), axis=-1)
        logits[..., label] = 2.5 * (0.9 * radius - seen)
    labels[:2, 12:, 10:] = 1
    logits[:2, 12:, 10:, 1] = rng.normal(0, 2)
    return labels, logits


def softmax(logits):
    values = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return values / values.sum(axis=-1, keepdims=True)


def write(root, sizes, seed=0, mask=None, maps=None):
    """`mask` and `maps` store a case's labels and logits under a path without an ending."""
    mask = mask or (lambda path, labels: save(path.with_suffix(".nii.gz"), labels))
    maps = maps or (lambda path, logits: save(path.with_suffix(".nii.gz"), softmax(logits)))
    for k, (site, count) in enumerate(sizes.items()):
        for i in range(count):
            labels, logits = organs([seed, k, i])
            mask(root / site / "masks" / f"c{seed}x{i}", labels)
            maps(root / site / "unet" / f"c{seed}x{i}", logits)
    return root


def with_header(path, labels, names=NAMES):
    """As TotalSegmentator names the labels."""
    rows = "".join(
        f'<Label Key="{i}" Red="0.0" Alpha="1"><![CDATA[{n}]]></Label>'
        for i, n in enumerate(names, 1)
    )
    image = nibabel.Nifti1Image(labels, np.diag([*SPACING, 1]))
    text = f"<CaretExtension><LabelTable>{rows}</LabelTable></CaretExtension>"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, text.encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path.with_suffix(".nii.gz"))


def as_segments(path, labels, names=("Liver", "Spleen", "Left kidney")):
    image = SimpleITK.GetImageFromArray(np.where(labels <= len(names), labels, 0).T)
    image.SetSpacing(SPACING)
    image.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
    for i, name in enumerate(names):
        for key, value in (("Name", name), ("LabelValue", i + 1), ("Layer", 0), ("ID", f"s{i}")):
            image.SetMetaData(f"Segment{i}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, path.with_suffix(".seg.nrrd"))


def apart(place, soft=False):
    """A file for each structure. `place` gives its path from the case's, and its name."""

    def store(path, array):
        for i, name in enumerate(NAMES, 1):
            own = softmax(array)[..., i] if soft else array == i
            save(place(path, name).with_suffix(".nii.gz"), own)

    return store


def by_case(path, name):
    return path / name


def by_structure(path, name):
    return path.parent / name / path.name


def as_nnunet(path, logits):
    save(path.with_suffix(".nii.gz"), logits.argmax(axis=-1).astype(np.uint8))
    np.savez(path.with_suffix(".npz"), probabilities=softmax(logits).T)
    path.with_suffix(".pkl").write_bytes(b"")
    labels = {"background": 0, "Liver": 1, "spleen": 2, "left kidney": 3}
    (path.parents[1] / "dataset.json").write_text(json.dumps({"labels": labels}))


def body(path, labels):
    save(path.with_suffix(".nii.gz"), labels)
    around = ndimage.binary_dilation(labels > 0)
    save(path.parents[1] / "body" / f"{path.name}.nii.gz", around)


def read(path):
    return np.asarray(nibabel.load(path).dataobj)
