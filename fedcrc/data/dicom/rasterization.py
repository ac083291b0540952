"""From one slice's contours to its pixels, as in DICOM PS3.3 C.8.8.6.3.

A contour has a row (x, y) for each vertex, and pixel (row, column) has its centre at (y, x). A
pixel belongs to a contour if its centre lies inside it or on it: many programs draw through the
centres of a mask's outermost pixels.
"""

from collections.abc import Sequence

import numpy as np

from fedcrc.core.case import Mask
from fedcrc.core.kernel import jit
from fedcrc.core.levels import Floats

Box = tuple[slice, slice]  # rows, columns

_ON_EDGE_TOLERANCE = 1e-4  # pixels
_NESTING_TOLERANCE = 0.05  # pixels by which a hole may cross its outer contour


def snap_vertices(contour: Floats, tolerance: Floats) -> Floats:
    """Undo the rounding of a contour whose vertices all lie on pixel centres or pixel edges.

    `tolerance` is the largest rounding error along x and y, in pixels.
    """
    snapped = np.rint(2 * contour) / 2
    return snapped if np.all(np.abs(contour - snapped) <= tolerance) else contour


def fill_xor(contours: Sequence[Floats], plane: Mask) -> None:
    """Add to `plane` what an odd number of `contours` enclose (CLOSEDPLANAR_XOR)."""
    box = _get_box(np.concatenate(contours), plane.shape)
    plane[box] |= np.logical_or(*_rasterize(contours, box))


def fill_closed(contours: Sequence[Floats], plane: Mask) -> None:
    """Add to `plane` the union of `contours`, in which a nested one is a hole (CLOSED_PLANAR)."""
    if len(contours) == 1:
        fill_xor(contours, plane)
        return
    contours = sorted(contours, key=_compute_area, reverse=True)
    boxes = [_get_box(contour, plane.shape) for contour in contours]
    depths, holes = _find_holes(contours, boxes)
    scratch = np.zeros_like(plane)
    for index in np.flatnonzero(depths % 2 == 0).tolist():
        scratch[boxes[index]] = np.logical_or(*_rasterize([contours[index]], boxes[index]))
        for hole in holes[index]:
            scratch[boxes[hole]] &= ~_rasterize_interior(contours[hole], boxes[hole])
        plane[boxes[index]] |= scratch[boxes[index]]


def _find_holes(
    contours: Sequence[Floats], boxes: Sequence[Box]
) -> tuple[np.ndarray, list[list[int]]]:
    """Return each contour's nesting depth and its direct children. Larger contours come first."""
    lows = np.array([contour.min(axis=0) for contour in contours])
    highs = np.array([contour.max(axis=0) for contour in contours])
    depths = np.zeros(len(contours), int)
    children: list[list[int]] = [[] for _ in contours]
    for index, contour in enumerate(contours):
        is_around = (lows[:index] <= lows[index] + _NESTING_TOLERANCE) & (
            highs[:index] >= highs[index] - _NESTING_TOLERANCE
        )
        candidates = np.flatnonzero(is_around.all(axis=1)).tolist()
        parents = [i for i in candidates if _is_nested(contour, contours[i], boxes[index])]
        depths[index] = max((depths[parent] + 1 for parent in parents), default=0)
        for parent in parents:
            if depths[parent] + 1 == depths[index]:
                children[parent].append(index)
    return depths, children


def _is_nested(inner: Floats, outer: Floats, box: Box) -> bool:
    """Contours that contain each other are repeats, and an edge may bridge a concavity."""
    if not _contains_vertices(outer, inner) or _contains_vertices(inner, outer):
        return False
    return not np.any(_rasterize_interior(inner, box) > np.logical_or(*_rasterize([outer], box)))


def _compute_area(contour: Floats) -> float:
    (x, y), (next_x, next_y) = contour.T, np.roll(contour, -1, axis=0).T
    return abs(float(x @ next_y - y @ next_x)) / 2


def _get_box(vertices: Floats, shape: tuple[int, ...]) -> Box:
    left, top = np.clip(np.floor(vertices.min(axis=0)), 0, shape[::-1]).astype(int)
    right, bottom = np.clip(np.ceil(vertices.max(axis=0)) + 1, 0, shape[::-1]).astype(int)
    return slice(top, bottom), slice(left, right)


def _rasterize(contours: Sequence[Floats], box: Box) -> tuple[Mask, Mask]:
    """Return the centres in `box` that lie inside by the even-odd rule, and those on an edge."""
    rows, columns = box
    offset = np.array([columns.start, rows.start])
    starts = np.concatenate(contours) - offset
    ends = np.concatenate([np.roll(contour, -1, axis=0) for contour in contours]) - offset
    return _rasterize_edges(starts, ends, rows.stop - rows.start, columns.stop - columns.start)


def _rasterize_interior(contour: Floats, box: Box) -> Mask:
    inside, on_edge = _rasterize([contour], box)
    return inside & ~on_edge


@jit
def _rasterize_edges(starts: Floats, ends: Floats, rows: int, columns: int) -> tuple[Mask, Mask]:
    inside, on_edge = np.zeros((rows, columns + 1), np.bool_), np.zeros((rows, columns), np.bool_)
    for i in range(len(starts)):
        (x0, y0), (x1, y1) = starts[i], ends[i]
        for y in range(max(int(np.ceil(min(y0, y1))), 0), min(int(np.ceil(max(y0, y1))), rows)):
            x = int(np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0)))
            inside[y, min(max(x, 0), columns)] ^= True  # all from here to the right is flipped
        if abs(x1 - x0) > abs(y1 - y0):
            _mark_edge(on_edge.T, x0, y0, x1, y1)
        else:
            _mark_edge(on_edge, y0, x0, y1, x1)
    for y in range(rows):
        for x in range(1, columns):
            inside[y, x] ^= inside[y, x - 1]
    return inside[:, :columns], on_edge


@jit
def _mark_edge(on_edge: Mask, a0: float, b0: float, a1: float, b1: float) -> None:
    """Mark the centres on an edge that runs mostly along the first axis."""
    slope = (b1 - b0) / (a1 - a0) if a1 != a0 else 0.0
    first = int(np.ceil(min(a0, a1) - _ON_EDGE_TOLERANCE))
    last = int(np.floor(max(a0, a1) + _ON_EDGE_TOLERANCE))
    for a in range(max(first, 0), min(last + 1, on_edge.shape[0])):
        b = b0 + (a - a0) * slope
        if abs(b - np.rint(b)) <= _ON_EDGE_TOLERANCE and 0 <= np.rint(b) < on_edge.shape[1]:
            on_edge[a, int(np.rint(b))] = True


@jit
def _contains_vertices(polygon: Floats, vertices: Floats) -> bool:
    """Return whether every vertex lies inside `polygon`, or within the tolerance of an edge."""
    for k in range(len(vertices)):
        x, y = vertices[k, 0], vertices[k, 1]
        is_inside = False
        for i in range(len(polygon)):
            x0, y0 = polygon[i - 1, 0], polygon[i - 1, 1]
            dx, dy = polygon[i, 0] - x0, polygon[i, 1] - y0
            along = ((x - x0) * dx + (y - y0) * dy) / max(dx * dx + dy * dy, 1e-30)
            along = min(max(along, 0.0), 1.0)
            if (x0 + along * dx - x) ** 2 + (y0 + along * dy - y) ** 2 <= _NESTING_TOLERANCE**2:
                is_inside = True
                break
            if (y0 > y) != (polygon[i, 1] > y) and x < x0 + (y - y0) * dx / dy:
                is_inside = not is_inside
        if not is_inside:
            return False
    return True
