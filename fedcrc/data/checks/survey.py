"""One look at a case, for its site's census: its identity, its values, and how well it fits."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Held, Map, Mask, Voxels
from fedcrc.core.doubt import soft_doubt
from fedcrc.core.kernel import count_with_range, is_graded, jit
from fedcrc.core.kinds import Storage
from fedcrc.core.levels import FLOOR
from fedcrc.core.sets import in_memory_order
from fedcrc.data.checks.census import Facts, Identity, MapFacts
from fedcrc.data.labels import looks_like_labels
from fedcrc.storage import digest

# Ledgers know patients by their counts at these, so they must never change.
_IDENTIFYING = 1 / (1 + np.exp(np.linspace(-6.1, 9.1, 48)))
# From each of these up, float16 rounds a value to a power of two or more.
_FLOAT16_EDGES = 0.5 ** np.arange(1, 13, 2) * (1 - 2**-12)
_LEAST_FLOAT16 = int(np.float32(2**-14).view(np.uint32)) >> 13  # with all its digits
_THRESHOLDS = np.sort([*_IDENTIFYING, *_FLOAT16_EDGES, 0.95, 0.5, 0.05, FLOOR])[::-1].copy()
_STEPS = np.append(_THRESHOLDS, 0)  # a value counts as the first of these that it reaches
_SURE, _HALF, _LIT = (int(np.argmax(t == _STEPS)) for t in (0.95, 0.5, 0.05))
_IN_DIGEST = np.isin(_STEPS, [*_IDENTIFYING, 0])
_IN_MARK = np.isin(_STEPS, _FLOAT16_EDGES)
_STORAGES: dict[str, Storage] = {"uint8": "8-bit", "uint16": "16-bit"}
_BUCKET_COUNT = 64
_MAX_RESCALED_PEAK = 0.75  # a milder loss of confidence is left to the drift test
_MIN_PLATEAU_VOXEL_COUNT = 20
_SAMPLE = 256  # voxels of a mask
_GOOD_FIT = 0.75  # no turning can beat this by enough to matter

Counts = NDArray[np.int64]  # the mask's voxels and all voxels, at each of _STEPS


def survey(voxels: Voxels) -> tuple[Identity, Facts]:
    """An identity is of where the structure is, the maps' values on it, and their histograms."""
    assert voxels.mask is not None
    axes, (*maps, mask) = in_memory_order(*voxels.maps, voxels.mask)
    where = np.flatnonzero(mask)
    shape, places = _places(where, mask.shape, axes, voxels.orientation)
    exact, rough, facts = [], [], []
    for values, held in itertools.zip_longest(maps, voxels.predicted):
        counts, own = _measured(values, mask, held or Held())
        on_truth = _shares(values.ravel()[where]).view(np.uint32)
        total, rough_total = _scrambled_sums(places, on_truth)
        exact.append((total, counts[:, _IN_DIGEST].tolist()))
        rough.append((rough_total, counts[1, _IN_MARK].tolist()))
        sample = 255 * _sample_values(places, on_truth.view(np.float32))
        own = replace(
            own,
            sample=np.rint(sample).astype(np.uint8).tobytes().hex(),
            is_quantized=bool(np.abs(sample - np.rint(sample)).max() < 1e-3),
        )
        facts.append(_with_fit(own, counts, values, where))
    outline = digest(shape, _scrambled_sums(places, np.zeros_like(places, np.uint32)))
    # With an empty mask, a few counts would not tell two cases apart.
    mark = f"{outline[:16]}-{digest(rough if len(where) else exact)[:16]}"
    outside = 0 if voxels.within is None else int(np.count_nonzero(voxels.mask > voxels.within))
    share = len(where) / mask.size
    found = Facts(
        mask.ndim, voxels.spacing, tuple(facts), share, voxels.held, outside / max(len(where), 1)
    )
    return Identity(digest(shape, exact), mark), _with_doubt(found, voxels, counts)


