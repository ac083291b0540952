"""From an export to structure sets, by the commands."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.common.serde import message_to_proto
from pydicom import dcmread, uid

import fedcrc as library
from fedcrc import FedcrcError, Files
from fedcrc.data import formats
from fedcrc.data.dicom.export import series_at
from fedcrc.flower.inline import InlineGrid
from simulations.synthetic_series import SHAPE, SPACING, item, lps, stored, write_series
from tests.deployment.structured import run, started
from tests.dicom import edit, read_mask, save_nifti, write_rtstruct, write_study
from tests.helpers import blob, fedcrc

RULE = ["strategy=local", "alpha=0.2"]
ALIASES = ("GTV", "GTV-1", "gtvP")
GTV = {"gtv": {"labels": [*ALIASES, "GTV_unused"]}}
NAMED = "structures.gtv.labels=[GTV,GTV-1,GTVp]"


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    root = tmp_path_factory.mktemp("dicom")
    for kind in ("hard", "soft"):
        write_study(
            root / kind, 10, names=ALIASES, soft=kind == "soft", twin=root / f"{kind}-twin/site"
        )
    return root


@pytest.fixture(autouse=True)
def export(studies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(studies / "hard", tmp_path / "export")


def calibrated(root="export", **settings):
    return library.calibrate(root, "local", 0.2, **{"kind": "dicom", "structures": GTV} | settings)


def slices_of(case):
    return [dcmread(path) for path in series_at(Path(case, "CT").absolute()).files]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", ["rtstruct", "seg"])
@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_two_commands_give_what_nifti_gives(studies, kind, format):
    root, twin, before = studies / kind, studies / f"{kind}-twin/site", contents(studies / kind)
    fedcrc("calibrate", "data=dicom", f"data.root={root}", NAMED, *RULE, "out=run")
    fedcrc("apply", "calibration=run", f"input={root}", f"format={format}", "out=sets")
    expected = library.calibrate(twin, "local", 0.2, values="labels" if kind == "hard" else None)
    library.apply(expected, twin / "model", "masks")
    made = library.load("run")
    keys = ("n", "threshold", "margin", "stretch", "fnr", "digest")
    assert [getattr(made.sites["site"], k) for k in keys] == [
        getattr(expected.sites["site"], k) for k in keys
    ]
    for case in sorted(root.iterdir()):
        outline = formats.read(Path(f"masks/{case.name}.nii.gz")).volume.array > 0
        ours = read_mask(Path(f"sets/{case.name}.dcm"), series_at(case / "CT"), "gtv")
        assert outline.any() and np.array_equal(ours, outline)
    assert contents(root) == before


def test_what_is_written_is_a_new_unapproved_object_in_the_study_with_its_promise():
    rows = library.apply(made := calibrated(), "export", "sets").rows
    ours, image = dcmread(rows[0]["file"]), slices_of("export/case0x00")[0]
    same = (
        "PatientID",
        "PatientName",
        "PatientBirthDate",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
    )
    assert all(ours[key].value == image[key].value for key in same)
    written = [dcmread(row["file"]) for row in rows]
    uids = {
        one[key].value
        for one in (*written, image)
        for key in ("SOPInstanceUID", "SeriesInstanceUID")
    }
    assert len(uids) == 22 and ours.ApprovalStatus == "UNAPPROVED"
    (region,) = ours.StructureSetROISequence
    assert (region.ROIName, region.ROIGenerationAlgorithm) == ("gtv", "AUTOMATIC")
    assert (
        made.guarantee in region.ROIDescription and made.guarantee in ours.StructureSetDescription
    )


def test_several_structures_share_a_file_and_a_referred_one_is_named_so():
    for i, case in enumerate(sorted(Path("export").iterdir())):
        truth = read_mask(case / "RS1", series := series_at(case.absolute() / "CT"), *ALIASES)
        guess = read_mask(case / "auto.dcm", series)
        for path, mask, way in (
            (case / "RS1", truth, "MANUAL"),
            (case / "auto.dcm", guess, "AUTOMATIC"),
        ):
            write_rtstruct(
                path,
                slices_of(case),
                {"GTV": mask, "Left lung": mask[::-1] & (np.arange(12) > i % 4)},
                way=way,
            )
    made = calibrated(structures=["gtv", "left_lung"], review=0.1)
    rows = library.apply(made, "export", "sets").rows
    assert len(rows) == 20 and len(list(Path("sets").rglob("*.dcm"))) == 10
    for row in rows:
        data = dcmread(row["file"])
        (own,) = (r for r in data.StructureSetROISequence if r.ROIName.endswith(row["structure"]))
        assert (
            own.ROIName.startswith("REVIEW ")
            == row["review"]
            == ("no promise" in own.ROIDescription)
        )
        assert not row["review"] or (
            "/review/" in row["file"] and "REVIEW" in data.StructureSetLabel
        )
    assert any(row["review"] for row in rows)


def test_any_folders_any_names_copies_and_clutter_change_nothing():
    expected, files = calibrated(), sorted(contents("export"))
    for i, path in enumerate(files):
        (place := Path(f"mixed/{i % 7}/deeper")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, place / f"1.2.840.{i}")
    shutil.copytree("export/case0x03", "mixed/again")
    write_series(Path("mixed/unused"))
    library.apply(expected, "export", "mixed/ours")
    stored(
        item(SOPClassUID=uid.RTPlanStorage, SOPInstanceUID="1.2", Modality="RTPLAN"),
        Path("mixed/plan"),
    )
    Path("mixed/loop").symlink_to(Path("mixed").absolute())
    old = dcmread(
        bare := next(
            p for p in Path("mixed").glob("?/deeper/*") if dcmread(p).Modality == "RTSTRUCT"
        )
    )
    old.preamble, old.file_meta = None, type(old.file_meta)()
    old.save_as(bare, implicit_vr=True, little_endian=True)
    assert calibrated("mixed") == expected


def test_one_patients_scans_count_once():
    for path in contents("export/case0x01"):
        edit(path, PatientID="MRN470x0")
    own = calibrated().sites["site"]
    assert (own.cases, own.n) == (10, 9)


def test_two_candidates_are_a_question_and_a_setting_answers_it():
    expected, other = calibrated(), blob(np.random.default_rng(9), SHAPE)[1]
    write_rtstruct(Path("export/case0x02/RS2"), slices_of("export/case0x02"), {"Spleen": other})
    assert calibrated() == expected  # it lacks the structure
    write_rtstruct(
        Path("export/case0x02/RS2"),
        slices_of("export/case0x02"),
        {"GTV": other},
        StructureSetLabel="Resident",
    )
    with pytest.raises(
        FedcrcError, match=r"case0x02 has 2 candidates for the truth.*Resident.*truth="
    ):
        calibrated()
    assert calibrated(truth="RS1") == expected != calibrated(truth="resident")


def test_predictions_that_are_unmarked_or_of_two_makers_are_a_question():
    expected = calibrated()
    edit("export/case0x04/auto.dcm", Manufacturer="Other")
    with pytest.raises(FedcrcError, match="made by Other, Synthetic"):
        calibrated()
    for path in Path("export").glob("*/auto.dcm"):
        edit(path, ApprovalStatus="APPROVED", Manufacturer="Synthetic")
    with pytest.raises(FedcrcError, match="If one is the model's, add prediction="):
        calibrated()
    assert calibrated(prediction="auto").sites["site"].digest == expected.sites["site"].digest


@pytest.mark.parametrize("settings", [{}, {"structures": None, "labels": ALIASES}])
def test_a_missing_name_is_never_an_empty_mask(settings):
    slices, mask = (
        slices_of(case := Path("export/case0x05")),
        blob(np.random.default_rng(9), SHAPE)[1],
    )
    for structures in ({"Body": mask}, {"Body": mask, "GTV": []}):
        write_rtstruct(case / "RS1", slices, structures)
        own = calibrated(**settings).sites["site"]
        assert (own.n, own.empty, own.undrawn) == (9, 0, 1)
    write_rtstruct(case / "RS1", slices, {"Body": mask, "Tumour": mask})
    with pytest.raises(FedcrcError, match="in case0x05, which hold Tumour"):
        calibrated(**settings)

    write_rtstruct(case / "RS1", slices, {"Body": mask, "GTV": mask})
    write_rtstruct(case / "auto.dcm", slices, {"GTV": []}, way="AUTOMATIC")
    missed = calibrated(**settings)
    write_rtstruct(case / "auto.dcm", slices, {"Heart": mask}, way="AUTOMATIC")
    with pytest.raises(FedcrcError, match=r"no structure GTV or .* in case0x05, which hold Heart"):
        calibrated(**settings)
    with pytest.raises(FedcrcError, match="no structure GTV"):
        library.apply(missed, "export", "sets")
    assert calibrated(reviewed="case0x05", **settings) == missed and missed.sites["site"].n == 10


def test_check_lists_the_names_and_how_often(capsys):
    fedcrc("check", "data=dicom", "data.root=export", status=1)
    assert "Body (in 10), GTV (in 4), GTV-1 (in 3), gtvP (in 3)" in capsys.readouterr().out
    fedcrc("check", "data=dicom", "data.root=export", NAMED)
    assert "drawn in the predictions: GTV (in 10)" in capsys.readouterr().out


def test_a_case_that_cannot_be_used_stops_the_run_unless_it_is_skipped():
    series_at(Path("export/case0x01/CT").absolute()).files[5].unlink()
    shutil.rmtree("export/case0x02/CT")
    Path("export/case0x03/auto.dcm").unlink()
    with pytest.raises(FedcrcError) as caught:
        calibrated()
    assert all(
        w in str(caught.value)
        for w in ("missing slice", "series that is not there", "no prediction")
    )
    own = calibrated(skip_unpaired=True).sites["site"]
    assert own.n == 7 and own.unpaired >= 3


def test_calibrating_from_contours_decodes_no_pixels():
    expected = calibrated()
    for path in Path("export").glob("*/CT/*"):
        path.write_bytes(path.read_bytes()[:-100])
    for path in Path("export").glob("*/RS1"):
        edit(path, SeriesDescription="so that nothing comes from the cache")
    assert calibrated() == expected


def manifest(**columns):
    cases = sorted(path.name for path in Path("export").iterdir())
    with Path("cases.csv").open("w", newline="") as file:
        rows = ([case, *(cell.format(case) for cell in columns.values())] for case in cases)
        csv.writer(file).writerows([["case", *columns], *rows])
    return library.calibrate("cases.csv", "local", 0.2, structures=GTV)


def marked(path, way):
    data = dcmread(path)
    for region in data.StructureSetROISequence:
        region.ROIGenerationAlgorithm = way
    data.save_as(path)


def test_an_edited_copy_and_an_unmarked_model_never_swap():
    expected = calibrated().sites["site"]
    for case in Path("export").iterdir():
        marked(case / "RS1", "AUTOMATIC")
        marked(case / "auto.dcm", "")
    with pytest.raises(FedcrcError, match="does not say that a person made"):
        calibrated()
    with pytest.raises(FedcrcError, match="If it is the truth, say so with truth="):
        calibrated(prediction="auto.dcm")
    with pytest.raises(FedcrcError, match="has Fnial"):
        calibrated(prediction="auto.dcm", truth="Fnial")
    made = calibrated(prediction="auto.dcm", truth="RS1")
    assert made.sites["site"].margin == expected.margin
    with pytest.raises(FedcrcError, match="does not say that a person made"):
        library.evaluate(made, "export", kind="dicom")
    with pytest.raises(FedcrcError, match="another maker, version or kind"):
        library.apply(made, "export", "sets")
    assert len(library.apply(made, "export", "sets", prediction="auto.dcm").rows) == 10


@pytest.mark.parametrize(
    "files, change",
    [
        ("auto.dcm", {"Manufacturer": "Other"}),
        ("auto.dcm", {"SoftwareVersions": "2"}),
        ("CT/*", {"Modality": "MR"}),
        ("auto.dcm", None),
    ],
)
def test_no_promise_is_written_on_what_was_not_calibrated(files, change):
    made = calibrated()
    for path in Path("export/case0x00").glob(files):
        edit(path, **change) if change else path.unlink()
    with pytest.raises(FedcrcError, match="another maker, version or kind"):
        library.apply(made, "export/case0x00", "sets")


def test_truths_that_are_the_models_own_outlines_are_refused():
    for case in Path("export").iterdir():
        mask = read_mask(case / "auto.dcm", series_at(case.absolute() / "CT"))
        write_rtstruct(case / "RS1", slices_of(case), {"GTV": mask})
    with pytest.raises(FedcrcError, match="equal the truth in every voxel"):
        calibrated()


def square(z, low=3.5, high=8.5):
    return [(low, low, z), (high, low, z), (high, high, z), (low, high, z)]


@pytest.mark.parametrize(
    "contours, said",
    [
        ([square(4, 300, 310)], "beyond the ends"),
        ([square(4, 3.2, 3.6)], "no voxel's centre"),
        ([square(2), square(4), square(6)], "every few slices"),
    ],
)
def test_contours_never_become_less_than_was_drawn(contours, said):
    write_rtstruct(Path("export/case0x00/RS1"), slices_of("export/case0x00"), {"GTV": contours})
    with pytest.raises(FedcrcError, match=said):
        calibrated()


def test_a_contour_twice_in_one_slice_counts_once():
    case = Path("export/case0x00").absolute()
    write_rtstruct(case / "RS1", slices_of(case), {"GTV": [square(4), square(4.04)]})
    assert read_mask(case / "RS1", series_at(case / "CT")).sum() == 25


def test_contours_of_no_structure_and_missing_end_slices_are_refused():
    made, path = calibrated(), Path("export/case0x00/auto.dcm")
    data = dcmread(path)
    data.ROIContourSequence[0].ReferencedROINumber = 9
    data.save_as(path)
    with pytest.raises(FedcrcError, match="belong to none of its structures"):
        library.apply(made, "export/case0x00", "sets")
    data.ROIContourSequence[0].ReferencedROINumber = 1
    (study,) = data.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    study.RTReferencedSeriesSequence[0].ContourImageSequence = [
        item(ReferencedSOPInstanceUID=one.SOPInstanceUID) for one in slices_of(path.parent)
    ]
    data.save_as(path)
    series_at(path.parent.absolute() / "CT").files[-1].unlink()
    with pytest.raises(FedcrcError, match="drawn on 12 slices, and 11 are there"):
        library.apply(made, "export/case0x00", "sets")


def test_a_patient_without_a_prediction_is_named_and_a_rejected_set_is_no_truth():
    made = calibrated()
    edit("export/case0x01/RS1", ApprovalStatus="REJECTED")
    with pytest.raises(FedcrcError, match="no mask for 1 case"):
        calibrated()
    for name in ("RS1", "auto.dcm"):
        Path("export/case0x01", name).unlink()
    assert "no outline, for: case0x01." in " ".join(library.apply(made, "export", "sets").warnings)


def test_a_manifest_mixes_dicom_with_other_files(studies):
    truth, maps = "export/{}/RS1", f"{studies}/soft-twin/site/model/{{}}.nii.gz"
    assert (
        manifest(mask=truth, prediction="export/{}/auto.dcm", image="export/{}/CT") == calibrated()
    )
    expected = calibrated(studies / "soft").sites["site"]
    for more in ({"image": "export/{}"}, {}):
        own = manifest(mask=truth, prediction=maps, **more).sites["site"]
        assert (own.threshold, own.digest) == (expected.threshold, expected.digest)
    with pytest.raises(FedcrcError, match="needs the series that it was drawn on"):
        manifest(mask=truth, prediction="export/{}/auto.dcm")


def test_our_own_outlines_are_no_truth():
    library.apply(calibrated(), "export", "sets")
    with pytest.raises(FedcrcError, match="an outline that `fedcrc apply` wrote"):
        manifest(mask="sets/{}.dcm", prediction="export/{}/auto.dcm", image="export/{}/CT")


def test_saved_maps_become_structure_sets_on_the_series_of_their_name(studies):
    twin = studies / "soft-twin/site"
    made, values = (
        library.calibrate(twin, "local", 0.2),
        formats.read(twin / "model/case0x00.nii.gz").volume.array,
    )
    turned = lps() @ [[0, -1, 0, SHAPE[0] - 1], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    for name in ("case0x00", "MRN470x1", slices_of("export/case0x02")[0].SeriesInstanceUID):
        save_nifti(Path(f"new/{name}.nii.gz"), values[::-1].swapaxes(0, 1), turned)
    rows = library.apply(made, "new", "sets", format="rtstruct", images="export").rows
    assert sorted(dcmread(row["file"]).PatientID for row in rows) == [
        f"MRN470x{i}" for i in range(3)
    ]
    outline = made.predict(values, spacing=SPACING).mask
    assert np.array_equal(
        read_mask(Path("sets/case0x00.dcm"), series_at(Path("export/case0x00/CT").absolute())),
        outline,
    )
    with pytest.raises(FedcrcError, match="needs images="):
        library.apply(made, "new", "none", format="seg")
    save_nifti(Path("new/case0x00.nii.gz"), values, lps(origin=(0, 0, 0)))
    with pytest.raises(FedcrcError, match="does not line up"):
        library.apply(made, "new", "none", format="seg", images="export")
    save_nifti(Path("new/case0x00.nii.gz"), values[2:], lps() @ (np.eye(4) + 2 * np.eye(4, k=3)))
    with pytest.raises(FedcrcError, match="cropped"):
        library.apply(made, "new", "none", format="seg", images="export")
    for path in contents("export/case0x05"):
        edit(path, PatientID="case0x00")
    with pytest.raises(FedcrcError, match="2 series for case case0x00"):
        library.apply(made, "new", "none", format="seg", images="export")
    Path("new/case0x00.nii.gz").unlink()
    save_nifti(Path("new/stranger.nii.gz"), values)
    with pytest.raises(FedcrcError, match="0 series for case stranger"):
        library.apply(made, "new", "none", format="seg", images="export")
    assert not Path("none").exists()


def test_overlays_and_a_network_read_the_series(tmp_path):
    torch = pytest.importorskip("torch")
    network = pytest.importorskip("monai.networks.blocks").Convolution
    rng, shape = (
        np.random.default_rng(0),
        {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "conv_only": True},
    )
    for i in range(8):
        values, mask = blob(rng, SHAPE)
        slices = write_series(
            Path(f"scans/p{i}"), patient=f"P{i}", pixels=(pixels := np.round(400 * values))
        )
        write_rtstruct(Path(f"scans/rs{i}.dcm"), slices, {"GTV": mask})
        save_nifti(Path(f"site/images/p{i}.nii.gz"), pixels)
        save_nifti(Path(f"site/masks/p{i}.nii.gz"), mask)
    (model := network(**shape, kernel_size=1)).conv.weight.data.fill_(0.04)
    model.conv.bias.data.fill_(-8)
    torch.save(model.state_dict(), "weights.pt")
    architecture = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, **shape}
    own = {"weights": "weights.pt", "activation": "sigmoid", "preprocessing": [], "device": "cpu"}
    networks = {"net": {"architecture": architecture, **own}}
    made = calibrated("scans", structures=None, networks=networks)
    own, expected = made.sites["site"], library.calibrate("site", "local", 0.2, networks=networks)
    assert replace(own, kind=expected.sites["site"].kind) == expected.sites["site"]
    assert len(library.apply(made, "scans", "sets", networks=networks).rows) == 8
    drawn = library.overlay(calibrated(), "export", "worst", kind="dicom", count=1)
    assert len(drawn.rows) == 1 and not [w for w in drawn.warnings if "cannot be read" in w]


def test_nothing_of_a_header_is_on_the_wire_or_in_the_coordinators_files(tmp_path, monkeypatch):
    seen, pull = [], InlineGrid.pull_messages
    monkeypatch.setattr(
        InlineGrid, "pull_messages", lambda *given: seen.extend(own := list(pull(*given))) or own
    )
    write_study(tmp_path / "south", 8, seed=1, names=("Tumour",))
    case = Path("export/case0x00")
    mask = read_mask(case / "auto.dcm", series_at(case.absolute() / "CT"))
    write_rtstruct(
        case / "auto.dcm",
        slices_of(case),
        {"GTV": mask, "19470311": mask, "Müller": mask},
        way="AUTOMATIC",
    )
    sites = [
        started(
            tmp_path / f"{name}-site",
            Files(tmp_path / root, "dicom"),
            name,
            structures={"gtv": {"labels": names}},
        )
        for name, root, names in (("north", "export", ALIASES), ("south", "south", ["Tumour"]))
    ]
    made, live = run(*sites, strategy="hierarchical", alpha=0.2, review=0.1)
    assert live and made[""].sites["south"].n
    library.write_report(made[""], "run")
    made[""].save("run/calibration.json")
    fedcrc("calibrate", "data=dicom", "data.root=export", NAMED, "out=inline")
    left = b"".join(
        [
            *(message_to_proto(m).SerializeToString() for m in seen),
            *contents("run").values(),
            *contents("inline").values(),
        ]
    )
    headers = [dcmread(path) for root in ("export", "south") for path in contents(root)]
    values = {
        str(one.value)
        for data in headers
        for one in data.iterall()
        if one.VR in ("UI", "DA", "PN", "LO", "SH") and "ROI" not in one.keyword
    }
    values = {value for value in values if len(value) > 5} | {"case0x"}
    assert b"north" in left and len(values) > 200
    assert not [value for value in values | {"Synthetica"} if value.encode() in left]
