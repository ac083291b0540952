"""The reference never takes in a prediction, and a calibration is for one model version."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

import fedcrc
from fedcrc import FedcrcError
from fedcrc.data.dicom.export import series_at
from simulations.synthetic_series import SPACING
from tests.dicom import edit, read_mask, write_rtstruct, write_study

CASE_COUNT = 6
SEPARATE_NAMES = {"labels": ["GTV"], "prediction_labels": ["GTV_AI"]}


@pytest.fixture(scope="module")
def original_export(tmp_path_factory):
    write_study(root := tmp_path_factory.mktemp("references"), CASE_COUNT)
    return root


@pytest.fixture(scope="module")
def expected(original_export):
    return calibrate(original_export, labels=["GTV"])


@pytest.fixture(autouse=True)
def export(original_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original_export, tmp_path / "export")


def calibrate(root="export", **settings):
    return fedcrc.calibrate(root, "local", 0.3, kind="dicom", **settings)


def get_figures(calibration):
    site = calibration.sites["site"]
    return site.n, site.margin, site.fnr, site.stretch, site.digest


def rewrite_case(case, select_reference_rois, automatic_rois=(), keep_prediction_file=True):
    """Rename the model's ROI to GTV_AI, and build the reference file from the two masks."""
    series = series_at(case / "CT")
    slices = [dcmread(path) for path in series.files]
    masks = [read_mask(case / name, series, "GTV") for name in ("RS1", "auto.dcm")]
    dataset = dcmread(write_rtstruct(case / "RS1", slices, select_reference_rois(*masks)))
    for roi in dataset.StructureSetROISequence:
        roi.ROIGenerationAlgorithm = "AUTOMATIC" if roi.ROIName in automatic_rois else "MANUAL"
    dataset.save_as(case / "RS1")
    (case / "auto.dcm").unlink()
    if keep_prediction_file:
        write_rtstruct(case / "auto.dcm", slices, {"GTV_AI": masks[1]}, way="AUTOMATIC")


def import_prediction(reference, prediction):
    return {"GTV": reference, "GTV_AI": prediction}


@pytest.mark.parametrize("automatic_rois", [(), ("GTV_AI",)])
def test_an_imported_model_roi_is_never_part_of_the_reference(export, expected, automatic_rois):
    for case in export.iterdir():
        rewrite_case(case, import_prediction, automatic_rois)
    with pytest.raises(FedcrcError, match="prediction_labels"):
        calibrate(labels=["GTV", "GTV_AI"])
    if automatic_rois:
        with pytest.raises(FedcrcError, match="prediction_labels"):
            calibrate(labels=["GTV", "GTV_AI"], union=True)
    assert get_figures(calibrate(**SEPARATE_NAMES)) == get_figures(expected)


def test_a_reference_file_with_only_the_model_roi_is_not_ground_truth(export):
    first_case, *other_cases = sorted(export.iterdir())
    rewrite_case(first_case, lambda _, prediction: {"GTV_AI": prediction})
    for case in other_cases:
        rewrite_case(case, lambda reference, _: {"GTV": reference})
    with pytest.raises(FedcrcError, match=first_case.name):
        calibrate(labels=["GTV", "GTV_AI"])
    site = calibrate(**SEPARATE_NAMES).sites["site"]
    assert (site.n, site.undrawn) == (CASE_COUNT - 1, 1)


def test_one_file_may_hold_both_under_separate_names(export, original_export, expected):
    for case in export.iterdir():
        rewrite_case(case, import_prediction, ["GTV_AI"], keep_prediction_file=False)
    calibration = calibrate(structures={"gtv": SEPARATE_NAMES})
    assert get_figures(calibration) == get_figures(expected)
    volumes = [
        sorted(row["voxels"] for row in fedcrc.apply(*arguments).rows)
        for arguments in ((calibration, export, "actual"), (expected, original_export, "plain"))
    ]
    assert volumes[0] == volumes[1]


def test_parts_of_one_structure_are_joined_on_request(export, expected):
    def split_reference(reference, _):
        is_left = np.indices(reference.shape)[0] < np.argwhere(reference)[:, 0].mean()
        return {"GTVp": reference & is_left, "GTVn": reference & ~is_left}

    for case in export.iterdir():
        rewrite_case(case, split_reference)
    names = {"labels": ["GTVp", "GTVn"], "prediction_labels": ["GTV_AI"]}
    with pytest.raises(FedcrcError, match="union"):
        calibrate(**names)
    assert get_figures(calibrate(**names, union=True)) == get_figures(expected)


def test_an_approved_reference_wins_over_a_draft(export, expected):
    for case in export.iterdir():
        edit(case / "RS1", ApprovalStatus="APPROVED")
        slices = [dcmread(path) for path in series_at(case / "CT").files]
        draft = {"GTV": read_mask(case / "auto.dcm", series_at(case / "CT"))}
        write_rtstruct(case / "RS0", slices, draft, ApprovalStatus="UNAPPROVED")
    assert get_figures(calibrate(labels=["GTV"])) == get_figures(expected)


def test_one_case_of_another_version_stops_until_it_is_excluded(export):
    odd_case, *cases = sorted(export.iterdir())
    for case in (odd_case, *cases):
        edit(case / "auto.dcm", SoftwareVersions="2.0" if case == odd_case else "1.0")
    with pytest.raises(FedcrcError, match=odd_case.name):
        calibrate(labels=["GTV"])
    calibration = calibrate(labels=["GTV"], exclude=[odd_case.name])
    assert (calibration.sites["site"].n, calibration.sites["site"].excluded) == (CASE_COUNT - 1, 1)
    with pytest.raises(FedcrcError):
        fedcrc.apply(calibration, odd_case, "refused")
    rows = fedcrc.apply(calibration, export, "outlines", exclude=[odd_case.name]).rows
    assert len(rows) == CASE_COUNT - 1