@jit
def _scrambled_sums(places: NDArray[np.uint64], bits: NDArray[np.uint32]) -> tuple[int, int]:
    """Of float32 values at their places: as they are, and as float16 would round them.

    A sum of scrambled terms does not depend on the order of the voxels.
    """
    exact = rough = np.uint64(0)
    for i in range(len(places)):
        place, value = (places[i] + np.uint64(1)) << np.uint64(32), np.uint64(bits[i])
        even = (value >> np.uint64(13)) & np.uint64(1)
        rounded = (value + np.uint64(0xFFF) + even) >> np.uint64(13)
        exact += _scrambled(place | value)
        rough += _scrambled(place | max(rounded, np.uint64(_LEAST_FLOAT16)))
    return exact, rough  # type: ignore[return-value]


@jit
def _sample_values(positions: NDArray[np.uint64], values: NDArray[np.float32]) -> NDArray[Any]:
    """Return the value with the least position hash in each bucket, whatever the voxel order."""
    least_hashes = np.full(_BUCKET_COUNT, ~np.uint64(0))
    sample = np.zeros(_BUCKET_COUNT, np.float32)
    for i in range(len(positions)):
        position_hash = _scrambled(positions[i] + np.uint64(1))
        bucket = (position_hash >> np.uint64(32)) % np.uint64(_BUCKET_COUNT)
        if position_hash <= least_hashes[bucket]:
            least_hashes[bucket], sample[bucket] = position_hash, values[i]
    return sample


