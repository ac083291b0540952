"""Reads a case's images into one array, laid out as MONAI's own readers would."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.data import formats
from fedcrc.data.dicom.series import Series
from fedcrc.data.formats.stored import Stored
from fedcrc.data.geometry import Affine, Volume, lined_up, solid
from fedcrc.data.maps import channels_last
from fedcrc.errors import FedcrcError


@dataclass(frozen=True)
class Image:
    """A model's input, and the way back to the grid of the first file."""

    path: Path
    array: NDArray[np.float32]  # channels first
    grid: Volume  # the first file's first channel
    transposed: bool  # whether the spatial axes are in the reverse of the grid's order
    is_colour: bool

    @property
    def affine(self) -> Affine | None:
        affine = self.grid.affine
        return affine[:, [1, 0, 2, 3]] if self.transposed and affine is not None else affine

    def on_grid(self, channels_first: NDArray[Any]) -> Volume:
        array = channels_first.T if self.transposed else np.moveaxis(channels_first, 0, -1)
        return replace(self.grid, array=array)


def read_image(
    paths: tuple[Path, ...], channels: int | None, width_first: bool, series: Sequence[Series] = ()
) -> Image:
    """Stack the files' channels on the first file's grid. `channels` is what the model takes."""
    first = formats.read(paths[0], series)
    planes = _planes(first, channels if len(paths) == 1 else 1)
    grid = replace(first.volume, array=planes[0])
    for path in paths[1:]:
        stored = formats.read(path, series)
        for plane in _planes(stored, 1):
            volume = lined_up(_solid(stored.volume, plane), path, _solid(grid, planes[0]), paths[0])
            planes.append(volume.array.reshape(planes[0].shape))
    rows_first = first.is_picture or (first.axes == 2 and ".nii" not in first.ending.lower())
    transposed = width_first and rows_first
    planes = [plane.T for plane in planes] if transposed else planes
    array = np.empty((len(planes), *planes[0].shape), np.float32)
    for index, plane in enumerate(planes):
        array[index] = plane
    return Image(paths[0], array, grid, transposed, first.is_picture and len(paths) == 1)


def _planes(stored: Stored, channels: int | None) -> list[NDArray[Any]]:
    """One array per channel of a file."""
    array = stored.volume.array
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise FedcrcError(f"{stored.path} holds NaN or infinite values. Export it again.")
    several = (0,) if channels and channels > 1 else None
    array = channels_last(array, stored.axes, several, str(stored.path))
    if array.ndim > 4:
        raise FedcrcError(f"{stored.path} has the shape {array.shape}. Save one 2-D or 3-D case.")
    planes = list(np.moveaxis(array, -1, 0))
    # The reader keeps one of a colour picture's bands where all three are equal.
    return planes * 3 if stored.is_picture and (len(planes), channels) == (1, 3) else planes


def _solid(volume: Volume, plane: NDArray[Any]) -> Volume:
    return replace(volume, array=solid(plane))
