"""A synthetic CT series in DICOM, for the tests and the benchmarks."""

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import format_number_as_ds

SHAPE, SPACING = (26, 22, 12), (1.0, 1.5, 2.0)  # columns, rows, slices
AXIAL = np.eye(3)


def item(**values):
    data = Dataset()
    data.update(values)
    return data


def decimals(values):
    return [format_number_as_ds(round(float(value), 7)) for value in np.ravel(values)]


def lps(directions=AXIAL, spacing=SPACING, origin=(-10.5, 20.25, -300)):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions * np.array(spacing), origin
    return affine


def stored(data, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    data.save_as(path, enforce_file_format=True)
    return path


def write_series(
    folder, affine=None, shape=SHAPE, patient="MRN4711", pixels=None, heights=None, **more
):
    """Its slices, in order. Their files' names and numbers are not."""
    affine, rng = lps() if affine is None else affine, np.random.default_rng(0)
    pixels = np.zeros(shape) if pixels is None else pixels
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    common = {
        key: uid.generate_uid()
        for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    common |= dict.fromkeys(
        ("PatientSex", "ReferringPhysicianName", "PositionReferenceIndicator"), ""
    )
    slices = []
    for k, number in enumerate(rng.permutation(shape[2]).tolist()):
        data = item(
            SpecificCharacterSet="ISO_IR 100",
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=uid.generate_uid(),
            Modality="CT",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            PatientName="Müller^Synthetica",
            PatientID=patient,
            PatientBirthDate="19470311",
            StudyDate="20260219",
            StudyTime="101500",
            StudyID="ST815",
            AccessionNumber="ACC2342",
            SeriesNumber=2,
            InstanceNumber=number,
            ImagePositionPatient=decimals(
                (affine @ [0, 0, k if heights is None else heights[k], 1])[:3]
            ),
            ImageOrientationPatient=decimals((affine[:3, :2] / steps[:2]).T),
            PixelSpacing=decimals(steps[1::-1]),
            SliceThickness=decimals(steps[2]),
            Columns=shape[0],
            Rows=shape[1],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=0,
            RescaleIntercept=-1000,
            RescaleSlope=1,
            PixelData=(pixels[:, :, k].T + 1000).astype("<u2").tobytes(),
        )
        data.update(common | more)
        stored(data, folder / f"IM{number}")
        slices.append(data)
    return slices
