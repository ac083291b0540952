"""Everything that decides which sets a case has, from the smallest to the whole image.

They follow from the settings and never from the data, which every guarantee relies on.
"""

import itertools
import operator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from fedcrc.core.case import Spacing
from fedcrc.errors import FedcrcError
from fedcrc.validation import BY_NAME, Checked, Options

Floats = NDArray[np.float64]
Unit = Literal["mm", "diagonal"]

MAX_LEVELS = 10_000
FLOOR = 0.002  # the last threshold before margins begin
_LOG_ODDS = (8.0, -12.0)
_THRESHOLD_SHARE = 0.7
_MARGINS = {"mm": (0.5, 50.0), "diagonal": (0.002, 0.3)}


@dataclass(frozen=True)
class Grid(Options):
    """How many levels a calibration chooses from, and how their thresholds are spaced.

    Attributes:
        name: "logit" spaces them evenly in log-odds, and "uniform" evenly in probability.
        size: The number of levels, from 3 to 10,000. The last is the whole image.
        thresholds: Set by fedcrc: those of a table of losses, in place of either spacing.

    Raises:
        FedcrcError: If either is out of range.

    Example:
        >>> site = fedcrc.Site("north", grid=fedcrc.Grid("uniform", 100))
    """

    name: Literal["logit", "uniform"] = "logit"
    size: Annotated[int, Field(ge=3, le=MAX_LEVELS)] = 200
    thresholds: Annotated[tuple[float, ...], Field(exclude_if=operator.not_)] = ()

    def _check_together(self) -> None:
        ends = np.array([np.nextafter(1, 2), *self.thresholds, 0])
        if self.thresholds and (len(ends) != self.size + 1 or np.any(np.diff(ends) >= 0)):
            raise FedcrcError(
                "A grid's thresholds must fall from at most 1, and be one fewer than its size."
            )


@dataclass(frozen=True)
class Sets(Options):
    """The outlines that a calibration chooses from.

    Attributes:
        name: "threshold" only lowers the threshold. "margin" stops at 0.002, and then adds a
            margin around that outline.
        unit: Of margins: "mm", "diagonal" for a share of the image's diagonal, or "auto" for
            millimetres where cases have a spacing.

    Raises:
        FedcrcError: If either is unknown.

    Example:
        >>> site = fedcrc.Site("north", sets=fedcrc.Sets(unit="diagonal"))
    """

    name: Literal["margin", "threshold"] = "margin"
    unit: Literal["auto", "mm", "diagonal"] = "auto"


def margin_unit(sets: Sets, spacing: Spacing) -> Unit | None:
    if sets.name == "threshold":
        return None
    return sets.unit if sets.unit != "auto" else "mm" if spacing else "diagonal"


@dataclass(frozen=True, eq=False)
class Levels:
    """Level i is every voxel within `margins[i]` of one whose score is >= `thresholds[i]`."""

    thresholds: Floats
    margins: Floats

    def index(self, threshold: float, margin: float) -> int:
        same = np.isclose(self.thresholds, threshold, rtol=1e-9, atol=0)
        same &= np.isclose(self.margins, margin, rtol=1e-9, atol=0)
        if not same.any():
            raise FedcrcError(
                f"Threshold {threshold} with margin {margin} is not a level of this calibration's "
                "grid. Use the file as fedcrc wrote it."
            )
        return int(same.argmax())


@lru_cache(maxsize=64)
def build_levels(sets: Sets, grid: Grid, unit: Unit | None, hard: bool = False) -> Levels:
    """`grid.size` levels. `hard` predictions have one threshold, and margins for the rest."""
    if sets.name == "threshold":
        if hard:
            raise FedcrcError(
                "data.values=labels gives no probabilities to threshold. Use sets=margin."
            )
        if grid.thresholds:
            thresholds = np.append(grid.thresholds, 0.0)
        elif grid.name == "uniform":
            thresholds = np.arange(grid.size)[::-1] / (grid.size - 1)
        else:
            thresholds = np.append(_logit_spaced(_LOG_ODDS[1], grid.size - 1), 0.0)
        return Levels(thresholds, np.zeros(grid.size))

    count = min(int(grid.size * _THRESHOLD_SHARE + 1e-9), grid.size - 2)
    if hard:
        plain = np.array([0.5])
    elif grid.name == "uniform":
        plain = np.linspace(1.0, FLOOR, count).round(10)
    else:
        plain = _logit_spaced(np.log(FLOOR / (1 - FLOOR)), count)
    margins = np.geomspace(*_MARGINS[unit or "mm"], grid.size - 1 - len(plain)).round(10)
    return Levels(
        np.concatenate([plain, np.full(len(margins), plain[-1]), [0.0]]),
        np.concatenate([np.zeros(len(plain)), margins, [0.0]]),
    )


