"""Outlines as a new structure set or segmentation in their patient's study."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import DataElement, Dataset, FileMetaDataset, uid
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.tag import Tag

from fedcrc import __version__
from fedcrc.core.case import Mask
from fedcrc.data.dicom import MAKER, decoding
from fedcrc.data.dicom.contours import trace
from fedcrc.data.dicom.headers import opened, text
from fedcrc.data.dicom.series import Series

REFERRED = "REVIEW"  # it goes first, since planning systems cut names short
_NOT_APPROVED = "Automatic and unapproved. Research software, not a medical device."
# The source's, and empty where it has none; then those that are left out where it has none.
_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
_COPIED_IF_THERE = ("IssuerOfPatientID", "StudyDescription")
_LOSSY_KEYWORDS = [f"LossyImageCompression{suffix}" for suffix in ("", "Ratio", "Method")]
_COLOURS = ((0, 114, 178), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233))
_RED = (255, 0, 0)
_STUDY = "1.2.840.10008.3.1.2.3.1"  # the class by which structure sets refer to a study


@dataclass(frozen=True, eq=False)
class Outlined:
    """One structure, kept small until the case's others are drawn."""

    name: str
    description: str
    referred: bool
    slices: dict[int, Any]  # packed bits, of those that are not empty

    @classmethod
    def of(cls, name: str, description: str, referred: bool, mask: Mask) -> Outlined:
        """`mask` is on the series' grid."""
        used = np.flatnonzero(mask.any(axis=(0, 1))).tolist()
        slices = {k: np.packbits(mask[:, :, k].T, axis=None, bitorder="little") for k in used}
        return cls(
            f"{REFERRED} {name}"[:64] if referred else name, description[:1024], referred, slices
        )

    def plane(self, index: int, series: Series) -> Mask:
        """Rows by columns."""
        columns, rows, _ = series.shape
        packed = self.slices.get(index, np.zeros(1, np.uint8))
        return (
            np.unpackbits(packed, count=rows * columns, bitorder="little")
            .view(bool)
            .reshape(rows, columns)
        )


def write(kind: str, series: Series, outlines: Sequence[Outlined], path: Path) -> None:
    """`kind` is "rtstruct" or "seg". The object's own UIDs are new; its source is only read."""
    with decoding(series.files[0]):
        source = opened(series.files[0])
        data = _in_study(source, any(one.referred for one in outlines))
    images = [
        _item(ReferencedSOPClassUID=text(source, "SOPClassUID"), ReferencedSOPInstanceUID=one)
        for one in series.instances
    ]
    (_structure_set if kind == "rtstruct" else _segmentation)(data, series, images, outlines)
    words = "".join(
        [
            *(str(one.value) for one in data if one.VR != "SQ" and one.keyword != "PixelData"),
            *(one.name + one.description for one in outlines),
        ]
    )
    data.SpecificCharacterSet = "ISO_IR 100" if max(words) <= "\xff" else "ISO_IR 192"
    data.file_meta = FileMetaDataset()
    # With explicit types, a contour could hold only 64 kB.
    implicit = kind == "rtstruct"
    data.file_meta.TransferSyntaxUID = (
        uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    )
    data.save_as(path, enforce_file_format=True, overwrite=False)


def _item(**values: Any) -> Dataset:
    return _with(Dataset(), **values)


def _with(data: Dataset, **values: Any) -> Dataset:
    """What is copied from the source stays as it is there, valid or not."""
    for keyword, value in values.items():
        data.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))
    return data


def _decimals(values: Any) -> list[str]:
    return [f"{value + 0.0:.9g}" for value in np.ravel(values).round(9).tolist()]


def _in_study(source: Dataset, referred: bool) -> Dataset:
    data = _item(
        **{
            key: source.get(key)
            for key in (*_COPIED, *(k for k in _COPIED_IF_THERE if k in source))
        }
    )
    now = datetime.now()
    return _with(
        data,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        SeriesNumber=9000,
        InstanceNumber=1,
        SeriesDescription=(f"{REFERRED} " if referred else "") + f"{MAKER} automatic, unapproved",
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        Manufacturer=MAKER,
        ManufacturerModelName=MAKER,
        DeviceSerialNumber="0",
        SoftwareVersions=__version__,
    )


def _label(outlines: Sequence[Outlined]) -> str:
    return (f"{REFERRED} " if any(one.referred for one in outlines) else "") + MAKER


def _structure_set(
    data: Dataset, series: Series, images: list[Dataset], outlines: Sequence[Outlined]
) -> None:
    on = _item(SeriesInstanceUID=series.uid, ContourImageSequence=images)
    study = _item(
        ReferencedSOPClassUID=_STUDY,
        ReferencedSOPInstanceUID=data.StudyInstanceUID,
        RTReferencedSeriesSequence=[on],
    )
    numbered = list(enumerate(outlines, 1))
    promise = (
        "Each structure's description has its promise, which holds alone."
        if outlines[1:]
        else outlines[0].description
    )
    _with(
        data,
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        OperatorsName=None,
        StructureSetLabel=_label(outlines),
        StructureSetName=data.SeriesDescription,
        StructureSetDescription=f"{_NOT_APPROVED} {promise}"[:1024],
        StructureSetDate=data.InstanceCreationDate,
        StructureSetTime=data.InstanceCreationTime,
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=series.frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=series.frame,
                ROIName=one.name,
                ROIDescription=one.description,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for number, one in numbered
        ],
        ROIContourSequence=[_contours(number, one, series, images) for number, one in numbered],
        RTROIObservationsSequence=[
            _item(
                ObservationNumber=n,
                ReferencedROINumber=n,
                RTROIInterpretedType=None,
                ROIInterpreter=None,
            )
            for n, _ in numbered
        ],
    )


