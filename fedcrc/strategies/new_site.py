"""One level for all, valid for a hospital that took no part."""

from dataclasses import dataclass

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import RISKS, Choice, Summaries, first_level


@dataclass(frozen=True)
class NewSite(RiskStrategy):
    """(sum(R_k) + 1) / (K + 1) <= alpha: conformal risk control with sites as the cases.

    R_k is the mean loss at site k of K. It takes 1 / alpha - 1 sites.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.NewSite(), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['uncertified', 'uncertified', 'uncertified']
    """

    guarantee = Guarantee(
        "At a hospital that took no part, {controlled}, on average over "
        "such hospitals and over calibrations. Nothing is promised to any one site.",
        "That hospital and those that took part are drawn alike from one population of hospitals.",
    )

    def sums(self) -> Rounds | None:
        return ((RISKS,),)

    def bounds(self, sites: Summaries) -> Floats:
        return np.asarray((sites.summed(RISKS) + 1) / (sites.site_count + 1))

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        rows, level = len(sites.names), int(first_level(self.bounds(sites), alpha))
        weights = np.full(rows, 1 / sites.site_count)
        return Choice(np.full(rows, level), weights=weights, new_site=level)

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        return too_few(sites.site_count, 1 / alpha - 1, "sites with labels", alpha)
