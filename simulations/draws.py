"""Pools and draws for the studies and the tests of guarantees, on `partition`'s own arithmetic.

A partition deals each patient to one site. These sites may also weigh the pool's cases.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analysis.tables import STUDIES
from fedcrc.core.doubt import Review, doubt_counts
from fedcrc.core.levels import Floats, Grid, Scoring
from fedcrc.core.loss import LOSSES, Loss
from fedcrc.data.building import score_sites
from fedcrc.data.settings import Files
from fedcrc.data.site import Site
from fedcrc.data.synthetic import FETS_SIZES, Synthetic
from fedcrc.federation import draws
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import TIE, Choice, first_level
from fedcrc.workflows.settings import sites_in

ALPHA = 0.1
CALIBRATION_SIZES = np.maximum(np.array(FETS_SIZES) // 2, 3)
SHAPES = ("smooth", "binary", "heavy")
_CURVES = ("loss", "stretch", "fpr")
POOLS = (*SHAPES, *LOSSES)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(draws.Pool):
    """With one case for each patient."""

    origin: NDArray[np.int64]  # each case's centre
    doubt: Floats | None = None

    @classmethod
    def with_curves(cls, loss: Floats, stretch: Floats, fpr: Floats, **more: object) -> Pool:
        return cls({"risk": loss, "stretch": stretch, "fpr": fpr}, **more)

    @classmethod
    def of(cls, data: Files | Synthetic, scoring: Scoring) -> Pool:
        """The cases of every site of a population, which must all have a tumour."""
        sites = sites_in(data, scoring.trajectories[0].models > 1)
        tables = [own[scoring] for own in score_sites(sites, [scoring]).values()]
        curves = (np.concatenate([t.measure(name) for t in tables]) for name in _CURVES)
        origin = np.repeat(range(len(tables)), [len(table.patients) for table in tables])
        doubt = np.concatenate([t.doubts[np.argsort(t.patients)] for t in tables])
        return cls.with_curves(
            *curves, trajectories=scoring.trajectories, origin=origin, doubt=doubt
        )

    @property
    def loss(self) -> Floats:
        return self.measures["risk"]

    def mixed(self, shares: Floats) -> Floats:
        """Each site's chance of each case, from its share of each centre."""
        return (shares / np.bincount(self.origin))[:, self.origin]

    def tilted(self, risks: ArrayLike) -> Floats:
        """Chances that favour hard or easy cases, for these risks where the pool's is ALPHA."""
        hardness, shifts, reached = self._tilts
        return _softmax(np.interp(np.asarray(risks, float), reached, shifts)[:, None] * hardness)

    @cached_property
    def _tilts(self) -> tuple[Floats, Floats, Floats]:
        loss = self.loss[:, 0]
        reference = loss[:, first_level(loss.mean(axis=0), ALPHA)]
        hardness = _normal_scores(len(loss))[np.lexsort([loss.sum(axis=1), reference]).argsort()]
        shifts = np.linspace(-6, 6, 241)
        return hardness, shifts, _softmax(shifts[:, None] * hardness) @ reference


def polyps(data: Path, models: tuple[str, ...], scoring: Scoring) -> Pool:
    """The frames of the three polyp centres that all these models have a map for."""
    files = Files(root=data / "polyps", models=models, skip_unpaired=True)
    return Pool.of(files, scoring)


def synthetic_losses(shape: str, cases: int = 300, levels: int = 120) -> Pool:
    """Smooth losses of little spread, 0/1 losses, or small ones with a few that stay near 1.

    A loss's name gives that loss, as fedcrc measures it on synthetic cases with several lesions.
    """
    if shape in LOSSES:
        return _scored_losses(Loss(shape), cases, levels)
    hardness = _normal_scores(cases)[:, None]
    reach = np.linspace(-1, 6, levels)
    loss = {
        "smooth": 1 / (1 + np.exp(reach - 0.5 * hardness)),
        "binary": (hardness > reach - 1).astype(float),
        "heavy": 1 / (1 + np.exp(2 * reach - np.exp(hardness))),
    }[shape]
    loss[:, -1] = 0
    size = np.broadcast_to(np.exp(0.4 * reach), loss.shape)[:, None]
    noise = np.random.default_rng(0).normal(size=cases)
    doubt = 1 / (1 + np.exp(2 - 0.5 * (hardness[:, 0] + noise)))  # it tells something, and not all
    return Pool.with_curves(
        loss[:, None], size, size / size.max(), origin=np.zeros(cases, int), doubt=doubt
    )


