"""However structures are stored, they get the levels that runs of their own would give."""

import json
import shutil

import numpy as np
import pytest

import fedcrc
from fedcrc import FedcrcError
from fedcrc.data import formats
from fedcrc.data.beside import LabelNames
from tests import organs
from tests.helpers import save
from tests.organs import NAMES, NUMBERED, apart, by_case, by_structure, write

SIZES = {"north": 12}
BY_NAME = {name: {"channels": own["channels"]} for name, own in NUMBERED.items()}


def levels(calibration):
    sites = {name: own.sites["north"] for name, own in calibration.structures.items()}
    return {name: (s.n, s.threshold, s.margin, s.stretch, s.lesions) for name, s in sites.items()}


def calibrated(root, structures, **more):
    return fedcrc.calibrate(root, "local", 0.2, structures=structures, **more)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("plain"), SIZES)
    alone = {n: fedcrc.calibrate(root, "local", 0.2, **own) for n, own in NUMBERED.items()}
    found = {name: levels(own)[""] for name, own in alone.items()}
    assert len(set(found.values())) == 3 and all(own[1] for own in found.values())
    return found


def logits(shift=lambda values: values):
    return lambda path, values: save(path.with_suffix(".nii.gz"), shift(values))


def log_odds(values):
    shares = organs.softmax(values.astype(float))
    return np.log(shares / (1 - shares))


STORED = {
    "numbers": ({}, NUMBERED, {}),
    "header": ({"mask": organs.with_header}, BY_NAME, {}),
    "segments": ({"mask": organs.as_segments}, BY_NAME, {}),
    "nnunet": ({"maps": organs.as_nnunet}, NAMES, {}),
    "case folders": ({"mask": apart(by_case), "maps": apart(by_case, True)}, NAMES, {}),
    "structure folders": (
        {"mask": apart(by_structure), "maps": apart(by_structure, True)},
        NAMES,
        {},
    ),
    "only maps apart": ({"maps": apart(by_case, True)}, NUMBERED, {}),
    "softmax": ({"maps": logits()}, NUMBERED, {"values": "logits", "activation": "softmax"}),
    "sigmoid": (
        {"maps": logits(log_odds)},
        NUMBERED,
        {"values": "logits", "activation": "sigmoid"},
    ),
}


@pytest.mark.parametrize("form", STORED)
def test_each_form_gives_the_same_levels_and_outlines(tmp_path, expected, form):
    stores, structures, more = STORED[form]
    made = calibrated(write(tmp_path / "in", SIZES, **stores), structures, **more)
    assert levels(made) == expected

    written = fedcrc.apply(made, tmp_path / "in/north/unet", tmp_path / "out")
    assert len(written.rows) == 36 and not written.warnings
    values = organs.softmax(organs.organs([0, 0, 3])[1])
    for i, name in enumerate(NAMES, 1):
        outline = organs.read(tmp_path / "out" / name / "c0x3.nii.gz")
        assert np.array_equal(outline, values[..., i] >= expected[name][1])
    write(tmp_path / "new", SIZES, 1, **stores)
    assert fedcrc.evaluate(made, tmp_path / "new").to_frame().structure.tolist() == list(NAMES)


@pytest.mark.parametrize("form", ["header", "segments", "nnunet", "case folders"])
def test_one_structure_is_found_by_its_name(tmp_path, expected, form):
    stores, structures, _ = STORED[form]
    one = {"spleen": structures["spleen"] if isinstance(structures, dict) else {}}
    assert levels(calibrated(write(tmp_path, SIZES, **stores), one)) == {
        "spleen": expected["spleen"]
    }


def test_a_case_is_decoded_once_for_all_structures(tmp_path, monkeypatch):
    read, decoded = formats.read, []
    monkeypatch.setattr(formats, "read", lambda path, *_: decoded.append(path) or read(path))
    made = calibrated(write(tmp_path / "in", SIZES, 7), NUMBERED)
    assert len(decoded) == len(set(decoded)) == 24
    fedcrc.apply(made, tmp_path / "in/north/unet", tmp_path / "out")
    assert len(decoded) == 36


