"""Whole-body CT, with several structures."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np

from simulations.benchmarks.commands import LOAD
from simulations.benchmarks.structures import abdomen, organs
from simulations.benchmarks.timing import Row, best, cold, fedcrc, forget, peak_megabytes, python

CASES, STRUCTURES = 6, 5


def measure(labels: Path, work: Path) -> Iterator[Row]:
    outs = (f"out={work}/out{i}" for i in itertools.count())
    for index in range(CASES):
        for folder, small in zip(("model", "masks"), abdomen(index), strict=True):
            (work / "site" / folder).mkdir(parents=True, exist_ok=True)
            array = small.repeat(2, 0).repeat(2, 1).repeat(4, 2)[..., :600]
            image = nibabel.Nifti1Image(array, np.diag([0.8, 0.8, 1, 1]))
            nibabel.save(image, work / f"site/{folder}/{index}.nii.gz")
    data = "data=folders", f"data.root={work}/site", "data.values=labels", *organs(STRUCTURES)
    calibrate = ["calibrate", *data, "strategy=local", "alpha=0.2"]
    fedcrc(*calibrate, stored := next(outs))
    apply = ["apply", stored.replace("out=", "calibration="), f"input={work}/site/model"]
    for words, folder in ((calibrate, "site"), (apply, "site/model")):
        job = f"`{words[0]}`, {STRUCTURES} structures"
        ours = best(lambda words=words: cold(*words, next(outs)), 1)
        load = best(partial(python, "-c", LOAD, work / folder), 2)
        yield Row(job, ours, "nibabel only loading them", load)
        forget()
        yield Row(f"{job}: peak memory", peak_megabytes(*words, next(outs)), unit="MB")
