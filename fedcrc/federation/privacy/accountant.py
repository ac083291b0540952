"""Converts between (ε, δ) and ρ of zero-concentrated differential privacy, with OpenDP.

The ρ of several runs or structures add up, even if each run is chosen after seeing the last.
"""

import math
from functools import cache
from typing import TYPE_CHECKING

from fedcrc.federation.privacy.parameters import Privacy

if TYPE_CHECKING:
    from opendp.mod import Measurement

_RHO_BOUNDS = (1e-8, 100.0)  # they cover every valid `Privacy`
_MAX_RHO = 10_000  # OpenDP's conversion overflows further up


def build_discrete_gaussian(scale: float) -> Measurement:
    """Return OpenDP's exact, cryptographically seeded discrete Gaussian on integer vectors."""
    from opendp import domains, measurements, metrics, mod  # slow to import

    mod.enable_features("contrib")
    integer_vectors = domains.vector_domain(domains.atom_domain(T="i64"))
    return measurements.make_gaussian(integer_vectors, metrics.l2_distance(T="f64"), scale)


@cache
def _build_unit_measurement() -> Measurement:
    from opendp.combinators import make_zCDP_to_approxDP

    return make_zCDP_to_approxDP(build_discrete_gaussian(1.0))


def compute_epsilon(rho: float, delta: float) -> float:
    """Return the epsilon at `delta` that `rho` implies."""
    if not 0 < rho <= _MAX_RHO:
        return math.inf if rho else 0.0
    return float(_build_unit_measurement().map(math.sqrt(2 * rho)).epsilon(delta))


@cache
def compute_rho(privacy: Privacy) -> float:
    """Return the largest rho that satisfies `privacy`, to a relative error of 1e-6."""
    assert privacy.epsilon is not None
    low, high = _RHO_BOUNDS
    while high > low * (1 + 1e-6):
        middle = math.sqrt(low * high)
        is_satisfied = compute_epsilon(middle, privacy.delta) <= privacy.epsilon
        low, high = (middle, high) if is_satisfied else (low, middle)
    return low
