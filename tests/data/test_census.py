"""What no single file shows to be wrong, and a site's census does."""

import json
import re
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from fedcrc.core.levels import Scoring
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, gathering
from fedcrc.validation import parse
from tests.data.files import itk_image, save
from tests.helpers import blob


def write(root, mask=lambda m, i: m, values=lambda v, i: v, site="a", count=8, ending=".npy"):
    rng = np.random.default_rng(ord(site))
    for i in range(count):
        v, m = blob(rng)
        v, m = np.roll(v, -5, 1), np.roll(m, -5, 1)  # off the midline, so that a flip shows
        save(root / site / f"masks/c{i}{ending}", mask(m.astype("i2"), i))
        save(root / site / f"unet/c{i}.npy", values(v, i))


def census(root, **settings):
    with gathering() as problems:
        source = {} if "manifest" in settings else {"root": root}
        sites = find_sites(parse(Files, source | settings))
        score_sites(sites, [Scoring()])
        found = list(problems)
        problems.clear()
    return {site.name: site for site in sites}, found


def problem(root, **settings):
    (only,) = census(root, **settings)[1]
    return only


def tumour_sizes(root, **settings):
    scored, problems = census(root, **settings)
    assert not problems
    return scored["a"].table(Scoring()).counts[:, 0, 0, -1].tolist()


def cornered(mask, label):
    mask = mask.copy()
    mask[-3:, -3:] = label
    return mask


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    write(root := tmp_path_factory.mktemp("clean"))
    return tumour_sizes(root)


@pytest.mark.parametrize(
    ("mask", "found", "labels"),
    [
        (lambda m, i: cornered(m, 255), "1 (in 8), 255 (in 8)", 1),
        (lambda m, i: cornered(m, -1), "-1 (in 8), 1 (in 8)", 1),
        (lambda m, i: cornered(m, -1), "-1 (in 8), 1 (in 8)", "all"),
        (lambda m, i: m + 1, "1 (in 8), 2 (in 8)", 2),
        (lambda m, i: m * (2 + i % 2), "2 (in 4), 3 (in 4)", "all"),
    ],
)
def test_several_labels_are_listed_once_and_settled_by_data_labels(
    tmp_path, clean, mask, found, labels
):
    write(tmp_path, mask)
    write(tmp_path, mask, site="b")
    said = problem(tmp_path)
    assert found in said and "data.labels" in said and "1 more: site b" in said
    assert tumour_sizes(tmp_path, labels=labels) == clean


def test_ones_and_white_are_one_label_until_one_of_them_is_listed(tmp_path, clean):
    write(tmp_path, lambda m, i: m * (255 if i == 3 else 1))
    assert tumour_sizes(tmp_path) == clean
    assert "label 255 in place of label 1 in c3" in problem(tmp_path, labels=1)


def two_labels(second):
    return lambda m, i: np.where(np.arange(len(m))[:, None] % 2, m, m * second(i))


def test_a_label_that_a_site_writes_otherwise_stops_it(tmp_path, clean):
    write(tmp_path, two_labels(lambda i: 3))
    write(tmp_path, two_labels(lambda i: 4), site="b")
    assert "site a never hold label 4, but hold label 3" in problem(tmp_path, labels=[1, 4])
    assert tumour_sizes(tmp_path, labels=[1, 3, 4]) == clean
    assert sum(tumour_sizes(tmp_path, labels=[1, 4], background=3)) < 0.6 * sum(clean)
    write(tmp_path, two_labels(lambda i: 3 if i < 3 else 4))
    assert "label 3 in place of label 4 in c0, c1, c2" in problem(tmp_path, labels=[1, 4])


def test_one_patient_without_a_label_is_normal(tmp_path):
    write(tmp_path, lambda m, i: cornered(two_labels(lambda i: 4 if i else 1)(m, i), 2))
    assert not census(tmp_path, labels=[1, 4])[1]


def test_hard_predictions_labels_are_held_against_the_settings_too(tmp_path):
    write(tmp_path, values=lambda v, i: cornered((v > 0.5).astype("u1") * 2, 7))
    assert "predictions of unet at site a hold several labels" in problem(tmp_path, values="labels")
    assert "never hold label 1" in problem(tmp_path, values="labels", labels=1)
    assert not census(tmp_path, values="labels", channels=2)[1]


def test_each_segmentation_needs_the_listed_name(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "a/masks").mkdir(parents=True)
    for i, name in enumerate(["GTV", "gtv", "Tumor"]):
        values, mask = blob(rng, (16, 18, 20))
        save(tmp_path / f"a/unet/c{i}.nii.gz", values)
        image = itk_image(mask.astype("u1"))
        for key, value in {"ID": "s", "Name": name, "LabelValue": "1", "Layer": "0"}.items():
            image.SetMetaData(f"Segment0_{key}", value)
        sitk.WriteImage(image, str(tmp_path / f"a/masks/c{i}.seg.nrrd"))
    assert "no segment gtv in c2, which hold Tumor" in problem(tmp_path, labels="GTV")
    assert "1 is GTV in c0 and Tumor in c2" in problem(tmp_path, labels=1)
    assert all(tumour_sizes(tmp_path, labels=["GTV", "Tumor"]))
    scored, problems = census(tmp_path, labels="GTV", background="tumor")
    assert not problems and "umor" not in repr(scored["a"].census.kind)