def _contours(number: int, one: Outlined, series: Series, images: list[Dataset]) -> Dataset:
    contours, lps = [], series.lps
    for index in one.slices:
        for corners in trace(one.plane(index, series)):
            points = corners @ lps[:3, :2].T + (index * lps[:3, 2] + lps[:3, 3])
            contour = _item(
                ContourImageSequence=[images[index]],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            written = ("%.4f\\" * points.size % tuple(points.ravel().tolist()))[:-1].encode()
            # As bytes, or pydicom would make an object of each number. The file states no types.
            contour.add_new("ContourData", "OB", written + b" " * (len(written) % 2))
            contours.append(contour)
    colour = _RED if one.referred else _COLOURS[(number - 1) % len(_COLOURS)]
    item = _item(ReferencedROINumber=number, ROIDisplayColor=list(colour))
    return _with(item, ContourSequence=contours) if contours else item


def _code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [_item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _segmentation(
    data: Dataset, series: Series, images: list[Dataset], outlines: Sequence[Outlined]
) -> None:
    """Binary, with a frame for each slice of each structure. An empty structure gets one."""
    frames = [(n, one, k) for n, one in enumerate(outlines, 1) for k in one.slices or [0]]
    steps = np.linalg.norm(series.lps[:3, :3], axis=0)
    organisation = uid.generate_uid(None)
    dimensions = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    measures = _item(
        PixelSpacing=_decimals(steps[1::-1]),
        SliceThickness=_decimals(steps[2]),
        SpacingBetweenSlices=_decimals(steps[2]),
    )
    facing = _item(ImageOrientationPatient=_decimals((series.lps[:3, :2] / steps[:2]).T))
    ranks = {index: rank for rank, index in enumerate(sorted({k for _, _, k in frames}), 1)}
    _with(
        data,
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        ImageType=["DERIVED", "PRIMARY"],
        ContentDate=data.InstanceCreationDate,
        ContentTime=data.InstanceCreationTime,
        ContentLabel=_label(outlines).upper().replace(" ", "_"),
        ContentDescription=data.SeriesDescription,
        ContentCreatorName=None,
        SegmentationType="BINARY",
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        LossyImageCompression="00",
        Columns=series.shape[0],
        Rows=series.shape[1],
        NumberOfFrames=len(frames),
        ReferencedSeriesSequence=[
            _item(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=images)
        ],
        DimensionOrganizationSequence=[_item(DimensionOrganizationUID=organisation)],
        DimensionIndexSequence=[
            _item(
                DimensionOrganizationUID=organisation,
                DimensionIndexPointer=Tag(index),
                FunctionalGroupPointer=Tag(group),
            )
            for index, group in dimensions.items()
        ],
        SegmentSequence=[_segment(number, one) for number, one in enumerate(outlines, 1)],
        SharedFunctionalGroupsSequence=[
            _item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[facing])
        ],
        PerFrameFunctionalGroupsSequence=[
            _frame(n, ranks[k], series.lps @ [0, 0, k, 1], images[k]) for n, _, k in frames
        ],
    )
    if series.lossy_file:  # PS3.3 C.8.20.2.2
        with decoding(series.lossy_file):
            source = opened(series.lossy_file)
            _with(data, **{key: source[key].value for key in _LOSSY_KEYWORDS if key in source})
    data.add_new("PixelData", "OB", _packed((one.plane(k, series) for _, one, k in frames)))


def _segment(number: int, one: Outlined) -> Dataset:
    tissue = _code("85756007", "SCT", "Tissue")
    return _item(
        SegmentNumber=number,
        SegmentLabel=one.name,
        SegmentDescription=f"{_NOT_APPROVED} {one.description}"[:1024],
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=MAKER,
        SegmentedPropertyCategoryCodeSequence=tissue,
        SegmentedPropertyTypeCodeSequence=tissue,
    )


def _frame(segment: int, rank: int, position: Any, image: Dataset) -> Dataset:
    purpose = _code("121322", "DCM", "Source image for image processing operation")
    source = _item(
        **{one.keyword: one.value for one in image}, PurposeOfReferenceCodeSequence=purpose
    )
    derived = _item(
        SourceImageSequence=[source], DerivationCodeSequence=_code("113076", "DCM", "Segmentation")
    )
    return _item(
        DerivationImageSequence=[derived],
        FrameContentSequence=[_item(DimensionIndexValues=[segment, rank])],
        PlanePositionSequence=[_item(ImagePositionPatient=_decimals(position[:3]))],
        SegmentIdentificationSequence=[_item(ReferencedSegmentNumber=segment)],
    )


def _packed(planes: Iterator[Mask]) -> bytes:
    """Frames follow each other bit by bit, so eight of any size fill whole bytes."""
    packed = io.BytesIO()
    while eight := list(islice(planes, 8)):
        packed.write(np.packbits(eight, axis=None, bitorder="little").tobytes())
    return packed.getvalue() + bytes(packed.tell() % 2)
