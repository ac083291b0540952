"""The distributed Gaussian mechanism on a sum of loss curves.

Read from the whole image inward, a patient's curve is the prefix sum of non-negative increments
that total at most 1. The prefix-sum matrix is S², where S is lower-triangular Toeplitz
(Fichtenberger, Henzinger and Upadhyay, ICML 2023). Each site adds noise to S times its increments,
and the coordinator multiplies the total by S. docs/differential-privacy.md has the argument.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.levels import Floats
from fedcrc.federation.privacy.accountant import build_discrete_gaussian, compute_rho
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.strategies.choice import LOSSES

Integers = NDArray[np.int64]

NOISY_LOSSES = "noisy_losses"  # the term that replaces `LOSSES` in secure aggregation
STEPS_PER_PATIENT = 2**20  # the fixed-point unit
_SHARE_OFFSET = 2**44  # keeps a noisy share positive, as secure aggregation requires
_Z = NormalDist().inv_cdf(0.99)
# In units of the largest standard deviation. It pays for the 1% of draws that `_Z` does not cover.
_TAIL_CORRECTION = 0.03


@cache
def _compute_factor_column(level_count: int) -> Floats:
    """Return the first column of S: 1, 1/2, 3/8, 5/16 and so on."""
    return np.cumprod(np.append(1, 1 - 0.5 / np.arange(1, level_count)))


@cache
def compute_sensitivity(level_count: int) -> float:
    """Return the largest L2 distance between two patients' encoded curves, in patients.

    The distance is convex, so it peaks at two step curves. Moving both steps toward the whole image
    only adds terms to it, so one of them is the constant curve 1.
    """
    column = _compute_factor_column(level_count)
    squared_norms = np.cumsum(column**2)[::-1]  # of each column of S
    products = np.correlate(column, column, "full")[level_count - 1 :]  # with the first column
    squared_distances = squared_norms[0] + squared_norms - 2 * products
    return math.sqrt(max(squared_norms[0], squared_distances.max()))


def sum_losses(losses: Floats) -> Integers:
    """Return the exact fixed-point sum of `losses`, whose shape is (patients, levels).

    Each curve is first raised to a non-increasing one within [0, 1], which bounds the sensitivity.
    """
    steps = np.ceil(np.clip(losses, 0, 1) * STEPS_PER_PATIENT).astype(np.int64)
    return np.asarray(np.maximum.accumulate(steps[:, ::-1], axis=1)[:, ::-1].sum(axis=0))


@dataclass(frozen=True)
class GaussianMechanism:
    """The noise for one structure in one run.

    Attributes:
        level_count: The length of a curve.
        site_count: All sites in the secure sum. Those without patients add noise too.
        site_scale: The standard deviation of one site's noise, in fixed-point steps.
    """

    level_count: int
    site_count: int
    site_scale: float

    @classmethod
    def from_privacy(
        cls, privacy: Privacy, level_count: int, site_count: int, structure_count: int = 1
    ) -> Self:
        """Divide rho evenly among the structures, and the variance among the honest sites."""
        # Rounding and floating-point error move each coordinate of an encoding by under one step.
        rounding_distance = 2 * math.sqrt(level_count)
        sensitivity = STEPS_PER_PATIENT * compute_sensitivity(level_count) + rounding_distance
        variance = sensitivity**2 * structure_count / (2 * compute_rho(privacy))
        honest_site_count = max(site_count - privacy.colluding_sites, 1)
        return cls(level_count, site_count, math.sqrt(variance / honest_site_count))

    @property
    def standard_deviations(self) -> Floats:
        """Of the noise in the decoded total at each level, in patients."""
        row_norms = np.sqrt(np.cumsum(_compute_factor_column(self.level_count) ** 2))[::-1]
        return row_norms * self.site_scale * math.sqrt(self.site_count) / STEPS_PER_PATIENT

    def encode(self, loss_sum: Integers) -> Integers:
        """Return S times the increments of `loss_sum`, as integers and without noise."""
        return np.rint(self._apply_factor(np.diff(loss_sum[::-1], prepend=0))).astype(np.int64)

    def sample_share(self, loss_sum: Integers) -> NDArray[np.uint64]:
        """Return what a deployed site adds to the secure sum. The noise cannot be seeded."""
        noisy_values = build_discrete_gaussian(self.site_scale)(self.encode(loss_sum).tolist())
        return (np.array(noisy_values, np.int64) + _SHARE_OFFSET).astype(np.uint64)

    def simulate_total(self, loss_sum: Integers, rng: np.random.Generator) -> Integers:
        """Return a seeded draw of the sum of all sites' shares. It is not private."""
        noise = rng.normal(0, self.site_scale * math.sqrt(self.site_count), self.level_count)
        offset = self.site_count * _SHARE_OFFSET
        return self.encode(loss_sum) + np.rint(noise).astype(np.int64) + offset

    def decode(self, total: Integers) -> Floats:
        """Return the unbiased estimate of the loss sum at each level, in patients."""
        return self._apply_factor(total - self.site_count * _SHARE_OFFSET)[::-1] / STEPS_PER_PATIENT

    def compute_upper_bound(self, total: Integers) -> tuple[int, ...]:
        """Return the non-increasing curve that replaces the total of `LOSSES`, in its steps."""
        deviations = self.standard_deviations
        column_sum = _compute_factor_column(self.level_count).sum()
        rounding_error = self.site_count * column_sum / STEPS_PER_PATIENT
        bound = np.maximum(self.decode(total) + rounding_error + _Z * deviations, 0)
        bound = np.maximum.accumulate(bound[::-1])[::-1] + _TAIL_CORRECTION * deviations[0]
        return tuple(np.ceil(bound * LOSSES.steps).astype(np.int64).tolist())

    def _apply_factor(self, values: Integers) -> Floats:
        column = _compute_factor_column(self.level_count)
        return np.convolve(column, values.astype(float))[: self.level_count]
