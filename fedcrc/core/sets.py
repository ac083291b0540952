"""A case's sets: counted at every level for calibration, or drawn at one level for `apply`."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Map, Mask, Spacing, Voxels
from fedcrc.core.distance import Box, squared_distances
from fedcrc.core.kernel import at_least, count_at_least, first_reached, jit
from fedcrc.core.lesions import connected_parts, entries_by_part
from fedcrc.core.levels import Floats, Scoring, Trajectory, Unit, build_levels, margin_unit
from fedcrc.errors import FedcrcError

# A voxel exactly at the margin is inside, whatever a float32 spacing does to the last digits.
_MARGIN_SLACK = 1 + 1e-6


class Scored(NamedTuple):
    counts: NDArray[np.int32]  # (2, trajectories, levels): true voxels and all voxels in each set
    parts: tuple[NDArray[np.int32], ...]  # per trajectory, `entries_by_part`; none for one part


def score(voxels: Voxels, scoring: Scoring, hard: bool = False) -> Scored:
    assert voxels.mask is not None
    unit = margin_unit(scoring.sets, voxels.spacing)
    levels = build_levels(scoring.sets, scoring.grid, unit, hard)
    margins = levels.margins[levels.margins > 0]
    thresholds = levels.thresholds[: -1 - len(margins)]
    axes, maps, within = _confined(voxels.maps, voxels.within)
    mask = np.ascontiguousarray(voxels.mask.transpose(axes))
    where, part = connected_parts(mask)
    ensemble, active_mask, parts = Ensemble(maps, thresholds[-1]), None, []
    # With one part, its counts are the mask's, and no voxel needs to be followed.
    followed = where if part.any() else where[:0]

    counts = np.zeros((2, len(scoring.trajectories), scoring.grid.size), np.int32)
    counts[0, :, -1], counts[1, :, -1] = len(where), mask.size
    for row, trajectory in zip(counts.swapaxes(0, 1), scoring.trajectories, strict=True):
        if trajectory.single is not None:
            scores, truth = maps[trajectory.single], mask
            on_truth = scores.ravel()[followed]
        else:
            active_mask = mask[ensemble.active] if active_mask is None else active_mask
            scores, truth = ensemble.scores(trajectory), active_mask
            on_truth = np.zeros(len(followed))
            if len(followed):
                on_truth[ensemble.active.ravel()[followed]] = scores[truth]
        if scores.size:
            row[:, : len(thresholds)] = count_at_least(scores, truth, thresholds)[0][:, :-1]
        first = first_reached(on_truth, thresholds)
        first[missed := first == len(thresholds)] = scoring.grid.size - 1
        if unit and row[1, len(thresholds) - 1]:  # an empty set stays empty
            select = ensemble.at_least if trajectory.single is None else at_least
            steps = _steps(unit, voxels.spacing, mask.shape, axes)
            box, squares = _distances(select(scores, thresholds[-1]), steps, margins[-1], within)
            limits = (margins[::-1] * _MARGIN_SLACK) ** 2
            beyond, _ = count_at_least(squares, np.ascontiguousarray(mask[box]), limits)
            row[:, len(thresholds) : -1] = beyond[:, -1:] - beyond[:, -2::-1]
            first[missed] -= first_reached(_at(followed[missed], mask.shape, box, squares), limits)
        if len(followed):
            parts.append(entries_by_part(part, first, scoring.grid.size))
    return Scored(counts, tuple(parts))


def outline(
    voxels: Voxels, trajectory: Trajectory, threshold: float, margin: float, unit: Unit | None
) -> Mask:
    """The set that `score` counts at one level."""
    axes, maps, within = _confined(voxels.maps, voxels.within)
    if trajectory.single is not None:
        chosen = at_least(maps[trajectory.single], threshold)
    else:
        ensemble = Ensemble(maps, threshold)
        chosen = ensemble.at_least(ensemble.scores(trajectory), threshold)
    if margin and unit:
        steps = _steps(unit, voxels.spacing, chosen.shape, axes)
        if chosen.any():
            box, squares = _distances(chosen, steps, margin, within)
            chosen[box] = ~at_least(squares, (margin * _MARGIN_SLACK) ** 2)
    return chosen.transpose(np.argsort(axes))


def _confined(maps: Sequence[Map], within: Mask | None) -> tuple[list[int], list[Map], Mask | None]:
    """In memory order. What is predicted outside `within` is no part of a set, and grows none."""
    axes, maps = in_memory_order(*maps)
    if within is None:
        return axes, maps, None
    within = np.ascontiguousarray(within.transpose(axes))
    return axes, [values * within for values in maps], within


def _distances(
    seeds: Mask, steps: tuple[float, ...], margin: float, within: Mask | None
) -> tuple[Box, NDArray[np.float32]]:
    box, squares = squared_distances(seeds, steps, margin * _MARGIN_SLACK**2)
    if within is not None:
        np.putmask(squares, ~within[box], np.inf)
    return box, squares


def _at(places: NDArray[np.int64], shape: tuple[int, ...], box: Box, squares: Map) -> Map:
    """The squared distances at flat places of the image. Outside the box, none is in reach."""
    indices = np.array(np.unravel_index(places, shape)) - [[side.start] for side in box]
    inside = np.all((indices >= 0) & (indices < np.array(squares.shape)[:, None]), axis=0)
    found = np.full(len(places), np.inf, np.float32)
    found[inside] = squares[tuple(indices[:, inside])]
    return found


def in_memory_order(*arrays: Map) -> tuple[list[int], list[Map]]:
    """The first array's axes from slowest to fastest, and all arrays C-contiguous along them.

    A Fortran-ordered file thus needs no copy.
    """
    axes = sorted(range(arrays[0].ndim), key=lambda axis: -abs(arrays[0].strides[axis]))
    return axes, [np.ascontiguousarray(array.transpose(axes)) for array in arrays]


def _steps(
    unit: Unit, spacing: Spacing, shape: tuple[int, ...], axes: list[int]
) -> tuple[float, ...]:
    """The distance between neighbouring voxels along each axis, in the margin's unit."""
    if unit == "diagonal":
        return (1 / math.hypot(*(size for size in shape if size > 1)),) * len(shape)
    if not spacing:
        raise FedcrcError(
            "the margin is in millimetres, and this case has no voxel spacing. Use a format that "
            "keeps it (NIfTI, NRRD, MHA), give an array its `spacing`, or calibrate with "
            "sets.unit=diagonal."
        )
    return tuple(spacing[axis] for axis in axes)


