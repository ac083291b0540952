"""Synthetic maps around real tumours."""

from pathlib import Path

import nibabel
import numpy as np
from scipy.ndimage import zoom
from scipy.special import expit

from fedcrc.core.distance import squared_distances
from fedcrc.parallel import threaded

KINDS = {
    "dense": "noise in every voxel, as a network leaves it",
    "sparse": "exact zeros away from the tumour",
}


def map_around(mask: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """Log-odds that fall off across the tumour's edge, with smooth errors and some false blobs."""
    rng, ones = np.random.default_rng(seed), (1.0,) * mask.ndim
    outside, inside = (np.sqrt(squared_distances(m, ones)[1]) for m in (mask, ~mask))
    coarse = rng.standard_normal([-(-size // 16) for size in mask.shape], np.float32)
    error = zoom(coarse, 16, order=1)[tuple(map(slice, mask.shape))]
    log_odds = np.clip(1.5 * (inside - outside), -13, 10) + 2.5 * error
    log_odds += 0.3 * rng.standard_normal(mask.shape, np.float32)
    values = expit(log_odds).astype(np.float32)
    return values * (values > 1e-3) if kind == "sparse" else values


def brain(labels: Path, index: int, kind: str, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A 240 x 240 x 155 map and its mask, in C order."""
    files = sorted(labels.glob("*.nii.gz"))
    mask = np.ascontiguousarray(np.asarray(nibabel.load(files[index % len(files)]).dataobj) > 0)
    mask = np.roll(mask, 3 * (index // len(files)), axis=0)
    return map_around(mask, kind, 1000 * seed + index), mask


def slices(labels: Path, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """256 x 256 maps and masks, cut through the tumours."""
    pairs = []
    for path in sorted(labels.glob("*.nii.gz")):
        volume = np.asarray(nibabel.load(path).dataobj) > 0
        for z in np.argsort(-volume.sum(axis=(0, 1)))[:40:8]:
            mask = np.ascontiguousarray(np.pad(volume[..., z], 8))
            pairs.append((map_around(mask, "dense", len(pairs)), mask))
    return pairs[:count]


def write_brains(labels: Path, root: Path, count: int, kind: str) -> None:
    """`count` .nii.gz pairs as nibabel saves them, over four sites."""

    def write(index: int) -> None:
        values, mask = brain(labels, index, kind)
        for folder, array in (("model", values), ("masks", mask.astype(np.uint8))):
            path = root / f"site{index % 4}" / folder / f"case{index}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)

    list(threaded(write, range(count)))
