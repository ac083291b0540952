"""Review, the list of outlines, drift and projections, as users meet them."""

import numpy as np
import pandas
import pytest

import fedcrc as library
from fedcrc.strategies.registry import NAMES
from tests import organs
from tests.helpers import blob, fedcrc, plain_losses, save, stored, write_sites


def write(root, sizes, seed=0, failing=0.08, hard=False):
    """Some maps are faint, small and off their masks, as a model's gross failures are."""
    rng = np.random.default_rng(seed)
    for site, count in sizes.items():
        for i in range(count):
            values, mask = blob(rng, blur=3)
            if i < failing * count:
                distance = np.hypot(*(np.indices(mask.shape) - [[[20]], [[42]]]))
                values = 0.7 * np.exp(-(distance**2) / 12)
            save(root / site / "masks" / f"c{seed}x{i}.npy", mask)
            save(
                root / site / "unet" / f"c{seed}x{i}.npy",
                values >= 0.5 if hard else values.astype(np.float32),
            )
    return [
        "data=folders",
        f"data.root={root}",
        "data.reviewed=all",
        *["data.values=labels"] * hard,
    ]


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("loss", ["voxels", "patients"])
def test_apply_puts_the_referred_apart_and_the_rest_have_the_calibrated_loss(
    tmp_path, capsys, hard, loss
):
    words = write(tmp_path / "in", {"north": 80, "south": 40}, hard=hard)
    fedcrc("calibrate", *words, "review=0.1", f"loss={loss}", f"out={tmp_path}/run")
    assert "not referred for review" in capsys.readouterr().out
    sites = stored(tmp_path / "run/calibration.json")["sites"]
    assert 12 <= round(80 * sites["north"]["referred"] + 40 * sites["south"]["referred"]) <= 16

    out, north = tmp_path / "masks", tmp_path / "in/north"
    fedcrc(
        "apply", f"calibration={tmp_path}/run", "site=north", f"input={north}/unet", f"out={out}"
    )
    rows = pandas.read_csv(out / "outlines.csv")
    referred = round(80 * sites["north"]["referred"])
    assert rows.review.tolist() == [True] * referred + [False] * (80 - referred)
    assert rows.doubt.is_monotonic_decreasing and set(rows.case[:referred]) >= {"c0x0", "c0x5"}
    assert {f.stem for f in (out / "review").iterdir()} == set(rows.case[:referred])
    assert [np.load(out / file).sum() for file in rows.file] == rows.voxels.tolist()
    losses = [
        plain_losses(np.load(north / "masks" / f.name), np.load(f) > 0) for f in out.glob("*.npy")
    ]
    assert len(losses) == sites["north"]["n"]
    assert sites["north"]["fnr"] == pytest.approx(
        np.mean([one["voxels"] for one in losses]), abs=2e-4
    )

    outline = library.load(tmp_path / "run").predict(
        np.load(north / f"unet/{rows.case[0]}.npy"), "north", reviewed="all"
    )
    assert outline.review and outline.doubt == pytest.approx(rows.doubt[0], rel=1e-4)


def test_the_summary_says_when_a_little_review_would_halve_the_outlines(tmp_path, capsys):
    words = write(tmp_path / "in", {"north": 120})
    fedcrc("calibrate", *words, f"out={tmp_path}/run")
    assert "With review=0.1, a person would check" in capsys.readouterr().out
    assert "Size against the share referred" in (tmp_path / "run/report.html").read_text("utf-8")
    for point in library.load(tmp_path / "run/result.json").runs[0].by_review:
        made = library.calibrate(tmp_path / "in", review=point.share, reviewed="all")
        assert made.sites["north"].stretch == pytest.approx(point.stretch, rel=0.01)


def test_a_site_whose_cases_mostly_go_is_told_so_and_evaluate_tests_the_rest(tmp_path, capsys):
    words = write(tmp_path / "in", {"north": 120}, failing=0)
    write(tmp_path / "in", {"south": 12}, 1, failing=0.7)
    fedcrc("calibrate", *words, "review=0.1", f"out={tmp_path}/run")
    assert (
        "Most cases are referred, so the promise covers few, at: south" in capsys.readouterr().out
    )
    write(tmp_path / "new", {"north": 40}, 2, failing=0.2)
    (row,) = (
        library.evaluate(tmp_path / "run", tmp_path / "new", reviewed="all").to_frame().itertuples()
    )
    assert row.referred >= 0.2 and row.held_out == round(40 * (1 - row.referred)) and row.fnr < 0.15


def test_every_strategy_and_structure_on_ray_gives_what_it_gives_inline(tmp_path):
    root = organs.write(tmp_path / "in", {"north": 40, "south": 16})
    given = {"strategy": list(NAMES), "alpha": 0.3, "review": 0.2, "structures": organs.NUMBERED}
    inline = library.simulate(root, **given)
    assert inline.runs == library.simulate(root, engine="ray", **given).runs
    assert all(run.calibration.review and run.verdict.referred for run in inline.runs)
    made = library.calibrate(root, **given | {"strategy": "local"})
    library.apply(made, root / "north/unet", tmp_path / "out", "north")
    assert all(list((tmp_path / "out" / name / "review").iterdir()) for name in organs.NAMES)


