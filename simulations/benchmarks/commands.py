"""Whole commands on brain-sized .nii.gz files, beside merely loading those files."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from fedcrc.core.levels import Scoring, Sets
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.strategies.ltt_ensemble import LttEnsemble
from simulations.benchmarks.inputs import KINDS, brain, slices, write_brains
from simulations.benchmarks.timing import Row, best, cold, fedcrc, forget, python

LOAD = """
import sys, pathlib, nibabel, numpy
for path in pathlib.Path(sys.argv[1]).rglob("*.nii.gz"):
    numpy.asarray(nibabel.load(path).dataobj)
"""
LOAD_PICTURES = """
import sys, pathlib, numpy, PIL.Image
for folder in sys.argv[1:]:
    for path in pathlib.Path(folder).rglob("*.png"):
        numpy.asarray(PIL.Image.open(path))
"""
LOAD_AND_SAVE = """
import sys, pathlib, nibabel, numpy
for path in pathlib.Path(sys.argv[1]).glob("*.nii.gz"):
    image = nibabel.load(path)
    mask = (numpy.asarray(image.dataobj) >= 0.5).astype("uint8")
    nibabel.save(nibabel.Nifti1Image(mask, image.affine), sys.argv[2])
"""


def on_brains(root: Path, kind: str, outs: Iterator[str]) -> Iterator[Row]:
    def calibrate(*words: str, again: bool = False) -> None:
        if not again:
            forget()
        fedcrc(
            "calibrate", "data=folders", f"data.root={root}", "engine=inline", *words, next(outs)
        )

    stored = next(outs)  # this run also compiles the kernels
    fedcrc("calibrate", "data=folders", f"data.root={root}", "strategy=shrinkage", stored)
    load, beside = best(partial(python, "-c", LOAD, root), 3), "nibabel only loading them"
    job = f"`calibrate`, 48 {kind} pairs"
    aims = (3, 2.5) if kind == "dense" else (2, 2)
    plain = best(partial(calibrate, "sets=threshold"), 3)
    yield Row(f"{job}, thresholds", plain, beside, load, aims[0])
    yield Row(f"{job}, margins", best(calibrate, 3), beside, load, aims[1])
    again = partial(calibrate, "alpha=0.2", again=True)
    yield Row(f"{job}, again with another α", best(again, 3), beside, load, 5)

    maps = root.with_name(f"{kind}-maps")
    maps.mkdir()
    for path in root.glob("*/model/*"):
        (maps / path.name).hardlink_to(path)
    apply = ["apply", stored.replace("out=", "calibration="), "site=site0", f"input={maps}"]
    theirs = best(partial(python, "-c", LOAD_AND_SAVE, maps, root.with_name("mask.nii.gz")), 2)
    ours = best(lambda: fedcrc(*apply, next(outs)), 2)
    yield Row(f"`apply`, 48 {kind} maps", ours, "nibabel loading and saving", theirs, 1)


def on_ensembles(labels: Path, root: Path) -> Iterator[Row]:
    for index, model in itertools.product(range(4), range(5)):
        values, mask = brain(labels, index, "dense", seed=model)
        for folder, array in ((f"m{model}", values), ("masks", mask.astype(np.uint8))):
            (root / "site" / folder).mkdir(parents=True, exist_ok=True)
            nibabel.save(
                nibabel.Nifti1Image(array, np.eye(4)), root / f"site/{folder}/{index}.nii.gz"
            )

    def score(models: int, sets: str, *groups: tuple) -> None:
        data = Files(root=root, models=tuple(f"m{m}" for m in range(models)))
        for trajectories in groups:
            forget()
            score_sites(find_sites(data, True), [Scoring(Sets(sets), trajectories=trajectories)])

    for name, models, sets, strategy in (
        (
            "5 blends and 4 votes of 2 models, thresholds",
            2,
            "threshold",
            LttEnsemble(family="both"),
        ),
        ("5 blends and 4 votes of 2 models, margins", 2, "margin", LttEnsemble(family="both")),
        ("6 blends of 5 models, margins", 5, "margin", LttEnsemble()),
    ):
        every = strategy.trajectories(models)
        ours = best(partial(score, models, sets, every), 3)
        theirs = best(partial(score, models, sets, *((one,) for one in every)), 2)
        yield Row(name, ours, "scoring each separately", theirs, 2)


def on_pictures(labels: Path, root: Path, outs: Iterator[str]) -> Iterator[Row]:
    for i, (values, mask) in enumerate(10 * slices(labels, 200)):
        for folder, array in (("model", values), ("masks", mask)):
            (root / "site" / folder).mkdir(parents=True, exist_ok=True)
            grey = np.roll(255 * array, i // 200, axis=0).round().astype(np.uint8)
            Image.fromarray(grey).save(root / f"site/{folder}/{i}.png")
    ours = best(lambda: cold("calibrate", "data=folders", f"data.root={root}", next(outs)), 3)
    theirs = best(partial(python, "-c", LOAD_PICTURES, root), 3)
    yield Row(
        "`calibrate`, 2,000 pairs of 256² PNGs", ours, "Pillow only loading them", theirs, 0.5
    )


def on_polyps(root: Path, outs: Iterator[str]) -> Iterator[Row]:
    words = "calibrate", "data=folders", f"data.root={root}", "data.model=su"
    ours = best(lambda: cold(*words, next(outs)), 3)
    folders = (*root.glob("*/masks"), *root.glob("*/su"))
    load, beside = (
        best(partial(python, "-c", LOAD_PICTURES, *folders), 3),
        "Pillow only loading them",
    )
    yield Row("`calibrate`, 542 real polyp pairs", ours, beside, load, 0.5)
    again = best(lambda: fedcrc(*words, "alpha=0.2", next(outs)), 3)
    yield Row("The same, again with another α", again, beside, load)


def measure(labels: Path, work: Path) -> Iterator[Row]:
    outs = (f"out={work}/out{i}" for i in itertools.count())
    flower = best(partial(python, "-c", "import flwr"))
    yield Row("`fedcrc --help`", best(partial(fedcrc, "--help")), "`import flwr`", flower, 1)
    for kind in KINDS:
        write_brains(labels, work / kind, 48, kind)
        yield from on_brains(work / kind, kind, outs)
    yield from on_pictures(labels, work / "pictures", outs)
    if (polyps := labels.parents[1] / "polyps").is_dir():
        yield from on_polyps(polyps, outs)
    yield from on_ensembles(labels, work / "ensemble")
