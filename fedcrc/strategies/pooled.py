"""One level for all, from every site's cases together."""

from dataclasses import dataclass

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import LOSSES, PATIENTS, Summaries


@dataclass(frozen=True)
class Pooled(RiskStrategy):
    """R + 1 / (N + 1) <= alpha: the usual baseline (Shahid, arXiv 2606.20115).

    N is all sites' patients, and R their mean loss.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Pooled(), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    guarantee = Guarantee(
        "Over all patients together, {controlled}, on average over "
        "calibrations. Nothing is promised to any one site.",
        "Calibration patients and new ones are drawn alike from one pool.",
    )

    def sums(self) -> Rounds | None:
        return ((PATIENTS, LOSSES),)

    def bounds(self, sites: Summaries) -> Floats:
        return sites.pooled_risk + 1 / (sites.total + 1)

    def weights(self, sites: Summaries) -> Floats:
        return sites.count / sites.total

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        return too_few(sites.total, 1 / alpha - 1, "cases in all", alpha)
