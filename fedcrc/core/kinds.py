"""What a calibration keeps of its census. Its levels mean nothing for cases of another kind."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from fedcrc.core.case import Spacing
from fedcrc.core.levels import Share
from fedcrc.errors import FedcrcError
from fedcrc.validation import Checked

Grading = Literal["probabilities", "hard masks", "both", "blank"]
Storage = Literal["float", "8-bit", "16-bit"]
Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Ranges = Annotated[tuple[tuple[Length, Length], ...], Field(max_length=3)]
Numbers = Annotated[tuple[Annotated[str, Field(max_length=12)], ...], Field(max_length=256)]

_FINEST, _COARSEST = 1 / 4, 2  # times the usual spacing
_BEYOND_SEEN = 1.1
_REACH, _RARE_REACH = 0.9, 0.5  # of the margin's usual; the less where a few cases had that spacing


@dataclass(frozen=True)
class Kind(Checked):
    """It leaves the site, so it is coarse and names no case. Empty where nothing is known."""

    axes: Annotated[tuple[Literal[2, 3], ...], Field(max_length=2)] = ()
    gradings: Annotated[tuple[Grading, ...], Field(max_length=16)] = ()  # per model
    storages: Annotated[tuple[Storage, ...], Field(max_length=3)] = ()
    marked: Share = 0  # of an image, what the median map has at 0.05 or above
    # The least and the greatest, for each axis from the finest to the coarsest.
    spacings: Ranges = ()
    usual_spacings: Ranges = ()  # the same without a tenth of the cases at each end
    mask_background: Numbers = ()  # labels that occurred, and were not listed
    predicted_background: Numbers = ()
    channels: Annotated[tuple[int, ...], Field(max_length=256)] = ()  # how many, where several
    origins: Numbers = ()  # of predictions in DICOM: digests of who made them, how and on what
    clear_border: bool = False  # a typical map leaves most of the image's border unmarked
    saturated: bool = False  # a typical map peaks near 1

    @classmethod
    def of_all(cls, kinds: Sequence[Kind]) -> Kind:
        models = zip(*(kind.gradings for kind in kinds if kind.gradings), strict=True)
        seen: list[set[Grading]] = [set(model) - {"blank"} for model in models]
        observed = [kind for kind in kinds if kind.storages]
        return cls(
            tuple(sorted({axes for kind in kinds for axes in kind.axes})),
            tuple("both" if len(one) > 1 else one.pop() if one else "blank" for one in seen),
            tuple(sorted({storage for kind in kinds for storage in kind.storages})),
            max((kind.marked for kind in kinds), default=0),
            _spanned(kind.spacings for kind in kinds),
            _spanned(kind.usual_spacings for kind in kinds),
            tuple(sorted({label for kind in kinds for label in kind.mask_background}))[:256],
            tuple(sorted({label for kind in kinds for label in kind.predicted_background}))[:256],
            tuple(sorted({count for kind in kinds for count in kind.channels}))[:256],
            tuple(sorted({origin for kind in kinds for origin in kind.origins}))[:256],
            bool(observed) and all(kind.clear_border for kind in observed),
            bool(observed) and all(kind.saturated for kind in observed),
        )

    @property
    def bare(self) -> Kind:
        """Without what could be told of single patients, where there are few."""
        return Kind(self.axes, self.gradings)

    def most_unsure(self, few: bool) -> float:
        """The share of an image with middling values, above which a map looks like an image."""
        return 1.5 * self.marked + (0.25 if few else 0.12)

    def require(self, other: Kind, margin_mm: float, source: str) -> None:
        """Refuse `other` cases for which a level that was calibrated on these is another set."""
        source = re.sub("^(site|case) ", lambda word: word[0].title(), source)
        if self.axes and (strange := set(other.axes) - set(self.axes)):
            raise FedcrcError(
                f"{source} holds {min(strange)}-D maps, and the calibration is for "
                f"{self.axes[0]}-D ones. If one axis is channels, save only the structure's."
            )
        if self.channels and (strange_counts := set(other.channels) - set(self.channels)):
            raise FedcrcError(
                f"{source} holds maps of {min(strange_counts)} channels, and the calibration is "
                f"for {self.channels[0]}, so a channel may mean something else. Use that model, or "
                "calibrate this one."
            )
        for then, now in zip(self.gradings, other.gradings, strict=False):
            if {then, now} == {"probabilities", "hard masks"}:
                raise FedcrcError(
                    f"{source} holds {now}, and the calibration is for {then}. Give {then}, or "
                    f"calibrate on {now}."
                )
        axes = zip(self.usual_spacings, self.spacings, other.spacings, strict=False)
        for axis, (usual, seen, ends) in enumerate(axes):
            # The promise is a mean, so it covers a rare spacing for as long as that stays rare.
            steps = [end for end in ends if not seen[0] <= end <= seen[1]]
            steps += other.usual_spacings[axis] if other.usual_spacings else ()
            if margin_mm and not all(_draws_alike(margin_mm, usual, seen, step) for step in steps):
                raise FedcrcError(
                    f"{source} has a spacing of {spacing_words(other.spacings)}, at which a margin "
                    f"of {margin_mm:.3g} mm is another outline than at the calibrated "
                    f"{spacing_words(self.usual_spacings)}. Check the headers; then predict at the "
                    "calibrated spacing, or calibrate on cases of this one."
                )


def _spanned(every: Iterable[Ranges]) -> Ranges:
    axes = zip(*filter(None, every), strict=False)
    return tuple((min(low for low, _ in own), max(high for _, high in own)) for own in axes)


def spacing_ranges(spacing: Spacing) -> tuple[tuple[float, float], ...]:
    rounded = sorted(float(f"{length:.3g}") for length in spacing or ())
    return tuple((length, length) for length in rounded)


def spacing_words(ranges: Sequence[tuple[float, float]]) -> str:
    return " x ".join(f"{a:g}" if a == b else f"({a:g} to {b:g})" for a, b in ranges) + " mm"


def get_effective_margin(margin: float, spacing: float) -> float:
    """Return how far `margin` reaches along an axis with this voxel `spacing`, in whole voxels."""
    return math.floor(margin / spacing + 1e-6) * spacing


def _draws_alike(
    margin: float, usual: tuple[float, float], seen: tuple[float, float], step: float
) -> bool:
    """Along one axis. A margin reaches a whole number of voxels, so a small one can reach none."""
    reach = partial(get_effective_margin, margin)
    low, high = usual
    if low <= step <= high or not reach(low):
        return step >= low * _FINEST
    if not low * _FINEST <= step <= min(high * _COARSEST, seen[1] * _BEYOND_SEEN):
        return False
    kept = _RARE_REACH if seen[0] <= step <= seen[1] else _REACH
    return reach(step) >= kept * min(reach(low), reach(high))
