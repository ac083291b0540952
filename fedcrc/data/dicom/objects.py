"""A structure set or a segmentation on a grid. Only what is asked for is given voxels."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from fedcrc.core.case import Mask
from fedcrc.core.levels import Floats
from fedcrc.data.dicom import decoding
from fedcrc.data.dicom.frames import decode_frames
from fedcrc.data.dicom.headers import Drawn, numbers, opened, plane_of, text
from fedcrc.data.dicom.rasterization import fill_closed, fill_xor, snap_vertices
from fedcrc.data.dicom.series import Series, plane_affine
from fedcrc.data.dicom.slice_gaps import count_skipped_gaps
from fedcrc.data.formats.stored import Region, check_size
from fedcrc.data.geometry import LPS_TO_RAS, Affine, Volume, lined_up
from fedcrc.data.labels import labels_in
from fedcrc.errors import FedcrcError

_IN_PLANE = 0.2  # of a slice
_FAR = 1e6  # voxels
_CLIPPED_PIXEL_COUNT = 10  # a contour may leave the image by this, or by a tenth of its side
# INTERPOLATED_PLANAR is not in the standard. Some planning systems write it for closed contours.
_GEOMETRIC_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR", "POINT")


class _Contour(NamedTuple):
    geometric_type: str
    vertices: Floats  # voxel indices, with shape (vertices, 3)
    rounding_error: Floats  # the most by which decimals can have moved a vertex, along each axis


@dataclass(frozen=True, eq=False)
class _Object:
    header: Drawn
    grid: Volume
    series: Series | None  # None: the grid is a prediction's

    def __post_init__(self) -> None:
        if self.series and self.header.patient not in ("", self.series.patient):
            raise FedcrcError(
                f"{self.path} and the series of {self.series.path} name different patients."
            )
        if self.series and self.is_on_own_series and self.header.slices > len(self.series.files):
            raise self._misfit(
                f"was drawn on {self.header.slices} slices, and {len(self.series.files)} are there"
            )

    @property
    def origin(self) -> str:
        """Calibrations store a digest of this text, so its wording is fixed."""
        producer = " ".join(f"{self.header.maker} {self.header.software}".split())
        generation = "automatic" if self.header.ways == {"AUTOMATIC"} else "not automatic"
        modality = f", on {self.modality}" if self.modality else ""
        return f"{producer or 'no maker named'}, {generation}{modality}"

    @property
    def modality(self) -> str:
        return self.series.modality if self.series else ""

    @property
    def path(self) -> Path:
        return self.header.path

    @property
    def lps(self) -> Affine:
        assert self.grid.affine is not None
        return LPS_TO_RAS @ self.grid.affine

    @property
    def place(self) -> str:
        return f"the series of {self.series.path}" if self.series else "its prediction"

    @property
    def is_on_own_series(self) -> bool:
        return self.series is not None and self.series.uid in self.header.series

    def _require_frame(self, frame: str) -> None:
        if self.series and frame != self.series.frame:
            raise FedcrcError(
                f"{self.path} is in another frame of reference than {self.place}. fedcrc applies "
                "no registration: export the structures on that series."
            )

    def _require_unique(self, chosen: Collection[Region], numbers: list[int], keyword: str) -> None:
        """Contours and frames refer to a structure by number, so two must not share one."""
        for region in chosen:
            if numbers.count(region.number) > 1:
                raise FedcrcError(
                    f"{self.path} uses the {keyword} {region.number} for {region.name} and for "
                    "another structure, so the two cannot be told apart. Export it again."
                )

    def _misfit(self, fault: str, give: str = "Give") -> FedcrcError:
        remedy = f"{give} the whole series that it was drawn on" + (
            ", as the image" if not self.series else ""
        )
        return FedcrcError(f"{self.path} {fault} of {self.place}. {remedy}.")


class StructureSet(_Object):
    fractional = False

    @cached_property
    def _data(self) -> Dataset:
        return opened(self.path)

    @cached_property
    def _rois(self) -> list[tuple[int, Dataset]]:
        return [(int(roi.ROINumber), roi) for roi in self._data.StructureSetROISequence]

    @cached_property
    def _contour_lists(self) -> list[tuple[int, list[Dataset]]]:
        """With their ROI numbers. An ROI of points alone is a marker, and has none."""
        roi_numbers, contour_lists = dict(self._rois), []
        for item in self._data.ROIContourSequence:
            contours = list(item.get("ContourSequence") or ())
            if any(text(contour, "ContourGeometricType") != "POINT" for contour in contours):
                if (number := int(item.ReferencedROINumber)) not in roi_numbers:
                    raise FedcrcError(
                        f"{self.path} has contours that belong to none of its structures. Export "
                        "it again."
                    )
                contour_lists.append((number, contours))
        return contour_lists

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        with decoding(self.path):
            drawn_numbers = dict(self._contour_lists)
            return tuple(
                Region(
                    str(roi.get("ROIName") or ""),
                    number,
                    number in drawn_numbers,
                    text(roi, "ROIGenerationAlgorithm") == "AUTOMATIC",
                )
                for number, roi in self._rois
            )

    def voxels(self, chosen: Collection[Region]) -> NDArray[Any]:
        with decoding(self.path):
            for items in (self._rois, self._contour_lists):
                self._require_unique(chosen, [number for number, _ in items], "ROINumber")
            contours = {region: list(self._read_contours(region)) for region in chosen}
        spreads = [np.ptp(c.vertices, axis=0) for roi in contours.values() for c in roi]
        flat = [axis for axis in (2, 1, 0) if all(own[axis] <= 2 * _IN_PLANE for own in spreads)]
        if not flat or (self.series and flat[0] != 2):
            raise self._misfit("has contours that lie across the slices")
        axes = [flat[0], *(axis for axis in (2, 1, 0) if axis != flat[0])]
        masks = (self._rasterize_roi(region, roi, axes) for region, roi in contours.items() if roi)
        if (mask := next(masks, None)) is None:
            return np.zeros_like(self.grid.array, bool)
        for other_mask in masks:
            mask |= other_mask
        return mask.transpose(np.argsort(axes))

    def _read_contours(self, region: Region) -> Iterator[_Contour]:
        self._require_frame(text(dict(self._rois)[region.number], "ReferencedFrameOfReferenceUID"))
        to_voxels = np.linalg.inv(self.lps)
        error_per_step = np.abs(to_voxels[:3, :3]).sum(axis=1) * 0.501
        for item in dict(self._contour_lists).get(region.number, ()):
            if (geometric_type := text(item, "ContourGeometricType")) not in _GEOMETRIC_TYPES:
                raise FedcrcError(
                    f"{self.path} has open lines ({geometric_type:.32}) in {region.name}, which "
                    "enclose nothing. Close them."
                )
            positions = numbers(item, "ContourData").reshape(-1, 3)
            vertices = positions @ to_voxels[:3, :3].T + to_voxels[:3, 3]
            vertex_count = numbers(item, "NumberOfContourPoints").item()
            if len(vertices) != vertex_count or not np.all(np.abs(vertices) < _FAR):
                raise ValueError
            if vertex_count:
                has_one_decimal = np.abs(positions - positions.round(1)).max() < 1e-9
                rounding_step = 0.1 if has_one_decimal else 0.01  # mm
                yield _Contour(geometric_type, vertices, rounding_step * error_per_step)

    def _rasterize_roi(self, region: Region, contours: list[_Contour], axes: list[int]) -> Mask:
        """Return the ROI's mask, whose axes are the grid's `axes`: slice, row and column."""
        mask = np.zeros([self.grid.array.shape[axis] for axis in axes], bool)
        closed_contours = [contour for contour in contours if contour.geometric_type != "POINT"]
        polygons: dict[int, list[Floats]] = defaultdict(list)
        for contour in closed_contours:
            index = self._find_slice(vertices := contour.vertices[:, axes], mask.shape)
            polygon = np.ascontiguousarray(vertices[:, :0:-1])
            polygons[index].append(snap_vertices(polygon, contour.rounding_error[axes[:0:-1]]))
        is_xor = any(contour.geometric_type == "CLOSEDPLANAR_XOR" for contour in contours)
        for index, slice_polygons in polygons.items():
            (fill_xor if is_xor else fill_closed)(slice_polygons, mask[index])
        if not (indices := [index for index in sorted(polygons) if mask[index].any()]):
            raise FedcrcError(
                f"{self.path} has a structure whose contours surround no voxel's centre, so it "
                "would be taken for empty. Draw it larger, or list the case in data.exclude."
            )
        # One gap among many slices is a model's miss. The census reports it in a reference.
        if not self.header.is_ours and 2 * count_skipped_gaps(mask, indices) >= len(indices):
            raise self._misfit(
                f"has contours of {region.name} on none but every few slices",
                "Interpolate between them, or give",
            )
        for contour in contours:
            if contour.geometric_type == "POINT":
                voxels = np.rint(contour.vertices[:, axes]).astype(int)
                mask[*voxels[np.all((voxels >= 0) & (voxels < mask.shape), axis=1)].T] = True
        return mask

    def _find_slice(self, vertices: Floats, shape: tuple[int, ...]) -> int:
        """Return the slice of a contour with vertices (slice, row, column), if it fits `shape`."""
        index: int = round(vertices[0, 0])
        if np.abs(vertices[:, 0] - index).max() > _IN_PLANE:
            raise self._misfit("has contours between the slices")
        plane_shape = np.array(shape[1:])
        # Past the image there is nothing to predict, but past a cropped prediction there is.
        overhang = np.maximum(plane_shape / 10, _CLIPPED_PIXEL_COUNT) if self.series else 1
        in_plane = vertices[:, 1:]
        is_outside = np.any((in_plane < -overhang) | (in_plane > plane_shape - 1 + overhang))
        if not 0 <= index < shape[0] or is_outside:
            raise self._misfit("has contours beyond the ends")
        return index


class Segmentation(_Object):
    @property
    def fractional(self) -> bool:
        return self.header.fractional

    @cached_property
    def _data(self) -> Dataset:
        data = opened(self.path, pixels=True)
        check_size(self.path, (data.Rows, data.Columns))
        if (
            len(data.PerFrameFunctionalGroupsSequence) != int(data.NumberOfFrames)
            or not data.PixelData
        ):
            raise ValueError
        return data

    @cached_property
    def _owners(self) -> list[int] | None:
        """Each frame's segment. A label map's frames hold all."""
        if text(self._data, "SegmentationType") == "LABELMAP":
            return None
        frames = range(int(self._data.NumberOfFrames))
        return [
            self._group(i, "SegmentIdentificationSequence").ReferencedSegmentNumber for i in frames
        ]

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        with decoding(self.path):
            if self._owners is None:
                drawn = set().union(
                    *(labels_in(frame) for frame in decode_frames(self._data, self.path))
                )
            else:
                drawn = set(self._owners)
            return tuple(
                Region(
                    str(one.get("SegmentLabel") or ""),
                    number,
                    number in drawn,
                    text(one, "SegmentAlgorithmType") == "AUTOMATIC",
                )
                for one in self._data.SegmentSequence
                if (number := one.SegmentNumber) and number != self._data.get("PixelPaddingValue")
            )

    def voxels(self, chosen: Collection[Region]) -> NDArray[Any]:
        """Booleans; or, of a fractional one, a map in which the segments add up."""
        self._require_frame(self.header.frame)
        self._require_unique(chosen, [region.number for region in self.regions], "SegmentNumber")
        wanted = [region.number for region in chosen]
        with decoding(self.path):
            owners = self._owners or wanted[:1] * int(self._data.NumberOfFrames)
            if not (frames := [i for i, owner in enumerate(owners) if owner in wanted]):
                return np.zeros_like(self.grid.array, np.uint8 if self.fractional else bool)
            affine, slices = self._placed(frames)
            check_size(self.path, shape := (max(slices) + 1, self._data.Rows, self._data.Columns))
            stack = np.zeros(shape, np.uint8 if self.fractional else bool)
            top = int(self._data.MaximumFractionalValue) if self.fractional else 1
            for index, frame in zip(
                slices, decode_frames(self._data, self.path, frames), strict=True
            ):
                if self.fractional:
                    if np.any((frame > top) & (frame < frame.max())):
                        raise FedcrcError(
                            f"{self.path} holds values up to {frame.max()}, above its "
                            f"MaximumFractionalValue of {top}. Export it again."
                        )
                    stack[index] = np.minimum(stack[index] + frame.astype(np.int32), top)
                else:
                    stack[index] |= frame != 0 if self._owners else np.isin(frame, wanted)
        values = stack / np.float32(top) if self.fractional and top != 255 else stack
        own = Volume(values.T, LPS_TO_RAS @ affine)
        return lined_up(
            own, self.path, self.grid, Path(self.series.path if self.series else self.place), "any"
        ).array

    def _group(self, frame: int, keyword: str) -> Any:
        own = self._data.PerFrameFunctionalGroupsSequence[frame]
        return (own if keyword in own else self._data.SharedFunctionalGroupsSequence[0])[keyword][0]

    def _placed(self, frames: list[int]) -> tuple[Affine, list[int]]:
        """These frames' geometry as a stack with the grid's slices, and their places in it."""
        groups = ("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence")
        planes = np.array([plane_of(*(self._group(i, g) for g in groups)) for i in frames], float)
        affine = plane_affine(planes[0])
        steps = np.abs(affine[:3, 2] @ self.lps[:3, :3])
        affine[:3, 2] *= (step := steps.max())
        offsets = np.linalg.solve(affine[:3, :3], (planes[:, :3] - planes[0, :3]).T)
        slices = offsets[2].round().astype(int)
        alike = np.allclose(planes[:, 3:], planes[0, 3:], atol=1e-4, rtol=0)
        if not alike or np.abs([*offsets[:2], offsets[2] - slices]).max() > _IN_PLANE:
            raise self._misfit("has frames that are not on the slices")
        measures = self._group(frames[0], groups[2])
        stated = numbers(measures, "SpacingBetweenSlices")
        if not (stated.size or self.is_on_own_series):
            stated = numbers(measures, "SliceThickness")
        if abs(stated.sum()) > 1.5 * step and 1 not in np.diff(np.unique(slices)):
            raise self._misfit("has thicker slices than those")
        affine[:3, 3] += slices.min() * affine[:3, 2]
        return affine, (slices - slices.min()).tolist()