def test_true_risk_is_that_of_the_cases_kept():
    sites = library.Synthetic(sizes=[600], truth_cases=2000)
    plain, kept = library.sweep(sites, "local", review=[0, 0.3]).to_frame().itertuples()
    assert kept.true_risk == pytest.approx(kept.risk, abs=0.03) and kept.referred > 0.2
    assert (
        kept.true_stretch == pytest.approx(kept.stretch, rel=0.05)
        and kept.true_stretch != plain.true_stretch
    )


def test_drift_is_said_first_with_its_own_status_and_the_masks_are_written(tmp_path, capsys):
    fedcrc("calibrate", *write_sites(tmp_path / "in", {"north": 60}), f"out={tmp_path}/run")
    write_sites(tmp_path / "same", {"north": 25}, seed=1)
    write_sites(tmp_path / "faint", {"north": 25}, seed=1, change=lambda values: 0.8 * values)
    capsys.readouterr()
    apply = ["apply", f"calibration={tmp_path}/run"]
    fedcrc(*apply, f"input={tmp_path}/same/north/unet", f"out={tmp_path}/a")
    assert "no longer" not in capsys.readouterr().out
    fedcrc(*apply, f"input={tmp_path}/faint/north/unet", f"out={tmp_path}/b", status=5)
    assert capsys.readouterr().out.startswith("These cases no longer look like the calibrated")
    assert len(list(tmp_path.glob("b/*.npy"))) == 25
    fedcrc(*apply, f"input={tmp_path}/faint/north/unet/patient1x0.npy", f"out={tmp_path}/c")
    assert "Drift was not tested: 1 case" in capsys.readouterr().out
    assert stored(tmp_path / "run/result.json")["runs"][0]["calibration"]["doubts"] == {}


def test_an_uncertified_site_hears_how_many_more_cases_it_takes(tmp_path, capsys):
    words = write_sites(tmp_path / "in", {"north": 12})
    fedcrc("calibrate", *words, f"out={tmp_path}/run")
    assert "With 20 more labelled patients like its own, north may get" in capsys.readouterr().out
    fedcrc("plan", *words, "more=[5,30]")
    assert "100%" in capsys.readouterr().out
    now, few, many = library.plan(tmp_path / "in", more=[5, 30]).rows
    write_sites(tmp_path / "in", {"north": 30}, seed=1)
    real = library.calibrate(tmp_path / "in").sites["north"].stretch
    assert now["certified"] == few["certified"] == 0 and many["stretch"] == pytest.approx(
        real, rel=0.3
    )


def test_a_site_that_may_not_borrow_is_told_why(tmp_path, capsys):
    words = write(tmp_path / "in", {"a": 60, "b": 60, "c": 60}, failing=0)
    write(tmp_path / "in", {"odd": 20}, 1, failing=0.4)
    fedcrc("calibrate", *words, f"out={tmp_path}/run")
    assert "may not borrow, and stand on their own cases: odd." in capsys.readouterr().out
    assert [n for n, own in library.load(tmp_path / "run").sites.items() if own.unlike] == ["odd"]


def test_any_strategy_blends_several_models_evenly(tmp_path):
    write_sites(tmp_path, {"north": 40}, models=("a", "b"))
    for file in tmp_path.glob("north/a/*"):
        mean = (np.load(file).astype(float) + np.load(tmp_path / "north/b" / file.name)) / 2
        save(tmp_path / "north/mean" / file.name, mean)
    both, one = (
        library.calibrate(tmp_path, review=0.1, models=m).sites["north"]
        for m in (["a", "b"], ["mean"])
    )
    assert (both.threshold, both.margin, both.stretch, both.n) == (
        one.threshold,
        one.margin,
        one.stretch,
        one.n,
    )


def test_a_site_whose_cases_all_go_neither_borrows_nor_looks_perfect(tmp_path, capsys):
    words = write(tmp_path / "in", {"a": 60, "b": 60, "c": 60}, failing=0)
    write(tmp_path / "in", {"odd": 8}, 1, failing=1)
    fedcrc("calibrate", *words, "review=0.1", f"out={tmp_path}/run")
    assert "most of its cases are referred" in library.load(tmp_path / "run").sites["odd"].reason
    fedcrc("plan", *words, "review=0.1", "site=odd", status=1)
    assert "There are fewer at: odd" in capsys.readouterr().err


def test_healthy_patients_blank_maps_are_not_referred_and_apply_says_so(tmp_path):
    write(tmp_path / "in", {"north": 50}, failing=0)
    for i in range(50):
        for folder, array in (("masks", np.zeros((40, 48), bool)), ("unet", np.zeros((40, 48)))):
            save(tmp_path / "in/north" / folder / f"well{i}.npy", array)
    made = library.calibrate(tmp_path / "in", review=0.1)
    found = library.apply(made, tmp_path / "in/north/unet", tmp_path / "out")
    referred = [row["case"] for row in found.rows if row["review"]]
    assert 5 <= len(referred) <= 7 and not any(name.startswith("well") for name in referred)
    assert "no voxel reaches a half" in str(made) and "In 50 cases no voxel" in str(found)
