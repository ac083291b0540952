"""`hierarchical` where its assumption is wrong.

Run as `python -m simulations.misfit [DATA_FOLDER]`. With the folder, real polyp frames are drawn
too, beside the three kinds of synthetic loss, and variants of the rule are set against it.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedcrc.core.levels import Scoring
from fedcrc.data.settings import Files
from fedcrc.strategies.choice import TIE, Summaries
from fedcrc.strategies.hierarchical import Hierarchical, Model
from fedcrc.strategies.shrinkage import Shrinkage
from simulations.draws import ALPHA, SHAPES, Draw, Pool, judged, polyps, save, synthetic_losses

DRAWS = 2000
_DEFAULT = Hierarchical()


@dataclass(frozen=True)
class Scenario:
    """The first `watched` sites are those that the assumption is likeliest to fail."""

    sizes: tuple[int, ...]
    risks: tuple[float, ...]  # each site's median true risk at one common level
    watched: int
    spread: float = 0.15  # of the logarithm of those risks
    unseen: float = 0.0  # the watched sites' share of tumours that only the whole image holds

    def draws(self, pool: Pool, count: int, seed: int) -> Iterator[Draw]:
        rng = np.random.default_rng(seed)
        unseen = self.unseen * (np.arange(len(self.sizes)) < self.watched)[:, None]
        extended = _with_unseen_case(pool)
        for _ in range(count):
            chances = pool.tilted(self.risks * rng.lognormal(0, self.spread, len(self.sizes)))
            yield Draw.of(extended, np.hstack([chances * (1 - unseen), unseen]), self.sizes, rng)


_SIZES = (5, 10, 20, 40, 100) * 4
_ALIKE = (0.1,) * len(_SIZES)
SCENARIOS = {
    "20 alike sites": Scenario(_SIZES, _ALIKE, 20, spread=0.3),
    **{
        f"one far worse, {n} cases": Scenario((n, *_SIZES), (0.28, *_ALIKE), 1)
        for n in (5, 20, 200)
    },
    **{
        f"one with unseen tumours, {n} cases": Scenario(
            (n, *_SIZES), (0.1, *_ALIKE), 1, unseen=0.11
        )
        for n in (5, 20, 40, 200)
    },
    "two clusters, 10 and 10": Scenario(_SIZES, (0.2,) * 10 + (0.05,) * 10, 10),
    "two clusters, 5 and 15": Scenario(_SIZES, (0.2,) * 5 + (0.05,) * 15, 5),
    "small sites worse": Scenario((5,) * 15 + (150,) * 5, (0.2,) * 15 + (0.08,) * 5, 15),
    **{
        f"{k} site{'s' * (k > 1)}": Scenario((30, 100, 5, 10, 60)[:k], (0.1,) * k, k, spread=0.6)
        for k in (1, 2, 3, 4, 5)
    },
    "2 sites, the small one far worse": Scenario((5, 200), (0.28, 0.1), 1),
}


def rates(scenario: Scenario, pool: Pool, count: int = DRAWS, seed: int = 0) -> dict[str, float]:
    """Shares of draws. "Over" is a true risk above ALPHA, which an uncertified site never has."""
    rows = []
    for draw in scenario.draws(pool, count, seed):
        choice, strict = draw.choose(_DEFAULT, ALPHA), draw.choose(Hierarchical(strict=True), ALPHA)
        last = draw.summaries.levels - 1
        rows.append(
            (
                draw.true("risk", choice),
                np.asarray(choice.own_cases) & (choice.levels < last),
                draw.over(strict),
                strict.levels == last,
                draw.over(draw.choose(Shrinkage(), ALPHA)),
            )
        )
    risk, marked, strict_over, uncertified, shrinkage_over = map(np.array, zip(*rows, strict=True))
    over, watched = risk > ALPHA + TIE, np.s_[:, : scenario.watched]
    return {
        "over": over.mean(),
        "watched_over": over[watched].mean(),
        "watched_risk": risk[watched].mean(),
        "watched_over_shrinkage": shrinkage_over[watched].mean(),
        "marked": marked.mean(),
        "marked_and_over": (marked & over).mean(axis=0).max(),  # at the worst site
        "marks": float(marked.sum()),
        "marks_over": float((marked & over).sum()),
        "watched_marks": float(marked[watched].sum()),
        "watched_marks_over": float((marked & over)[watched].sum()),
        "strict_over": strict_over.mean(axis=0).max(),  # at the worst site
        "strict_uncertified": uncertified.mean(),
    }


def unlabelled(
    sites: int, cases: int, pool: Pool, count: int = DRAWS, strategy: Hierarchical = _DEFAULT
) -> dict[str, float]:
    """How a further site fares, drawn like those with labels, at the level that it is given."""
    scenario = Scenario((1, *(cases,) * sites), (0.1,) * (sites + 1), 0, spread=0.6)
    served = over = 0
    for draw in scenario.draws(pool, count, 0):
        others = replace(draw, chances=draw.chances[1:], picks=draw.picks[1:])
        level = others.choose(strategy, ALPHA).new_site
        assert level is not None
        served += level < others.summaries.levels - 1
        over += draw.chances[0] @ draw.pool.loss[:, 0, level] > ALPHA + TIE
    return {"served": served / count, "over": over / count}


@dataclass(frozen=True)
class Looks(Hierarchical):
    """`hierarchical`, looking for unlike sites at fewer levels."""

    looks: int = 1

    def fit(self, sites: Summaries, alpha: float) -> Model:
        model = super().fit(sites, alpha)
        return replace(model, references=model.references[: self.looks])


VARIANTS = {
    "the default": _DEFAULT,
    "one look": Looks(),
    "one look, confidence=0.96": Looks(0.96),
    "no look": Looks(looks=0),
    "no look, confidence=0.98": Looks(0.98, looks=0),
}


def variants(pool: Pool) -> dict[str, dict[str, float]]:
    """Each among alike sites, and how often it fails one site that is far worse."""
    alike = SCENARIOS["20 alike sites"]
    results = judged(alike.draws(pool, DRAWS // 2, 2), VARIANTS, alike.sizes)
    draws = SCENARIOS["one far worse, 20 cases"].draws(pool, DRAWS, 2)
    over = [
        [draw.over(draw.choose(rule, ALPHA))[0] for rule in VARIANTS.values()] for draw in draws
    ]
    for own, share in zip(results.values(), np.mean(over, axis=0), strict=True):
        own["far_worse"] = share
    return results


def _with_unseen_case(pool: Pool) -> Pool:
    loss = np.ones_like(pool.loss[:1])
    loss[..., -1] = 0
    stretch, fpr = (
        np.vstack([v, v[:1] * (1 - loss)]) for v in map(pool.measures.get, ("stretch", "fpr"))
    )
    doubt = np.append(pool.doubt, np.median(pool.doubt))  # the model is as sure of it as of any
    return Pool.with_curves(
        np.vstack([pool.loss, loss]), stretch, fpr, origin=np.append(pool.origin, 0), doubt=doubt
    )


def main(data: Path | None) -> None:
    pools = {shape: synthetic_losses(shape) for shape in SHAPES}
    if data:
        pools["polyps"] = polyps(data, ("su",), Scoring())
    results = {
        name: {
            "scenarios": {label: rates(scenario, pool) for label, scenario in SCENARIOS.items()},
            "unlabelled": {
                sites: {cases: unlabelled(sites, cases, pool) for cases in (40, 400)}
                for sites in (1, 2, 3, 5, 10, 20)
            },
        }
        for name, pool in pools.items()
    }
    if data:
        others = {
            "`su`": pools["polyps"],
            **{f"synthetic, {shape}": pools[shape] for shape in SHAPES},
        }
        others |= {name: Pool.of(Files(data / name), Scoring()) for name in ("retina", "lgg")}
        results["polyps"]["variants"] = {name: variants(pool) for name, pool in others.items()}
    save("misfit", results)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
