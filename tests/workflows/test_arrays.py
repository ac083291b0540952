"""Arrays in memory and the same cases in files give the same calibration and outlines."""

import gc
import weakref
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fedcrc
from fedcrc import FedcrcError, Site
from fedcrc.testing import example_cases, example_site
from tests.helpers import blob, write_sites

SPACING = (1.0, 1.5, 2.0)


def read(path):
    if path.suffix == ".png":
        return np.asarray(Image.open(path))
    return np.load(path) if path.suffix == ".npy" else np.asarray(nibabel.load(path).dataobj)


def from_arrays(root, models, spacing=None, **settings):
    sites = []
    for folder in sorted(root.iterdir()):
        sites.append(site := Site(folder.name, models=models, **settings))
        for mask in sorted((folder / "masks").iterdir()):
            maps = {model: read(folder / model / mask.name) for model in models}
            site.add(maps if len(models) > 1 else maps[models[0]], read(mask), spacing)
    return sites


def logits(values):
    return np.log(values / (1 - values * 0.999999))


def softmax(values):
    return np.stack([1 - values, values])


VOLUMES = {"ending": ".nii.gz", "shape": (22, 20, 18)}
WAYS = {
    "volumes": (VOLUMES, {}, {}),
    "margins": (VOLUMES | {"change": lambda v: v**6}, {}, {}),
    "pictures with margins": ({"ending": ".png", "change": lambda v: v**6}, {}, {}),
    "logits": ({"change": logits}, {"values": "logits"}, {}),
    "channels": ({"change": softmax}, {"channels": [1]}, {}),
    "hard": (VOLUMES | {"change": lambda v: v > 0.5}, {"values": "labels"}, {}),
    "thresholds": ({}, {"sets": "threshold", "grid": fedcrc.Grid("uniform", 50)}, {}),
    "ensemble": (
        VOLUMES | {"models": ("a", "b")},
        {"reviewed": "all"},
        {"strategy": "ltt_ensemble"},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_arrays_and_files_give_one_calibration_and_one_outline(tmp_path, way):
    writing, reading, rule = WAYS[way]
    write_sites(tmp_path / "in", {"north": 40, "south": 25, "east": 3}, **writing)
    write_sites(tmp_path / "new", {"south": 4}, seed=1, **writing)
    models = writing.get("models", ("unet",))
    spacing = SPACING if writing.get("ending") == ".nii.gz" else None
    of_files = fedcrc.calibrate(tmp_path / "in", alpha=0.15, **reading, **rule)
    of_arrays = fedcrc.calibrate(
        from_arrays(tmp_path / "in", models, spacing, **reading), alpha=0.15, **rule
    )
    assert of_arrays == of_files and of_arrays.figures == of_files.figures
    assert bool(of_files.sites["south"].margin) == ("margins" in way or way == "hard")

    source = tmp_path / "new/south"
    written = fedcrc.apply(
        of_files, source if len(models) > 1 else source / "unet", tmp_path / "out", "south"
    )
    assert len(written.rows) == 4
    for row in written.rows:
        file = tmp_path / row["file"]
        maps = {model: read(source / model / file.name) for model in models}
        outline = of_arrays.predict(maps, "south", spacing)
        assert outline.mask.dtype == bool and np.array_equal(outline.mask, read(file) > 0)
        assert outline.millilitres == row["millilitres"] and outline.mask.sum() == row["voxels"]


def test_real_pictures_as_arrays_give_their_files_calibration(shared):
    root, site = shared / "polyps/kvasir", Site("kvasir", model="su")
    for mask in sorted((root / "masks").iterdir()):
        site.add(read(root / "su" / mask.name), read(mask))
    assert fedcrc.calibrate([site]) == fedcrc.calibrate(root, model="su")


def test_a_margin_is_the_distance_in_millimetres_along_the_arrays_own_axes():
    site, spacing, rng = Site("north"), (3, 1, 0.5), np.random.default_rng(0)
    for values, mask in (blob(rng, (20, 24, 28)) for _ in range(30)):
        site.add(values**12, mask, spacing)
    calibration = fedcrc.calibrate([site], "local")
    own = calibration.sites["north"]
    distance = ndimage.distance_transform_edt(values**12 < own.threshold, spacing)
    assert own.margin > 1
    for given in (values**12, np.asfortranarray(values**12)):
        assert np.array_equal(
            calibration.predict(given, spacing=spacing).mask, distance <= own.margin
        )
    with pytest.raises(FedcrcError, match="give an array its `spacing`"):
        calibration.predict(values**12)


def test_tensors_are_taken_as_a_network_gives_them():
    torch = pytest.importorskip("torch")
    plain, given = Site("north"), Site("north")
    for i, (values, mask) in enumerate(example_cases(30)):
        plain.add(values, mask, (2, 2, 2), patient=i // 2)
        output = torch.tensor(values, requires_grad=True)[None, None]
        truth = torch.tensor(mask)[None, None].float()
        given.add(output, truth, torch.full((1, 3), 2.0), patient=torch.tensor([i // 2]))
    calibration = fedcrc.calibrate([given], "local")
    assert calibration == fedcrc.calibrate([plain], "local") and calibration.sites["north"].n == 15
    outline = calibration.predict(output, spacing=(2, 2, 2)).mask
    assert outline.shape == output.shape
    assert np.array_equal(outline[0, 0], calibration.predict(values, spacing=(2, 2, 2)).mask)


def test_a_site_keeps_no_voxels_and_changes_none():
    ((values, mask),), site = example_cases(1), Site("north")
    values.flags.writeable = mask.flags.writeable = False
    site.add(values, mask)
    held = [weakref.ref(values), weakref.ref(mask)]
    del values, mask
    gc.collect()
    assert [one() for one in held] == [None, None]


def test_cases_that_are_added_later_count():
    site = example_site("north", 5)
    assert fedcrc.calibrate([site], "local").sites["north"].status == "uncertified"
    for values, mask in example_cases(20, seed=9):
        site.add(values, mask, (2, 2, 2))
    assert fedcrc.calibrate([site], "local").sites["north"].n == 25


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda v, m: (v * 9 - 4, m), 'probabilities holds .* add values="logits"'),
        (lambda v, m: (np.stack([1 - v, v]), m), r"2 channels.* such as channels=\[1\]"),
        (lambda v, m: (v * np.nan, m), "probabilities holds NaN"),
        (lambda v, m: (v, m[1:]), "mask .* does not line up with probabilities"),
        (lambda v, m: (v, None), "mask is no image"),
        (lambda v, m: ("map.nii", m), "probabilities is no image"),
        (lambda v, m: ({"a": v, "b": v}, m), "must be a dict with the keys"),
        (lambda v, m: (v[0], m[0], (2, 2, 2)), "spacing needs a length for each axis"),
        (lambda v, m: (v[None, 0], m[None, 0], (2, 2, 2)), "spacing needs a length for each axis"),
        (lambda v, m: (softmax(v[:2]).swapaxes(0, 1), m[:2]), "like a batch of 2"),
        (lambda v, m: (v[:8, None], m[:8, None]), "like a batch of 8"),
        (lambda v, m: (np.stack([v, v])[:, None], np.stack([m, m])), "like a batch of 2"),
        (lambda v, m: (v, m, (2, 2)), "spacing needs a length for each axis"),
        (lambda v, m: (v, m, (2, 0, 2)), "spacing=0 is not valid"),
        (lambda v, m: (v, m, (2, np.nan, 2)), "spacing=nan is not valid"),
        (lambda v, m: (v, m, (2, 2, 2), "P1"), "for all of the cases"),
        (lambda v, m: (v, m, (2, 2, 2), None, 0), "has a case called 0"),
    ],
)
def test_a_bad_case_is_refused_in_pythons_words_and_leaves_the_site_as_it_was(change, cause):
    site, (case,) = example_site("north", 12), example_cases(1, seed=5)
    before = fedcrc.calibrate([site], "local")
    with pytest.raises(FedcrcError, match=cause) as caught:
        site.add(*change(*case))
    assert "data." not in str(caught.value) and fedcrc.calibrate([site], "local") == before


def test_the_census_stops_arrays_as_it_stops_files():
    flipped, labelled = Site("north"), Site("north")
    for values, mask in (blob(np.random.default_rng(seed)) for seed in range(12)):
        flipped.add(np.roll(values, -8, 1)[:, ::-1], np.roll(mask, -8, 1))
        labelled.add(values, mask * np.arange(1, 3).repeat(24))
    with pytest.raises(FedcrcError, match=r'flipped.*add reviewed="all"'):
        fedcrc.calibrate([flipped])
    assert 'add labels="all"' in fedcrc.check([labelled]).problems[0]
    with pytest.raises(FedcrcError, match=r"given to Site"):
        fedcrc.calibrate([labelled], labels="all")


def test_sites_that_do_not_belong_together_are_refused():
    north, bare, coarse = example_site("north", 12), Site("south"), Site("south", sets="threshold")
    for values, mask in example_cases(12, seed=3):
        bare.add(values, mask)
        coarse.add(values, mask, (2, 2, 2))
    for other, cause in (
        (bare, "unit of margins"),
        (coarse, "not scored for"),
        (north, "Two sites"),
    ):
        with pytest.raises(FedcrcError, match=cause):
            fedcrc.calibrate([north, other])


def test_predict_refuses_what_apply_refuses():
    ((values, _),) = example_cases(1, seed=5)
    sites = [example_site("north", 30), example_site("east", 3)]
    calibration = fedcrc.calibrate(sites, "local")
    versioned = replace(calibration.sites["north"].inputs, versions=("v1",))
    declared = replace(
        calibration, sites={"north": replace(calibration.sites["north"], inputs=versioned)}
    )
    for made, given, site, cause in (
        (calibration, values, None, 'Add site="NAME"'),
        (calibration, values, "east", "uncertified"),
        (calibration, values, "nort", "Did you mean north"),
        (calibration, values[12], "north", "2-D maps"),
        (calibration, 1 - values, "north", "inverted"),
        (calibration, (values > 0.5).astype(float), "north", "hard masks"),
        (declared, values, "north", 'add model_version="v1"'),
        (fedcrc.calibrate(fedcrc.Synthetic(sizes=[40])), values, None, "synthetic data"),
    ):
        with pytest.raises(FedcrcError, match=cause):
            made.predict(given, site)


def test_evaluate_knows_the_arrays_that_were_calibrated_on():
    site = example_site("north", 30)
    calibration = fedcrc.calibrate([site], "local")
    with pytest.raises(FedcrcError, match="nothing was tested"):
        fedcrc.evaluate(calibration, [site])
    for values, mask in example_cases(7, seed=9):
        site.add(values, mask, (2, 2, 2))
    result = fedcrc.evaluate(calibration, [site])
    assert result.to_frame().held_out.tolist() == [7] and "30 cases" in result.notes[0]


@pytest.mark.parametrize("soft", [lambda m: (255 * m).round().astype(np.uint8), np.float32])
def test_score_case_cuts_a_masks_faint_edges_at_half_as_the_commands_do(tmp_path, soft):
    values, mask = blob(np.random.default_rng(0))
    edged = soft(ndimage.gaussian_filter(mask.astype(float), 1))
    cut = edged >= edged.max() / 2
    assert np.count_nonzero(edged) > 1.3 * cut.sum()
    site = Site("a", sets="threshold", grid=fedcrc.Grid("uniform", 5))
    site.add(values, edged)
    fnr = fedcrc.score_case(values, edged, [1, 0.75, 0.5, 0.25, 0]).fnr
    assert np.array_equal(fnr, site.part().table(site.scoring).measure("loss")[0, 0])
    assert np.array_equal(fnr, fedcrc.score_case(values, cut, [1, 0.75, 0.5, 0.25, 0]).fnr)


@pytest.mark.parametrize("grey", [np.float32, lambda v: (255 * v).round().astype(np.uint8)])
def test_swapped_arguments_stop_the_calibration(grey):
    site = Site("north")
    for values, mask in (blob(np.random.default_rng(seed)) for seed in range(12)):
        site.add(mask, grey(values))
    with pytest.raises(FedcrcError, match=r"as if the two were swapped.*go to Site"):
        fedcrc.calibrate([site], "local")


@pytest.mark.parametrize(("mode", "paint"), [("RGB", "white"), ("RGBA", "white"), ("RGB", "red")])
def test_colour_pictures_as_arrays_are_read_as_their_files(tmp_path, mode, paint):
    write_sites(tmp_path, {"north": 12}, ".png")
    for path in tmp_path.glob("north/*/*"):
        grey = Image.open(path)
        top = Image.new("RGB", grey.size, paint if path.parent.name == "masks" else "white")
        Image.composite(top, Image.new("RGB", grey.size), grey).convert(mode).save(path)
    reading = {"labels": ["#ff0000"]} if paint == "red" else {}
    sites = from_arrays(tmp_path, ["unet"], **reading)
    assert fedcrc.calibrate(sites, "local") == fedcrc.calibrate(tmp_path, "local", **reading)


def test_an_ensembles_own_blends_need_no_names_ahead():
    rule = fedcrc.LttEnsemble(blends=[[0.3, 0.7], [1, 0]])
    site = Site("north", strategy=rule)
    for values, mask in example_cases(60):
        site.add({"a": values, "b": values**2}, mask)
    assert fedcrc.calibrate([site], rule, 0.3).sites["north"].trajectory in rule.trajectories(2)


def test_a_calibration_of_arrays_is_tested_and_overlaid_on_files(tmp_path):
    calibration = fedcrc.calibrate([example_site("north", 30)], "local")
    fedcrc.testing.write_examples(tmp_path / "in", {"north": 8}, seed=1)
    for named in ({}, {"model": "unet"}):
        assert fedcrc.evaluate(calibration, tmp_path / "in", **named).to_frame().held_out[0] == 8
    assert len(fedcrc.overlay(calibration, tmp_path / "in", tmp_path / "out", count=1).rows) == 1


def test_save_replaces_nothing_but_a_lone_calibration(tmp_path):
    sites = [example_site("north", 30)]
    first, second = (
        fedcrc.calibrate(sites, out=tmp_path / "run"),
        fedcrc.calibrate(sites, alpha=0.3),
    )
    (tmp_path / "notes.txt").write_text("mine")
    first.save(f"{tmp_path}/new/")
    for saved, place in (
        (second, "run"),
        (second, "notes.txt"),
        (fedcrc.simulate(sites), "new/calibration.json"),
    ):
        with pytest.raises(FedcrcError, match="is not replaced"):
            saved.save(tmp_path / place)
    assert fedcrc.load(tmp_path / "run") == fedcrc.load(tmp_path / "new") == first
    second.save(tmp_path / "new")
    assert fedcrc.load(tmp_path / "new") == second
