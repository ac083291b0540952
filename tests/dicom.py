"""Synthetic DICOM, made without fedcrc: series, structure sets, and highdicom's segmentations."""

import subprocess
import sys
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import SimpleITK as sitk
from pydicom import dcmread, uid
from pydicom.sr.codedict import codes

from fedcrc.data import formats
from fedcrc.data.masks import mask_of
from simulations.synthetic_series import SHAPE, decimals, item, lps, stored, write_series
from tests.helpers import blob

FEET_FIRST, PRONE = np.diag([-1.0, 1, -1]), np.diag([-1.0, -1, 1])


def strips(mask):
    """A rectangle around each run of voxels: contours that owe nothing to fedcrc's."""
    edges = np.diff(np.pad(mask, ((1, 1), (0, 0), (0, 0))).astype(int), axis=0).T
    for (k, y, left), (_, _, right) in zip(
        np.argwhere(edges > 0), np.argwhere(edges < 0), strict=True
    ):
        xs, ys = (left - 0.4, right - 0.6), (y - 0.4, y + 0.4)
        yield np.array([(xs[0], ys[0], k), (xs[1], ys[0], k), (xs[1], ys[1], k), (xs[0], ys[1], k)])


def of_study(first):
    keys = ("SpecificCharacterSet", "PatientName", "PatientID", "StudyInstanceUID", "StudyDate")
    return {key: first.get(key) for key in keys} | {"SOPInstanceUID": uid.generate_uid()}


def write_rtstruct(
    path, slices, structures, affine=None, way="MANUAL", kind="CLOSED_PLANAR", **more
):
    """Each structure is a mask, or a list of contours in voxels."""
    affine, first = lps() if affine is None else affine, slices[0]

    def contour(points):
        values = decimals(np.asarray(points) @ affine[:3, :3].T + affine[:3, 3])
        return item(
            ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=values
        )

    series = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID)])
    frame = first.FrameOfReferenceUID
    data = item(
        **of_study(first),
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        Manufacturer="Synthetic",
        StructureSetLabel=way.title(),
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[series])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=n,
                ROIName=name,
                ReferencedFrameOfReferenceUID=frame,
                ROIGenerationAlgorithm=way,
            )
            for n, name in enumerate(structures, 1)
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=n,
                ContourSequence=[*map(contour, own if isinstance(own, list) else strips(own))],
            )
            for n, own in enumerate(structures.values(), 1)
        ],
    )
    data.update(more)
    return stored(data, path)


def write_seg(path, slices, structures, kind="BINARY", way="MANUAL", **more):
    tissue = codes.SCT.Tissue
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "net", codes.DCM.ArtificialIntelligence, "1"
    )
    described = [
        highdicom.seg.SegmentDescription(
            n, name, tissue, tissue, way, None if way == "MANUAL" else algorithm
        )
        for n, name in enumerate(structures, 1)
    ]
    frames = np.stack([own.T for own in structures.values()], axis=-1)
    made = highdicom.seg.Segmentation(
        slices,
        frames,
        kind,
        described,
        uid.generate_uid(),
        3,
        uid.generate_uid(),
        1,
        "Synthetic",
        "net",
        "1",
        "1",
        **more,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    made.save_as(path)
    return path


def edit(path, **values):
    (data := dcmread(path)).update(values)
    data.save_as(path)


def write_study(root, count, seed=0, names=("GTV",), soft=False, twin=None):
    """An export with a truth and a prediction for each patient, and as NIfTI in `twin`."""
    rng = np.random.default_rng(seed)
    for i in range(count):
        values, mask = blob(rng, SHAPE)
        values, case = np.round(values * 255).astype(np.uint8), f"case{seed}x{i:02}"
        slices = write_series(root / case / "CT", patient=f"MRN47{seed}x{i}")
        body = [[(1, 1, k), (24, 1, k), (24, 20, k), (1, 20, k)] for k in range(SHAPE[2])]
        write_rtstruct(root / case / "RS1", slices, {"Body": body, names[i % len(names)]: mask})
        if soft:
            write_seg(
                root / case / "auto.dcm",
                slices,
                {names[0]: values / 255},
                "FRACTIONAL",
                "AUTOMATIC",
            )
        else:
            write_rtstruct(
                root / case / "auto.dcm", slices, {names[0]: values > 127}, way="AUTOMATIC"
            )
        if twin:
            save_nifti(twin / "masks" / f"{case}.nii.gz", mask)
            save_nifti(twin / "model" / f"{case}.nii.gz", values if soft else values > 127)
    return ["data=dicom", f"data.root={root}"]


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = array.astype(np.uint8) if array.dtype == bool else array
    ras = np.diag([-1, -1, 1, 1]) @ (lps() if affine is None else affine)
    nibabel.save(nibabel.Nifti1Image(array, ras), path)


def tool(name, *words):
    done = subprocess.run(
        [Path(sys.executable).with_name(name), *map(str, words)],
        capture_output=True,
        text=True,
        errors="replace",
    )
    return done.stdout + done.stderr


def by_itk(path, series):
    """Another tool's mask, on the series' grid. Nothing is interpolated."""
    grid = sitk.Image(series.shape, sitk.sitkUInt8)
    steps = np.linalg.norm(series.lps[:3, :3], axis=0)
    grid.SetSpacing(steps.tolist())
    grid.SetOrigin(series.lps[:3, 3].tolist())
    grid.SetDirection((series.lps[:3, :3] / steps).ravel().tolist())
    image = sitk.Resample(sitk.ReadImage(path), grid, interpolator=sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(image).T > 0


def read_mask(path, series, *names):
    """By fedcrc."""
    return mask_of(formats.read(path, [series]), names or None)[0].array