def test_sites_with_different_versions_do_not_calibrate_together():
    for seed, site in enumerate(("north", "south")):
        write_study(Path("sites", site), 3, seed)
        for path in Path("sites", site).glob("*/auto.dcm"):
            edit(path, SoftwareVersions=f"{seed}.0")
    with pytest.raises(FedcrcError, match="own_models"):
        calibrate("sites", labels=["GTV"], sites_by_folder=True)
    assert len(calibrate("sites", labels=["GTV"], sites_by_folder=True, own_models=True).sites) == 2


def test_one_patient_id_for_a_whole_export_is_reported(export):
    for path in filter(Path.is_file, export.rglob("*")):
        edit(path, PatientID="ANONYMOUS")
    with pytest.raises(FedcrcError, match="patients"):
        calibrate(labels=["GTV"])
    assert calibrate(labels=["GTV"], patients="cases").sites["site"].n == CASE_COUNT


def test_an_unreadable_or_uneven_case_can_be_excluded(export):
    uneven_case, truncated_case, *_ = sorted(export.iterdir())
    series_at(uneven_case / "CT").files[5].unlink()
    (truncated_case / "RS1").write_bytes((truncated_case / "RS1").read_bytes()[:900])
    with pytest.raises(FedcrcError):
        calibrate(labels=["GTV"])
    site = calibrate(labels=["GTV"], exclude=[uneven_case.name, truncated_case.name]).sites["site"]
    assert (site.n, site.excluded) == (CASE_COUNT - 2, 2)


@pytest.mark.parametrize("key", ["truth", "prediction"])
def test_a_text_that_no_file_has_is_an_error(key):
    texts = {"truth": ["RS1"], "prediction": ["auto.dcm"]}
    texts[key].append("misspelled")
    with pytest.raises(FedcrcError, match="misspelled"):
        calibrate(labels=["GTV"], **texts)


def test_the_description_states_the_effective_margin_per_axis(export):
    calibration = fedcrc.calibrate(export, "local", 0.2, kind="dicom", labels=["GTV"])
    margin = calibration.sites["site"].margin
    dataset = dcmread(fedcrc.apply(calibration, export, "outlines").rows[0]["file"])
    description = dataset.StructureSetROISequence[0].ROIDescription
    stated = re.findall(r"([\d.]+) mm (?:left|anterior|superior)", description)
    assert [*map(float, stated)] == [margin // step * step for step in SPACING]
    assert margin > 0


def test_swapped_names_are_refused(export):
    for case in export.iterdir():
        rewrite_case(case, import_prediction, ["GTV_AI"], keep_prediction_file=False)
    with pytest.raises(FedcrcError, match="prediction_labels"):
        calibrate(labels=["GTV_AI"], prediction_labels=["GTV"])


def test_a_union_never_takes_in_an_unmarked_copy_of_the_prediction(export):
    for case in export.iterdir():
        rewrite_case(case, import_prediction)
    with pytest.raises(FedcrcError, match="prediction_labels"):
        calibrate(labels=["GTV", "GTV_AI"], union=True)


def test_an_automatic_roi_with_the_name_of_a_manual_one_is_not_the_reference(export, expected):
    for case in export.iterdir():
        rewrite_case(case, lambda reference, model: {"GTV": reference, "gtv": model}, ["gtv"])
    assert get_figures(calibrate(**SEPARATE_NAMES, reviewed="all")) == get_figures(expected)


def test_a_shared_file_without_the_model_roi_counts_as_a_miss_once_reviewed(export):
    missed_case, *cases = sorted(export.iterdir())
    rewrite_case(missed_case, lambda reference, _: {"GTV": reference}, keep_prediction_file=False)
    for case in cases:
        rewrite_case(case, import_prediction, ["GTV_AI"], keep_prediction_file=False)
    with pytest.raises(FedcrcError, match="reviewed"):
        calibrate(**SEPARATE_NAMES, skip_unpaired=True)
    settings = {"kind": "dicom", "reviewed": [missed_case.name], **SEPARATE_NAMES}
    calibration = fedcrc.calibrate(export, "local", 0.5, **settings)
    site = calibration.sites["site"]
    assert site.n == CASE_COUNT and site.fnr >= 1 / CASE_COUNT
    rows = fedcrc.apply(calibration, export, "outlines", reviewed=[missed_case.name]).rows
    assert sum(row["voxels"] == 0 for row in rows) == 1


def test_a_calibration_on_imported_rois_serves_the_models_own_files(export):
    write_study(Path("today"), 2, seed=1)
    for case in Path("today").iterdir():
        rewrite_case(case, import_prediction)
        (case / "RS1").unlink()
        edit(case / "auto.dcm", Manufacturer="AutoContour")
    for index, case in enumerate(export.iterdir()):
        rewrite_case(case, import_prediction, ["GTV_AI"], keep_prediction_file=False)
        edit(case / "RS1", SoftwareVersions=f"{15 + index % 2}")
    assert len(fedcrc.apply(calibrate(**SEPARATE_NAMES), "today", "outlines").rows) == 2


def test_an_unreadable_file_is_excluded_by_its_path(export, expected):
    case = min(export.iterdir())
    (case / "old.dcm").write_bytes((case / "RS1").read_bytes()[:900])
    calibration = calibrate(labels=["GTV"], exclude=[f"{case.name}/old.dcm"])
    assert get_figures(calibration) == get_figures(expected)
