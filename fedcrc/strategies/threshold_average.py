"""One level for all, from a single number per site."""

import math
from dataclasses import dataclass

import numpy as np

from fedcrc.strategies.base import RiskStrategy, Rounds
from fedcrc.strategies.choice import Choice, Summaries, Term

_LEVELS = Term("levels", ("local_level",), 1, lambda sites, _: sites.curves("local_level").ravel())


@dataclass(frozen=True)
class ThresholdAverage(RiskStrategy):
    """The mean of the sites' `local` levels, rounded up.

    Each site sends one number, and no curve. It promises nothing.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.ThresholdAverage(), alpha=0.2)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    needs = ("local_level",)

    def sums(self) -> Rounds | None:
        return ((_LEVELS,),)

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        own, k = _LEVELS.of(sites, alpha), sites.site_count
        level = math.ceil(sites.summed(_LEVELS) / k)
        return Choice(np.full(len(own), level), own <= level, np.full(len(own), 1 / k))
