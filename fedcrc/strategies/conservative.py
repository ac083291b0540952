"""One level for all, safe enough for the mix of sites and for every site's shrunk curve."""

from dataclasses import dataclass

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Rounds
from fedcrc.strategies.choice import Summaries
from fedcrc.strategies.mixture import Mixture
from fedcrc.strategies.shrinkage import N0, Shrinkage


@dataclass(frozen=True)
class Conservative(Mixture):
    """The largest of `mixture`'s level and every site's `shrinkage` level.

    Shahid's Theorem 1 takes `pooled`'s level here, which is not valid for that mix of sites.

    Attributes:
        n0: As in `Shrinkage`.

    Raises:
        FedcrcError: If an option is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Conservative(n0=9), alpha=0.2)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    n0: N0 = 19.0

    def sums(self) -> Rounds | None:
        return None  # the worst site is no sum

    def bounds(self, sites: Summaries) -> Floats:
        worst: Floats = Shrinkage(self.n0).bounds(sites).max(axis=0)
        return np.asarray(np.maximum(super().bounds(sites), worst))
