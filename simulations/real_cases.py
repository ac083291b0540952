"""The real-case federation: 20 sites that each draw real polyp frames from their own mix.

Run as `python -m simulations.real_cases DATA_FOLDER`.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcrc.core.levels import Grid, Scoring, Sets
from fedcrc.data.synthetic import FETS_SIZES
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.registry import NAMES, build_strategy
from simulations.draws import CALIBRATION_SIZES, Draw, Pool, judged, polyps, save

DRAWS = 600
MODELS = ("pranet", "su")
SCORINGS = {"threshold": Scoring(Sets("threshold"), Grid("uniform")), "margin": Scoring()}
_VARIANTS: dict[str, list[dict[str, object]]] = {
    "shrinkage": [{"n0": "loso"}, {"correction": False}],
    "lagrangian": [{"cap": 0.03}],
    "hierarchical": [{"confidence": 0.8}, {"confidence": 0.99}, {"strict": True}],
    "ltt_ensemble": [{"per_site": True}],
}


def federations(
    pool: Pool, count: int = DRAWS, seed: int = 0, sizes: np.ndarray = CALIBRATION_SIZES
) -> Iterator[Draw]:
    """Every site has its own Dirichlet(1, 1, 1) mix of the centres, new in each draw."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shares = rng.dirichlet(np.ones(pool.origin.max() + 1), len(FETS_SIZES))
        yield Draw.of(pool, pool.mixed(shares), sizes, rng)


def _strategies(ensemble: bool) -> dict[str, RiskStrategy]:
    every = {
        " ".join([name, *(f"{key}={value}".lower() for key, value in options.items())]): (
            build_strategy(name, options)
        )
        for name in NAMES
        for options in [{}, *_VARIANTS.get(name, [])]
    }
    return {label: one for label, one in every.items() if one.ensemble == ensemble}


def main(data: Path) -> None:
    results: dict[str, dict[str, object]] = {}
    singles, ensembles = {**_strategies(False), "oracle": None}, _strategies(True)
    for sets, scoring in SCORINGS.items():
        blends = replace(scoring, trajectories=ensembles["ltt_ensemble"].trajectories(len(MODELS)))
        runs = [((model,), scoring, singles) for model in MODELS] + [(MODELS, blends, ensembles)]
        for models, own_scoring, strategies in runs:
            draws = federations(polyps(data, models, own_scoring))
            results.setdefault("+".join(models), {})[sets] = judged(draws, strategies, FETS_SIZES)
    save("real_cases", results)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