def _scored_losses(loss: Loss, cases: int, levels: int) -> Pool:
    rng, site = (
        np.random.default_rng(0),
        Site("synthetic", sets="threshold", grid=Grid(size=levels)),
    )
    for hardness in _normal_scores(cases):
        log_odds, mask = rng.normal(-6, 2, (12, 40)), np.zeros((12, 40), bool)
        for lesion in range(rng.integers(1, 5)):
            side = rng.integers(3, 9)
            box = np.s_[2 : 2 + side, 10 * lesion : 10 * lesion + side]
            mask[box], log_odds[box] = (
                True,
                rng.normal(rng.normal(-1.5 * hardness), 1.5, (side, side)),
            )
        site.add(1 / (1 + np.exp(-log_odds)), mask)
    table = site.part().table(site.scoring)
    measures = (table.measure(name, loss=loss) for name in _CURVES)
    return Pool.with_curves(
        *measures, origin=np.zeros(cases, int), doubt=table.doubts[np.argsort(table.patients)]
    )


@dataclass(frozen=True, eq=False)
class Draw(draws.Draw):
    referred: Floats | float = 0  # the share of each population that is no longer in it

    @classmethod
    def of(cls, pool: Pool, chances: Floats, sizes: ArrayLike, rng: np.random.Generator) -> Draw:
        return cls(pool, chances, rng.multinomial(np.asarray(sizes), chances))

    def reviewed(self, share: float, doubt: Floats | None = None) -> Draw:
        """Populations and picks without the cases that are referred."""
        if not share:
            return self
        doubt = self.pool.doubt if doubt is None else doubt
        drawn = np.repeat(doubt, self.picks.sum(axis=0))
        review = Review.of(share, doubt_counts(drawn, np.zeros(len(drawn), bool)))
        chances = self.chances * (kept := ~review.refers(doubt))
        left = chances.sum(axis=1, keepdims=True)
        return Draw(self.pool, chances / np.where(left, left, 1), self.picks * kept, 1 - left[:, 0])

    def over(self, choice: Choice) -> NDArray[np.bool_]:
        return self.true("risk", choice) > ALPHA + TIE


def judged(
    every: Iterable[Draw], strategies: Mapping[str, RiskStrategy | None], patients: Sequence[int]
) -> dict[str, dict[str, float]]:
    """Per strategy, the means over draws and their standard errors. None is the oracle."""
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in strategies}
    for draw in every:
        for name, strategy in strategies.items():
            choice = draw.choose(strategy, ALPHA) if strategy else draw.oracle(ALPHA)
            over = draw.over(choice)
            rows[name].append(
                {
                    "sites_over": over.sum(),
                    "patients_over": np.average(over, weights=patients),
                    "worst_fnr": draw.true("risk", choice).max(),
                    "stretch": draw.true("stretch", choice).mean(),
                    "uncertified": np.sum(choice.levels == draw.summaries.levels - 1),
                }
            )
    return {name: means(own) for name, own in rows.items()}


def save(study: str, results: object) -> None:
    STUDIES.mkdir(parents=True, exist_ok=True)
    path = STUDIES / f"{study}.json"
    path.write_text(json.dumps(results, indent=1), "utf-8")
    print(f"Wrote {path}")


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    columns = {key: np.array([row[key] for row in rows], float) for key in rows[0]}
    return {key: float(values.mean()) for key, values in columns.items()} | {
        f"{key}_error": float(values.std() / len(rows) ** 0.5) for key, values in columns.items()
    }


def _normal_scores(count: int) -> Floats:
    return np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])


def _softmax(scores: Floats) -> Floats:
    weights = np.exp(scores)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))
