"""Federations whose true risks are known: each site draws its patients from a finite pool.

This is the simulator's own arithmetic. It gives what the sites would send, without the messages.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.levels import Floats, Trajectory
from fedcrc.core.table import Split
from fedcrc.federation.rounding import rounded
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import Choice, Folds, Means, Summaries, first_level, local_bounds
from fedcrc.strategies.shrinkage import cross_validate


@dataclass(frozen=True, eq=False)
class Pool:
    """Each measure has shape (patients, trajectories, levels), and NaN where it is undefined."""

    measures: Mapping[str, Floats]  # "risk", "stretch" and "fpr" at least
    trajectories: tuple[Trajectory, ...] = (Trajectory(),)

    @cached_property
    def defined(self) -> dict[str, NDArray[np.bool_]]:
        found = {name: ~np.isnan(values[:, 0, 0]) for name, values in self.measures.items()}
        return found | {"square": found["risk"]}

    @cached_property
    def filled(self) -> dict[str, Floats]:
        """With zeros for NaN."""
        found = {name: np.nan_to_num(values) for name, values in self.measures.items()}
        return found | {"square": found["risk"] ** 2}

    @property
    def levels(self) -> int:
        return int(self.measures["risk"].shape[2])


def from_own_patients(
    owners: NDArray[np.int64], sites: int, split: Split
) -> tuple[Floats, NDArray[np.int64]]:
    """A `Draw`'s chances and picks, where each patient has one site. They may be picked twice."""
    members = owners == np.arange(sites)[:, None]
    counts = members.sum(axis=1)
    sizes = np.maximum((counts * split.share + 1e-9).astype(int), 3)
    chances, picks = members / np.maximum(counts, 1)[:, None], np.zeros(members.shape, np.int64)
    rng = np.random.default_rng([split.seed, 2])
    for k in np.flatnonzero(counts):
        picks[k, members[k]] = rng.multinomial(sizes[k], chances[k, members[k]])
    return chances, picks


@dataclass(frozen=True, eq=False)
class Draw:
    """One federation. Both arrays have shape (sites, patients)."""

    pool: Pool
    chances: Floats  # each site's population
    picks: NDArray[np.int64]  # how often it drew each patient

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.asarray(self.picks @ self.pool.defined["risk"])

    @cached_property
    def summaries(self) -> Summaries:
        """Of the sites that have patients, rounded as they would leave."""
        picks, count = self.picks[self.counts > 0], self.counts[self.counts > 0]
        means = {name: self._means(picks, name) for name in ("risk", "square", "stretch", "fpr")}
        names = tuple(f"{k:05}" for k in range(len(count)))
        arrays, pool = rounded(means, count[:, None, None]), self.pool
        return Summaries(names, count, pool.levels, arrays, pool.trajectories, self._folds, True)

    def choose(
        self,
        strategy: RiskStrategy,
        alpha: float,
        add_noise: Callable[[Summaries, int], Summaries] = lambda summaries, _: summaries,
    ) -> Choice:
        """A site without patients gets the level for a site without labels, or none.

        `add_noise` is given the summaries and the number of all sites.
        """
        sites, labelled = add_noise(self.summaries, len(self.counts)), self.counts > 0
        if "local_level" in strategy.needs:
            own = first_level(local_bounds(sites.count, sites.risk), alpha)[:, None].astype(float)
            sites = replace(sites, arrays={**sites.arrays, "local_level": own})
        choice = (
            strategy.choose(sites, alpha).checked(sites) if sites.names else Choice(sites.count)
        )
        if labelled.all():
            return choice
        lent = np.full(
            len(labelled), sites.levels - 1 if choice.new_site is None else choice.new_site
        )
        levels = np.where(self.may_borrow, lent, sites.levels - 1)
        along = np.zeros_like(levels)
        levels[labelled] = choice.levels
        along[labelled] = 0 if choice.trajectories is None else choice.trajectories
        return Choice(levels, trajectories=along)

    @property
    def may_borrow(self) -> NDArray[np.bool_]:
        """Not a site whose patients were mostly referred."""
        return np.asarray(
            2 * (self.picks @ self.pool.defined["fpr"]) >= np.maximum(self.picks.sum(axis=1), 1)
        )

    def oracle(self, alpha: float) -> Choice:
        """Each site's smallest set whose true risk is at most alpha."""
        return Choice(first_level(self._means(self.chances, "risk")[:, 0], alpha))

    def true(self, measure: str, choice: Choice) -> Floats:
        """Its mean over each site's population, at that site's set. 0 where it is undefined."""
        along = 0 if choice.trajectories is None else choice.trajectories
        values = self.pool.filled[measure][:, along, choice.levels]
        share = self.chances @ self.pool.defined[measure]
        return np.asarray(np.einsum("sc,cs->s", self.chances, values) / np.where(share, share, 1))

    def _means(self, weights: NDArray[np.int64] | Floats, measure: str) -> Floats:
        total = weights @ self.pool.defined[measure]
        shares = weights / np.where(total, total, 1)[:, None]
        return np.tensordot(shares, self.pool.filled[measure], 1)

    def _folds(self, asked: Mapping[str, Folds]) -> list[Means]:
        loss, stretch = (self.pool.filled[name][:, 0] for name in ("risk", "stretch"))
        counted = (self.picks * self.pool.defined["risk"])[self.counts > 0]
        drawn = (np.repeat(np.arange(len(picks)), picks) for picks in counted)
        return [
            rounded(cross_validate(folds, loss[rows], stretch[rows]), len(rows))
            for folds, rows in zip(asked.values(), drawn, strict=True)
        ]
