"""What every reader returns, and the size check that each makes before it takes memory."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from fedcrc.data.geometry import Volume
from fedcrc.errors import FedcrcError

MOST_VALUES = 2_000_000_000  # voxels times channels, in one file
DEFLATE_RATIO = 1032  # the most that one deflated byte can become

Known = dict[Hashable, Any]
Writer = Callable[[NDArray[np.uint8], Path], None]


@dataclass(frozen=True)
class Segment:
    """One structure of a 3D Slicer segmentation."""

    name: str
    label: int
    layer: int


@dataclass(frozen=True)
class Region:
    """One structure of a DICOM object."""

    name: str
    number: int
    drawn: bool  # a planning system's templates leave many without a contour


class Regions(Protocol):
    """A file of named structures, each of which is given voxels only when it is asked for."""

    @property
    def regions(self) -> tuple[Region, ...]: ...

    @property
    def origin(self) -> str:
        """Who made it, how, and on what kind of image."""

    @property
    def fractional(self) -> bool: ...

    def voxels(self, chosen: Collection[Region]) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Stored:
    """A decoded file, before it is taken for a mask, a prediction or an image."""

    path: Path
    volume: Volume
    write: Writer | None  # stores a 0/1 mask of the volume's spatial shape, with this geometry
    ending: str  # of the files that `write` makes
    axes: int | None = None  # how many axes are spatial, where the format says
    kind: Literal["array", "picture", "jpeg", "nnunet"] = "array"
    colour: bool = False  # the last axis is red, green and blue
    indices: NDArray[Any] | None = None  # where a palette gave the array its values
    segments: tuple[Segment, ...] = ()
    step: float = 0  # between the values that it can hold, where it scales whole numbers
    note: str = ""  # its text, where fedcrc would leave an `outline_note`
    titles: Mapping[int, str] = field(default_factory=dict)  # labels' names, from its header
    named: Regions | None = None  # then `volume` is only their grid
    ours: bool = False  # a DICOM object that `apply` wrote
    known: Known = field(default_factory=dict, init=False)  # what was worked out from its voxels

    @property
    def is_picture(self) -> bool:
        return self.kind in ("picture", "jpeg")


def once[T](known: Known, key: Hashable, make: Callable[[], T]) -> T:
    """For work that a case's structures share. It is kept for as long as `known` is."""
    if key not in known:
        known[key] = make()
    return cast(T, known[key])


def outline_note(mask: NDArray[Any]) -> str:
    """Left in each mask that we write. The count no longer fits once somebody has corrected it."""
    return f"fedcrc outline of {np.count_nonzero(mask)} voxels"


def check_size(path: Path, shape: Sequence[int], itemsize: int = 0, ratio: int = 1) -> None:
    """Refuse a header that claims too much, or more than `ratio` times the file's length."""
    claim = f"{path} claims the shape {tuple(map(int, shape))}"
    values = math.prod(map(int, shape))
    if len(shape) < 2 or min(shape) < 1:
        raise FedcrcError(f"{claim}, which is not an image. Save a 2-D or 3-D array.")
    if values > MOST_VALUES:
        raise FedcrcError(
            f"{claim}, above the limit of {MOST_VALUES:,} voxels (times channels). "
            "Crop it, or export it again if its header is damaged."
        )
    if values * itemsize > (length := path.stat().st_size) * ratio:
        raise FedcrcError(
            f"{claim}, but has only {length:,} bytes: it is truncated or corrupt. Copy it again."
        )
