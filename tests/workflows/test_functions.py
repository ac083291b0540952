"""Each command as a function: the same results, frames, and the faults that one path removes."""

import shutil
from dataclasses import replace

import numpy as np
import pandas
import pytest
import yaml

import fedcrc as api
from fedcrc import FedcrcError
from fedcrc.core.levels import Scoring
from fedcrc.core.table import Split
from fedcrc.data.building import score_sites
from fedcrc.data.case import Case
from fedcrc.federation.calibration import pick
from fedcrc.testing import example_site
from fedcrc.workflows.sweeping import COMPARED
from tests.helpers import ROOT, SMALL, fedcrc, in_subprocess, stored, write_sites

POPULATION = api.Synthetic(sizes=[40, 24, 8, 30], truth_cases=50)


def test_calibrate_and_simulate_write_what_the_commands_write(tmp_path):
    data = write_sites(tmp_path / "in", {"north": 30, "south": 20})
    fedcrc("calibrate", *data, "strategy=shrinkage", "strategy.n0=9", f"out={tmp_path}/a")
    made = api.calibrate(tmp_path / "in", "shrinkage", n0=9, out=tmp_path / "b")
    fedcrc("simulate", *SMALL, "engine=inline", f"out={tmp_path}/c")
    result = api.simulate(POPULATION, out=tmp_path / "d")
    for file in ("a/calibration.json", "a/report.html", "c/result.json", "c/report.html"):
        twin = file.replace("a/", "b/").replace("c/", "d/")
        assert (tmp_path / file).read_bytes() == (tmp_path / twin).read_bytes()
    assert (api.load(tmp_path / "a"), api.load(tmp_path / "c")) == (made, result)
    assert list(COMPARED) == yaml.safe_load((ROOT / "conf/simulate.yaml").read_text())["compare"]


def test_a_sweeps_frames_are_the_commands_tables(tmp_path):
    swept = ["strategy=shrinkage", "alpha=0.1,0.2", "strategy.n0=9,19", "data.shift=0,2"]
    fedcrc("sweep", *SMALL, *swept, "engine=inline", f"out={tmp_path}")
    result = api.sweep(POPULATION, "shrinkage", np.array([0.1, 0.2]), n0=(9, 19), shift=[0, 2])
    for by, file in (("site", "sites.csv"), ("run", "sweep.csv")):
        frame, table = result.to_frame(by), pandas.read_csv(tmp_path / file)
        assert set(frame) == set(table)
        numbers = ["alpha", "strategy.n0", "data.shift", "fnr", "stretch", "true_stretch"]
        np.testing.assert_allclose(frame[numbers].astype(float), table[numbers])


def test_objects_in_a_sweep_are_told_apart_by_the_fields_that_differ():
    rules = ["local", api.Hierarchical(), api.Hierarchical(strict=True)]
    frame = api.sweep(POPULATION, rules, sets=["threshold", "margin"]).to_frame("run")
    assert list(frame)[:5] == ["strategy", "alpha", "seed", "sets", "strategy.strict"]
    assert frame["strategy.strict"].tolist() == [None, None, False, False, True, True]


def test_a_sweep_of_arrays_equals_each_simulation_alone():
    sites = [example_site("north", 40), example_site("south", 24)]
    swept = api.sweep(sites, "local", [0.15, 0.3], seed=range(2))
    assert swept.runs[3] == api.simulate(sites, "local", 0.3, seed=1).runs[0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: api.calibrate(), "Give `sites`"),
        (lambda: api.calibrate([]), "must be a list of fedcrc.Site"),
        (lambda: api.simulate([]), "must make 1 to|must be a list of fedcrc.Site"),
        (lambda: api.calibrate("nowhere"), 'root="nowhere" does not exist'),
        (lambda: api.calibrate(POPULATION, alpha=10), "alpha=10 is not valid"),
        (lambda: api.calibrate(POPULATION, "shrinkage", n0=-1), "^n0=-1 is not valid"),
        (lambda: api.calibrate(POPULATION, api.Local(), n0=1), "not to both"),
        (lambda: api.calibrate(POPULATION, api.Local), "not the class"),
        (lambda: api.calibrate(POPULATION, aplha=0.2), "aplha"),
        (lambda: api.calibrate(POPULATION, sets="margins"), "is not valid"),
        (lambda: api.simulate(POPULATION, alpha=[0.1, 0.2]), "is not valid"),
        (lambda: api.sweep(POPULATION, alpha=[0.1, 2]), "alpha=2 is not valid"),
        (lambda: api.sweep(POPULATION, seed=range(10**9)), "20,000"),
        (lambda: api.Synthetic(shift=-1), "shift=-1 is not valid"),
        (lambda: api.Files("in", model="a", models=["b"]), "Give model or models"),
        (lambda: api.Engine("rey"), "is not valid"),
        (lambda: api.Site("a", lables=1), "Did you mean labels"),
        (lambda: api.load("nowhere.json"), "does not exist"),
    ],
)
def test_a_slip_is_a_message_in_pythons_words(call, cause):
    with pytest.raises(FedcrcError, match=cause) as caught:
        call()
    assert "data." not in str(caught.value)


def test_a_notebooks_table_keeps_names_as_text_and_marks_synthetic_data():
    page = api.calibrate([example_site("<b>&", 30)])._repr_html_()
    assert "&lt;b&gt;&amp;" in page and "<b>" not in page and "synthetic" not in page
    for made in (api.calibrate(POPULATION), api.simulate(POPULATION)):
        assert "The data are synthetic" in made._repr_html_() and "synthetic" in repr(made)


