"""Tells a structure that is contoured on only some of its slices from separate lesions.

Masks are indexed by (slice, row, column).
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fedcrc.core.case import Mask

_MIN_OVERLAP = 0.5
_MIN_SECTION_AREA = 9  # pixels
_MIN_STACKED_SECTION_COUNT = 3
_MIN_STACKED_FRACTION = 0.1  # of the structure's voxels


def count_skipped_gaps(mask: Mask, indices: Sequence[int]) -> int:
    """Count the runs of empty slices across which the structure seems to continue.

    Args:
        mask: The structure.
        indices: Its non-empty slices, ascending.
    """
    if not indices or indices[-1] - indices[0] < len(indices):
        return 0
    runs = np.split(np.array(indices), np.flatnonzero(np.diff(indices) > 1) + 1)
    areas = {index: np.count_nonzero(mask[index]) for index in indices}
    gap_count = 0
    for lower_run, upper_run in pairwise(runs):
        lower, upper = lower_run[-1], upper_run[0]
        intersection = np.count_nonzero(mask[lower] & mask[upper])
        if min(len(lower_run), len(upper_run)) == 1:
            reference_area = min(areas[lower], areas[upper])
        else:  # separate lesions taper, so their facing sections are small
            reference_area = min(max(areas[i] for i in run) for run in (lower_run, upper_run))
        gap_count += bool(intersection >= max(_MIN_OVERLAP * reference_area, _MIN_SECTION_AREA))
    return gap_count


def has_skipped_slices(mask: Mask) -> bool:
    """Return whether the structure, or one lesion of it, lacks contours between its slices."""
    indices = [index for index, plane in enumerate(mask) if plane.any()]
    return bool(count_skipped_gaps(mask, indices)) or _has_stacked_sections(mask, indices)


def _has_stacked_sections(mask: Mask, indices: Sequence[int]) -> bool:
    """Find single-slice sections above each other, whose gaps another lesion's slices fill."""

    def get_neighbours(index: int) -> Mask:
        others = [i for i in (index - 1, index + 1) if 0 <= i < len(mask)]
        return np.asarray(mask[others].any(axis=0))

    def is_stacked(sections: Sequence[Mask]) -> bool:
        counts = np.sum(sections, axis=0, dtype=np.uint16)
        stacked_count = counts[counts >= _MIN_STACKED_SECTION_COUNT].sum()
        return bool(stacked_count >= _MIN_STACKED_FRACTION * np.count_nonzero(mask))

    if len(indices) < _MIN_STACKED_SECTION_COUNT:
        return False
    rows = np.flatnonzero((footprint := mask[indices[0] : indices[-1] + 1].any(axis=0)).any(axis=1))
    columns = np.flatnonzero(footprint.any(axis=0))
    mask = mask[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    if not is_stacked([mask[index] > get_neighbours(index) for index in indices]):
        return False  # this upper bound needs no connected components
    from scipy import ndimage  # slow to import

    sections = []
    for index in indices:
        labels = ndimage.label(mask[index])[0]
        is_isolated = np.bincount(labels.ravel()) >= _MIN_SECTION_AREA
        is_isolated[0] = is_isolated[labels[get_neighbours(index)]] = False
        sections.append(is_isolated[labels])
    return is_stacked(sections)
