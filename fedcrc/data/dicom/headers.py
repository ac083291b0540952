"""What pairing needs of each DICOM file. No pixel and no contour is decoded for it."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataelem import RawDataElement

from fedcrc.core.levels import Floats
from fedcrc.data.dicom import MAKER, decoding, is_dicom
from fedcrc.data.names import files_under
from fedcrc.errors import FedcrcError, complain, reading_files
from fedcrc.storage import digest, file_digest

_IMAGES = ("CT", "MR", "PT")
_SLICE_CLASSES = (
    uid.CTImageStorage,
    uid.MRImageStorage,
    uid.PositronEmissionTomographyImageStorage,
)
_LABEL_MAP_CLASS = "1.2.840.10008.5.1.4.1.1.66.7"
_OBJECT_TYPES: dict[str, str] = {
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.SegmentationStorage: "SEG",
    _LABEL_MAP_CLASS: "SEG",
    **dict.fromkeys(_SLICE_CLASSES, "image"),
}


@dataclass(frozen=True)
class Header:
    path: Path
    instance: str
    patient: str  # a digest, which is empty if the file names none
    frame: str  # of reference


@dataclass(frozen=True)
class Slice(Header):
    series: str
    modality: str
    shape: tuple[int, int]  # columns, rows
    # Its position, the directions of a row and of a column, and the steps along those two.
    plane: tuple[float, ...] | None
    thickness: float
    is_lossy: bool  # it has undergone lossy compression


@dataclass(frozen=True)
class Drawn(Header):
    """A structure set or a segmentation."""

    kind: Literal["rtstruct", "seg"]
    series: frozenset[str]  # that it was drawn on
    slices: int  # of that series, as far as it lists them
    names: tuple[str, ...]
    ways: frozenset[str]  # in which it says that its structures were made, such as MANUAL
    approval: str
    fractional: bool
    maker: str
    software: str  # its version
    titles: tuple[str, ...]  # by which a person would tell it from another
    source_instances: frozenset[str]  # where it lists several series: the slices that it is on

    @property
    def automatic(self) -> bool:
        """By its own account, all of it, and nobody has approved it."""
        return self.ways == {"AUTOMATIC"} and self.approval != "APPROVED"

    @property
    def is_prediction(self) -> bool:
        """By its own account. A fractional SEG is one, unless it is marked as manual."""
        return self.automatic or (self.fractional and self.ways != {"MANUAL"})

    @property
    def by_a_person(self) -> bool:
        return self.approval == "APPROVED" or not self.ways <= {"AUTOMATIC", ""}

    @property
    def is_ours(self) -> bool:
        return self.maker.startswith(f"{MAKER} ")


def text(data: Dataset, keyword: str) -> str:
    """A value in ASCII, such as a UID, without pydicom's slow and talkative checks."""
    element: Any = data.get_item(tag_for_keyword(keyword))  # type: ignore[arg-type]
    value = element.value if element is not None else None
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value or "")).strip("\0 ")


def numbers(data: Dataset, keyword: str) -> Floats:
    """A decimal string's values. pydicom would make an object of each."""
    words = text(data, keyword)
    return np.array(words.split("\\") if words else [], float)


def plane_of(
    position: Dataset, orientation: Dataset, measures: Dataset
) -> tuple[float, ...] | None:
    between_rows_then_columns = numbers(measures, "PixelSpacing")
    parts = (
        numbers(position, "ImagePositionPatient"),
        numbers(orientation, "ImageOrientationPatient"),
        between_rows_then_columns[::-1],
    )
    known = [len(own) for own in parts] == [3, 6, 2] and np.isfinite(np.concatenate(parts)).all()
    return tuple(np.concatenate(parts).tolist()) if known else None


def opened(path: Path, pixels: bool = False) -> Dataset:
    return _require_complete(dcmread(path, stop_before_pixels=not pixels, force=True))


def _require_complete(data: Dataset) -> Dataset:
    """pydicom takes a file that ends within a value for a whole one."""
    last = data.get_item(max(data.keys()))
    if isinstance(last, RawDataElement) and len(last.value or b"") < last.length < 2**32 - 1:
        raise EOFError
    return data


def _decode_text(data: Dataset, keyword: str) -> str:
    """Return a value in the file's character set (PS3.5 6.1)."""
    if (value := text(data, keyword)).isascii() and "\N{ESCAPE}" not in value:
        return value
    return unicodedata.normalize("NFC", str(data[keyword].value)).strip()


def _get_object_type(data: Dataset) -> str | None:
    """Return "RTSTRUCT", "SEG" or "image" by the SOP class, or None for what is not read."""
    sop_class = text(data, "SOPClassUID") or text(data.file_meta, "MediaStorageSOPClassUID")
    modality = text(data, "Modality")
    if sop_class in _OBJECT_TYPES:
        return _OBJECT_TYPES[sop_class]
    if not sop_class and modality in ("RTSTRUCT", "SEG"):
        return modality
    if not (sop_class or modality):
        raise EOFError
    # Enhanced images are refused later, by name. Secondary captures count if they have a position.
    has_geometry = "ImagePositionPatient" in data or "PerFrameFunctionalGroupsSequence" in data
    is_image = "Rows" in data and "SpectroscopyData" not in data
    return "image" if modality in _IMAGES and is_image and has_geometry else None