def test_an_index_must_be_one_colour_in_every_palette(tmp_path):
    write(tmp_path, lambda m, i: cornered(m, 2).astype("u1"), ending=".png")
    for i, path in enumerate(sorted(tmp_path.glob("a/masks/*"))):
        picture = Image.open(path).copy()
        picture.putpalette([0, 0, 0, *([255, 0, 0, 0, 255, 0] if i else [0, 255, 0, 255, 0, 0])])
        picture.save(path)
    assert "1 is #00ff00 in c0 and #ff0000 in c1" in problem(tmp_path, labels=1)


@pytest.mark.parametrize(
    "labels",
    [{"background": 0, "Tumour": 1, "ignore": 2}, {"0": "bg", "1": "tumour", "2": "ignore"}],
)
def test_nnunets_label_names_and_ignore_label_are_used(tmp_path, clean, labels):
    write(tmp_path, lambda m, i: cornered(m, 2))
    (tmp_path / "a/dataset.json").write_text(json.dumps({"labels": labels}))
    for chosen in (None, "all", "tumour"):
        assert tumour_sizes(tmp_path, labels=chosen) == clean


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (lambda v, i: (v > 0.5).astype("u1"), "up to 1,.*data.values=labels"),
        (lambda v, i: cornered((v > 0.5).astype("u1") * 90, 117), "up to 117,.*data.values=labels"),
        (
            lambda v, i: cornered((v > 0.5).astype("u1") * 170, 85),
            "flat levels.*data.values=labels",
        ),
        (lambda v, i: np.rint(v * 1000).astype("u2"), "another scale"),
        (
            lambda v, i: np.rint(v * (255 if i else 100)).astype("u1"),
            "1 of 8 cases.*up to 100,.*: c0",
        ),
        (lambda v, i: v if i else np.full_like(v, 0.5), "one value throughout.*: c0"),
        (lambda v, i: np.rint(v * (255 if i else 1)).astype("u1"), "as labels do: c0"),
        (lambda v, i: 0 * v, "all blank"),
    ],
)
def test_what_is_no_probability_is_never_read_as_one(tmp_path, values, cause):
    write(tmp_path, values=values)
    assert re.search(cause, problem(tmp_path))


def test_a_faint_map_among_bright_ones_is_a_map(tmp_path, clean):
    write(tmp_path, values=lambda v, i: np.rint(v * (255 if i else 12)).astype("u1"))
    assert tumour_sizes(tmp_path) == clean


@pytest.mark.parametrize("odd", [range(8), range(5), (2, 5)], ids=["all", "most", "some"])
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("mask", lambda m: 1 - m, "masks .*inverted"),
        ("mask", lambda m: m | 1, "masks .*fill the image"),
        ("values", lambda v: 1 - v, "predictions .*inverted"),
        ("values", lambda v: v[:, ::-1], "flipped"),
        ("values", lambda v: v[::-1, ::-1], "flipped"),
    ],
)
def test_cases_that_do_not_fit_are_named_with_their_cause_until_reviewed(
    tmp_path, part, change, cause, odd
):
    write(tmp_path, **{part: lambda array, i: change(array) if i in odd else array})
    said = problem(tmp_path)
    assert re.search(cause, said) and ("orientation" in said) == (cause == "flipped")
    names = [f"c{i}" for i in odd]
    assert ("data.reviewed=all" if len(odd) == 8 else f"data.reviewed=[{','.join(names)}]") in said
    assert problem(tmp_path, reviewed=names[1:]) and not census(tmp_path, reviewed=names)[1]


def test_the_wrong_channel_is_named(tmp_path):
    other = np.zeros((40, 48), "f4")
    other[-6:, -6:] = 0.9
    write(
        tmp_path,
        values=lambda v, i: np.stack([1 - v * (other == 0) - other, v * (other == 0), other]),
    )
    for channel in (0, 2):
        said = problem(tmp_path, channels=channel)
        assert "the wrong channel" in said and "orientation" not in said


def test_copies_count_once_and_join_their_patients(tmp_path):
    write(tmp_path, lambda m, i: m * (i < 6), lambda v, i: v * (i < 6))  # two blank cases
    lines = ["case,mask,prediction,patient"]
    for case, i, patient in [
        *((f"c{i}", i, f"p{i}") for i in range(8)),
        ("x", 0, "q"),
        ("y", 1, "q"),
    ]:
        lines.append(f"{case},a/masks/c{i}.npy,a/unet/c{i}.npy,{patient}")
    (tmp_path / "m.csv").write_text("\n".join(lines))
    scored, problems = census(tmp_path, kind="manifest", manifest=tmp_path / "m.csv")
    table = scored["site"].table(Scoring())
    assert not problems and scored["site"].census.copies == {"x": "c0", "y": "c1"}
    assert (len(table.patients), len(table.ill), table.profile.copies) == (8, 5, 2)