def test_a_header_may_number_each_file_differently(tmp_path, expected):
    def shuffled(path, labels):
        turn = int(path.name[-1]) % 3
        numbers = np.array([0, *np.roll([1, 2, 3], -turn)], np.uint8)
        organs.with_header(path, numbers[labels], np.roll(NAMES, turn))

    assert levels(calibrated(write(tmp_path, SIZES, mask=shuffled), BY_NAME)) == expected
    with pytest.raises(FedcrcError, match="numbered differently"):
        calibrated(tmp_path, NUMBERED)


@pytest.mark.parametrize("form", ["header", "segments", "case folders", "structure folders"])
def test_not_drawn_is_left_out_and_lacking_is_an_empty_mask(tmp_path, form):
    stores, structures, _ = STORED[form]
    masks = write(tmp_path, SIZES, **stores) / "north/masks"
    first, second = (organs.organs([0, 0, i])[0] % 3 for i in (0, 1))
    stores["mask"](masks / "c0x0", first)
    if form == "header":
        organs.with_header(masks / "c0x1", second, NAMES[:2])
    elif form == "segments":
        organs.as_segments(masks / "c0x1", second, NAMES[:2])
    else:
        place = by_case if form == "case folders" else by_structure
        place(masks / "c0x1", "left_kidney").with_suffix(".nii.gz").unlink()
    sites = {
        n: own.sites["north"] for n, own in calibrated(tmp_path, structures).structures.items()
    }
    counts = {name: (own.n, own.cases, own.empty, own.undrawn) for name, own in sites.items()}
    assert counts == {
        "liver": (12, 12, 0, 0),
        "spleen": (12, 12, 0, 0),
        "left_kidney": (10, 11, 1, 1),
    }
    notes = fedcrc.check(tmp_path, structures=structures).notes
    assert "left_kidney: north: not drawn, and so left out, in c0x1." in notes


def manifest(root, mask, prediction, not_drawn=""):
    rows = [
        f"north,c0x{i},{mask},{prediction},{not_drawn * (i == 2)}".replace("*", f"c0x{i}")
        for i in range(12)
    ]
    (root / "cases.csv").write_text("\n".join(["site,case,mask,prediction,Not drawn", *rows]))
    return root / "cases.csv"


def test_a_manifest_takes_folders_gaps_and_what_was_not_drawn(tmp_path, expected):
    write(tmp_path, SIZES, mask=apart(by_case), maps=apart(by_structure, True))
    cells = "north/masks/*", "north/unet/{structure}/*.nii.gz"
    assert levels(calibrated(manifest(tmp_path, *cells), NAMES)) == expected
    table = manifest(tmp_path, *cells, "Spleen; left kidney; heart")
    made = calibrated(table, NAMES, background=["heart"])
    assert [own.sites["north"].undrawn for own in made.structures.values()] == [0, 1, 1]
    with pytest.raises(FedcrcError, match=r"line 4 \(splen\), names no structure"):
        calibrated(manifest(tmp_path, *cells, "splen"), NAMES)


def test_a_missing_prediction_is_never_an_empty_one(tmp_path):
    write(tmp_path / "in", SIZES, mask=apart(by_case), maps=apart(by_case, True))
    made = calibrated(tmp_path / "in", NAMES)
    (tmp_path / "in/north/unet/c0x4/spleen.nii.gz").unlink()
    with pytest.raises(FedcrcError, match="spleen: Site north has no prediction from unet for 1"):
        calibrated(tmp_path / "in", NAMES)
    with pytest.raises(FedcrcError, match=r"spleen: .* no prediction from unet for 1"):
        fedcrc.apply(made, tmp_path / "in/north/unet", tmp_path / "out")
    rows = fedcrc.apply(made, tmp_path / "in/north/unet/c0x5", tmp_path / "out").rows
    assert [(row["case"], row["structure"]) for row in rows] == [("c0x5", name) for name in NAMES]


def test_one_map_never_outlines_two_structures(tmp_path):
    made = calibrated(
        write(tmp_path / "in", SIZES, mask=apart(by_case), maps=apart(by_case, True)), NAMES
    )
    shutil.copyfile(tmp_path / "in/north/unet/c0x1/liver.nii.gz", tmp_path / "x.nii.gz")
    with pytest.raises(FedcrcError, match="one and the same prediction"):
        fedcrc.apply(made, tmp_path / "x.nii.gz", tmp_path / "out")
    with pytest.raises(FedcrcError, match="one and the same prediction"):
        calibrated(
            write(tmp_path / "b", SIZES), {"a": {"labels": 1}, "b": {"labels": 2}}, channels=1
        )