def header(path: Path) -> Slice | Drawn | None:
    """None for a plan, a dose, a scout view and all else."""
    with reading_files():
        stat = path.stat()
    return _header(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=2**17)  # each of a run's structures lists the files anew
def _header(path: Path, _: object) -> Slice | Drawn | None:
    with decoding(path):
        data = dcmread(path, stop_before_pixels=True, force=True)
        if (object_type := _get_object_type(data)) is None:
            return None
        _require_complete(data)
        person = _decode_text(data, "PatientID") or _decode_text(data, "PatientName").strip("^")
        common = path, text(data, "SOPInstanceUID"), digest(person) if person else ""
        if object_type != "image":
            return (_structure_set if object_type == "RTSTRUCT" else _segmentation)(data, *common)
        if "LOCALIZER" in text(data, "ImageType"):
            return None
        single = numbers(data, "NumberOfFrames").sum() <= 1
        return Slice(
            *common,
            text(data, "FrameOfReferenceUID"),
            text(data, "SeriesInstanceUID"),
            text(data, "Modality"),
            (data.Columns, data.Rows),
            plane_of(data, data, data) if single else None,
            float(numbers(data, "SliceThickness").sum()),
            text(data, "LossyImageCompression") == "01",
        )


def _structure_set(data: Dataset, path: Path, instance: str, patient: str) -> Drawn:
    regions = data.get("StructureSetROISequence") or []
    series = _get_items(
        data,
        "ReferencedFrameOfReferenceSequence",
        "RTReferencedStudySequence",
        "RTReferencedSeriesSequence",
    )
    source_path = ("ROIContourSequence", "ContourSequence", "ContourImageSequence")
    source_instances = _get_instances(data, *source_path) if len(series) > 1 else frozenset()
    uids, slices = _referred_to(series, "ContourImageSequence", source_instances)
    described = _described(data, "StructureSetLabel", "StructureSetName")
    return Drawn(
        path,
        instance,
        patient,
        text(regions[0], "ReferencedFrameOfReferenceUID") if regions else "",
        "rtstruct",
        uids,
        slices,
        tuple(str(one.get("ROIName") or "") for one in regions),
        frozenset(text(one, "ROIGenerationAlgorithm") for one in regions),
        text(data, "ApprovalStatus"),
        False,
        *described,
        source_instances,
    )


def _segmentation(data: Dataset, path: Path, instance: str, patient: str) -> Drawn:
    segments = [one for one in data.SegmentSequence if one.SegmentNumber]  # 0 is the background
    series = data.get("ReferencedSeriesSequence") or []
    source_path = (
        "PerFrameFunctionalGroupsSequence",
        "DerivationImageSequence",
        "SourceImageSequence",
    )
    source_instances = _get_instances(data, *source_path) if len(series) > 1 else frozenset()
    uids, slices = _referred_to(series, "ReferencedInstanceSequence", source_instances)
    described = _described(data, "ContentLabel", "ContentDescription")
    return Drawn(
        path,
        instance,
        patient,
        text(data, "FrameOfReferenceUID"),
        "seg",
        uids,
        slices,
        tuple(str(one.get("SegmentLabel") or "") for one in segments),
        frozenset(text(one, "SegmentAlgorithmType") for one in segments),
        "",
        text(data, "SegmentationType") == "FRACTIONAL",
        *described,
        source_instances,
    )


def _get_items(data: Dataset, *keywords: str) -> list[Dataset]:
    """Return the items of the innermost of the nested sequences `keywords`."""
    items = [data]
    for keyword in keywords:
        items = [child for item in items for child in item.get(keyword) or ()]
    return items


def _get_instances(data: Dataset, *keywords: str) -> frozenset[str]:
    """Return the instance UIDs that the nested sequences `keywords` refer to."""
    return frozenset(text(item, "ReferencedSOPInstanceUID") for item in _get_items(data, *keywords))


def _referred_to(
    series: list[Dataset], slices: str, source_instances: frozenset[str]
) -> tuple[frozenset[str], int]:
    """Return the UIDs of the series that hold `source_instances`, and their least slice count."""
    instances = {text(s, "SeriesInstanceUID"): _get_instances(s, slices) for s in series}
    used = {key: uids for key, uids in instances.items() if uids & source_instances} or instances
    return frozenset(used) - {""}, min(map(len, used.values()), default=0)


def _described(data: Dataset, *labels: str) -> tuple[str, str, tuple[str, ...]]:
    maker = " ".join(str(data.get(key) or "") for key in ("Manufacturer", "ManufacturerModelName"))
    titles = (str(data.get(key) or "") for key in (*labels, "SeriesDescription"))
    software = text(data, "SoftwareVersions")
    version_title = software and f"version {software}"
    return maker, software, tuple(filter(None, (*titles, maker.strip(), version_title)))


def headers_under(root: Path, is_required: Callable[[Path], bool]) -> list[Slice | Drawn]:
    """Of every DICOM file in any folder. An instance that was exported twice counts once.

    A file that cannot be read is reported if `is_required` accepts its path.
    """
    found: dict[str, Slice | Drawn] = {}
    for path in filter(is_dicom, files_under(root)):
        try:
            own = header(path)
        except FedcrcError as error:
            if is_required(path):
                complain(*error.args)
            continue
        if own:
            # Copies of an object may have been edited since, so those are told apart by content.
            content = file_digest(path) if isinstance(own, Drawn) else (own.series, own.plane)
            found.setdefault(digest(own.instance, content), own)
    return list(found.values())
