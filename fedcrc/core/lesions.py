"""A mask's connected parts, diagonal neighbours included, and the levels that reach them."""

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Mask
from fedcrc.core.kernel import jit

Whole = NDArray[np.int64]


def connected_parts(mask: Mask) -> tuple[Whole, Whole]:
    """The flat place of each voxel of a C-contiguous mask, and the number of its part, from 0."""
    where = np.flatnonzero(mask)
    return where, _numbered(where, mask.shape[-2], mask.shape[-1])


def entries_by_part(part: Whole, level: Whole, levels: int) -> NDArray[np.int32]:
    """From each voxel's part and first level: rows of part, level and voxels, in that order."""
    pairs, voxels = np.unique(part * levels + level, return_counts=True)
    return np.array([*np.divmod(pairs, levels), voxels], np.int32)


@jit
def _numbered(where: Whole, height: int, width: int) -> Whole:
    """Union-find over runs of voxels along the last axis, so the background costs nothing."""
    firsts, runs = np.empty(len(where) + 1, np.int64), 0
    for i in range(len(where)):
        if i == 0 or where[i] != where[i - 1] + 1 or where[i] % width == 0:
            firsts[runs] = i
            runs += 1
    firsts[runs] = len(where)
    starts, ends = where[firsts[:runs]], where[firsts[1 : runs + 1] - 1]

    parent = np.arange(runs)
    for back, down in ((0, -1), (1, -1), (1, 0), (1, 1)):  # the earlier rows that touch a row
        shift, other = (down - back * height) * width, 0
        for run in range(runs):
            row = starts[run] // width
            if not 0 <= row % height + down < height:
                continue
            low = max(starts[run] - 1, row * width) + shift
            high = min(ends[run] + 1, row * width + width - 1) + shift
            while ends[other] < low:
                other += 1
            touching = other
            while starts[touching] <= high:
                one, two = _root(parent, run), _root(parent, touching)
                parent[max(one, two)] = min(one, two)
                touching += 1

    numbers, count = np.empty(len(where), np.int64), 0
    for run in range(runs):
        root = _root(parent, run)
        numbers[firsts[run] : firsts[run + 1]] = count if root == run else numbers[firsts[root]]
        count += root == run
    return numbers


@jit
def _root(parent: Whole, run: int) -> int:
    while parent[run] != run:
        parent[run] = parent[parent[run]]
        run = parent[run]
    return run
