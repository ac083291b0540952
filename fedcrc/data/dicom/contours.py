"""From a slice's pixels to contours. Pixel (row, column) has its centre at (y, x)."""

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Mask
from fedcrc.core.kernel import jit
from fedcrc.core.levels import Floats

# Each is a right turn from the one before, as rows count downward.
_EAST, _SOUTH, _WEST, _NORTH = 1, 2, 4, 8


def trace(plane: Mask) -> list[Floats]:
    """A contour for each island, along its pixels' outer edges, so that it covers each one whole.

    A hole is joined to its island's contour by a slit of no width (DICOM's keyhole technique). So
    it stays a hole whether a reader combines contours by "or" or by "exclusive or".
    """
    if not len(rows := np.flatnonzero(plane.any(axis=1))):
        return []
    columns = np.flatnonzero(plane[rows[0] : rows[-1] + 1].any(axis=0))
    padded = np.pad(plane[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    edges = _edges(np.ascontiguousarray(padded))
    corners, ends = _loops(edges.copy())
    firsts = np.append(0, ends[:-1])
    if (holes := corners[firsts, 0] == corners[firsts + 1, 0]).any():  # theirs set off southward
        _slit(edges, corners[firsts[holes]])
        corners, ends = _loops(edges)
    return np.split(corners + np.array([columns[0], rows[0]]) - 0.5, ends[:-1])


@jit
def _edges(padded: Mask) -> NDArray[np.uint8]:
    """At each pixel's corner, the directions in which an edge leaves, the inside on its right."""
    edges = np.zeros((padded.shape[0] - 1, padded.shape[1] - 1), np.uint8)
    for y in range(edges.shape[0]):
        for x in range(edges.shape[1]):
            nw, ne, sw, se = padded[y, x], padded[y, x + 1], padded[y + 1, x], padded[y + 1, x + 1]
            edges[y, x] = (
                _EAST * (se > ne) + _SOUTH * (sw > se) + _WEST * (nw > sw) + _NORTH * (ne > nw)
            )
    return edges


@jit
def _slit(edges: NDArray[np.uint8], holes: NDArray[np.int64]) -> None:
    """From each hole's top left corner straight up, there and back, to the next edge."""
    for x, bottom in holes:
        for y in range(bottom, 0, -1):
            reached = edges[y - 1, x] != 0
            edges[y, x] |= _NORTH
            edges[y - 1, x] |= _SOUTH
            if reached:
                break


@jit
def _loops(edges: NDArray[np.uint8]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Follow the edges, and use them up. Gives the corners (x, y), and where each loop's end."""
    corners, ends, count = np.empty((4 * np.count_nonzero(edges), 2), np.int64), [], 0
    for top in range(edges.shape[0]):
        for left in range(edges.shape[1]):
            if not edges[top, left]:
                continue
            x, y, heading = left, top, _NORTH if edges[top, left] & _EAST else _WEST
            while True:
                turn = heading * 2 % 15  # right, or else ahead, or else left
                while not edges[y, x] & turn:
                    turn = turn * 8 % 15
                edges[y, x] ^= turn
                if turn != heading:
                    corners[count] = x, y
                    count += 1
                x += (turn == _EAST) - (turn == _WEST)
                y += (turn == _SOUTH) - (turn == _NORTH)
                heading = turn
                if x == left and y == top:
                    break
            ends.append(count)
    return corners[:count], np.array(ends)
