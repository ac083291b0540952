"""The exact Euclidean distance transform, as far out as margins reach.

One sweep each way along the first axis, then a lower envelope of parabolas along the others
(Felzenszwalb and Huttenlocher, 2012). Whatever is already out of reach is skipped.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Mask
from fedcrc.core.kernel import frozen, jit
from fedcrc.core.levels import Floats

Box = tuple[slice, ...]
_NEAR = 9  # voxels


def squared_distances(
    seeds: Mask, spacing: tuple[float, ...], reach: float = math.inf
) -> tuple[Box, NDArray[np.float32]]:
    """Squared distance to the nearest seed, in a box that holds every voxel within `reach`.

    A voxel of the box that is further than `reach` may hold any larger value. `seeds` is not empty.
    """
    box = _box(seeds, [reach / step for step in spacing])
    near = np.ascontiguousarray(seeds[box])
    out = np.empty(near.shape, np.float32)
    steps = spacing if near.ndim == 3 else (spacing[0], 1.0, spacing[1])
    solid = (near.shape[0], -1, near.shape[-1])
    squares = np.square(steps, dtype=np.float64)
    _transform(frozen(near.reshape(solid).view(np.uint8)), squares, reach**2, out.reshape(solid))
    return box, out


def _box(seeds: Mask, reach: list[float]) -> Box:
    box = []
    for voxels in reach:
        filled = np.flatnonzero(seeds.reshape(len(seeds), -1).any(axis=1))
        pad = int(min(voxels, len(seeds)))
        box.append(slice(max(filled[0] - pad, 0), filled[-1] + pad + 1))
        seeds = np.asarray(seeds[filled[0] : filled[-1] + 1].any(axis=0))
    return tuple(box)


@jit
def _transform(
    seeds: NDArray[np.uint8], squares: Floats, limit: float, out: NDArray[np.float32]
) -> None:
    depth, height, width = seeds.shape
    far, one = np.float32(np.inf), np.float32(1)
    flat, steps = seeds.reshape(depth, -1), out.reshape(depth, -1)
    for z in range(depth):
        here, before, seed = steps[z], steps[max(z - 1, 0)], flat[z]
        if z == 0:
            here[:] = far
        for i in range(len(here)):
            here[i] = np.float32(0) if seed[i] else before[i] + one
    for z in range(depth - 2, -1, -1):
        here, after = steps[z], steps[z + 1]
        for i in range(len(here)):
            here[i] = min(here[i], after[i] + one)

    room = max(height, width) + 1
    centres, heights, marks = np.empty(room), np.empty(room), np.empty(room, np.uint32)
    columns, reached = np.empty((width, height)), np.empty(width, np.int64)
    least, rest = np.empty(width, np.float32), np.empty((height, width))
    for z in range(depth):
        plane = out[z]
        if height == 1:  # a picture's row, which has no columns to work through first
            _row(plane[0], squares, limit, centres, heights, marks)
            continue
        least[:] = far
        for y in range(height):
            row = plane[y]
            for x in range(width):
                least[x] = min(least[x], row[x])
        if least.max() <= _NEAR and _nearby(plane, squares, limit, rest):
            continue
        used = 0
        for x in range(width):
            if least[x] == far or squares[0] * least[x] * least[x] > limit:
                continue
            count = 0
            for y in range(height):
                value = squares[0] * plane[y, x] * plane[y, x]
                if value <= limit and value < far:
                    count = _add(y, value, squares[1], count, centres, heights)
            _trace(squares[1], count, centres, heights, marks, columns[used])
            reached[used] = x
            used += 1
        for y in range(height):
            count = 0
            for i in range(used):
                if columns[i, y] <= limit:
                    count = _add(reached[i], columns[i, y], squares[2], count, centres, heights)
            if count:
                _trace(squares[2], count, centres, heights, marks, plane[y])
            else:
                plane[y] = far


@jit
def _row(
    row: NDArray[np.float32],
    squares: Floats,
    limit: float,
    centres: Floats,
    heights: Floats,
    marks: NDArray[Any],
) -> None:
    count = 0
    for x in range(len(row)):
        value = squares[0] * row[x] * row[x]
        if value <= limit and value < np.inf:
            count = _add(x, value, squares[2], count, centres, heights)
    if count:
        _trace(squares[2], count, centres, heights, marks, row)
    else:
        row[:] = np.inf


@jit
def _nearby(plane: NDArray[np.float32], squares: Floats, limit: float, done: Floats) -> bool:
    """Finish a plane by looking only a few voxels around, if that is enough for all of it.

    Among scattered seeds this vectorises, where an envelope would stumble at every voxel.
    """
    height, width = plane.shape
    sure = min(squares[1], squares[2]) * (_NEAR + 1) ** 2  # nothing further can beat this
    padded = np.full(width + 2 * _NEAR, np.inf)
    line = padded[_NEAR : _NEAR + width]
    for y in range(height):
        line[:] = np.inf
        for other in range(max(y - _NEAR, 0), min(y + _NEAR + 1, height)):
            row, step = plane[other], squares[1] * (y - other) ** 2
            for x in range(width):
                line[x] = min(line[x], squares[0] * row[x] * row[x] + step)
        best = done[y]
        best[:] = np.inf
        for shift in range(2 * _NEAR + 1):
            shifted, step = padded[shift:], squares[2] * (shift - _NEAR) ** 2
            for x in range(width):
                best[x] = min(best[x], shifted[x] + step)
        if sure < limit and best.max() > sure:
            return False
    plane[:] = done
    return True


@jit
def _add(at: Any, value: Any, square: Any, count: int, centres: Floats, heights: Floats) -> int:
    """Put a parabola on the envelope, dropping those that it hides (Maurer et al., 2003)."""
    while count > 1:
        last, before = np.uint64(count - 1), np.uint64(count - 2)
        a, b = centres[last] - centres[before], at - centres[last]
        if (a + b) * (heights[last] - square * a * b) < b * heights[before] + a * value:
            break
        count -= 1
    centres[np.uint64(count)], heights[np.uint64(count)] = at, value
    return count + 1


@jit
def _trace(
    square: Any,
    count: int,
    centres: Floats,
    heights: Floats,
    marks: NDArray[Any],
    line: NDArray[Any],
) -> None:
    """Write the envelope. Marking where each parabola takes over leaves no branch to mispredict."""
    marks[: len(line)] = 0
    for k in range(1, count):
        gap = centres[k] - centres[k - 1]
        crossing = (heights[k] - heights[k - 1]) / (2 * square * gap) + centres[k] - gap / 2
        marks[np.uint64(min(max(crossing + 1, 0.0), len(line)))] = k
    lowest = marks[0]
    for i in range(len(line)):
        lowest = max(lowest, marks[i])
        line[i] = heights[lowest] + square * (i - centres[lowest]) ** 2