# Rounding must not drop a blend of equal values below them, nor lift 0.2+0.2+0.2 above 0.6.
_BLEND_SLACK = 1 + 1e-14
_VOTE_SLACK = 1e-9
_BLOCK = 512


class Ensemble:
    """The voxels where some model reaches `lowest`. No blend or vote can reach it elsewhere."""

    def __init__(self, maps: Sequence[Map], lowest: float) -> None:
        self.maps, self.lowest = maps, lowest

    @cached_property
    def active(self) -> Mask:
        active = at_least(self.maps[0], self.lowest * (1 - 1e-9))
        for values in self.maps[1:]:
            active |= at_least(values, self.lowest * (1 - 1e-9))
        return active

    @cached_property
    def _probabilities(self) -> Floats:
        stack = np.empty((len(self.maps), np.count_nonzero(self.active)))
        for row, values in zip(stack, self.maps, strict=True):
            top = np.iinfo(values.dtype).max if values.dtype.kind == "u" else 1
            np.divide(values[self.active], top, out=row, dtype=np.float64)
        return stack

    def scores(self, trajectory: Trajectory) -> Floats:
        """The score of each active voxel."""
        out = np.empty(self._probabilities.shape[1])
        members = np.array(trajectory.members) * _BLEND_SLACK
        needed = min(trajectory.quorum + _VOTE_SLACK, sum(trajectory.votes) - 1e-12)
        _combine(self._probabilities, members, np.array(trajectory.votes), needed, out)
        return out

    def at_least(self, scores: Floats, threshold: float) -> Mask:
        chosen = np.zeros(self.active.shape, bool)
        chosen[self.active] = at_least(scores, threshold)
        return chosen


@jit
def _combine(maps: Floats, members: Floats, votes: Floats, needed: float, out: Floats) -> None:
    """The highest member's value that more than `needed` of the votes reach."""
    blends, support = np.empty((len(members), _BLOCK)), np.empty(_BLOCK)
    for start in range(0, len(out), _BLOCK):
        best = out[start : start + _BLOCK]
        size = len(best)
        blends[:] = 0
        for j in range(len(members)):
            for model in range(len(maps)):
                blend, weight, values = blends[j], members[j, model], maps[model, start:]
                for i in range(size):
                    blend[i] += weight * values[i]
        best[:] = 0
        for j in range(len(members)):
            candidate = blends[j]
            support[:] = 0
            for other in range(len(members)):
                blend, vote = blends[other], votes[other]
                for i in range(size):
                    support[i] += vote if blend[i] >= candidate[i] else 0.0
            for i in range(size):
                best[i] = max(best[i], candidate[i] if support[i] > needed else 0.0)
