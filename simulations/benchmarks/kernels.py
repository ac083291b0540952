"""The counting kernel, the distance transform and ensembles, on arrays in memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.ndimage import distance_transform_edt

from fedcrc import score_case
from fedcrc.core.distance import squared_distances
from fedcrc.core.levels import FLOOR, Grid, Sets, build_levels
from simulations.benchmarks.inputs import brain, slices
from simulations.benchmarks.timing import Row, best

EVEN = np.linspace(1, 0, 200)
CROWDED = build_levels(Sets("threshold"), Grid(), None).thresholds  # evenly spaced in log-odds


def one_pass(values: np.ndarray, mask: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    bins = len(thresholds) - np.searchsorted(thresholds[::-1], values.ravel("K"), side="right")
    parts = (bins[mask.ravel("K")], bins)
    return np.array([np.bincount(part, minlength=len(thresholds)).cumsum() for part in parts])


def per_threshold(values: np.ndarray, mask: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    sets = (values >= threshold for threshold in thresholds)
    return np.array([(np.count_nonzero(s & mask), np.count_nonzero(s)) for s in sets]).T


def counting(
    name: str,
    values: np.ndarray,
    mask: np.ndarray,
    both: bool,
    thresholds: np.ndarray = EVEN,
    aim: int = 8,
) -> Iterator[Row]:
    score = score_case(values, mask, thresholds)
    counts = np.array([np.round((1 - score.fnr) * mask.sum()), score.size])
    ours = best(partial(score_case, values, mask, thresholds), 20)
    rivals = [("one-pass NumPy", one_pass, aim), ("a comparison per threshold", per_threshold, 100)]
    for rival, count, target in rivals[: 1 + both]:
        assert np.array_equal(count(values, mask, thresholds), counts)
        yield Row(
            f"`score_case`, {name}",
            ours,
            rival,
            best(partial(count, values, mask, thresholds), 3),
            target,
        )


def measure(labels: Path, work: Path) -> Iterator[Row]:
    dense, mask = brain(labels, 7, "dense")
    noise = np.random.default_rng(0).random(mask.shape, np.float32)
    yield from counting("brain, float32", dense, mask, True)
    yield from counting("brain, uniform noise", noise, mask, True)
    yield from counting(
        "brain, sparse float16", brain(labels, 7, "sparse")[0].astype("f2"), mask, False
    )
    yield from counting(
        "brain, thresholds crowded among the background", dense, mask, False, CROWDED, 16
    )
    fortran = (np.asfortranarray(array) for array in (dense.astype("f8"), mask))
    yield from counting("brain, float64, Fortran order", *fortran, False)
    yield from counting("one 256² image", *slices(labels, 1)[0], False)

    spacing = (1.0, 1.0, 1.0)
    for name, seeds in (("one brain map", dense >= FLOOR), ("1% speckle", noise < 0.01)):
        expected = distance_transform_edt(~seeds, spacing)
        assert np.array_equal(squared_distances(seeds, spacing)[1], np.round(expected**2))
        ours = best(partial(squared_distances, seeds, spacing))
        theirs = best(partial(distance_transform_edt, ~seeds, spacing), 2)
        yield Row(f"Distance transform, {name}", ours, "SciPy", theirs, 5)
