"""Synthetic tumours, and the maps of synthetic models with different faults.

A tumour is an ellipsoid. A model sees another one, displaced and resized at random, or now and
then a far smaller one. Its log-odds fall off with the distance from that ellipsoid's surface.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Voxels
from fedcrc.core.kernel import jit
from fedcrc.core.levels import Floats
from fedcrc.data.synthetic import SPACING

_SATURATED = -9.0  # log-odds under which a network gives exactly 0


@dataclass(frozen=True)
class Faults:
    error: float  # typical displacement, as a share of the tumour's radius
    scale: float  # above 1 it outlines too much
    sharpness: float  # log-odds at the centre
    noise: float  # in log-odds
    misses: float  # share of tumours that it mostly misses


# Model a and the sites' spread are set so that `pooled` on plain thresholds fares as it does on
# FeTS-2022 in Shahid's paper. Nothing here was set with any other strategy in view.
MODELS = {
    "a": Faults(error=0.18, scale=0.93, sharpness=13, noise=3.0, misses=0.01),
    "b": Faults(error=0.22, scale=1.05, sharpness=9, noise=2.0, misses=0.005),  # blurred, too wide
    "c": Faults(error=0.12, scale=0.95, sharpness=22, noise=3.0, misses=0.07),  # sharp, often lost
    "d": Faults(error=0.28, scale=1.10, sharpness=12, noise=4.0, misses=0.02),  # displaced
    "e": Faults(error=0.14, scale=0.80, sharpness=10, noise=2.5, misses=0.02),  # too tight
}


def phantoms(
    seed: tuple[int, ...],
    count: int,
    shape: tuple[int, ...],
    hardness: float,
    models: tuple[str, ...],
) -> Iterator[Voxels]:
    """`hardness` multiplies every model's errors and misses. A model is the same in any company."""
    rng, extent = np.random.default_rng(seed), np.array(shape)
    size = np.clip(rng.lognormal(np.log(0.17), 0.25, (count, 1)), 0.08, 0.3)
    radii = np.maximum(size * rng.uniform(0.8, 1.2, (count, 3)) * extent, 1)
    centres = (0.5 + rng.uniform(-0.1, 0.1, (count, 3))) * (extent - 1)
    seen = [_seen(seed, name, centres, radii, hardness) for name in models]
    for i in range(count):
        mask = np.zeros(shape, np.float32)
        _paint(mask, centres[i], radii[i], 1e3, 0.0, 0)
        maps = tuple(np.zeros(shape, np.float32) for _ in models)
        for values, name, (centre, radius, keys) in zip(maps, models, seen, strict=True):
            faults = MODELS[name]
            _paint(values, centre[i], radius[i], float(faults.sharpness), faults.noise, keys[i])
        yield Voxels(maps, mask >= 0.5, SPACING)


def _seen(
    seed: tuple[int, ...], model: str, centres: Floats, radii: Floats, hardness: float
) -> tuple[Floats, Floats, NDArray[np.int64]]:
    faults, count = MODELS[model], len(centres)
    rng = np.random.default_rng([*seed, ord(model)])
    error = faults.error * hardness * rng.lognormal(0, 0.2, (count, 1))
    missed = rng.random((count, 1)) < faults.misses * hardness
    scale = faults.scale * np.where(missed, rng.uniform(0.45, 0.7, (count, 1)), 1)
    return (
        centres + radii * error * rng.normal(0, 0.6, (count, 3)),
        radii * scale * np.exp(error * rng.normal(-0.2, 0.5, (count, 3))),
        rng.integers(2**62, size=count),
    )


@jit
def _paint(
    out: NDArray[np.float32],
    centre: Floats,
    radii: Floats,
    sharpness: float,
    noise: float,
    key: int,
) -> None:
    reach = (1 + (noise - _SATURATED) / sharpness) ** 2
    state = np.uint64(key)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            across = ((z - centre[0]) / radii[0]) ** 2 + ((y - centre[1]) / radii[1]) ** 2
            if across > reach:
                continue
            for x in range(out.shape[2]):
                square = across + ((x - centre[2]) / radii[2]) ** 2
                if square > reach:
                    continue
                state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                jitter = (state >> np.uint64(40)) / 2**23 - 1
                log_odds = sharpness * (1 - np.sqrt(square)) + noise * jitter
                if log_odds > _SATURATED:
                    out[z, y, x] = 1 / (1 + np.exp(-log_odds))
