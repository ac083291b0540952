"""A site's policy, without Flower's processes."""

import json
import shutil
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from fedcrc.core.case import Inputs
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Grid, Scoring, Sets, Trajectory, build_levels
from fedcrc.core.table import Profile, Summary
from fedcrc.data.building import score_sites
from fedcrc.data.settings import Files
from fedcrc.deployment import sent
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.policy import NewCases
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibrating import calibrate_sites
from fedcrc.federation.calibration import Calibration, Figure, SiteCalibration
from fedcrc.federation.deciding import Question
from fedcrc.federation.judging import evaluate_sites
from fedcrc.federation.replies import Header, RefusedError
from fedcrc.federation.requests import Assess, Commit, Deliver, Scope, Summarise, run_name
from fedcrc.storage import read_json
from fedcrc.strategies.ltt_ensemble import LttEnsemble
from fedcrc.validation import parse, plain
from simulations.cross_silo import write_cases
from tests.deployment.structured import refusal, run, started
from tests.helpers import asking, fedcrc

CURVES = Summarise(Scope(), ("risk",))
LEVELS = build_levels(Sets(), Grid(), "mm")


@pytest.fixture
def start(tmp_path):
    """Adds cases, then (re)starts the site."""
    seeds = iter(range(100))

    def start(added=0, models=("unet",), **settings):
        write_cases(tmp_path / "data", added, next(seeds), models)
        data = Files(root=tmp_path / "data", models=models)
        return started(tmp_path / "site", data, share_curves=True, **settings)

    return start


def delivery(site, level=100, alpha=0.1, **changes):
    """What an honest coordinator would send for this level, with `changes` to the site's entry."""
    header = site.answer(CURVES).header
    entry = {
        "n": header.count,
        "status": "calibrated",
        "threshold": float(LEVELS.thresholds[level]),
        "margin": float(LEVELS.margins[level]),
        "trajectory": Trajectory(),
        "inputs": header.profile.inputs,
        "withheld": header.withheld,
        "digest": header.digest,
    }
    sites = {"north": SiteCalibration(**entry | changes)}
    made = Calibration(alpha, "local", {}, "", "", True, Sets(), Grid(), "mm", "exclude", sites)
    return Deliver(Scope(), ("risk", "p90", "missed"), made, run_name(datetime.now(UTC)))


def completed(site, request):
    """The reply to a delivery whose run the coordinator then stores."""
    reply = site.answer(request)
    site.answer(Commit(request.run))
    return reply


def completing(site):
    def ask(requests):
        if not isinstance(requests, dict):
            return asking(site)(requests)
        request = replace(requests[site.name], run=run_name(datetime.now(UTC)))
        return {site.name: completed(site, request)}

    return ask


def stored(site):
    return read_json(site.folder / "calibration.json", Calibration).sites["north"]


def test_new_curves_wait_until_the_minimum_has_changed_across_restarts(start):
    site = start(8)
    expected = site.answer(CURVES)
    for added_count in (1, 3, 0):
        actual = start(added_count).answer(CURVES)
        assert actual.header == replace(expected.header, profile=actual.header.profile)
        assert np.array_equal(actual.arrays["risk"], expected.arrays["risk"])
    assert start(1).answer(CURVES).header.count == 13


def test_new_cases_fall_under_the_same_rule(start, tmp_path):
    start(8).answer(CURVES)
    shutil.copytree(tmp_path / "data", tmp_path / "new")
    figures, new = Assess(Scope(), ("risk",), ((0, 5),)), NewCases(root=tmp_path / "new")
    for folder in ("masks", "unet"):
        min((tmp_path / "new" / folder).iterdir()).unlink()
    assert not start(new=new).answer(figures).arrays

    # The old patients are left out, so the new must reach the minimum alone.
    write_cases(tmp_path / "new", 1, seed=77)
    reply = start(new=new).answer(figures)
    assert reply.header.withheld and not reply.arrays
    write_cases(tmp_path / "new", 4, seed=78)
    assert start(new=new).answer(figures).header.count == 5
    write_cases(tmp_path / "new", 1, seed=79)
    assert refusal(start(new=new), figures) == "changed"


