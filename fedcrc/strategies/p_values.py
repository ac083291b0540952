"""p-values for "the true mean of n independent losses in [0, 1] is above alpha".

Each takes the losses' sum S, n and alpha, as arrays that broadcast. B is Binomial(n, alpha).
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, rel_entr

from fedcrc.core.levels import Floats
from fedcrc.strategies.choice import TIE


def _ceiling(total: ArrayLike) -> Floats:
    whole = np.ceil(np.subtract(total, 1e-9))  # 7 / 100 * 100 is above 7
    return np.asarray(np.maximum(whole, 0))


def _cdf(k: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> Floats:
    inside = bdtr(np.clip(k, 0, n), np.asarray(n, np.int64), alpha)
    return np.where(np.less(k, 0), 0.0, inside)


def hoeffding_bentkus(total: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> Floats:
    """min(exp(-n KL(min(S/n, alpha) || alpha)), e P(B <= ceil(S))) (Bates et al., 2021)."""
    mean = np.clip(np.divide(total, n), 0, alpha)
    divergence = rel_entr(mean, alpha) + rel_entr(1 - mean, np.subtract(1, alpha))
    bentkus = np.e * _cdf(_ceiling(total), n, alpha)
    return np.asarray(np.minimum(np.exp(-np.multiply(n, divergence)), bentkus))


def prw(total: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> Floats:
    """P(B <= k) alpha (n - k) / (n alpha - k), for k = ceil(S) < n alpha (Pelekis, Ramon, Wang)."""
    k = _ceiling(total)
    gap = np.multiply(n, alpha) - k
    bound = np.multiply(_cdf(k, n, alpha), alpha) * np.subtract(n, k) / np.maximum(gap, 1e-9)
    return np.where(gap > 1e-9, np.minimum(bound, 1), 1.0)


def hinge(total: ArrayLike, n: ArrayLike, alpha: ArrayLike) -> Floats:
    """The least E[(m - B)+] / (m - S) over integers m > S.

    It is Markov's inequality for a convex function, and the sum is below B in convex order.
    """
    # A sum that rounding left just under 0 would get the p-value 0.
    sums, n, alpha = np.broadcast_arrays(np.clip(np.asarray(total, float), 0, n), n, alpha)

    def mass_and_mean(m: Floats) -> tuple[Floats, Floats]:
        """P(B <= m) and E[B; B <= m]."""
        return _cdf(m, n, alpha), n * alpha * _cdf(m - 1, n - 1, alpha)

    # The ratio falls with m until E[B | B <= m] passes S, and then rises.
    low = np.floor(sums)
    high = np.maximum(n, low + 1)
    while np.any(high - low > 1):
        middle = np.ceil((low + high) / 2)
        mass, mean = mass_and_mean(middle)
        passed = mean >= sums * mass
        low, high = np.where(passed, low, middle), np.where(passed, middle, high)
        low = np.minimum(low, high - 1)
    mass, mean = mass_and_mean(high - 1)
    return np.asarray(np.clip((high * mass - mean) / (high - sums), 0, 1))


P_VALUES = {"hinge": hinge, "hoeffding_bentkus": hoeffding_bentkus, "prw": prw}


def within(p: Floats, budget: Floats) -> NDArray[np.bool_]:
    return (p <= budget * (1 + TIE)) & (budget > 0)


def holm(p: Floats, budget: Floats) -> NDArray[np.bool_]:
    """Weighted Holm: the budget of each rejected hypothesis passes to those that are left."""
    rejected = np.zeros(p.shape, bool)
    while (left := budget[~rejected].sum()) > 0:
        further = within(p, budget * (budget.sum() / left)) & ~rejected
        if not further.any():
            break
        rejected |= further
    return rejected
