"""Losses and several structures through each command."""

import numpy as np
import pandas
import pytest

import fedcrc as library
from tests import organs
from tests.helpers import fedcrc, plain_losses, save, stored, write_sites
from tests.organs import NAMES, WORDS, write

AIMS = ["structures.liver.loss=lesions", "+structures.spleen.loss=patients", "alpha=0.2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("organs"), {"north": 30, "south": 12})
    return ["data=folders", f"data.root={root}", *WORDS], root


def test_each_structure_has_its_own_loss_and_alpha_and_one_may_be_uncertified(
    data, tmp_path, capsys
):
    words, root = data
    strict = ["structures.left_kidney.alpha=0.05", "structures.spleen.loss.limit=0.3"]
    fedcrc("calibrate", *words, *AIMS, *strict, "strategy=local", f"out={tmp_path}/run")
    shown, file = capsys.readouterr().out, stored(tmp_path / "run/calibration.json")
    aims = [(own["loss"]["name"], own["alpha"]) for own in file["structures"].values()]
    assert aims == [("lesions", 0.2), ("patients", 0.2), ("voxels", 0.05)]
    assert "at most 1 patient in 5 has more than 30% of the spleen missed" in shown
    assert "tumour" not in shown + (tmp_path / "run/report.html").read_text("utf-8").lower()
    assert "each promise holds alone" in shown

    apply = ["apply", f"calibration={tmp_path}/run", "site=south", f"input={root}/south/unet"]
    fedcrc(*apply, f"out={tmp_path}/masks")
    assert "left_kidney: Site south is uncertified" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.glob("masks/*/")) == ["liver", "spleen"]
    for label, name in enumerate(NAMES[:2], 1):
        site, limit = (
            file["structures"][name]["sites"]["south"],
            file["structures"][name]["loss"]["limit"],
        )
        losses = pandas.DataFrame(
            plain_losses(
                organs.read(root / "south/masks" / f.name) == label, organs.read(f) > 0, limit=limit
            )
            for f in (tmp_path / "masks" / name).iterdir()
        )
        assert [site[k] for k in ("fnr", "lesions", "patients")] == pytest.approx(
            losses.mean().tolist(), abs=0.001
        )
    fedcrc(*apply, "structure=left_kidney", f"out={tmp_path}/none", status=1)

    fedcrc("calibrate", "--config", tmp_path / "run/resolved.yaml", f"out={tmp_path}/again")
    assert stored(tmp_path / "again/calibration.json") == file
    overlay = ["overlay", f"calibration={tmp_path}/run", "site=north", *words[:2], "count=1"]
    fedcrc(*overlay, f"out={tmp_path}/worst", status=1)
    fedcrc(*overlay, "structure=spleen", f"out={tmp_path}/worst")


def test_a_file_of_settings_says_what_the_command_line_says(data, tmp_path):
    words, root = data
    (tmp_path / "a.yaml").write_text(
        f"data: {{kind: folders, root: {root}}}\nloss: patients\nstructures:\n"
        "  liver: {labels: [1], channels: [1], loss: lesions}\n  spleen: {labels: 2, channels: 2}\n"
        "structures.liver.loss.cover: 0.9\n"
    )
    fedcrc("calibrate", "--config", tmp_path / "a.yaml", "structures=[liver]", f"out={tmp_path}/a")
    own = ["loss=lesions", "loss.cover=0.9"]
    fedcrc("calibrate", *words[:4], *own, f"out={tmp_path}/b")
    assert library.load(tmp_path / "a") == library.load(tmp_path / "b")


def test_a_sweep_has_a_row_for_each_structure_that_equals_its_run_alone(data, tmp_path):
    words, root = data
    axes = ["loss=voxels,lesions", "structures.spleen.alpha=0.2,0.3", "strategy=pooled"]
    fedcrc("sweep", *words, *axes, "engine=inline", f"out={tmp_path}/s")
    rows = pandas.read_csv(tmp_path / "s/sweep.csv")
    assert len(rows) == 12 and rows[["fnr", "lesions", "patients"]].notna().all(axis=None)
    (row,) = rows.query("structure == 'spleen' and loss == 'lesions' and alpha == 0.3").itertuples()
    alone = (
        library.simulate(root, "pooled", 0.3, loss="lesions", labels=2, channels=2).runs[0].verdict
    )
    assert (row.risk, row.fnr, row.stretch) == pytest.approx(
        (alone.lesions, alone.fnr, alone.stretch)
    )


