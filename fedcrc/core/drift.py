"""Whether new cases' doubts are spread like the calibration cases'. It needs no label."""

import math
from collections.abc import Sequence

import numpy as np

FALSE_ALARMS = 0.005
_SHUFFLES = 3999  # for each structure, so that its share of the false alarms can be reached
_MOST_CASES = 500  # of either kind. A random choice of so many shows any drift that matters


def can_tell(old: int, new: int, structures: int = 1) -> bool:
    """Whether so many cases could raise the alarm, were all new ones beyond all old ones."""
    orders = math.comb(min(old, _MOST_CASES) + min(new, _MOST_CASES), min(new, _MOST_CASES))
    return orders >= 4 * structures / FALSE_ALARMS


def has_drifted(old: Sequence[float], new: Sequence[float], structures: int = 1) -> bool:
    """A permutation test of Anderson and Darling's distance, which also sees the tails.

    For independent cases of one population, it wrongly says yes for any of `structures` with
    probability at most FALSE_ALARMS, whatever the ties.
    """
    if not can_tell(len(old), len(new), structures):
        return False
    rng = np.random.default_rng(0)
    before, now = (rng.permutation(np.sort(own))[:_MOST_CASES] for own in (old, new))
    order = np.argsort(every := np.append(now, before))
    ranks = np.flatnonzero(np.diff(every[order])) + 1  # of the last of each value but the highest
    share = ranks / len(every)
    weights = np.diff(ranks, prepend=0) / (share * (1 - share))

    def distances(is_new: np.ndarray) -> np.ndarray:
        return np.asarray(
            (is_new.cumsum(axis=-1)[..., ranks - 1] - len(now) * share) ** 2 @ weights
        )

    seen, left, as_far = distances(is_new := order < len(now)), _SHUFFLES * structures, 1
    allowed = FALSE_ALARMS / structures * (left + 1)
    while left and as_far <= allowed:  # cases that are alike are known to be so at once
        left -= (count := min(left, 200))
        shuffled = rng.permuted(np.tile(is_new, (count, 1)), axis=1)
        as_far += int(np.count_nonzero(distances(shuffled) >= seen * (1 - 1e-12)))
    return as_far <= allowed
