"""Learn-then-test over blends and votes of several models (Alvarez et al.)."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedcrc.core.levels import Floats, Trajectory, Weights, usual_trajectories
from fedcrc.errors import FedcrcError
from fedcrc.strategies.base import Guarantee, RiskStrategy, Rounds, too_few
from fedcrc.strategies.choice import LOSSES, PATIENTS, Choice, Indices, Summaries, Term, Tested

_FALSE_POSITIVES = Term("fprs", ("fpr",), 10**5, lambda sites, _: sites.times_count("fpr"))


@dataclass(frozen=True)
class LttEnsemble(RiskStrategy):
    """Test "risk > alpha" along each trajectory; of all that pass, take the least FPR.

    A trajectory is a blend of the models' maps, or a vote among such blends (Alvarez et al.).

    Attributes:
        delta: The chance that the promise fails, between 0 and 1.
        family: "blends", "votes" or "both".
        blends: Weights of shape (blends, models). None is a grid in quarters.
        vote_weights: One per blend. None is equal.
        quorums: In a vote, a voxel needs more than this share.
        shares: Of delta, one per trajectory, adding up to delta. None is equal.
        p_value: "hinge", "hoeffding_bentkus" or "prw".
        testing: "fixed_sequence", "bonferroni" or "holm".
        per_site: Whether each site tests and chooses alone.

    Raises:
        FedcrcError: If an option is not valid.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[80, 60, 5], truth_cases=0)
        >>> calibration = fedcrc.calibrate(sites, fedcrc.LttEnsemble(delta=0.05), alpha=0.2)
        >>> calibration.to_frame().status.tolist()
        ['calibrated', 'calibrated', 'calibrated']
    """

    delta: Annotated[float, Field(gt=0, lt=1)] = 0.1
    family: Literal["blends", "votes", "both"] = "blends"
    blends: Annotated[tuple[Weights, ...], Field(min_length=1)] | None = None
    vote_weights: Weights | None = None  # one per blend; None: equal
    quorums: Annotated[tuple[Annotated[float, Field(ge=0, lt=1)], ...], Field(min_length=1)] = (
        0.2,
        0.4,
        0.6,
        0.8,
    )
    shares: Weights | None = None  # of delta, one per trajectory; None: equal
    p_value: Literal["hinge", "hoeffding_bentkus", "prw"] = "hinge"
    testing: Literal["fixed_sequence", "bonferroni", "holm"] = "fixed_sequence"
    per_site: bool = False

    needs = ("risk", "fpr")
    ensemble = True

    def promise(self) -> Guarantee:
        sure = f"With probability {100 * (1 - self.delta):.4g}%, {{controlled}} on average"
        independent = (
            "Patients are independent, and a site's new ones are like its calibration ones."
        )
        if self.per_site:
            promise = f"{sure}, at each site taken alone."
            return Guarantee(promise, independent, per_site=True, confidence=1 - self.delta)
        return Guarantee(
            f"{sure} over all patients together, with sites weighted by their cases. "
            "Nothing is promised to any one site.",
            independent,
            confidence=1 - self.delta,
        )

    def trajectories(self, models: int) -> tuple[Trajectory, ...]:
        """Those that may be chosen, then, for comparison, each model alone if not among them."""
        entrants = self._entrants(models)
        alone = (Trajectory.alone(model, models) for model in range(models))
        return (*entrants, *(t for t in alone if t not in entrants))

    def sums(self) -> Rounds | None:
        return () if self.per_site else ((PATIENTS, LOSSES, _FALSE_POSITIVES),)

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        entrants = len(self._entrants(sites.trajectories[0].models))
        # A model that is only shown for comparison is tested like an entrant, and never chosen.
        shares = np.full(len(sites.trajectories), self.delta / entrants)
        if self.shares:
            shares[:entrants] = self.shares
        rows = np.arange(len(sites.names))
        levels, trajectories = np.zeros_like(rows), np.zeros_like(rows)
        tested: list[Tested] = []
        for site, group, count, risk, fpr in self._groups(sites):
            passed = self._passed(risk, count, alpha, shares, entrants)
            cost = np.where(passed < sites.levels - 1, fpr[np.arange(len(fpr)), passed], np.inf)
            best = int(cost[:entrants].argmin())
            levels[group], trajectories[group] = passed[best], best
            tested += [
                Tested(
                    site,
                    t,
                    level,
                    risk[t, level],
                    fpr[t, level],
                    t == best and cost[t] <= 1,
                    t < entrants,
                )
                for t, level in enumerate(passed.tolist())
            ]
        own = np.full(len(rows), self.per_site or sites.site_count == 1)
        weights = np.ones(len(rows)) if self.per_site else sites.count / sites.total
        return Choice(levels, own, weights, trajectories=trajectories, tested=tuple(tested))

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        entrants = len(self._entrants(sites.trajectories[0].models))
        share = max(self.shares) if self.shares else self.delta / entrants
        share /= 1 if self.testing == "fixed_sequence" else sites.levels - 1
        least = np.log(share) / np.log(1 - alpha)  # for cases that are never missed at all
        if self.per_site:
            return too_few(count, least, "cases", alpha)
        return too_few(sites.total, least, "cases in all", alpha)

    def _groups(self, sites: Summaries) -> list[tuple[str | None, slice, int, Floats, Floats]]:
        """Those who test together: their name, rows and patients, and their mean risk and FPR."""
        if self.per_site:
            risks, fprs = sites.curves("risk"), sites.curves("fpr")
            return [
                (name, slice(i, i + 1), int(sites.count[i]), risks[i], fprs[i])
                for i, name in enumerate(sites.names)
            ]
        risk, fpr = (sites.summed(term) / sites.total for term in (LOSSES, _FALSE_POSITIVES))
        return [(None, slice(None), sites.total, risk, np.minimum(fpr, 1))]

    def _entrants(self, models: int) -> tuple[Trajectory, ...]:
        if self.family == "blends" and (self.vote_weights or self.quorums != LttEnsemble.quorums):
            raise FedcrcError("Quorums and vote weights need strategy.family=votes or both.")
        blends = self.blends or tuple(t.members[0] for t in usual_trajectories(models))
        if any(len(blend) != models for blend in blends):
            raise FedcrcError(f"Each of strategy.blends needs {models} weights, one per model.")
        entrants = [Trajectory((blend,)) for blend in blends] if self.family != "votes" else []
        if self.family != "blends":
            votes = self.vote_weights or (1 / len(blends),) * len(blends)
            entrants += [Trajectory(blends, votes, quorum) for quorum in self.quorums]
        shares = self.shares
        if shares and (len(shares) != len(entrants) or abs(sum(shares) - self.delta) > 1e-9):
            raise FedcrcError(
                f"strategy.shares needs {len(entrants)} numbers, one per trajectory, that add up "
                f"to delta = {self.delta:g}. It has {len(shares)} that add up to {sum(shares):g}."
            )
        return tuple(entrants)

    def _passed(self, risk: Floats, n: int, alpha: float, shares: Floats, entrants: int) -> Indices:
        """Per trajectory, the smallest level that passes, or else the last."""
        from fedcrc.strategies.p_values import P_VALUES, holm, within  # SciPy is slow to import

        p = P_VALUES[self.p_value](n * risk[:, :-1], n, alpha)
        budget = np.broadcast_to(shares[:, None], p.shape)
        if self.testing == "fixed_sequence":
            rejected = np.logical_and.accumulate(within(p, budget)[:, ::-1], axis=1)[:, ::-1]
        else:
            budget = budget / p.shape[1]
            rejected = within(p, budget)
            if self.testing == "holm":
                rejected[:entrants] = holm(p[:entrants], budget[:entrants])
        return np.asarray(np.where(rejected.any(axis=1), rejected.argmax(axis=1), p.shape[1]))
