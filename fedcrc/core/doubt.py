"""How doubtful a prediction is, with no label; and which cases therefore go to a person."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator

from fedcrc.core.case import Spacing
from fedcrc.core.levels import FLOOR, Floats
from fedcrc.errors import FedcrcError
from fedcrc.validation import Checked

BLANK = 1.0  # the doubt where no voxel reaches a half, and nowhere else
_MOST = 1 - 1e-9
CUTS = np.append((1 / (1 + np.exp(-np.linspace(-7, 5, 499)))).round(10), _MOST)
COUNTS = len(CUTS) + 2  # up to each cut; the blank; and those of them that lack the structure
_TIES = 1.25  # how far cases of equal doubt may take the share past what was asked
_HALFWAY = {"mm": 10.0, "image": 0.1}  # the side of a hard mask whose doubt is a half


def _a_share(review: float) -> float:
    if not 0 <= review < 1:
        raise FedcrcError(
            f"review={review:g} is not valid: it should be at least 0 and less than 1, such as 0.1 "
            "for 10%."
        )
    return review


ReviewShare = Annotated[float, AfterValidator(_a_share)]


def soft_doubt(reached: NDArray[np.int64], thresholds: Floats) -> float:
    """One minus a map's soft Dice with its own outline (Borges, Pacheco and Silva, 2024).

    It is from the voxels that reach each descending threshold, among which are a half and FLOOR.
    Whole counts do not depend on the order of the voxels, so `apply` finds the same doubt.
    """
    voxels = np.diff(reached[: len(thresholds)], prepend=0)
    mass = voxels * (thresholds + np.append(1, thresholds[:-1])) / 2
    if not (inside := voxels[thresholds >= 0.5].sum()):
        return BLANK
    dice = 2 * mass[thresholds >= 0.5].sum() / (mass[thresholds >= FLOOR].sum() + inside)
    return min(float(1 - dice), _MOST)


def hard_doubt(marked: float, voxels: int, axes: int, spacing: Spacing) -> float:
    """A hard mask says only how large it is, and smaller ones are more often wrong."""
    if not marked:
        return BLANK
    size = marked * math.prod(spacing) if spacing else marked / voxels
    return min(float(1 / (1 + size ** (1 / axes) / _HALFWAY["mm" if spacing else "image"])), _MOST)


@dataclass(frozen=True)
class Review(Checked):
    share: ReviewShare  # that was asked for
    cutoff: float  # cases with more doubt are referred
    blanks: bool = True  # false: but not those where nothing is predicted

    def __post_init__(self) -> None:
        if self.cutoff not in CUTS:
            raise FedcrcError(f"{self.cutoff} is not one of the cut-offs for review.")

    @classmethod
    def of(cls, share: float, totals: Floats) -> Review:
        """From the sum of the sites' `doubt_counts`.

        The cut-off comes down from the top until the share lies above it. So it depends on
        referred cases alone, and the others are still independent draws from below it. Blank maps
        come first, unless they would not fit, or rightly blank ones would take half.
        """
        *by_cut, blank, rightly_blank = totals

        def of_cases(count: float) -> int:
            return math.ceil(share * count - 1e-9)

        room = of_cases(sum(by_cut) + blank)
        blanks = bool(blank <= room and 2 * rightly_blank <= room)
        wanted = room if blanks else of_cases(sum(by_cut))
        above = sum(by_cut) - np.cumsum(by_cut) + blank * blanks
        index = int(np.count_nonzero(above >= wanted)) - 1
        if index < 0 or above[index] > _TIES * wanted + 1:  # very many have one doubt
            index += 1
        return cls(share, float(CUTS[index]), blanks)

    def refers(self, doubts: ArrayLike) -> NDArray[np.bool_]:
        return np.asarray(np.greater(doubts, self.cutoff) & (np.less(doubts, BLANK) | self.blanks))


def doubt_counts(doubts: Floats, lacking: NDArray[np.bool_]) -> Floats:
    """What a site sends for the cut-off. `lacking` marks the cases without the structure."""
    counts = np.bincount(np.searchsorted(CUTS, doubts), minlength=COUNTS).astype(float)
    counts[-1] = np.count_nonzero(lacking & (doubts == BLANK))
    return counts
