"""Lines volumes up by turning and flipping axes. Nothing is ever resampled.

Volumes here have exactly three axes; a 2-D one has an axis of length 1.
"""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Spacing
from fedcrc.errors import FedcrcError

Affine = NDArray[np.float64]
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK and DICOM count to the left and to the back


@dataclass(frozen=True)
class Volume:
    """Spatial axes first, in the order that `affine` indexes; channels, if any, last."""

    array: NDArray[Any]
    affine: Affine | None = None  # 4 x 4, from voxel index to RAS millimetres
    voxel_size: Spacing = None  # three lengths, for files that state them without an affine
    qform: Affine | None = None  # a NIfTI file's second geometry, where `affine` is its sform

    @property
    def spacing(self) -> Spacing:
        """Millimetres along three axes, rounded so that float32 and text headers agree."""
        if self.affine is not None:
            lengths = tuple(np.linalg.norm(self.affine[:3, :3], axis=0))
        elif self.voxel_size is not None:
            lengths = self.voxel_size
        else:
            return None
        return tuple(float(f"{length:.6g}") for length in lengths)


_TOLERANCE = 0.2  # voxels, at any corner: above the rounding of a qform's float32 quaternion
_SKEW = 1  # voxels: a qform cannot hold a skew, so up to here it is its file's sform, squared up

# Whether a mask may cover only a part of the grid. "moved" asks that its origin says where, since
# a crop or a resize that leaves the header as it was looks like a crop at the first corner.
Crop = Literal["never", "moved", "any"]


def three_axes(array: NDArray[Any]) -> NDArray[Any] | None:
    """The array with axes of length 1 added or dropped, if that leaves three."""
    while array.ndim > 3 and 1 in array.shape:
        array = array.squeeze(array.shape.index(1))
    return None if array.ndim > 3 else array[(..., *[None] * (3 - array.ndim))]


def solid(array: NDArray[Any]) -> NDArray[Any]:
    """`three_axes` of an array that is known to have no more."""
    spatial = three_axes(array)
    assert spatial is not None
    return spatial


def unstacked(array: NDArray[Any]) -> NDArray[Any]:
    """A single slice as a 2-D array, so that no margin grows out of its plane."""
    return array.squeeze(_flat_axis(array.shape)) if 1 in array.shape else array


def unstacked_spacing(volume: Volume) -> Spacing:
    """The spacing of `unstacked(volume.array)`."""
    spacing, flat = volume.spacing, _flat_axis(volume.array.shape)
    return spacing and tuple(size for axis, size in enumerate(spacing) if axis != flat)


def _flat_axis(shape: tuple[int, ...]) -> int | None:
    return max((axis for axis, length in enumerate(shape) if length == 1), default=None)


def lined_up(
    volume: Volume, path: Path, grid: Volume, grid_path: Path, crop: Crop = "never"
) -> Volume:
    """`volume` on the axes of `grid`."""
    if volume.affine is None or grid.affine is None:
        result = _by_shape(volume, grid)
    else:
        pairs = product(_affines(volume, _SKEW), _affines(grid, _SKEW))
        arrays = (_by_affine(volume.array, own, grid, other, crop) for own, other in pairs)
        result = next((replace(grid, array=a) for a in arrays if a is not None), None)
    if result is None:
        raise FedcrcError(
            f"{path} ({_described(volume)}) does not line up with {grid_path} "
            f"({_described(grid)}). {_remedy(volume, path, grid, grid_path)}"
        )
    return result


def _affines(volume: Volume, voxels: float) -> list[Affine]:
    """Its affine, and its qform if that lies within so many voxels of it."""
    assert volume.affine is not None
    if volume.qform is None or not _apart(volume, volume.qform, volume.affine) <= voxels:
        return [volume.affine]
    return [volume.affine, volume.qform]


def _corners(shape: tuple[int, ...]) -> NDArray[Any]:
    return np.array([[*corner, 1] for corner in product(*[(0, n - 1) for n in shape])]).T


def _apart(volume: Volume, one: Affine, other: Affine) -> float:
    """How far the two put a corner of the volume from each other, in voxels."""
    moved = (np.linalg.solve(other, one) - np.eye(4)) @ _corners(volume.array.shape)
    return float(np.abs(moved).max())


