"""Shrinkage that learns how much sites differ, and pays for each site's own uncertainty."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from statistics import NormalDist
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.levels import Floats
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import (
    PATIENTS,
    TIE,
    Choice,
    Summaries,
    Term,
    at_levels,
    first_level,
    local_bounds,
)

_RHO = np.linspace(0.01, 3, 300) ** 2  # between-site over within-site variance; flat in its root
# Not the confidence's own z, or asking for more confidence would let more sites borrow.
_UNLIKE = NormalDist().inv_cdf(0.95)
_SECOND_LOOK = 1.5  # times the mean risk: at that smaller outline, hard cases show sooner
_HALF_SAY = 10  # the cases at which a site has half a say in the common mean, and in its variance

Counts = NDArray[np.int64]


def _say(sites: Summaries) -> Floats:
    return sites.count / (sites.count + _HALF_SAY)


def _common(sites: Summaries, alpha: float) -> tuple[Floats, int]:
    """The mean over sites at each level, and the level at which sites are compared."""
    mean = sites.summed(_SAID_RISK) / sites.summed(_SAY)
    return mean, min(int(first_level(mean + 1 / (sites.total + 1), alpha)), len(mean) - 2)


def _spread(sites: Summaries, alpha: float) -> Floats:
    mean, at = _common(sites, alpha)
    return np.asarray(_say(sites) * (sites.risk[:, at] - mean[at]) ** 2)


_SAY = Term("says", (), 10**12, lambda sites, _: _say(sites))
_SAY_SQUARED = Term("squared_says", (), 10**12, lambda sites, _: _say(sites) ** 2)
_SAID_RISK = Term("weighted_risks", ("risk",), 10**4, lambda s, _: _say(s)[:, None] * s.risk)
_SCATTER = Term(
    "scatter", ("risk", "square"), 1000, lambda s, _: _scatter(s.count, s.risk, s.square)
)
# At one level, in a round of its own: at every level, it would give two sites' curves away.
_SPREAD = Term("spread", ("risk",), 10**6, _spread)


def _scatter(count: Counts, risk: Floats, square: Floats) -> Floats:
    return np.asarray(count[:, None] * np.maximum(square - risk**2, 0))


@dataclass(frozen=True, eq=False)
class Model:
    """A normal model of the sites' true risks. With it, a site needs only its own cases."""

    patients: float
    mean: Floats  # over sites, per level
    within: Floats  # the variance within a site, per level
    references: list[int]  # the levels at which a site is held against the rest
    n0: float  # the variance within sites over that between them
    mean_variance: float  # that of `mean`, over `within`
    spread_is_known: bool  # whether the data, and not the prior alone, limit how much sites differ

    @classmethod
    def fit(cls, sites: Summaries, alpha: float) -> Model:
        k, patients, (mean, at) = sites.site_count, sites.total, _common(sites, alpha)
        u, uu = float(sites.summed(_SAY)), float(sites.summed(_SAY_SQUARED))
        # The sums of u / n and of u² / n, which follow from u = n / (n + _HALF_SAY).
        u_n, uu_n = (k - u) / _HALF_SAY, (u - uu) / _HALF_SAY
        # One total miss is added: without it, a few lucky cases would certify.
        within = (sites.summed(_SCATTER) + 1) / (patients - k + 1)

        likelihood = np.ones(len(_RHO))
        if k > 1:
            between = sites.summed(_SPREAD, alpha) / within[at]
            expected = _RHO * (u - uu / u) + u_n - uu_n / u
            logs = -0.5 * (k - 1) * (np.log(expected) + between / expected)
            likelihood = np.exp(logs - logs.max())
        rho = float(np.average(_RHO, weights=likelihood))
        mean_variance = (rho * uu + uu_n) / u**2
        references = [at, int(first_level(mean[: at + 1], _SECOND_LOOK * mean[at]))]
        known = bool(likelihood[-1] < 1)
        return cls(patients, mean, within, references, 1 / rho, mean_variance, known)

    def weights(self, count: Counts) -> Floats:
        return count / (count + self.n0)

    def unlike(self, count: Counts, risk: Floats) -> NDArray[np.bool_]:
        """Whether a site is worse than the rest by more than chance and half a patient."""
        n, at = count[:, None], self.references
        excess = n * (risk[:, at] - self.mean[at]) - 0.5
        return np.asarray(np.any(excess > _UNLIKE * np.sqrt(n * self.within[at]), axis=1))

    def bounds(self, count: Counts, risk: Floats, square: Floats, z: float) -> Floats:
        """A row for each of these sites. One without cases has curves of zeros."""
        n, weight, scatter = (
            count[:, None],
            self.weights(count)[:, None],
            _scatter(count, risk, square),
        )
        own = np.maximum(self.within, (scatter + _HALF_SAY * self.within) / (n + _HALF_SAY))
        variance = own / (n + self.n0) + (1 - weight) ** 2 * self.within * self.mean_variance
        bounds = weight * risk + (1 - weight) * self.mean + 1 / (self.patients + 1)
        bounds = np.maximum(bounds + z * np.sqrt(variance), risk)
        alone = local_bounds(count, risk) + z * np.sqrt(scatter) / np.maximum(n, 1)
        return np.asarray(np.maximum(bounds, alone * self.unlike(count, risk)[:, None]))