@pytest.mark.parametrize(
    ("stores", "structures", "message"),
    [
        ({"mask": organs.with_header}, BY_NAME | {"splen": {"channels": 0}}, "Did you mean spleen"),
        ({}, BY_NAME, "liver: .* none called liver. Give numbers in structures"),
        (
            {},
            NUMBERED | {"spleen": {"labels": [2, 9], "channels": 2}},
            "spleen: No mask holds the label 9",
        ),
        ({}, {"../x": {}}, "cannot be a structure's name"),
        ({}, ["a", "A"], "a name of its own"),
        ({}, {"a": {"label": 1}}, "label.* is not a known setting"),
    ],
)
def test_slips_are_named(tmp_path, stores, structures, message):
    with pytest.raises(FedcrcError, match=message):
        calibrated(write(tmp_path, {"north": 4}, **stores), structures)


def test_nnunets_regions_are_channels_in_their_order(tmp_path):
    labels = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    names = LabelNames.find([tmp_path])
    channels = [
        names.channels(names.numbered((name,))) for name in ("whole", "core", "enhancing", "2")
    ]
    assert channels == [(0,), (1,), (2,), None]


@pytest.mark.parametrize(
    ("order", "expected_core"), [([1, 2, 3], ("2", "3")), ([4, 2, 1], ("1", "2"))]
)
def test_nnunets_hard_masks_follow_regions_class_order(tmp_path, order, expected_core):
    labels = {"background": 0, "whole": [1, 2, 3, 4], "core": [1, 2, 3], "enhancing": 1}
    dataset = {"labels": labels, "regions_class_order": order}
    (tmp_path / "dataset.json").write_text(json.dumps(dataset))
    names = LabelNames.find([tmp_path])
    assert names.get_hard_labels(names.numbered(("core",))) == expected_core
    with pytest.raises(FedcrcError, match="regions_class_order"):
        names.get_hard_labels(("2",))


def test_arrays_give_what_files_give(expected):
    stacked, apart = (
        fedcrc.Site("north", structures=NUMBERED),
        fedcrc.Site("north", structures=NAMES),
    )
    for i in range(12):
        labels, values = organs.organs([0, 0, i])
        values = organs.softmax(values)
        stacked.add(values, labels, organs.SPACING)
        maps = {name: values[..., k] for k, name in enumerate(NAMES, 1)}
        apart.add(maps, {name: labels == k for k, name in enumerate(NAMES, 1)}, organs.SPACING)
    made = [fedcrc.calibrate([site], "local", 0.2) for site in (stacked, apart)]
    assert levels(made[0]) == levels(made[1]) == expected
    one, other = (
        own.predict(given, spacing=organs.SPACING)
        for own, given in zip(made, (values, maps), strict=True)
    )
    assert all(np.array_equal(one[name].mask, other[name].mask) for name in NAMES)

    apart.add(maps, dict.fromkeys(NAMES), organs.SPACING)
    assert calibrated([apart], ["spleen"]).sites["north"].undrawn == 1
    with pytest.raises(FedcrcError, match="has no structure 'spleen'"):
        apart.add(maps, {"liver": labels == 1})


def test_outlines_stay_within_in_calibration_and_apply_alike(tmp_path):
    root = write(tmp_path / "in", SIZES, mask=organs.body)
    structures = NUMBERED | {"spleen": NUMBERED["spleen"] | {"within": False}}
    made = fedcrc.calibrate(root, "local", 0.08, structures=structures, within="body")
    maps, bodies = root / "north/unet", root / "north/body"
    with pytest.raises(FedcrcError, match="stay within a body"):
        fedcrc.apply(made, maps, tmp_path / "out")
    rows = fedcrc.apply(made, maps, tmp_path / "out", within=bodies).to_frame()
    for label, name in enumerate(NAMES, 1):
        files = sorted((tmp_path / "out" / name).iterdir())
        beyond = sum((organs.read(f) > organs.read(bodies / f.name)).sum() for f in files)
        assert bool(beyond) == (name == "spleen")
        truths = [(organs.read(root / "north/masks" / f.name) == label).sum() for f in files]
        stretch = np.mean(rows[rows.structure == name].sort_values("file").voxels / truths)
        assert stretch == pytest.approx(made.structures[name].sites["north"].stretch, abs=0.011)

    with pytest.raises(FedcrcError, match="made without a body"):
        fedcrc.apply(calibrated(root, NUMBERED, model="unet"), maps, tmp_path / "o2", within=bodies)
    save(bodies / "c0x1.nii.gz", np.zeros(organs.SHAPE, bool))
    (bodies / "c0x2.nii.gz").unlink()
    problems = " ".join(fedcrc.check(root, structures=NUMBERED, within="body").problems)
    assert "c0x1.nii.gz is empty" in problems and "no mask to stay within for 1" in problems


