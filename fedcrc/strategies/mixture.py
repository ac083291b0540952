"""One level for all, valid for a stated mix of the sites."""

from dataclasses import dataclass

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import LOSSES, PATIENTS, Summaries


@dataclass(frozen=True)
class Mixture(RiskStrategy):
    """(N R + K) / (N + K) <= alpha (Lu et al., arXiv 2305.17564).

    K is the number of sites. N is all sites' patients, and R their mean loss.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Mixture(), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    guarantee = Guarantee(
        "Over all patients together, {controlled}, on average over "
        "calibrations. Nothing is promised to any one site.",
        "New patients come from each site in proportion to its cases plus one, and are like "
        "that site's calibration patients.",
    )

    def sums(self) -> Rounds | None:
        return ((PATIENTS, LOSSES),)

    def bounds(self, sites: Summaries) -> Floats:
        k = sites.site_count
        return (sites.total * sites.pooled_risk + k) / (sites.total + k)

    def weights(self, sites: Summaries) -> Floats:
        return sites.count / sites.total

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        return too_few(sites.total, sites.site_count * (1 / alpha - 1), "cases in all", alpha)
