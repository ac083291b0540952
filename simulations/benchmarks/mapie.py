"""Calibration of one pool of cases at 200 thresholds, beside MAPIE's."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from mapie.risk_control import SemanticSegmentationController

from fedcrc import choose_levels, score_case
from simulations.benchmarks.inputs import brain, slices
from simulations.benchmarks.timing import Row, best

THRESHOLDS = np.linspace(1, 0, 200)
Pairs = list[tuple[np.ndarray, np.ndarray]]


def ours(pairs: Pairs, alpha: float) -> float:
    """With one site, `mixture` is MAPIE's formula, (n R + 1) / (n + 1)."""
    losses = [score_case(values, mask, THRESHOLDS).fnr for values, mask in pairs]
    return THRESHOLDS[choose_levels({"pool": losses}, "mixture", alpha)["pool"]]


def theirs(pairs: Pairs, alpha: float, at_once: int) -> float:
    """MAPIE takes 13 bytes per voxel and threshold, so it is fed in batches."""
    found = []
    for start in range(0, len(THRESHOLDS), at_once):
        some = THRESHOLDS[start : start + at_once][::-1]
        controller = SemanticSegmentationController(
            lambda maps: maps, method="crc", target_level=1 - alpha, predict_params=some
        )
        for values, mask in pairs:
            shape = (1, 1, -1, values.shape[-1])
            controller.compute_risks(values.reshape(shape), mask.reshape(shape))
        risk = controller._risks[:, ::-1].mean(axis=0)
        passed = (len(pairs) * risk + 1) / (len(pairs) + 1) <= alpha
        found += list(some[::-1][passed])
    return found[0]


def peak(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return megabytes


def measure(labels: Path, work: Path) -> Iterator[Row]:
    images = slices(labels, 200)
    # FNR depends on the tumour's voxels alone, so a user can spare either tool all the others.
    tumours = [(values[mask], mask[mask]) for values, mask in images]
    for name, pairs, alpha, batches in (
        ("200 images of 256²", images, 0.1, (5, 25, 200)),
        ("their tumour pixels alone", tumours, 0.1, (200,)),
        ("one brain volume", [brain(labels, 3, "dense")], 0.55, (1, 10)),
    ):
        mine, answers = partial(ours, pairs, alpha), []
        mine()
        times = {n: best(lambda: answers.append(theirs(pairs, alpha, n)), 1) for n in batches}  # noqa: B023
        assert set(answers) == {mine()}
        fastest = min(times, key=times.__getitem__)
        yield Row(f"One pool: {name}", best(mine), "MAPIE", times[fastest], 100)
        memory = peak(partial(theirs, pairs, alpha, fastest))
        yield Row(f"Memory beyond the input: {name}", peak(mine), "MAPIE", memory, 5, "MB")
