"""Each site's curve is pulled toward the pooled one, the more the fewer its cases."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedcrc.core.levels import Floats
from fedcrc.errors import FedcrcError
from fedcrc.strategies.base import RiskStrategy, Rounds
from fedcrc.strategies.choice import (
    LOSSES,
    PATIENTS,
    TIE,
    Choice,
    Folds,
    Summaries,
    at_levels,
    first_level,
)

LOSO_N0 = (1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 25, 30, 40, 50)
LOSO_SHARE_OVER = 0.15

N0 = Annotated[float, Field(ge=0)]


@dataclass(frozen=True)
class Shrinkage(RiskStrategy):
    """w (R_k + 1/(n_k+1)) + (1-w) (R + 1/(N+1)) <= alpha, with w = n_k / (n_k + n0).

    From Shahid, arXiv 2606.20115.

    Attributes:
        n0: The patients at which a site's own curve has half the weight. "loso" picks it by
            cross-validation at the sites.
        correction: False drops the terms 1/(n_k+1) and 1/(N+1).

    Raises:
        FedcrcError: If an option is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Shrinkage(n0=9), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    n0: N0 | Literal["loso"] = 19.0
    correction: bool = True

    def sums(self) -> Rounds | None:
        return None if self.n0 == "loso" else ((PATIENTS, LOSSES),)

    def weights(self, sites: Summaries) -> Floats:
        if self.n0 == "loso":
            raise FedcrcError("n0=loso is settled by `choose`, and has no weights before that.")
        return sites.count / (sites.count + self.n0)

    def bounds(self, sites: Summaries) -> Floats:
        own = sites.risk + self.correction / (sites.count[:, None] + 1)
        pooled = sites.pooled_risk + self.correction / (sites.total + 1)
        weight = self.weights(sites)[:, None]
        return weight * own + (1 - weight) * pooled

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        if self.n0 == "loso":
            return replace(self, n0=self._tuned(sites, alpha)).choose(sites, alpha)
        return replace(super().choose(sites, alpha), learned={"n0": float(self.n0)})

    def _tuned(self, sites: Summaries, alpha: float) -> float:
        """The n0 of least stretch among those with few sites over alpha, else with the fewest."""
        if len(sites.names) < 2:
            return 0  # there is nothing to shrink toward
        assert sites.cross_validate
        sums, others = sites.count[:, None] * sites.risk, sites.total - sites.count
        curves = np.clip((sums.sum(axis=0) - sums) / others[:, None], 0, 1)
        rest = zip(sites.names, others.tolist(), map(tuple, curves.tolist()), strict=True)
        folds = {name: Folds(alpha, LOSO_N0, n, curve, self.correction) for name, n, curve in rest}
        scores = sites.cross_validate(folds)
        over = np.sum([s["risk"] > alpha + TIE for s in scores], axis=0)
        stretch = np.mean([s["stretch"] for s in scores], axis=0)
        allowed = max(LOSO_SHARE_OVER * len(scores) + TIE, float(over.min()))
        return LOSO_N0[int(np.where(over <= allowed, stretch, np.inf).argmin())]


def cross_validate(request: Folds, loss: Floats, stretch: Floats) -> dict[str, Floats]:
    """At a site: per n0, the mean loss and stretch of each patient at the level the rest choose."""
    n = len(loss) - 1
    own = (loss.sum(axis=0) - loss) / max(n, 1) + request.correction / (n + 1)
    others = np.array(request.others_risk) + request.correction / (request.others_count + 1)
    weights = [n / (n + n0) for n0 in request.n0]
    chosen = [first_level(w * own + (1 - w) * others, request.alpha) for w in weights]
    return {
        "risk": np.array([at_levels(loss, levels).mean() for levels in chosen]),
        "stretch": np.array([at_levels(stretch, levels).mean() for levels in chosen]),
    }
