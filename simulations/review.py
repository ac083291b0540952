"""What review does, against referral at random; and whether a second model helps.

python -m simulations.review DATA_FOLDER
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcrc.core.levels import Scoring, Trajectory
from fedcrc.core.table import Split
from fedcrc.data.settings import Files
from fedcrc.data.synthetic import FETS_SIZES
from fedcrc.federation.draws import from_own_patients
from fedcrc.strategies.choice import TIE
from fedcrc.strategies.hierarchical import Hierarchical
from simulations.draws import Draw, Pool, judged, means, polyps, save
from simulations.real_cases import federations
from simulations.real_sites import REPEATS
from simulations.runs import given_paths

SHARES = (0, 0.05, 0.1, 0.2)


def reviews(draws: list[Draw]) -> Iterator[tuple[str, list[Draw]]]:
    rng, cases = np.random.default_rng(0), len(draws[0].pool.loss)
    yield from ((f"{share:g}", [draw.reviewed(share) for draw in draws]) for share in SHARES)
    yield "0.1, at random", [draw.reviewed(0.1, rng.random(cases)) for draw in draws]


def halves(pool: Pool) -> list[Draw]:
    """The draws of `partition=sites`. No command refers cases at random."""
    sites, splits = pool.origin.max() + 1, (Split(seed, 0.5) for seed in range(REPEATS))
    return [Draw(pool, *from_own_patients(pool.origin, sites, split)) for split in splits]


def outcome(draw: Draw, alpha: float) -> dict[str, float]:
    choice = draw.choose(Hierarchical(), alpha)
    sizes = draw.true("stretch", choice)
    return {
        "over": np.mean(draw.true("risk", choice) > alpha + TIE),
        "uncertified": np.mean(choice.levels == draw.pool.levels - 1),
        "stretch": sizes[sizes > 0].mean(),
        "referred": np.mean(draw.referred),
    }


def models(data: Path) -> dict[str, Pool]:
    """With two models, only the frames that both cover are used."""

    def of_both(*weights: float) -> Pool:
        scoring = Scoring(trajectories=(Trajectory((weights,)),))
        return replace(polyps(data, ("pranet", "su"), scoring), trajectories=(Trajectory(),))

    return {
        **{model: polyps(data, (model,), Scoring()) for model in ("su", "pranet")},
        "su, with the doubt of both": of_both(0, 1),
        "an even blend of both": of_both(0.5, 0.5),
    }


def main(data: Path) -> None:
    rule = Hierarchical()
    federation = {
        name: {
            label: judged(draws, {"": rule}, FETS_SIZES)[""]
            for label, draws in reviews(list(federations(pool)))
        }
        for name, pool in models(data).items()
    }
    real = {
        "polyps": (polyps(data, ("su",), Scoring()), 0.1),
        **{name: (Pool.of(Files(data / name), Scoring()), 0.1) for name in ("lgg", "retina")},
        "prostate": (Pool.of(Files(data / "picai", values="labels", labels="all"), Scoring()), 0.2),
    }
    sites = {
        name: {
            label: means([outcome(d, alpha) for d in draws])
            for label, draws in reviews(halves(pool))
        }
        for name, (pool, alpha) in real.items()
    }
    save("review", {"federation": federation, "sites": sites})


if __name__ == "__main__":
    main(*given_paths(1, __doc__))
