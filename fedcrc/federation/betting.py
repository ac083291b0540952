"""A site's verdict on a calibration, from bets on its new patients' losses.

A stake of λ on each loss lying above alpha multiplies a wealth of 1 by 1 + λ(loss - alpha). If the
risk is at most alpha, the mean wealth over any fixed stakes reaches 1/δ with probability at most
δ, however often one looks (Waudby-Smith and Ramdas, "Estimating means of bounded random variables
by betting"). Betting the other way shows that the risk is below alpha.
"""

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.federation.calibration import DOUBT, Finding

# As shares of the highest stake that cannot lose all. A loss can fall only a little below alpha,
# so bets that it will need high stakes. The smallest stakes are for many cases, close to alpha.
_OVER = np.array([0.01, 0.02, *np.linspace(0.05, 0.95, 19)])
_UNDER = 1 - np.geomspace(0.01, 0.9, 12)
_FURTHER = np.array(
    [*range(1, 20), *range(20, 100, 5), *range(100, 1000, 50), *range(1000, 5001, 500)]
)


def verdict(losses: Floats, alpha: float, sites: int = 1) -> tuple[Finding, int | None]:
    """The finding, and about how many more patients like these would settle an open one.

    The chance that any of `sites` is wrongly found over is at most DOUBT, and so is the chance
    that this one is wrongly found to hold. None: it lies too close to alpha for a forecast.
    """
    over = losses.mean() > alpha
    stakes = _OVER / alpha if over else -_UNDER / (1 - alpha)
    growth = np.log1p(stakes[:, None] * (losses - alpha)).mean(axis=1)
    patients = len(losses) + np.append(0, _FURTHER)
    wealth = np.logaddexp.reduce(patients[:, None] * growth, axis=1) - np.log(len(stakes))
    enough = wealth >= np.log((sites if over else 1) / DOUBT)
    if enough[0]:
        return "over" if over else "holds", None
    return "unknown", int(_FURTHER[enough[1:].argmax()]) if enough.any() else None