def test_one_mistake_in_many_files_is_one_message(tmp_path):
    for site in "ab":
        write(tmp_path, values=lambda v, i: (20 + i) * v - 10, site=site)
    said = problem(tmp_path)
    assert "data.values=logits" in said and "15 more" in said and "b/unet/c7.npy" in said


def test_a_folder_for_each_case_is_read(tmp_path, clean):
    write(tmp_path)
    for path in list(tmp_path.glob("a/unet/*")):
        (folder := path.with_suffix("")).mkdir()
        path.rename(folder / f"{path.stem}_anything.npy")
    assert tumour_sizes(tmp_path) == clean


@pytest.mark.parametrize("name", ["x.mhd", "x.unheard-of", "x1.csv", "x/liver.npy"])
def test_cases_that_are_not_read_are_never_dropped_in_silence(tmp_path, name):
    write(tmp_path)
    for folder in ("masks", "unet"):
        (tmp_path / "a" / folder / name).parent.mkdir(exist_ok=True)
        (tmp_path / "a" / folder / name).touch()
        (tmp_path / "a" / folder / "notes.txt").touch()
    assert f"masks/{name.partition('/')[0]}" in problem(tmp_path)
    scored, problems = census(tmp_path, skip_unpaired=True)
    assert not problems and scored["a"].table(Scoring()).profile.unpaired == 1


def test_brats_masks_are_never_taken_for_their_own_predictions(tmp_path):
    save(tmp_path / "S1/S1_seg.nii.gz", blob(np.random.default_rng(0), (16, 18, 20))[1])
    with pytest.raises(FedcrcError, match="are subjects"):
        census(tmp_path, kind="brats", predictions=tmp_path, values="labels")


def test_site_folders_that_differ_only_in_punctuation_stop_the_run(tmp_path):
    write(tmp_path)
    write(tmp_path, site="b")
    shutil.move(tmp_path / "a", tmp_path / "St-Mary")
    shutil.move(tmp_path / "b", tmp_path / "St Mary")
    assert "Spell them alike" in problem(tmp_path)


def test_a_dataset_json_that_cannot_be_read_is_named_and_another_programs_is_not(tmp_path):
    write(tmp_path)
    (tmp_path / "a/dataset.json").write_text('{"labels": {"tumour": 1, "ignore": 2,}}')
    with pytest.raises(FedcrcError, match=r"dataset\.json cannot be read"):
        census(tmp_path)
    (tmp_path / "a/dataset.json").write_text('{"labels": [["a.png", 1]]}')
    assert not census(tmp_path)[1]


def test_a_mask_is_never_its_own_prediction(tmp_path):
    write(tmp_path)
    (tmp_path / "m.csv").write_text("mask,prediction\na/masks/c0.npy,a/masks/c0.npy")
    settings = {"kind": "manifest", "manifest": tmp_path / "m.csv", "values": "labels"}
    assert "as the truth and as the prediction" in problem(tmp_path, **settings)


def test_a_case_that_was_saved_anew_as_float16_is_a_copy(tmp_path):
    write(tmp_path, values=lambda v, i: v**3)
    for i in range(8):
        shutil.copy(tmp_path / f"a/masks/c{i}.npy", tmp_path / f"a/masks/d{i}.npy")
        np.save(tmp_path / f"a/unet/d{i}.npy", np.load(tmp_path / f"a/unet/c{i}.npy").astype("f2"))
    assert census(tmp_path)[0]["a"].census.copies == {f"d{i}": f"c{i}" for i in range(8)}


def test_sites_that_hold_one_label_each_but_not_the_same_are_asked(tmp_path):
    write(tmp_path)
    write(tmp_path, lambda m, i: 255 * m, site="b")
    assert not census(tmp_path)[1]
    write(tmp_path, lambda m, i: 2 * m, site="c")
    assert "2 at site c" in problem(tmp_path) and not census(tmp_path, labels="all")[1]


def test_voxels_of_a_metre_are_a_slip_in_the_unit(tmp_path):
    rng = np.random.default_rng(0)
    for i, spacing in enumerate([1, 1, 1000]):
        for folder, array in zip(("unet", "masks"), blob(rng, (16, 18, 20)), strict=True):
            save(tmp_path / f"a/{folder}/c{i}.nii.gz", array, np.diag([spacing] * 3 + [1]))
    assert "voxels of up to 1000 mm: c2" in problem(tmp_path)


def test_hard_masks_among_probabilities_stop_the_run(tmp_path):
    write(tmp_path, values=lambda v, i: np.round(v) if i in (2, 5) else v)
    assert "are hard masks, among probabilities: c2, c5." in problem(tmp_path)
    assert not census(tmp_path, reviewed=["c2", "c5"])[1]