@dataclass(frozen=True)
class Hierarchical(RiskStrategy):
    """w_k R_k + (1 - w_k) mu + z sqrt(V_k) + 1 / (N + 1) <= alpha, and never below R_k.

    A normal model of the sites' true risks around a common mean mu gives the weights w_k and the
    posterior variances V_k. A site that is plainly worse than the rest may not borrow from them.
    With `strict`, every site's own cases must support its level.

    Attributes:
        confidence: The share of sites that should end at or under alpha, from 0.5 up to 1.
        strict: Whether each site's own cases must support its level.

    Raises:
        FedcrcError: If an option is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.Hierarchical(strict=True), alpha=0.1)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'uncertified']
    """

    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95
    strict: bool = False

    needs = ("risk", "square")

    def promise(self) -> Guarantee:
        sure = f"about {100 * self.confidence:.4g}%"
        missed = "{controlled}, on average over the site's patients."
        if self.strict:
            return Guarantee(
                f"At each site, with probability {sure}, {missed} That probability is a normal "
                "approximation, and no theorem.",
                "A site's patients are independent, and its new ones are like its calibration "
                "ones.",
                per_site=True,
                proven=False,
                confidence=self.confidence,
            )
        return Guarantee(
            f"At {sure} of sites, {missed} This rests on a model, and is no theorem.",
            "Sites resemble each other: their risks scatter around a common mean. A site that is "
            "far worse than all others may be over, if its cases are too few to show that.",
            per_site=True,
            proven=False,
            confidence=self.confidence,
        )

    def sums(self) -> Rounds | None:
        return (PATIENTS, _SAY, _SAY_SQUARED, _SAID_RISK, _SCATTER), (_SPREAD,)

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        own, z = (sites.count, sites.risk, sites.square), self._z
        model = self.fit(sites, alpha)
        bounds, alone = model.bounds(*own, z), falling(self.own_bounds(*own))
        levels = first_level(falling(np.maximum(bounds, alone) if self.strict else bounds), alpha)
        nothing = np.zeros((1, sites.levels))
        newcomer = first_level(falling(model.bounds(np.zeros(1, int), nothing, nothing, z)), alpha)
        new_site = int(newcomer[0]) if model.spread_is_known else sites.levels - 1
        return Choice(
            levels,
            own_cases=at_levels(alone, levels) <= alpha + TIE,
            weights=model.weights(sites.count),
            new_site=None if self.strict else new_site,
            learned={"n0": model.n0},
            unlike=model.unlike(sites.count, sites.risk),
        )

    def fit(self, sites: Summaries, alpha: float) -> Model:
        return Model.fit(sites, alpha)

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        if sites.site_count == 1 and count:
            reason = too_few(count, self._fewest_unaided(alpha), "cases at a lone site", alpha)
            return reason and f"{reason}; strategy=local needs {math.ceil(1 / alpha - 1 - TIE)}"
        return too_few(count, self.fewest_alone(alpha), "cases", alpha) if self.strict else None

    def _fewest_unaided(self, alpha: float) -> int:
        """The flawless cases that it takes where there is no other site."""

        def enough(n: int) -> bool:
            flawless = dict.fromkeys(self.needs, np.zeros((1, 1, 2)))
            return not self.choose(Summaries(("",), np.array([n]), 2, flawless), alpha).levels[0]

        return 1 + bisect_left(range(1, math.ceil(20 / max(alpha, TIE))), True, key=enough)

    def fewest_alone(self, alpha: float) -> int:
        """The flawless cases that it takes for a site's own cases to support a level."""

        def enough(n: int) -> bool:
            flawless = np.zeros((1, 1))
            return bool(self.own_bounds(np.array([n]), flawless, flawless).item() <= alpha + TIE)

        most = math.ceil((1 + self._z) / max(alpha, TIE))
        return bisect_left(range(most), True, key=enough)

    def own_bounds(self, count: NDArray[np.int64], risk: Floats, square: Floats) -> Floats:
        """m + z sqrt((q - m²) / (n + 2)), from the moments of a site's cases and one total miss.

        Other sites' spread has no part in it: it says nothing of a failure that only this one has.
        """
        m, q = local_bounds(count, risk), local_bounds(count, square)
        return np.asarray(m + self._z * np.sqrt(np.maximum(q - m**2, 0) / (count[:, None] + 2)))

    @property
    def _z(self) -> float:
        return NormalDist().inv_cdf(self.confidence)


def falling(bounds: Floats) -> Floats:
    """A level passes only if every larger set does."""
    return np.maximum.accumulate(bounds[:, ::-1], axis=1)[:, ::-1]
