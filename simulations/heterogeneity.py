"""The strategies on the synthetic population, as sites differ more and as there are fewer.

Run as `python -m simulations.heterogeneity`.
"""

from functools import cache

import numpy as np

from fedcrc.core.levels import Scoring
from fedcrc.data.synthetic import FETS_SIZES, Synthetic
from fedcrc.strategies.registry import build_strategy
from simulations.draws import CALIBRATION_SIZES, Draw, Pool, judged, save

DRAWS = 400
KINDS, CASES = 20, 400  # a drawn site is one of these kinds, and its population that kind's cases
STRATEGIES = ("pooled", "local", "new_site", "shrinkage", "hierarchical")


@cache
def _pool(shift: float) -> Pool:
    data = Synthetic(sites=KINDS, sizes=(CASES,), shift=shift)
    return Pool.of(data, Scoring())


def fares(shift: float, sites: int) -> dict[str, dict[str, float]]:
    """The first `sites` of FeTS-2022's sizes, each of a kind that is drawn anew every time."""
    pool, rng, sizes = _pool(shift), np.random.default_rng(0), CALIBRATION_SIZES[:sites]
    kinds = pool.mixed(np.eye(KINDS))
    draws = (Draw.of(pool, rng.choice(kinds, sites), sizes, rng) for _ in range(DRAWS))
    strategies = {name: build_strategy(name, {}) for name in STRATEGIES}
    return judged(draws, {**strategies, "oracle": None}, FETS_SIZES[:sites])


def main() -> None:
    settings = [(shift, 20) for shift in (0, 1, 2, 4)] + [(1, sites) for sites in (2, 3, 5, 10)]
    rows = [{"shift": s, "sites": k, "strategies": fares(s, k)} for s, k in settings]
    save("heterogeneity", rows)


if __name__ == "__main__":
    main()
