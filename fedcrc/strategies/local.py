"""Each site calibrates alone."""

from dataclasses import dataclass

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import Summaries, local_bounds


@dataclass(frozen=True)
class Local(RiskStrategy):
    """(n R + 1) / (n + 1) <= alpha (Angelopoulos et al., ICLR 2024).

    n is a site's patients, and R their mean loss.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Local(), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'uncertified']
    """

    guarantee = Guarantee(
        "At each site, {controlled}, on average over calibrations. "
        "This one calibration may be above or below that.",
        "A site's new patients are like its calibration patients.",
        per_site=True,
    )

    def sums(self) -> Rounds | None:
        return ()

    def bounds(self, sites: Summaries) -> Floats:
        return local_bounds(sites.count, sites.risk)

    def weights(self, sites: Summaries) -> Floats:
        return np.ones(len(sites.names))

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        return too_few(count, 1 / alpha - 1, "cases", alpha)
