"""DICOM files as other writers encode them."""

import numpy as np
import pytest
from pydicom import dcmread, uid

from fedcrc import FedcrcError
from fedcrc.data.dicom.export import scans_under, series_at
from fedcrc.data.dicom.headers import header
from fedcrc.data.dicom.writing import Outlined, write
from simulations.synthetic_series import SHAPE, item, stored, write_series
from tests.dicom import edit, read_mask, write_rtstruct, write_seg


def create_mask(shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[5:12, 4:9, 2:7] = True
    return mask


@pytest.fixture
def slices(tmp_path):
    return write_series(tmp_path / "CT")


def read_gtv(path):
    return read_mask(path, series_at(path.parent / "CT"), "GTV")


def test_a_fractional_reference_of_0_and_1_is_binary(tmp_path, slices):
    path = write_seg(tmp_path / "seg", slices, {"GTV": create_mask() / 255}, "FRACTIONAL")
    assert dcmread(path).pixel_array.max() == 1
    assert np.array_equal(read_gtv(path), create_mask())


def test_a_graded_fractional_reference_below_half_is_refused(tmp_path, slices):
    values = create_mask() * np.linspace(0.1, 0.4, SHAPE[2])
    with pytest.raises(FedcrcError, match="fractional"):
        read_gtv(write_seg(tmp_path / "seg", slices, {"GTV": values}, "FRACTIONAL"))


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.RLELossless])
def test_compressed_frames_are_decoded(tmp_path, slices, syntax):
    structures = {"GTV": create_mask() * 0.8}
    path = write_seg(tmp_path / "seg", slices, structures, "FRACTIONAL", transfer_syntax_uid=syntax)
    assert np.array_equal(read_gtv(path), create_mask())


def test_frames_that_are_padded_to_whole_bytes_are_not_shifted(tmp_path):
    for shape in ((27, 21, 8), (19, 11, 8)):
        mask, slices = create_mask(shape), write_series(tmp_path / "CT", shape=shape)
        path = write_seg(tmp_path / "seg", slices, {"GTV": mask})
        assert np.array_equal(read_gtv(path), mask)
    padded_frames = np.packbits(mask[:, :, 2].T, bitorder="little").tobytes() * 5
    edit(path, PixelData=padded_frames + b"\0")
    assert np.array_equal(read_gtv(path), mask)


def test_a_file_without_a_preamble_is_read(tmp_path, slices):
    path = write_rtstruct(tmp_path / "rs", slices, {"GTV": create_mask()})
    path.write_bytes(path.read_bytes()[132:])
    (scan,), _ = scans_under(tmp_path)
    assert [one.path for one in scan.objects] == [path]
    assert np.array_equal(read_gtv(path), create_mask())


@pytest.mark.parametrize("sop_class", [uid.RawDataStorage, uid.MRSpectroscopyStorage])
def test_other_objects_are_skipped_by_their_sop_class(tmp_path, slices, sop_class):
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), Modality="MR")
    dataset.SeriesInstanceUID = slices[0].SeriesInstanceUID
    assert header(stored(dataset, tmp_path / "CT" / "raw")) is None
    assert series_at(tmp_path / "CT").shape == SHAPE


def test_a_patient_id_is_the_same_in_any_character_set(tmp_path, slices):
    patients = set()
    for character_set in ("ISO_IR 100", "ISO_IR 192"):
        elements = {"SpecificCharacterSet": character_set, "PatientID": "MÜ-17"}
        path = write_rtstruct(tmp_path / character_set, slices, {"GTV": create_mask()}, **elements)
        patients.add(header(path).patient)
    assert len(patients) == 1 and "" not in patients


def test_of_several_referenced_series_the_contours_choose(tmp_path, slices):
    frame = {"FrameOfReferenceUID": slices[0].FrameOfReferenceUID}
    other_slices = write_series(tmp_path / "PET", **frame)
    dataset = dcmread(write_rtstruct(tmp_path / "rs", slices, {"GTV": create_mask()}))
    study = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    other_series = item(SeriesInstanceUID=other_slices[0].SeriesInstanceUID)
    study.RTReferencedSeriesSequence.insert(0, other_series)
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourImageSequence = [item(ReferencedSOPInstanceUID=slices[3].SOPInstanceUID)]
    dataset.save_as(tmp_path / "rs")
    scans, unmatched = scans_under(tmp_path)
    assert {scan.name: len(scan.objects) for scan in scans} == {"CT": 1, "PET": 0}
    assert not unmatched


@pytest.mark.parametrize("flag", ["00", "01"])
def test_a_written_seg_keeps_the_lossy_flag_of_its_series(tmp_path, flag):
    write_series(tmp_path / "CT", LossyImageCompression=flag)
    outlines = [Outlined.of("GTV", "", False, create_mask())]
    write("seg", series_at(tmp_path / "CT"), outlines, tmp_path / "seg")
    assert dcmread(tmp_path / "seg").LossyImageCompression == flag
