"""What a site refuses or holds back under its default settings."""

import json
import re
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

import fedcrc
from fedcrc import FedcrcError, Files
from fedcrc.deployment import logs, sent
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.federation.replies import Header, Reply
from fedcrc.federation.requests import Scope, Summarise, run_name
from fedcrc.testing import example_cases, example_site
from tests import helpers
from tests.deployment.structured import refusal, run, started

CURVES = Summarise(Scope(), ("risk",))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_site(name="north", added_count=0, seed=0, **settings):
    helpers.write_sites(Path("data"), {name: added_count}, seed=seed)
    return started(Path(name).absolute(), Files(root=Path("data", name)), name, **settings)


def test_a_rolled_back_ledger_answers_nothing_until_it_is_restored():
    site = start_site(added_count=8, share_curves=True)
    old_ledger = (ledger_path := site.folder / "ledger.json").read_bytes()
    reply = site.answer(CURVES)
    sent.record(site.folder, 1, "summarise", reply, ledger_entries=site.ledger_entry_count)
    sent.record(site.folder, 2, "summarise", "changed")
    latest_ledger = ledger_path.read_bytes()
    ledger_path.write_bytes(old_ledger)
    assert refusal(start_site(added_count=1, seed=1, share_curves=True), CURVES) == "ledger"
    ledger_path.write_bytes(latest_ledger)
    assert start_site(share_curves=True).answer(CURVES).header.count == 8


def test_the_first_roster_is_pinned_and_another_waits_for_approval():
    sites = [start_site(name, 8, seed) for seed, name in enumerate(("a", "b", "c"))]
    run(*sites, strategy="pooled")
    for _ in range(2):  # a refused roster does not become the pinned one
        with pytest.raises(FedcrcError):
            run(*sites[:2], strategy="pooled")
    for name in ("a", "b"):
        fingerprint = Hospital(Path(name)).roster.fingerprint
        helpers.fedcrc("site", "accept", f"folder={name}", f"roster={fingerprint}")
    assert list(run(*sites[:2], strategy="pooled")[0][""].sites) == ["a", "b"]


def test_the_last_roster_of_release_0_5_0_is_the_pinned_one():
    sites = [start_site(name, 8, seed) for seed, name in enumerate(("a", "b", "c"))]
    run(*sites, strategy="pooled")
    for site in sites:
        Hospital(site.folder).pin_file.unlink()
    with pytest.raises(FedcrcError):
        run(*sites[:2], strategy="pooled")
    assert len(run(*sites, strategy="pooled")[0][""].sites) == 3


@pytest.mark.parametrize(
    ("alpha", "max_alpha", "expected_live"),
    [(0.2, None, True), (0.5, None, False), (0.5, 0.5, True)],
)
def test_a_first_calibration_with_a_large_alpha_waits(alpha, max_alpha, expected_live):
    site = start_site(added_count=8, max_alpha=max_alpha)
    assert run(site, alpha=alpha)[1] is expected_live
    assert (site.folder / "calibration.json").exists() is expected_live


def test_a_run_under_a_wrong_clock_does_not_lock_the_site_out():
    site = start_site(added_count=12)
    run(site)
    (path,) = site.folder.glob("calibrations/*.json")
    path.rename(path.with_stem(run_name(datetime.now(UTC) + timedelta(days=30))))
    assert run(site, alpha=0.15)[1]
    assert [calibration.alpha for calibration in site.calibrations.history.values()] == [0.2, 0.15]


def test_the_same_cases_at_two_sites_stop_the_run():
    north = start_site(added_count=8)
    shutil.copytree("data/north", "data/south")
    with pytest.raises(FedcrcError, match="north, south"):
        run(north, start_site("south"), strategy="pooled")
    assert not (north.folder / "calibration.json").exists()


@pytest.mark.parametrize(("case_count", "expected_count"), [(2, 0), (5, 5)])
def test_few_patients_without_the_structure_are_withheld(case_count, expected_count):
    site = fedcrc.Site("north")
    table = next(iter(example_site("north", case_count).parts.values())).table(site.scoring)
    counts = table.counts.copy()
    counts[:, 0] = 0
    header = (
        Ledger().answer_request(CURVES, "north", replace(table, counts=counts), (), 5)[0].header
    )
    assert (header.cases, bool(header.digest)) == (expected_count, bool(expected_count))
    assert bool(header.profile.kind.spacings) == bool(expected_count)


def test_apply_refuses_a_trial_and_a_level_that_the_sites_cases_fail():
    weak_site = fedcrc.Site("weak")
    for values, mask in example_cases(8, seed=3):
        weak_site.add(np.roll(values, 2, 0), mask, spacing=(2, 2, 2))
    calibration = fedcrc.calibrate([example_site("large", 100), weak_site], "pooled")
    assert calibration.sites["large"].fnr <= 0.1 < calibration.sites["weak"].fnr
    assert calibration.predict(values, spacing=(2, 2, 2), site="large").mask.any()
    with pytest.raises(FedcrcError, match="weak"):
        calibration.predict(values, spacing=(2, 2, 2), site="weak")
    replace(calibration, trial=True).save("trial.json")
    with pytest.raises(FedcrcError, match="trial"):
        fedcrc.load("trial.json").predict(values, spacing=(2, 2, 2), site="large")


def test_a_truncated_line_of_the_audit_log_spoils_no_other():
    helpers.write_sites(Path("data"), {"north": 6})
    helpers.fedcrc("site", "init", "name=north", "data.root=data/north")
    Path("site/sent.jsonl").write_text('{"format_version": 2, "ledger_entries": 9')
    sent.record(Path("site"), 1, "commit", Reply(Header("north")))
    records, damaged_line_numbers = sent.read_records(Path("site"))
    assert ([record["run"] for record in records], damaged_line_numbers) == (["1"], [1])
    helpers.fedcrc("site", "report")
    assert json.loads(Path("site/sent.jsonl").read_text().splitlines()[1]) == records[0]


def test_a_running_site_is_down_until_its_coordinator_responds():
    hospital = Hospital(start_site(added_count=6).folder)
    with hospital.alone():
        helpers.fedcrc("site", "status", "folder=north", status=6)
        hospital.heartbeat_file.touch()
        helpers.fedcrc("site", "status", "folder=north")
    helpers.fedcrc("site", "status", "folder=north", status=6)


def test_logs_have_timestamps_and_are_rotated(monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 200)
    lines = (b"100%% \xff line %d\n" % index for index in range(100))
    logs.copy_to_log(lines, logs.open_log(Path("site.log")))
    paths = list(Path().glob("site.log*"))
    assert len(paths) == 1 + logs.BACKUP_COUNT and all(p.stat().st_size < 250 for p in paths)
    last_line = Path("site.log").read_text("utf-8").splitlines()[-1]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z 100% . line 99", last_line)


def test_equal_voxel_counts_of_different_structures_block_nothing():
    for index in range(6):
        labels = np.zeros((40, 24), "u1")
        labels[2:8, 2 : 8 + index], labels[20:26, 2 : 12 + index] = 1, 2
        for directory, array in (("masks", labels), ("unet", np.roll(labels, 1, 1))):
            helpers.save(Path("data", directory, f"c{index}.npy"), array)
    structures = {"left": {"labels": [1]}, "right": {"labels": [2]}}
    site = started(Path("site").absolute(), Files("data", values="labels"), structures=structures)
    calibrations, _ = run(site, structures=[*structures])
    assert [calibration.sites["north"].n for calibration in calibrations.values()] == [6, 6]