def test_copies_make_up_neither_the_minimum_nor_a_change(start, tmp_path):
    def copy_all(suffix):
        for path in list(tmp_path.glob("data/*/patient-?-?.nii.gz")):
            shutil.copy(path, path.with_name(f"copy-{suffix}-{path.name}"))

    start(3)
    copy_all("a")
    assert start().answer(CURVES).header.withheld
    assert start(3).answer(CURVES).header.count == 6
    start(1)
    copy_all("b")
    assert start().answer(CURVES).header.count == 6


def test_a_site_bounds_the_grid_and_the_number_of_findings(start, tmp_path):
    write_cases(tmp_path / "new", 6, seed=77)
    site = start(6, new=NewCases(root=tmp_path / "new"), max_tests=2)
    assert refusal(site, Summarise(Scope(Scoring(grid=Grid(size=501))), ("risk",))) == "grid"
    tests = [Assess(Scope(), ("risk",), ((0, 90),), alpha=alpha) for alpha in (0.1, 0.2, 0.3)]
    assert all(site.answer(test).header.finding for test in (*tests[:2], tests[0]))
    assert refusal(site, tests[2]) == "limit"


def test_a_site_that_has_lost_its_ledger_answers_nothing(start, tmp_path, capsys):
    site = start(6)
    sent.record(site.folder, 1, "summarise", "version")  # a failure gives nothing away
    sent.record(site.folder, 2, "summarise", site.answer(CURVES))
    (site.folder / "ledger.json").unlink()
    assert refusal(site, CURVES) == "ledger"
    with pytest.raises(RefusedError, match="backup"):
        start(1)


def test_a_calibration_goes_live_only_when_its_run_is_stored_and_is_the_newest(start):
    site = start(6)
    older, failed, newer = (delivery(site, level) for level in (90, 100, 110))
    for request in (older, failed, replace(delivery(site, 120), run=None), newer):
        site.answer(request)
        assert not (site.folder / "calibration.json").exists()
    assert site.answer(Commit(newer.run)).header.live
    assert refusal(site, Commit(older.run)) == refusal(site, failed) == "stale"
    assert refusal(site, Commit(run_name(datetime.now(UTC)))) == "request"
    ahead = replace(newer, run=run_name(datetime.now(UTC) + timedelta(days=1)))
    assert refusal(site, ahead) == "request"
    assert stored(site).threshold == LEVELS.thresholds[110]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"alpha": 0.4}, "alpha of 0.4 is above the live 0.1"),
        ({"per_site": False}, "nothing to this site"),
        ({"proven": False}, "theorem"),
        ({"confidence": 0.8}, "less sure"),
    ],
)
def test_a_weaker_calibration_waits_until_it_is_accepted(start, capsys, change, reason):
    def offered(level, **changes):
        request = delivery(site, level)
        return replace(request, calibration=replace(request.calibration, **changes))

    site = start(6)
    completed(site, offered(100, confidence=0.9, proven=True))
    weaker = offered(98, **{"confidence": 0.9, "proven": True} | change)
    site.answer(weaker)
    assert site.answer(Commit(weaker.run)).header.live is False
    assert reason in capsys.readouterr().out and stored(site).threshold == LEVELS.thresholds[100]
    with pytest.raises(FedcrcError, match="is waiting is"):
        site.calibrations.accept("20270101-000000-000000")
    site.calibrations.accept(weaker.run)
    assert stored(site).threshold == LEVELS.thresholds[98] and not site.calibrations.waiting


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_text("{")])
def test_a_lost_live_file_lets_no_weaker_calibration_in_and_only_the_newest_waits(start, mishap):
    site = start(6)
    completed(site, delivery(site))
    mishap(site.folder / "calibration.json")
    for alpha in (0.3, 0.4):
        completed(site, delivery(site, alpha=alpha))
    assert site.calibrations.waiting.after.alpha == 0.4
    assert len(list((site.folder / "waiting").iterdir())) == 1
    with pytest.raises(FedcrcError, match="The last live one is"):
        _ = site.calibrations.live


