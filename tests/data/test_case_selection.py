"""Which cases count, and for which patient: exclusions, encodings, patients and copies."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedcrc
from fedcrc import FedcrcError, Files, Losses
from fedcrc.data.patients import parse_patient
from tests import helpers

CASE_COUNT = 12


@pytest.fixture(autouse=True)
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers.write_sites(Path("data"), {"north": CASE_COUNT, "south": CASE_COUNT})


def calibrate(source="data", **settings):
    return fedcrc.calibrate(source, "local", 0.3, **settings)


def get_counts(calibration, field):
    return [getattr(site, field) for site in calibration.sites.values()]


def write_manifest(path, site="north", source="data", seed=0, encoding="utf-8", **columns):
    """`columns` maps each further heading to a function of the row's index."""
    rows = [["site", "case", "mask", "prediction", *columns]]
    for index in range(CASE_COUNT):
        files = (f"{source}/north/{kind}/patient{seed}x{index}.npy" for kind in ("masks", "unet"))
        rows.append([site, f"c{index}", *files, *(cell(index) for cell in columns.values())])
    Path(path).write_text("\n".join(map(",".join, rows)), encoding)
    return Files(kind="manifest", manifest=path)


@pytest.mark.parametrize(
    ("entry", "expected_counts"),
    [("north/patient0x3", [1, 0]), ("patient0x3", [1, 1]), ("north/patient0x3.npy", [1, 0])],
)
def test_an_excluded_case_is_counted_and_never_read(entry, expected_counts):
    Path("data/north/unet/patient0x3.npy").write_text("corrupt")
    calibration = calibrate(exclude=[entry])
    assert get_counts(calibration, "excluded") == expected_counts
    assert get_counts(calibration, "n") == [CASE_COUNT - count for count in expected_counts]
    for path in Path("data/north").glob("*/patient0x3.npy"):
        path.unlink()
    assert calibrate().sites["north"].digest == calibration.sites["north"].digest


@pytest.mark.parametrize("key", ["exclude", "reviewed"])
@pytest.mark.parametrize("entry", ["patient0x99", "west/patient0x3"])
def test_an_entry_that_matches_no_case_is_an_error(key, entry):
    helpers.fedcrc("check", "data=folders", "data.root=data", f"data.{key}=[{entry}]", status=1)
    with pytest.raises(FedcrcError, match=entry):
        calibrate(**{key: [entry]})


def test_apply_and_evaluate_exclude_too():
    calibrate().save("calibration.json")
    helpers.write_sites(Path("new"), {"north": 5, "south": 5}, seed=1)
    Path("new/north/unet/patient1x0.npy").write_text("corrupt")
    common = "calibration=calibration.json", "data.exclude=[north/patient1x0]"
    helpers.fedcrc("apply", *common, "site=north", "input=new/north/unet", "out=masks")
    assert len(list(Path("masks").glob("*.npy"))) == 4
    result = fedcrc.evaluate("calibration.json", "new", exclude=["north/patient1x0"])
    assert result.to_frame().held_out.tolist() == [4, 5]


def test_tables_exclude_rows():
    manifest = write_manifest("cases.csv")
    Path("data/north/masks/patient0x3.npy").unlink()
    assert get_counts(calibrate(manifest, exclude=["c3"]), "n") == [CASE_COUNT - 1]
    rows = [f"c{index},0.{index + 1},0" for index in range(8)]
    Path("losses.csv").write_text("\n".join(["case,loss_0.9,loss_0.1", *rows, "odd,0,7"]))
    calibration = calibrate(Losses("losses.csv", exclude=["odd"]))
    assert (get_counts(calibration, "n"), get_counts(calibration, "excluded")) == ([8], [1])


@pytest.mark.parametrize(
    ("site", "encoding"),
    [("Łódź", "cp1250"), ("Zürich", "cp1252"), ("東京", "shift_jis"), ("Łódź", "utf-16")],
)
def test_an_encoding_is_never_guessed(site, encoding):
    manifest = write_manifest("cases.csv", site, encoding=encoding)
    with pytest.raises(FedcrcError, match="encoding"):
        calibrate(manifest)
    assert list(calibrate(manifest, encoding=encoding).sites) == [site]