def test_a_structures_own_aim_is_neither_mislabelled_nor_repeated_in_a_sweep(data):
    aims = organs.NUMBERED | {"liver": organs.NUMBERED["liver"] | {"loss": "patients"}}
    rows = library.sweep(data[1], "local", loss=["voxels", "lesions"], structures=aims).runs
    assert [run.settings["loss"] for run in rows if run.settings["structure"] == "liver"] == [
        "patients"
    ]


def test_an_ensemble_on_ray_gives_what_it_gives_inline(tmp_path):
    def two(path, logits):
        for model, values in (("a", logits), ("b", np.roll(logits, 1, axis=1))):
            save(path.parents[1] / model / f"{path.name}.nii.gz", organs.softmax(values))

    root = write(tmp_path, {"north": 25, "south": 20}, maps=two)
    given = {"alpha": 0.3, "structures": organs.NUMBERED, "loss": "lesions"}
    made = library.calibrate(root, "ltt_ensemble", **given)
    assert all(own.sites["north"].threshold for own in made.structures.values())
    assert library.calibrate(root, "ltt_ensemble", engine="ray", **given) == made


def test_evaluate_finds_the_one_structure_that_has_drifted(data, tmp_path, capsys):
    def worse(path, logits):
        logits[..., 2] = np.roll(logits[..., 2], 4, axis=1)
        save(path.with_suffix(".nii.gz"), organs.softmax(logits))

    fedcrc("calibrate", *data[0], *AIMS, f"out={tmp_path}/run")
    new = ["data=folders", f"data.root={write(tmp_path / 'new', {'north': 20}, 5, maps=worse)}"]
    fedcrc("evaluate", f"calibration={tmp_path}/run", *new, status=3)
    assert "Over α beyond doubt, at some site: spleen." in capsys.readouterr().out
    fedcrc("evaluate", f"calibration={tmp_path}/run", *new, "structure=liver")


def test_brats_regions_are_structures(tmp_path):
    def sigmoids(path, logits):
        one, two, four = np.moveaxis(organs.softmax(logits)[..., 1:], -1, 0)
        save(
            path.with_suffix(".nii.gz"),
            np.stack([one + four, one + two + four, four], -1).clip(0, 1),
        )

    def brats(path, labels):
        save(path.with_suffix(".nii.gz"), np.where(labels == 3, 4, labels).astype(np.uint8))

    root, regions = (
        write(tmp_path, {"north": 12}, mask=brats, maps=sigmoids),
        ["whole_tumour", "core", "enhancing"],
    )
    together = library.calibrate(root, "local", 0.2, region=regions).structures
    assert together == {
        name: library.calibrate(root, "local", 0.2, region=name) for name in regions
    }
    assert "20% of the whole tumour is missed" in together["whole_tumour"].guarantee


OWN = """
def squared(case, power=2):
    return (1 - case.found / case.total) ** power

squared.promise = "the squared miss of {structure} is at most {alpha}"
"""


def test_an_own_loss_runs_by_target_on_ray_and_must_be_given_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_losses.py").write_text(OWN)
    words, own = write_sites(tmp_path / "in", {"north": 30}), "loss._target_=my_losses.squared"
    fedcrc("calibrate", *words, "out=usual")
    fedcrc("calibrate", *words, own, "+loss.power=1", "engine=ray", "out=first")
    fedcrc("calibrate", *words, own, "out=second")
    usual, first, second = (
        library.load(name).sites["north"] for name in ("usual", "first", "second")
    )
    assert usual == first and second.stretch < first.stretch
    assert "the squared miss of the structure is at most 10%" in capsys.readouterr().out

    new = write_sites(tmp_path / "new", {"north": 5}, seed=3)
    fedcrc("evaluate", "calibration=first", *new, own, status=1)
    assert "your own loss squared(power=1)" in capsys.readouterr().err
    fedcrc("evaluate", "calibration=first", *new, own, "+loss.power=1")
    fedcrc("calibrate", own, "engine=deployed", status=1)
    assert "runs no code" in capsys.readouterr().err


def test_two_own_losses_under_one_name_are_refused():
    losses = [lambda case, p=p: (1 - case.found / case.total) ** p for p in (1, 2)]
    with pytest.raises(library.FedcrcError, match="Two of your losses"):
        library.sweep(library.Synthetic(sizes=[20], truth_cases=0), "local", loss=losses)
