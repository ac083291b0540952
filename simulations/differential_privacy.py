"""Set size against epsilon and the number of patients, on the real-case federation.

Run as `python -m simulations.differential_privacy DATA_FOLDER`.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedcrc import Mixture, Pooled, Privacy, RiskStrategy, Shrinkage
from fedcrc.core.levels import Scoring
from fedcrc.federation.deciding import Question
from simulations.draws import ALPHA, CALIBRATION_SIZES, Draw, Pool, means, polyps, save
from simulations.real_cases import DRAWS, federations
from simulations.runs import given_paths

EPSILONS = (None, 8, 3, 1)
SIZE_FACTORS = (0.5, 1, 2, 4, 8)  # of each site's calibration patients
STRATEGIES = (Mixture(), Pooled(), Shrinkage())


def measure_draw(draw: Draw, strategy: RiskStrategy, question: Question) -> dict[str, float]:
    """Return the true figures of one calibration."""
    choice = draw.choose(strategy, ALPHA, question.simulate_noise)
    return {
        "stretch": draw.true("stretch", choice).mean(),
        "risk": np.average(draw.true("risk", choice), weights=draw.counts + 1),
        "violations": draw.over(choice).mean(),
        "uncertified": np.mean(choice.levels == draw.pool.levels - 1),
    }


def measure_costs(
    pool: Pool, sizes: np.ndarray, strategies: Sequence[RiskStrategy], draw_count: int = DRAWS
) -> list[dict[str, object]]:
    """Return a row for each strategy and epsilon. All rows share their draws and noise seeds."""
    figures = defaultdict(list)
    for seed, draw in enumerate(federations(pool, draw_count, sizes=sizes)):
        for strategy in strategies:
            for epsilon in EPSILONS:
                question = Question(privacy=Privacy(epsilon), noise_seed=seed)
                figures[strategy.name, epsilon].append(measure_draw(draw, strategy, question))
    rows = []
    for (name, epsilon), draws in figures.items():
        private, exact = (
            np.array([d["stretch"] for d in ds]) for ds in (draws, figures[name, None])
        )
        ratio = private.mean() / exact.mean()
        ratio_error = np.std(private - ratio * exact) / exact.mean() / np.sqrt(draw_count)
        labels = {"strategy": name, "epsilon": epsilon, "patients": int(sizes.sum())}
        rows.append(labels | means(draws) | {"ratio": ratio, "ratio_error": ratio_error})
    return rows


def main(data_directory: Path) -> None:
    pool, rows = polyps(data_directory, ("su",), Scoring()), []
    for factor in SIZE_FACTORS:
        rows += measure_costs(pool, np.ceil(factor * CALIBRATION_SIZES).astype(int), STRATEGIES)
    save("differential_privacy", rows)


if __name__ == "__main__":
    main(*given_paths(1, __doc__))
