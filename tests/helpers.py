"""Small synthetic inputs, and the command as a function."""

import json
import subprocess
import sys
from fractions import Fraction
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

from fedcrc.cli.main import run
from fedcrc.flower.records import client_app
from simulations.draws import synthetic_losses

ROOT = Path(__file__).resolve().parents[1]
SMALL = ["data.sizes=[40,24,8,30]", "data.truth_cases=50"]


def blob(rng, shape=(40, 48), blur=2.0):
    """A ball, and a map of it that is a little off."""
    grid = np.indices(shape).reshape(len(shape), -1).T
    centre, radius = rng.uniform(0.3, 0.5, len(shape)) * shape, rng.uniform(0.15, 0.25) * min(shape)
    mask = np.linalg.norm(grid - centre, axis=1) <= radius
    seen = np.linalg.norm(grid - centre - rng.normal(0, 0.2 * radius, len(shape)), axis=1)
    values = 1 / (1 + np.exp(np.minimum(blur * (seen - 0.85 * radius), 30)))
    return values.reshape(shape).astype(np.float32), mask.reshape(shape)


def save(path, array, spacing=(1.0, 1.5, 2.0)):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        Image.fromarray(np.round(array * 255.0).astype(np.uint8)).save(path)
    elif path.suffix == ".npy":
        np.save(path, array)
    else:
        array = array.astype(np.uint8) if array.dtype == bool else array
        nibabel.save(nibabel.Nifti1Image(array, np.diag([*spacing, 1.0])), path)


def write_sites(root, sizes, ending=".npy", models=("unet",), seed=0, shape=(40, 48), change=None):
    """ROOT/<site>/masks and ROOT/<site>/<model>. Returns the settings that read them."""
    rng = np.random.default_rng(seed)
    for site, count in sizes.items():
        for i in range(count):
            values, mask = blob(rng, shape)
            save(root / site / "masks" / f"patient{seed}x{i}{ending}", mask)
            for m, model in enumerate(models):
                own = np.roll(values, m, axis=0)
                own = change(own) if change else own
                save(root / site / model / f"patient{seed}x{i}{ending}", own)
    return ["data=folders", f"data.root={root}"]


def fedcrc(*words, status=0):
    assert run([str(word) for word in words]) == status


def in_subprocess(*words, **options):
    command = [sys.executable, "-m", "fedcrc", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def stored(path):
    return json.loads(Path(path).read_text("utf-8"))


def asking(*sites):
    """The coordinator's `ask` for objects with a `name` and an `answer`, without Flower."""

    def ask(requests):
        each = requests if isinstance(requests, dict) else {site.name: requests for site in sites}
        return {site.name: site.answer(each[site.name]) for site in sites if site.name in each}

    return ask


def app_of(*sites):
    return client_app(lambda request, _, c: sites[c.node_config["partition-id"]].answer(request))


def plain_losses(mask, outline, cover=0.5, min_voxels=5, limit=0.2):
    """One case's three losses, by their definitions."""
    along = (mask.any(axis=tuple({*range(mask.ndim)} - {axis})) for axis in range(mask.ndim))
    box = tuple(slice(own.argmax(), len(own) - own[::-1].argmax()) for own in along)
    mask, outline = mask[box], outline[box]
    parts, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
    sizes = np.bincount(parts[mask], minlength=count + 1)[1:]
    found = np.bincount(parts[mask & outline], minlength=count + 1)[1:]
    lesions = (sizes >= min_voxels) | (sizes == sizes.max())
    fnr = Fraction(int(sizes.sum() - found.sum()), int(sizes.sum()))
    covered = Fraction(str(cover))
    missed = [
        int(f) < covered * int(s) for f, s in zip(found[lesions], sizes[lesions], strict=True)
    ]
    over = float(fnr > Fraction(str(limit)))
    return {"voxels": float(fnr), "lesions": float(np.mean(missed)), "patients": over}


@cache
def losses_at_level(shape, risk):
    """Synthetic cases' values of a built-in loss, mixed with flawless ones to have this mean."""
    losses = synthetic_losses(shape, 150, 80).loss[:, 0]
    values = losses[:, np.flatnonzero(losses.mean(axis=0) >= risk)[-1]]
    return lambda rng, size: rng.choice(values, size) * (rng.random(size) < risk / values.mean())