@jit
def _scrambled(term: Any) -> Any:
    term *= np.uint64(0x9E3779B97F4A7C15)
    return (term ^ (term >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def survey_maps(voxels: Voxels) -> Facts:
    """The facts of a case that has no mask."""
    _, maps = in_memory_order(*voxels.maps)
    nothing, pairs = np.zeros(maps[0].shape, bool), zip(maps, voxels.predicted, strict=True)
    counts, facts = zip(*(_measured(values, nothing, held) for values, held in pairs), strict=True)
    return _with_doubt(Facts(nothing.ndim, voxels.spacing, facts), voxels, counts[0])


def _with_doubt(facts: Facts, voxels: Voxels, counts: Counts) -> Facts:
    """`counts` are of one of the maps, which mostly is all that there is to doubt."""
    alone = len(voxels.maps) == 1 and voxels.within is None
    reached = counts[1] if alone else _reached_together(voxels)
    graded = any(own.grading == "probabilities" for own in facts.maps)
    doubt = soft_doubt(reached, _THRESHOLDS) if graded else None
    return replace(facts, soft_doubt=doubt, size=(int(reached[_HALF]), int(reached[-1])))


def doubt_of(voxels: Voxels) -> float:
    """Of maps that are known to be probabilities."""
    return soft_doubt(_reached_together(voxels), _THRESHOLDS)


def _reached_together(voxels: Voxels) -> Counts:
    """The counts of the models' mean, which is unsure wherever they disagree."""
    mean = voxels.maps[0]
    if rest := voxels.maps[1:]:
        mean = sum(map(_shares, rest), _shares(mean)) / np.float32(len(voxels.maps))
    _, (mean,) = in_memory_order(mean if voxels.within is None else mean * voxels.within)
    return np.asarray(count_with_range(mean, np.zeros(mean.shape, bool), _THRESHOLDS)[0][1])


def _places(
    where: NDArray[Any], shape: tuple[int, ...], axes: list[int], facing: tuple[int, ...] | None
) -> tuple[tuple[int, ...], NDArray[np.uint64]]:
    """The image's shape and each voxel's place, as if the axes ran right, forward and up."""
    facing = facing or tuple(range(1, len(shape) + 1))
    if [facing[axis] for axis in axes] == [*range(1, len(shape) + 1)]:
        return shape, where.astype(np.uint64)
    along = {
        abs(facing[axis]): (size, index if facing[axis] > 0 else size - 1 - index)
        for axis, size, index in zip(axes, shape, np.unravel_index(where, shape), strict=True)
    }
    sizes, indices = zip(*(along[key] for key in sorted(along)), strict=True)
    return sizes, np.asarray(np.ravel_multi_index(indices, sizes), np.uint64)


def _shares(values: NDArray[Any]) -> NDArray[np.float32]:
    top = np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1
    return np.asarray(np.divide(values, top, dtype=np.float32))


def _measured(values: Map, mask: Mask, held: Held) -> tuple[Counts, MapFacts]:
    counts, extremes = count_with_range(values, mask, _THRESHOLDS)
    low, high = _shares(extremes).tolist()
    graded, shares = is_graded(values), counts[1] / values.size
    return counts, MapFacts(
        storage=_STORAGES.get(values.dtype.name, "float"),
        grading="probabilities" if graded else "hard masks" if high else "blank",
        low=low,
        high=high,
        marked=float(shares[_LIT]),
        unsure=float(shares[_LIT] - shares[_SURE]),
        covered=float(shares[_HALF]),
        like_labels=graded and values.dtype == np.uint8 and looks_like_labels(values),
        held=held,
        border=_measure_border(values) if shares[_HALF] else 0,
        plateau=_measure_plateau(values) if FLOOR <= high < _MAX_RESCALED_PEAK else 0,
    )


def _measure_border(values: Map) -> float:
    faces = [values.swapaxes(0, axis)[end] for axis in range(values.ndim) for end in (0, -1)]
    half = np.iinfo(values.dtype).max / 2 if values.dtype.kind == "u" else 0.5
    marked_count = sum(int(np.count_nonzero(face >= half)) for face in faces)
    return marked_count / sum(face.size for face in faces)


def _measure_plateau(values: Map) -> float:
    """A saturated map that was scaled down keeps its flat top, while a faint one has none."""
    peak = float(values.max())
    is_coarse = values.dtype.kind == "u" and peak < 32
    bright_count = np.count_nonzero(values >= peak / 2)
    if is_coarse or not _MIN_PLATEAU_VOXEL_COUNT <= bright_count < values.size / 2:
        return 0
    return float(np.count_nonzero(values >= 0.95 * peak) / bright_count)


def _with_fit(facts: MapFacts, counts: Counts, values: Map, where: NDArray[Any]) -> MapFacts:
    """A correlation with a mask needs only the map's histogram, and its mean inside the mask."""
    if not len(where):
        return facts
    facts = replace(facts, dice=float(2 * counts[0, _HALF] / (len(where) + counts[1, _HALF])))
    inside, everywhere = np.diff(counts, prepend=0) / counts[:, -1:]
    mean, share = everywhere @ _STEPS, len(where) / values.size
    variance = everywhere @ (_STEPS - mean) ** 2
    if share == 1 or variance < 1e-15:
        return facts
    scale = np.sqrt(share / (1 - share) / variance)
    fit = float((inside @ _STEPS - mean) * scale)
    if fit > _GOOD_FIT:
        return replace(facts, fit=fit, turned=fit)
    turned = (_best_turned_mean(values, where) - mean) * scale
    return replace(facts, fit=fit, turned=float(np.clip(turned, fit, 1)))


def _best_turned_mean(values: Map, where: NDArray[Any]) -> float:
    """The map's highest mean inside the mask, over all ways to mirror or transpose the mask."""
    if len(where) > _SAMPLE:
        where = where[np.random.default_rng(0).integers(len(where), size=_SAMPLE)]
    shape, indices = np.array(values.shape), np.array(np.unravel_index(where, values.shape))
    orders = [list(o) for o in itertools.permutations(range(values.ndim))]
    turned = [
        np.where(np.array(flips)[:, None], shape[:, None] - 1 - indices[order], indices[order])
        for order in orders
        if (shape[order] == shape).all()
        for flips in itertools.product((False, True), repeat=values.ndim)
    ]
    seen = _shares(values[tuple(np.stack(turned[1:], axis=1))])
    return float(_STEPS[np.searchsorted(-_STEPS, -seen)].mean(axis=1).max())
