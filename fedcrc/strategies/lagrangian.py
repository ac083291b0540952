"""The smallest sets whose risks average to alpha. It loads the risk on the weak sites."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcrc.strategies.base import RiskStrategy, too_few
from fedcrc.strategies.choice import TIE, Choice, Indices, Summaries, at_levels, local_bounds


@dataclass(frozen=True)
class Lagrangian(RiskStrategy):
    """Minimise sum(stretch_k) subject to sum(p_k L_k) <= alpha (Shahid, arXiv 2606.20115).

    L_k is `local`'s bound and p_k = (n_k + 1) / (N + K). `cap` adds L_k <= alpha + cap.

    Attributes:
        cap: How far above alpha a site's bound may go. None sets no limit.

    Raises:
        FedcrcError: If an option is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Lagrangian(cap=0.2), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    cap: Annotated[float, Field(ge=0, le=1)] | None = None

    needs = ("risk", "stretch")

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        bounds = local_bounds(sites.count, sites.risk)
        spent = bounds * ((sites.count + 1) / (sites.total + len(sites.names)))[:, None]
        cost = sites.stretch.copy()
        if self.cap is not None:
            cost[:, :-1][bounds[:, :-1] > alpha + self.cap + TIE] = np.inf

        def best(log_multiplier: float) -> Indices:
            return np.asarray((cost + np.exp(log_multiplier) * spent).argmin(axis=1))

        def feasible(levels: Indices) -> bool:
            return bool(at_levels(spent, levels).sum() <= alpha + TIE)

        low, high = -30.0, 50.0
        if not feasible(best(high)):
            return Choice(np.full(len(sites.names), sites.levels - 1))
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if feasible(best(middle)) else (middle, high)
        return Choice(best(high))

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        return too_few(sites.total, len(sites.names) * (1 / alpha - 1), "cases in all", alpha)