def renumbered(path, values):
    """nnU-Net's output after it was trained anew, with the first two structures swapped."""
    organs.as_nnunet(path, values[..., [0, 2, 1, 3]])
    labels = {"background": 0, "spleen": 1, "liver": 2, "left kidney": 3}
    (path.parent / "dataset.json").write_text(json.dumps({"labels": labels}))


def test_nnunets_output_is_numbered_as_its_own_file_says(tmp_path, expected):
    assert levels(calibrated(write(tmp_path / "b", SIZES, maps=renumbered), NAMES)) == expected
    made = calibrated(write(tmp_path / "a", SIZES, maps=organs.as_nnunet), NAMES)
    with pytest.raises(FedcrcError, match=r"has liver as \[2\], and it is read from \[1\]"):
        fedcrc.apply(made, tmp_path / "b/north/unet", tmp_path / "out")


def test_new_maps_of_another_structure_or_number_of_channels_are_refused(tmp_path):
    made = calibrated(write(tmp_path / "a", SIZES), NUMBERED)
    maps = write(tmp_path / "b", SIZES, maps=apart(by_structure, True)) / "north/unet"
    for source in (maps / "spleen", maps / "spleen/c0x1.nii.gz"):
        with pytest.raises(FedcrcError, match="looks like the predictions of spleen"):
            fedcrc.apply(made, source, tmp_path / "out", structure="liver")
    assert len(fedcrc.apply(made, maps / "spleen", tmp_path / "out", structure="spleen").rows) == 12

    values = organs.softmax(organs.organs(0)[1])
    with pytest.raises(FedcrcError, match="5 channels, and the calibration is for 4"):
        made.predict(np.insert(values, 1, 0, axis=-1), spacing=organs.SPACING)
    each = made.predict({n: values[..., i] for i, n in enumerate(NAMES, 1)}, spacing=organs.SPACING)
    assert np.array_equal(
        each["spleen"].mask, made.predict(values, spacing=organs.SPACING)["spleen"].mask
    )


def test_two_structures_do_not_become_one_by_a_slip(tmp_path):
    with pytest.raises(FedcrcError, match="one and the same"):
        calibrated(write(tmp_path, {"north": 3}), NAMES, labels=1, channels=1)
    labels, values = organs.organs(0)
    with pytest.raises(FedcrcError, match="for one structure, and holds the labels 1, 2, 3"):
        fedcrc.Site("a", structures=BY_NAME).add(
            organs.softmax(values), dict.fromkeys(NAMES, labels)
        )


def test_a_misnamed_file_is_not_taken_for_not_drawn(tmp_path):
    case = write(tmp_path, SIZES, mask=apart(by_case)) / "north/masks/c0x3"
    (case / "liver.nii.gz").rename(case / "Liver_1.nii.gz")
    with pytest.raises(FedcrcError, match="no file for liver, but has Liver_1"):
        calibrated(tmp_path, BY_NAME)
    made = calibrated(tmp_path, BY_NAME, background="Liver_1")
    assert made.structures["liver"].sites["north"].undrawn == 1


def test_masks_to_stay_within_are_neither_the_truth_nor_elsewhere(tmp_path):
    with pytest.raises(FedcrcError, match="is the truth"):
        calibrated(write(tmp_path, {"north": 3}), NUMBERED, within="masks")
    shutil.copytree(tmp_path / "north/masks", tmp_path / "north/organs")
    with pytest.raises(FedcrcError, match="liver: Most true voxels"):
        calibrated(tmp_path, NUMBERED, within="organs", within_labels=2)
    with pytest.raises(FedcrcError, match="goes to Site"):
        calibrated([fedcrc.Site("a", structures=NAMES)], {"liver": {"within": False}})