def _by_shape(volume: Volume, grid: Volume) -> Volume | None:
    if unstacked(volume.array).shape != unstacked(grid.array).shape:
        return None
    own, other = unstacked_spacing(volume), unstacked_spacing(grid)
    if own and other and not np.allclose(own, other, rtol=1e-3, atol=0):
        return None
    array = volume.array.reshape(grid.array.shape)
    if own and (flat := _flat_axis(array.shape)) is not None:
        own = (*own[:flat], 1.0, *own[flat:])
    return Volume(array, None, own)


def _by_affine(
    array: NDArray[Any], affine: Affine, grid: Volume, grid_affine: Affine, crop: Crop
) -> NDArray[Any] | None:
    shape = grid.array.shape
    if crop == "any" and not array.any():  # Slicer stores an empty segmentation as one stray voxel
        return np.zeros_like(grid.array, array.dtype)
    to_grid = np.linalg.solve(grid_affine, affine)[:3]
    targets = np.abs(to_grid[:, :3]).argmax(axis=0)
    if len(set(targets)) < 3:
        return None
    exact = np.zeros((3, 4))
    exact[targets, range(3)] = np.sign(to_grid[targets, range(3)])
    exact[:, 3] = np.rint(to_grid[:, 3])
    corners = _corners(array.shape)
    if np.abs((to_grid - exact) @ corners).max() > _TOLERANCE:
        return None
    array = np.flip(
        array.transpose(np.argsort(targets)), tuple(np.flatnonzero(exact[:, :3].sum(1) < 0))
    )
    start = (exact @ corners).min(axis=1).astype(int)
    if array.shape == shape and not start.any():
        return array
    inside = (start >= 0).all() and (start + array.shape <= shape).all()
    moved = inside and start.any() and not np.allclose(affine[:3, 3], grid_affine[:3, 3])
    return _pasted(array, start, grid) if crop == "any" or (crop == "moved" and moved) else None


def _pasted(mask: NDArray[Any], start: NDArray[Any], grid: Volume) -> NDArray[Any] | None:
    low = np.clip(start, 0, grid.array.shape)
    high = np.clip(start + mask.shape, 0, grid.array.shape)
    part = mask[tuple(map(slice, low - start, high - start, strict=True))]
    if np.count_nonzero(part) < np.count_nonzero(mask):  # true voxels outside the prediction
        return None
    whole = np.zeros_like(grid.array, mask.dtype)
    whole[tuple(map(slice, low, high, strict=True))] = part
    return whole


def _described(volume: Volume) -> str:
    parts = [f"shape {unstacked(volume.array).shape}"]
    spacing = unstacked_spacing(volume)
    parts.append(f"spacing {spacing} mm" if spacing else "no geometry")
    if (affine := volume.affine) is not None:
        columns = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
        axes = np.abs(columns).argmax(axis=0)
        parts.append(f"origin {tuple((affine[:3, 3].round(2) + 0.0).tolist())}")
        parts.append(
            "axes "
            + "".join(("LR", "PA", "IS")[a][int(columns[a, i] > 0)] for i, a in enumerate(axes))
        )
        if tilt := round(float(np.degrees(np.arccos(min(np.abs(columns).max(0).min(), 1)))), 1):
            parts.append(f"tilted {tilt} degrees")
    return ", ".join(parts)


def _remedy(volume: Volume, path: Path, grid: Volume, grid_path: Path) -> str:
    own, other = unstacked(volume.array).shape, unstacked(grid.array).shape
    if len(own) != len(other):
        return "If the prediction's extra axis holds channels, choose with data.channels=[...]."
    unplaced = volume.affine is None or grid.affine is None
    if unplaced and own != other and sorted(own) == sorted(other):
        return "The axes look transposed. Save both in one order, or both with their geometry."
    remedy = "fedcrc never resizes: save the prediction on the mask's grid, with its geometry."
    if grid_path.suffix == ".npz":
        remedy += " nnU-Net v1 saves probabilities cropped to the body."
    if volume.affine is None or grid.affine is None:
        return remedy
    for one, name in ((volume, path.name), (grid, grid_path.name)):
        if one.qform is not None and len(_affines(one, _SKEW)) == 1:
            return (
                f"{name} has an sform and a qform that disagree. fedcrc and nibabel read the "
                "sform, and ITK may read the qform. Save that file with the two alike."
            )
    if own == other:
        apart = _apart(volume, volume.affine, grid.affine)
        return f"Their corners lie up to {apart:.2g} voxels apart. {remedy}"
    if _by_affine(volume.array, volume.affine, grid, grid.affine, "any") is not None:
        return (
            "One may be cropped from the other, but the headers do not show that the mask lies "
            "inside the prediction, or where. Save both for the whole image."
        )
    return remedy