def test_a_report_comes_from_any_result_and_never_overwrites_another(tmp_path):
    calibration = api.calibrate([example_site("north", 30), example_site("east", 3)], "local")
    calibration.save(tmp_path / "kept.json")
    tested = api.evaluate(calibration, [example_site("north", 20, seed=1)])
    for i, made in enumerate([calibration, api.load(tmp_path / "kept.json"), tested]):
        page = api.write_report(made, tmp_path / str(i)).read_text()
        assert "north" in page and ("needs 9 cases" in page) == (made is not tested)
    with pytest.raises(FedcrcError, match="already holds"):
        api.write_report(tested, tmp_path / "0")


def test_simulate_judges_on_the_cases_that_it_did_not_calibrate_on():
    tables = score_sites(POPULATION.find(False), [Scoring()])
    (run,) = api.simulate(POPULATION, "pooled", seed=7, calibration_share=0.3).runs
    for name, own in tables.items():
        table, (_, level) = own[Scoring()], pick(run.calibration, Scoring(), name)
        used = np.isin(table.patients, table.part(Split(7, 0.3), name).patients)
        loss, figures = table.measure("loss")[:, 0, level], run.sites[name].figures
        assert (run.calibration.sites[name].n, figures.n) == (used.sum(), (~used).sum())
        assert figures.risk == pytest.approx(loss[~used].mean()) != loss[used].mean()


def logits(values):
    return np.log(values / (1 - values * 0.999999))


def test_evaluate_and_overlay_read_logits_as_the_calibration_did(tmp_path):
    for name, seed in (("old", 0), ("new", 1)):
        write_sites(tmp_path / name, {"north": 30}, seed=seed, change=logits)
    write_sites(tmp_path / "plain", {"north": 30}, seed=1)
    api.calibrate(tmp_path / "old", values="logits", out=tmp_path / "run")
    new = [f"calibration={tmp_path}/run", f"data.root={tmp_path}/new"]
    fedcrc("evaluate", *new, f"out={tmp_path}/tested")
    fedcrc("overlay", *new, "count=1", f"out={tmp_path}/worst")
    plain = api.evaluate(tmp_path / "run", tmp_path / "plain", values="probabilities")
    assert api.load(tmp_path / "tested").to_frame().fnr[0] == pytest.approx(plain.to_frame().fnr[0])


@pytest.mark.parametrize("flag", [[], ["data.own_models=true"]])
def test_evaluate_reads_each_site_as_its_own_cases_were(tmp_path, flag):
    for root, seed in (("old", 0), ("new", 2)):
        write_sites(tmp_path / root, {"north": 30}, models=("unet",), seed=seed)
        write_sites(tmp_path / root, {"south": 25}, models=("vnet",), seed=seed + 1)
    shutil.copytree(tmp_path / "new/north/unet", tmp_path / "new/south/unet")  # not south's model
    api.calibrate(tmp_path / "old", "local", own_models=True, out=tmp_path / "run")
    words = [f"calibration={tmp_path}/run", f"data.root={tmp_path}/new", *flag]
    fedcrc("evaluate", *words, f"out={tmp_path}/tested")
    assert api.load(tmp_path / "tested").to_frame().held_out.tolist() == [30, 25]


@pytest.mark.parametrize(
    ("writing", "settings"),
    [
        ({}, {}),
        ({"ending": ".nii.gz", "shape": (16, 18, 20)}, {}),
        ({"change": logits}, {"values": "logits"}),
        ({"models": ("a", "b")}, {"strategy": "ltt_ensemble", "alpha": 0.3}),
    ],
)
def test_overlay_after_calibrate_decodes_only_the_cases_that_it_draws(
    tmp_path, monkeypatch, writing, settings
):
    write_sites(tmp_path / "in", {"north": 30}, **writing)
    calibration = replace(api.calibrate(tmp_path / "in", **settings), candidates=())
    decoded, load = [], Case.load
    monkeypatch.setattr(Case, "load", lambda case: decoded.append(case.name) or load(case))
    drawn = api.overlay(calibration, tmp_path / "in", tmp_path / "out", count=2)
    assert decoded == [row["case"] for row in drawn.rows]


def test_the_cache_does_not_spare_a_case_a_check_that_it_was_once_let_off(tmp_path):
    write_sites(tmp_path, {"north": 3}, shape=(40, 48), change=lambda v: np.dstack([v, v, v]))
    for mask in tmp_path.glob("north/masks/*"):
        np.save(mask, np.dstack([np.load(mask)] * 3))
    assert not api.check(tmp_path, slices=True).problems
    assert "slices=True" in api.check(tmp_path).problems[0]


RULE = """
from fedcrc import Local
from helper import SLACK
class Mine(Local):
    def bounds(self, sites):
        return super().bounds(sites) + SLACK
"""


def test_a_sweep_never_returns_the_rows_of_a_strategy_as_it_was(tmp_path):
    def sweep(slack, out):
        (tmp_path / "helper.py").write_text(f"SLACK = {slack}")
        words = ["sweep", *SMALL, "strategy._target_=rule.Mine", "seed=1,2", "engine=inline"]
        return in_subprocess(*words, f"out={out}", cwd=tmp_path)

    (tmp_path / "rule.py").write_text(RULE)
    assert sweep("0.0", "a").returncode == sweep("0.0", "a").returncode == 0
    before = stored(tmp_path / "a/result.json")
    done = sweep("0.025", "a")
    assert done.returncode == 1 and "Your strategy, loss or partitioner has" in done.stderr
    assert sweep("0.025", "b").returncode == 0
    assert stored(tmp_path / "a/result.json") == before != stored(tmp_path / "b/result.json")
