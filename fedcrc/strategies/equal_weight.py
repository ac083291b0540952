"""One level for all, with every site counting the same."""

from dataclasses import dataclass

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import RiskStrategy, Rounds
from fedcrc.strategies.choice import RISKS, Summaries, Term

_INVERSE = Term("inverse_counts", (), 10**12, lambda sites, _: 1 / sites.count)


@dataclass(frozen=True)
class EqualWeight(RiskStrategy):
    """mean(R_k) + 1 / (N_e + 1) <= alpha, with the effective count N_e = K² / sum(1 / n_k).

    Site k of K has n_k patients, with the mean loss R_k. It promises nothing.

    Attributes:
        It has no options.

    Raises:
        Nothing of its own.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.EqualWeight(), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    def sums(self) -> Rounds | None:
        return ((RISKS, _INVERSE),)

    def bounds(self, sites: Summaries) -> Floats:
        effective = sites.site_count**2 / sites.summed(_INVERSE)
        return np.asarray(sites.summed(RISKS) / sites.site_count + 1 / (effective + 1))

    def weights(self, sites: Summaries) -> Floats:
        return np.full(len(sites.names), 1 / sites.site_count)
