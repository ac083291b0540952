"""A series of slices as one grid of voxels, or the reason why it is none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedcrc.data.formats.stored import check_size
from fedcrc.data.geometry import LPS_TO_RAS, Affine, Volume
from fedcrc.errors import FedcrcError

if TYPE_CHECKING:
    from fedcrc.data.dicom.headers import Slice

_EVEN = 0.1  # of a voxel: above the rounding of positions, which some scanners give to 0.1 mm


@dataclass(frozen=True)
class Series:
    """Voxels are indexed by column, row and slice. Slices follow the normal of their plane."""

    path: Path  # stands for it, as a case's image
    uid: str
    frame: str
    patient: str
    modality: str
    shape: tuple[int, ...]
    to_lps: tuple[float, ...]  # 4 x 4, from a voxel's index to DICOM's millimetres
    files: tuple[Path, ...]
    instances: tuple[str, ...]
    lossy_file: Path | None = None  # a slice that has undergone lossy compression

    @classmethod
    def of(cls, slices: Sequence[Slice], path: Path) -> Series:
        if len({one.patient for one in slices}) > 1 or len({one.frame for one in slices}) > 1:
            raise _refused(path, "has slices of several patients or frames of reference")
        if not all(one.plane for one in slices):
            raise _refused(path, "is multi-frame, or does not say where its slices lie")
        planes, first = np.array([one.plane for one in slices]), slices[0]
        alike = np.allclose(planes[:, 3:], planes[0, 3:], atol=1e-4, rtol=0)
        if not alike or len({one.shape for one in slices}) > 1:
            raise _refused(path, "has slices that differ in orientation, size or pixel spacing")
        affine = plane_affine(planes[0])
        if (
            not np.allclose(
                planes[0, 3:9].reshape(2, 3) @ planes[0, 3:9].reshape(2, 3).T, np.eye(2), atol=1e-3
            )
            or min(planes[0, 9:]) <= 0
        ):
            raise _refused(path, "has an orientation or a pixel spacing that no image can have")
        order = np.argsort(planes[:, :3] @ affine[:3, 2], kind="stable")
        affine[:3, 3] = planes[order[0], :3]
        affine[:3, 2] *= _step(planes[order, :3], affine, path) or first.thickness or 1
        check_size(first.path, shape := (*first.shape, len(slices)))
        files, instances = zip(*((slices[i].path, slices[i].instance) for i in order), strict=True)
        about = first.series, first.frame, first.patient, first.modality
        lossy_file = next((one.path for one in slices if one.is_lossy), None)
        to_lps = tuple(affine.ravel().tolist())
        return cls(path, *about, shape, to_lps, files, instances, lossy_file)

    @property
    def lps(self) -> Affine:
        return np.reshape(self.to_lps, (4, 4))

    @property
    def grid(self) -> Volume:
        """Its array is never filled, and so takes no memory."""
        return Volume(np.empty(self.shape, np.uint8, "F"), LPS_TO_RAS @ self.lps)

    @property
    def key(self) -> object:
        """All of it that decides the voxels of what is drawn on it."""
        return self.uid, self.frame, self.patient, self.modality, self.shape, self.to_lps


def plane_affine(plane: Sequence[float] | Affine) -> Affine:
    """Of a `Slice.plane`. The third axis is its normal, a millimetre long."""
    position, along_row, along_column, steps = np.split(np.asarray(plane), [3, 6, 9])
    affine, normal = np.eye(4), np.cross(along_row, along_column)
    affine[:3] = np.column_stack([along_row * steps[0], along_column * steps[1], normal, position])
    return affine


def _step(positions: Affine, affine: Affine, path: Path) -> float | None:
    """Millimetres between slices, which must lie evenly and straight above each other."""
    if len(positions) == 1:
        return None
    *aside, heights = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
    gaps, step = np.diff(heights), heights[-1] / (len(heights) - 1)
    if gaps.min() < 1e-3:
        raise _refused(path, "has several images at one position, as of several phases or echoes")
    if np.abs(heights / step - np.arange(len(heights))).max() > _EVEN:
        multiples = gaps / gaps.min()
        few_wide = 2 * np.count_nonzero(multiples > 1.5) <= len(gaps)
        if (
            few_wide
            and np.abs(multiples - multiples.round()).max() < _EVEN
            and multiples.max() > 1.5
        ):
            missing = int(multiples.round().sum()) - len(gaps)
            raise _refused(
                path, f"has {missing} missing slice(s), or uneven spacing", "Export it whole"
            )
        raise _refused(path, f"has uneven spacing, from {gaps.min():.3g} to {gaps.max():.3g} mm")
    if np.abs(aside).max() > _EVEN:
        shift = np.linalg.norm(affine[:3, :2] @ np.array(aside)[:, -1])
        raise _refused(
            path, f"has a gantry tilt, of {np.degrees(np.arctan2(shift, heights[-1])):.1f} degrees"
        )
    return float(step)


def _refused(
    path: Path,
    fault: str,
    remedy: str = "Export it as one even stack of single slices, with its contours",
) -> FedcrcError:
    return FedcrcError(
        f"The series of {path} {fault}. fedcrc never resamples. {remedy}, or list the case in "
        "data.exclude."
    )