@pytest.mark.parametrize("encoding", ["no-such-codec", "rot13", "hex"])
def test_an_unknown_encoding_is_an_error(encoding):
    with pytest.raises(FedcrcError, match=encoding):
        Files(kind="manifest", manifest="cases.csv", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("patient3_scan2", "patient3"),
        ("sub-01_ses-2", "sub-01"),
        ("0042_followup", "0042"),
        ("BraTS-GLI-00012-001", "brats-gli-00012"),
        ("BraTS18_2013_10_1", None),
        ("case_017", None),
        ("patient3", None),
    ],
)
def test_a_patient_is_parsed_from_usual_names_only(name, expected):
    assert parse_patient(name) == expected


def test_names_that_share_a_patient_stop_until_the_user_decides():
    for path in list(Path("data").rglob("*.npy")):
        patient, scan = divmod(int(path.stem.partition("x")[2]), 3)
        path.rename(path.with_stem(f"patient{patient}_scan{scan}"))
    with pytest.raises(FedcrcError, match="patients"):
        calibrate()
    assert get_counts(calibrate(patients="names"), "n") == [CASE_COUNT // 3] * 2
    assert get_counts(calibrate(patients="cases"), "n") == [CASE_COUNT] * 2


def test_a_blank_patient_column_stops_until_it_is_ignored():
    manifest = write_manifest("cases.csv", patient=lambda _: "")
    with pytest.raises(FedcrcError, match="patient"):
        calibrate(manifest)
    assert get_counts(calibrate(manifest, columns={"patient": "none"}), "n") == [CASE_COUNT]


def test_evaluate_leaves_out_later_scans_of_calibration_patients():
    calibrate(write_manifest("first.csv", patient=lambda i: f"MRN{i}"), out="run")
    helpers.write_sites(Path("new"), {"north": CASE_COUNT}, seed=1)
    later = write_manifest("later.csv", source="new", seed=1, patient=lambda i: f"MRN{i + 5}")
    assert fedcrc.evaluate("run", later).to_frame().held_out.tolist() == [5]
    assert all("MRN" not in path.read_text("utf-8") for path in Path("run").glob("*.json"))
    assert not fedcrc.load("run/result.json").runs[0].calibration.patient_keys


def test_an_unknown_name_under_not_drawn_is_an_error():
    manifest = write_manifest("cases.csv", not_drawn=lambda i: "Leber" if i < 2 else "")
    with pytest.raises(FedcrcError, match="Leber"):
        calibrate(manifest)
    assert get_counts(calibrate(manifest, structures=["leber"]), "undrawn") == [2]
    assert get_counts(calibrate(manifest, background=["Leber"]), "undrawn") == [0]


@pytest.mark.parametrize("quantize", [np.rint, np.floor])
def test_a_copy_with_an_8_bit_prediction_counts_once(quantize):
    def copy_case(site):
        shutil.copy("data/north/masks/patient0x0.npy", f"data/{site}/masks/copy.npy")
        values = np.load("data/north/unet/patient0x0.npy")
        np.save(f"data/{site}/unet/copy.npy", quantize(255 * values).astype(np.uint8))

    copy_case("north")
    site = calibrate().sites["north"]
    assert (site.n, site.copies) == (CASE_COUNT, 1)
    copy_case("south")
    with pytest.raises(FedcrcError, match="south"):
        calibrate()


def test_a_site_with_hard_masks_does_not_join_sites_with_probabilities():
    for path in Path("data/south/unet").iterdir():
        np.save(path, (np.load(path) > 0.5).astype(np.float32))
    with pytest.raises(FedcrcError, match="south"):
        calibrate()


def test_a_sweep_takes_a_list_of_exclusions_for_one_value():
    result = fedcrc.sweep("data", "local", 0.3, exclude=["patient0x1", "patient0x2"])
    assert [get_counts(run.calibration, "excluded") for run in result.runs] == [[2, 2]]
