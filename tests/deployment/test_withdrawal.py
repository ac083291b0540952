"""A patient withdraws: the site forgets them, and goes on without giving them away."""

import csv
import os
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import fedcrc as library
from fedcrc import FedcrcError
from fedcrc.core.levels import Scoring
from fedcrc.data.names import get_patient_key
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.ledger import Ledger
from fedcrc.federation.differencing import Release
from tests import organs
from tests.deployment.structured import run
from tests.helpers import fedcrc, write_sites


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDCRC_CACHE", str(tmp_path / "cache"))


def restarted(*words):
    fedcrc("site", "init", *words)
    return DeployedSite(Path("site").absolute())


def north(count=30):
    write_sites(Path("data"), {"north": count})
    return restarted("name=north", "data.root=data/north")


def remove(*cases):
    for case in cases:
        for path in Path("data/north").glob(f"*/{case}.*"):
            path.unlink()


def traces(site, case):
    """All by which the site knows a case."""
    cases = site.snapshot.sites["calibration"][""]
    own = cases.table(Scoring()).take(np.array([one.name == case for one in cases.originals]))
    release, (key,) = (
        Release.of(own),
        (k for k, names in site.snapshot.keyed["calibration"] if case in names),
    )
    words = [
        case,
        *own.digests,
        *own.marks,
        *release.ill,
        *release.masks,
        key,
        f"{own.doubts[0]:.5g}",
    ]
    return [word.encode() for word in words] + [own.counts[0, :, 0].astype("<i4").tobytes()]


def held(traces):
    files = [p for root in ("site", os.environ["FEDCRC_CACHE"]) for p in Path(root).rglob("*")]
    stored = b"".join(path.read_bytes() for path in files if path.is_file())
    return [trace in stored for trace in traces]


def least_difference():
    releases = [set(release.ill) for release in Ledger.read(Path("site")).releases]
    return min(max(len(a - b), len(b - a)) for a, b in combinations(releases, 2))


def patients(site, **settings):
    return run(site, **settings)[0][""].sites["north"].n


@pytest.mark.parametrize("restart_first", [False, True])
def test_nothing_of_the_patient_is_left_and_the_site_goes_on(capsys, restart_first):
    site = north()
    assert patients(site) == 30
    level = library.load("site").sites
    for log_name in ("site.log", "site.log.2"):
        Path("site", log_name).write_text("ERROR data/north/masks/patient0x17.npy")
    gone, kept = traces(site, "patient0x17"), traces(site, "patient0x18")
    assert all(held(gone))
    remove("patient0x17")
    if restart_first:
        with pytest.raises(FedcrcError, match="changed too few cases"):
            run(restarted())
        assert "fedcrc site withdraw" in capsys.readouterr().out
    fedcrc("site", "withdraw")
    assert "4 other case(s)" in capsys.readouterr().out
    assert not any(held(gone)) and all(held(kept)) and library.load("site").sites == level
    assert patients(restarted()) == 25 and least_difference() == 5

    write_sites(Path("data"), {"north": 1}, seed=1)
    assert patients(restarted()) == 25
    write_sites(Path("data"), {"north": 4}, seed=2)
    assert patients(restarted()) == 34 and least_difference() >= 5
    write_sites(Path("data"), {"north": 1}, seed=3)
    assert restarted().snapshot.resting == {"calibration": ("patient3x0",)}


@pytest.mark.parametrize("seed", range(4))
def test_no_series_of_withdrawals_singles_anybody_out(seed):
    rng, site = np.random.default_rng(seed), north(40)
    reviews = rng.choice([0, 0.1], 4)
    run(site, review=reviews[0])
    for case, review in zip(rng.permutation(40), reviews[1:], strict=False):
        remove(f"patient0x{case}")
        fedcrc("site", "withdraw")
        assert patients(restarted(), review=review) >= 5
    assert least_difference() >= 5


def test_files_that_are_merely_out_of_reach_are_not_erased_by_accident(capsys):
    run(north())
    remove("patient0x1", "patient0x2")
    before = Path("site/ledger.json").read_bytes()
    fedcrc("site", "withdraw", status=1)
    assert "add patients=2" in capsys.readouterr().err
    assert Path("site/ledger.json").read_bytes() == before
    fedcrc("site", "withdraw", "patients=2")
    assert patients(restarted()) == 25


def test_it_says_so_if_the_files_are_still_there(capsys):
    run(north())
    fedcrc("site", "withdraw")
    assert "still there" in capsys.readouterr().out and patients(restarted()) == 30


def test_a_patient_with_several_cases_and_an_earlier_model_goes_whole():
    def manifest(without=None):
        cases = [i for i in range(40) if i // 2 != without]
        rows = [
            (f"P{i // 2}", *(f"data/north/{kind}/patient0x{i}.npy" for kind in ("masks", "unet")))
            for i in cases
        ]
        with Path("cases.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("patient", "mask", "prediction"), *rows])
        return "name=north", "data=manifest", "data.manifest=cases.csv"

    write_sites(Path("data"), {"north": 40})
    run(restarted(*manifest()), review=0.2)
    write_sites(Path("data"), {"north": 40}, change=lambda values: values**2)
    run(restarted())
    before = Ledger.read(Path("site"))
    patient_keys = [f'"{get_patient_key(patient)}"'.encode() for patient in ("P3", "P4")]
    assert held(patient_keys) == [True, True]
    manifest(without=3)
    fedcrc("site", "withdraw")
    assert held(patient_keys) == [False, True]
    after = Ledger.read(Path("site"))
    assert not set(before.releases[0].everyone) & set(after.releases[0].everyone)
    assert len(set(before.releases[1].everyone) - set(after.releases[1].everyone)) == 1
    assert patients(restarted()) <= 15


def test_every_structure_is_guarded():
    organs.write(Path("data"), {"north": 20}, 0)
    reading = [
        f"structures.{n}.{k}={v}" for n, own in organs.NUMBERED.items() for k, v in own.items()
    ]
    run(restarted("name=north", "data.root=data/north", *reading), structures=organs.NAMES)
    remove(min(Path("data/north/masks").iterdir()).name.partition(".")[0])
    fedcrc("site", "withdraw")
    made, _ = run(restarted(), structures=organs.NAMES)
    assert [own.sites["north"].n for own in made.values()] == [15] * 3


def test_the_cache_that_the_site_used_is_cleared_from_any_shell(monkeypatch, tmp_path):
    gone = traces(north(), "patient0x17")
    (tmp_path / "cache/calibrated").mkdir()
    (tmp_path / "cache/calibrated/old").write_bytes(gone[1])
    remove("patient0x17")
    with monkeypatch.context() as shell:
        shell.setenv("FEDCRC_CACHE", str(tmp_path / "other"))
        fedcrc("site", "withdraw")
    assert not any(held(gone))


def test_it_counts_patients_of_whom_nothing_has_left_and_keeps_the_date(capsys):
    north(3)
    remove("patient0x0")
    fedcrc("site", "withdraw", "patients=2")
    assert "Erased 1 patient(s)" in (said := capsys.readouterr().out) and "2 patient(s)" in said
    fedcrc("site", "status", status=6)
    assert "1 patient(s) were withdrawn" in capsys.readouterr().out
    remove("patient0x1", "patient0x2")
    fedcrc("site", "withdraw", status=1)
    assert "If no case is left" in capsys.readouterr().err