def _logit_spaced(lowest: float, count: int) -> Floats:
    # Rounded, so that sites whose exp() differs in the last bit hold the same levels.
    thresholds: Floats = 1 / (1 + np.exp(-np.linspace(_LOG_ODDS[0], lowest, count)))
    return thresholds.round(12)


MAX_TRAJECTORIES = 128
MAX_CELLS = 200_000  # trajectories times levels

Share = Annotated[float, Field(ge=0, le=1)]
Weights = Annotated[tuple[Share, ...], Field(min_length=1, max_length=MAX_TRAJECTORIES)]


def _share_missed(alpha: float) -> float:
    if not 0 < alpha < 1:
        raise FedcrcError(
            f"alpha={alpha:g} is not valid: it should be greater than 0 and less than 1, such as "
            "0.1 for 10%."
        )
    return alpha


Alpha = Annotated[float, AfterValidator(_share_missed)]


@dataclass(frozen=True)
class Trajectory(Checked):
    """How the models' maps make one score map.

    Each member is a weighted blend of the models. A voxel is in the set at threshold t if the
    members that reach t hold more than `quorum` of the votes. A plain blend has one member.
    """

    members: Annotated[tuple[Weights, ...], Field(min_length=1, max_length=MAX_TRAJECTORIES)] = (
        (1.0,),
    )
    votes: Weights = (1.0,)
    quorum: Annotated[float, Field(ge=0, lt=1)] = 0.0

    def __post_init__(self) -> None:
        if len(self.votes) != len(self.members) or len({len(m) for m in self.members}) != 1:
            raise FedcrcError("A vote needs one weight per blend, and a blend one per model.")
        for weights in (*self.members, self.votes):
            if abs(sum(weights) - 1) > 1e-9:
                raise FedcrcError(f"The weights {list(weights)} must add up to 1.")

    @classmethod
    def alone(cls, model: int, models: int) -> Trajectory:
        return cls((tuple(float(m == model) for m in range(models)),))

    @property
    def models(self) -> int:
        return len(self.members[0])

    @property
    def single(self) -> int | None:
        """The model, where the score is just that model's map."""
        plain = len(self.members) == 1 and 1.0 in self.members[0]
        return self.members[0].index(1.0) if plain else None

    def describe(self, models: tuple[str, ...]) -> str:
        if self.single is not None:
            return models[self.single]
        if len(self.members) > 1:
            return f"vote > {self.quorum:.3g}"
        pairs = zip(self.members[0], models, strict=True)
        return " + ".join(f"{weight:.3g} {model}" for weight, model in pairs if weight)


def usual_trajectories(models: int) -> tuple[Trajectory, ...]:
    """Blends in quarters for up to three models. For more: each alone, and their mean."""
    if models > 3:
        alone = (Trajectory.alone(model, models) for model in range(models))
        return (*alone, Trajectory(((1 / models,) * models,)))
    grid = (own for own in itertools.product(range(5), repeat=models) if sum(own) == 4)
    return tuple(Trajectory((tuple(q / 4 for q in quarters),)) for quarters in grid)


@dataclass(frozen=True)
class Scoring(Checked):
    sets: Annotated[Sets, BY_NAME] = field(default_factory=Sets)
    grid: Annotated[Grid, BY_NAME] = field(default_factory=Grid)
    trajectories: Annotated[tuple[Trajectory, ...], Field(min_length=1)] = (Trajectory(),)

    def __post_init__(self) -> None:
        count = len(self.trajectories)
        if count > MAX_TRAJECTORIES or count * self.grid.size > MAX_CELLS:
            raise FedcrcError(
                f"{count} trajectories of {self.grid.size} levels are past the limit of "
                f"{MAX_TRAJECTORIES} trajectories and {MAX_CELLS:,} levels in all. Use fewer."
            )