def test_a_record_that_cannot_be_written_leaves_no_part_of_a_line(tmp_path, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    sent.record(tmp_path, 1, "summarise", "version")
    before = (tmp_path / "sent.jsonl").read_bytes()
    monkeypatch.setattr(sent, "flush", full)
    with pytest.raises(OSError, match="No space"):
        sent.record(tmp_path, 2, "summarise", "version")
    assert (tmp_path / "sent.jsonl").read_bytes() == before


def test_a_sites_own_limit_holds_back_even_its_first_calibration(start):
    site = start(6, max_alpha=0.1)
    completed(site, delivery(site, alpha=0.2))
    assert site.calibrations.waiting and not site.calibrations.live
    completed(site, delivery(site, alpha=0.1))
    assert site.calibrations.live.alpha == 0.1 and not site.calibrations.waiting


def test_a_round_reads_the_snapshot_and_never_mixes_it_with_newer_files(start, tmp_path):
    site = start(6)
    write_cases(tmp_path / "data", 5, seed=77)
    with pytest.raises(FedcrcError, match="files have changed"):
        site.answer(Summarise(Scope(Scoring(Sets("threshold"))), ("risk",)))
    shutil.rmtree(tmp_path / "data")
    assert site.answer(CURVES).header.count == 6


def test_other_scorings_are_bounded_and_scored_ahead_after_a_restart(start, tmp_path):
    def sized(size):
        return Summarise(Scope(Scoring(grid=Grid(size=size))), ("risk",))

    assert start(5, max_scorings=1).answer(sized(20)).arrays["risk"].shape == (1, 20)
    site = start(max_scorings=1)
    shutil.rmtree(tmp_path / "data")
    assert refusal(site, sized(21)) == "limit"
    assert site.answer(sized(20)).arrays["risk"].shape == (1, 20)


def test_evaluating_a_calibration_needs_no_further_scoring(start, tmp_path):
    write_cases(tmp_path / "new", 6, 77, ("a", "b"))
    new = NewCases(root=tmp_path / "new")
    site, strategy = start(30, ("a", "b"), new=new, max_scorings=0), LttEnsemble()
    trajectories = strategy.trajectories(2)
    question = Question(0.3, Scope(Scoring(trajectories=trajectories)))
    made = calibrate_sites(asking(site), strategy, question)
    assert evaluate_sites(asking(site), made.structures)[""]["north"].n == 6
    some = Scoring(Sets(unit="mm"), trajectories=trajectories[3:0:-2])
    afresh = score_sites([site.settings.find()["new"][""]], [some])["north"][some]
    assert np.array_equal(site.snapshot.table("new", some).counts, afresh.counts)
    assert refusal(site, Summarise(Scope(replace(some, sets=Sets(unit="diagonal"))), ())) == "limit"


def test_the_threat_model_names_every_field_that_can_leave():
    page = (Path(__file__).parents[2] / "docs" / "privacy.md").read_text(encoding="utf-8")
    names = [field.name for kind in (Header, Profile, Inputs, Kind) for field in fields(kind)]
    assert not [n for n in (*names, *get_args(Summary), *get_args(Figure)) if f"`{n}`" not in page]


def test_a_site_limits_its_summaries(start):
    site = start(6, summaries=("local_level",))
    assert refusal(site, CURVES) == "summary"
    assert refusal(site, Assess(Scope(), ("risk",), ((0, 5),))) == "summary"
    assert set(site.answer(Summarise(Scope(), ("local_level",), 0.2)).arrays) == {"local_level"}


def test_figures_close_to_single_patients_leave_only_by_choice(start):
    site = start(6)
    assert set(site.answer(delivery(site)).arrays) == {"risk"}
    site = start(summaries=("risk", "p90"))
    assert set(site.answer(delivery(site)).arrays) == {"risk", "p90"}


def test_requests_are_bounded(start, tmp_path):
    write_cases(tmp_path / "new", 6, seed=77)
    site = start(6, new=NewCases(root=tmp_path / "new"))
    for picks in ((), ((0, 1), (0, 2))):
        with pytest.raises(FedcrcError, match="picks"):  # as a request is read off the wire
            parse(Assess, plain(Assess(Scope(), ("risk",), picks)))
    for picks in (((0, 200),), ((1, 0),)):
        assert refusal(site, Assess(Scope(), ("risk",), picks)) == "request"
    mixed = Scoring(trajectories=(Trajectory(), Trajectory(((0.5, 0.5),))))
    assert refusal(site, Summarise(Scope(mixed), ("risk",))) == "models"
    vote = Trajectory(((1.0,),) * 128, (1 / 128,) * 128)
    assert refusal(site, Summarise(Scope(Scoring(trajectories=(vote,) * 17)), ())) == "request"


def test_only_a_level_of_the_sites_own_sets_and_cases_is_stored(start):
    site = start(6)
    good = delivery(site)
    for change in ({"unit": "diagonal"}, {"grid": Grid(size=50)}, {"empty": "zero"}, {"sites": {}}):
        assert (
            refusal(site, replace(good, calibration=replace(good.calibration, **change)))
            == "request"
        )
    assert refusal(site, delivery(site, threshold=0.123)) == "request"
    assert refusal(site, delivery(site, trajectory=Trajectory(quorum=0.5))) == "request"
    assert refusal(site, delivery(site, digest="0" * 32)) == "moved"
    assert not (site.folder / "calibration.json").exists()


def test_a_site_stores_its_own_inputs_and_keeps_earlier_calibrations(start):
    site = start(6)
    completed(site, delivery(site, 98))
    completed(site, delivery(site, 100, inputs=replace(site.snapshot.inputs, values="logits")))
    assert stored(site).inputs == site.snapshot.inputs
    kept = [json.loads(p.read_text()) for p in sorted((site.folder / "calibrations").iterdir())]
    assert [c["sites"]["north"]["threshold"] for c in kept] == list(LEVELS.thresholds[[98, 100]])


def test_a_small_site_checks_a_borrowed_level_at_home_and_says_nothing_of_it(start):
    site = start(3)
    failed = completed(site, delivery(site, 0))
    assert (stored(site).status, stored(site).threshold) == ("uncertified", None)
    passed = site.answer(request := delivery(site, 190))
    assert site.answer(Commit(request.run)).header.live is None
    assert stored(site).status == "calibrated"
    assert sent.content(failed) == sent.content(passed) and not passed.arrays


def test_a_level_that_the_sites_own_cases_fail_gives_way_to_the_first_that_they_pass(start):
    site = start(8)
    risk = site.snapshot.table("calibration", Scoring()).measure("loss")[:, 0].mean(axis=0)
    first = int(np.argmax(risk <= 0.1))
    completed(site, delivery(site, first))
    assert not stored(site).raised and first > 1
    completed(site, delivery(site, first - 1))
    assert stored(site).raised and stored(site).threshold == LEVELS.thresholds[first]
    assert stored(site).fnr == pytest.approx(risk[first], abs=0.002)


def test_an_ensemble_is_scored_ahead(start, tmp_path):
    site, strategy = start(30, models=("a", "b"), max_alpha=0.3), LttEnsemble()
    shutil.rmtree(tmp_path / "data")
    assert refusal(site, CURVES) == "models"
    question = Question(0.3, Scope(Scoring(trajectories=strategy.trajectories(2))))
    made = calibrate_sites(completing(site), strategy, question)
    assert stored(site) == made.sites["north"] and stored(site).threshold


def test_a_site_that_holds_a_network_answers_from_its_stored_settings(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    pytest.importorskip("monai")
    from monai.networks.blocks import Convolution

    monkeypatch.chdir(tmp_path)
    write_cases(tmp_path / "data", 10, 0, models=("images",))
    shape = {"spatial_dims": 3, "in_channels": 1, "out_channels": 1, "conv_only": True}
    network = Convolution(**shape, kernel_size=1)
    network.conv.weight.data.fill_(8)
    network.conv.bias.data.fill_(-4)
    torch.save(network.state_dict(), "weights.pt")
    architecture = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 1, **shape}
    own = {"weights": "weights.pt", "activation": "sigmoid", "preprocessing": [], "device": "cpu"}
    data = {"root": "data", "networks": {"net": {"architecture": architecture, **own}}}
    (tmp_path / "own.yaml").write_text(json.dumps({"name": "north", "data": data}))
    fedcrc("site", "init", "--config", "own.yaml")
    monkeypatch.chdir(tmp_path / "data")
    fedcrc("site", "init", f"folder={tmp_path / 'site'}")
    site = DeployedSite(tmp_path / "site")
    made = run(site, sets="threshold")[0][""].sites["north"]
    assert stored(site).threshold and all(stored(site).inputs.fingerprints)
    assert 0.1 < made.fnr < 0.2
