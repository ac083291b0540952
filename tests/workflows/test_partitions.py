"""Sites that are made from the cases, repeats, and their true risks."""

import csv
import socket
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedcrc as library
from fedcrc import FedcrcError, Losses, Partition
from fedcrc.data.synthetic import FETS_SIZES
from fedcrc.strategies.registry import NAMES
from tests.helpers import ROOT, fedcrc, write_sites

THRESHOLDS = np.linspace(0.95, 0.05, 19).round(2).tolist()
SIZES = {"big": 70, "mid": 30, "small": 8}
ORIGINS = ["a"] * 200 + ["b"] * 200


def write_losses(path, scans=1):
    """Returns each site's losses, as (patients, thresholds)."""
    rng, losses = np.random.default_rng(0), {}
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["site", "case", "patient", "Scanner", *(f"loss_{t}" for t in THRESHOLDS)])
        for k, (site, count) in enumerate(SIZES.items()):
            own = (rng.beta(2 + k, 4, (count, scans, 1)) ** np.linspace(0.5, 8, 19)).round(4)
            losses[site] = own.mean(axis=1)
            for p, s in np.ndindex(count, scans):
                table.writerow([site, f"{p}-{s}", f"p{p}", "xy"[p % 2], *own[p, s]])
    return losses


@pytest.fixture
def table(tmp_path):
    write_losses(tmp_path / "losses.csv")
    return Losses(tmp_path / "losses.csv")


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@given(st.sampled_from(["iid", "dirichlet", "skew", "fets"]), st.integers(1, 9), st.integers(0, 99))
def test_every_patient_is_dealt_once_and_alike_for_one_seed(name, sites, seed):
    owners = Partition(name, sites).dealt(ORIGINS, ORIGINS, seed)
    assert 0 <= owners.min() <= owners.max() < sites
    assert np.array_equal(owners, Partition(name, sites).dealt(ORIGINS, ORIGINS, seed))


def test_each_partition_has_its_shape_and_connects_nowhere(monkeypatch):
    connected = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, to: connected.append(to))

    def sizes(*settings, origins=ORIGINS):
        return np.bincount(Partition(*settings).dealt(origins, origins, 0)).tolist()

    def share_of_a(**settings):
        owners = Partition(sites=4, **settings).dealt(ORIGINS, ORIGINS, 0)
        return np.array([np.mean(np.flatnonzero(owners == k) < 200) for k in np.unique(owners)])

    assert sizes("iid", 4) == [100] * 4 and sizes("skew", 4) == [40, 80, 120, 160]
    assert sizes("fets", origins=["a"] * sum(FETS_SIZES)) == list(FETS_SIZES)
    assert (
        share_of_a(name="iid").std() < 0.1 and share_of_a(name="dirichlet", alpha=0.1).std() > 0.3
    )
    shards = {
        "target": "flwr_datasets.partitioner.ShardPartitioner",
        "options": {"shard_size": 100},
    }
    assert set(share_of_a(**shards)) == {0, 1}
    assert not np.array_equal(*(Partition("iid").dealt(ORIGINS, ORIGINS, seed) for seed in (0, 1)))
    assert not connected


def test_true_risk_is_the_mean_over_a_sites_patients(tmp_path):
    losses = write_losses(tmp_path / "t.csv", scans=3)
    result = library.simulate(Losses(tmp_path / "t.csv"), "pooled", partition="sites", repeats=5)
    for run in result.runs:
        for name, own in run.calibration.sites.items():
            true = losses[name][:, THRESHOLDS.index(own.threshold)].mean()
            assert own.n == SIZES[name] // 2
            assert run.sites[name].figures.risk == pytest.approx(true)
    assert len({run.calibration.sites["big"].threshold for run in result.runs}) > 1


def test_no_patient_is_divided(tmp_path):
    write_losses(tmp_path / "t.csv", scans=3)
    by = Partition("dirichlet", 5, by="scanner")
    for run in library.simulate(Losses(tmp_path / "t.csv"), "pooled", partition=by, repeats=4).runs:
        assert sum(own.figures.n for own in run.sites.values()) == sum(SIZES.values())


@pytest.mark.parametrize("partition", [None, "sites", Partition("dirichlet", 6, alpha=0.3)])
@pytest.mark.parametrize("review", [0, 0.1])
def test_each_repeat_equals_its_seed_run_alone(partition, review):
    sites = [library.testing.example_site(name, count) for name, count in SIZES.items()]
    settings = {"partition": partition, "review": review, "engine": "inline"}
    together = library.simulate(sites, ["shrinkage", "hierarchical"], seed=5, repeats=3, **settings)
    for run in together.runs:
        strategy, seed = run.calibration.strategy, run.settings["seed"]
        (alone,) = library.simulate(sites, strategy, seed=seed, **settings).runs
        assert (alone.calibration, alone.verdict, alone.dial) == (
            run.calibration,
            run.verdict,
            run.dial,
        )


@pytest.mark.parametrize("partition", ["sites", Partition("dirichlet", 12, alpha=0.2)])
def test_a_point_on_the_dial_is_what_the_federation_gives_at_that_alpha(table, partition):
    settings = {"partition": partition, "repeats": 3, "engine": "inline"}
    dialled = library.simulate(table, list(NAMES), 0.1, dial=[2], **settings).runs
    asked = library.simulate(table, list(NAMES), 0.2, **settings).runs
    for run, other in zip(dialled, asked, strict=True):
        (point,) = run.dial
        assert point.true_stretch == pytest.approx(other.verdict.true_stretch)
        assert point.truly_over == sum(own.figures.risk > 0.1 for own in other.sites.values())


def test_the_summary_has_means_errors_and_paired_differences(table, tmp_path):
    words = ["data=losses", f"data.table={table.table}", "partition=sites", "repeats=12"]
    fedcrc("simulate", *words, "compare=[pooled,local]", "engine=inline", f"out={tmp_path}/run")
    runs, (pooled, local) = (rows_of(tmp_path / f"run/{name}.csv") for name in ("sweep", "summary"))
    first, second = np.reshape([float(row["true_stretch"]) for row in runs], (2, 12))
    for key, values in {"true_stretch": first, "true_stretch_diff": first - second}.items():
        assert float(pooled[key]) == pytest.approx(values.mean(), rel=1e-4)
        assert float(pooled[f"{key}_se"]) == pytest.approx(values.std(ddof=1) / 12**0.5, rel=1e-4)
    assert pooled["reference"] == local["strategy"] == "local"
    assert (tmp_path / "run/figures/dial.svg").exists()


def test_latex_keeps_names_as_text(tmp_path):
    fedcrc(
        "simulate",
        *write_sites(tmp_path / "data", {"50%_a&b": 30}),
        "engine=inline",
        f"out={tmp_path}/run",
    )
    fedcrc("report", tmp_path / "run", "--latex")
    text = "".join(path.read_text() for path in tmp_path.glob("run/tables/*.tex"))
    assert r"50\%\_a\&b" in text and text.isascii()
    assert text.count("``") == text.count("''") > 0


@pytest.mark.parametrize(
    "settings, said",
    [
        ({"partition": Partition("fets", 500)}, "108 patients cannot be dealt"),
        ({"partition": Partition("dirichlet", by="scaner")}, "Did you mean Scanner"),
        ({"partition": Partition(target="pathlib.Path")}, "no class of Flower Datasets"),
        ({"partition": Partition("dirichlet", 5, by="case")}, "too few in each"),
        ({"repeats": 10**7}, "repeats"),
        ({"repeats": 3, "seed": [1, 2]}, "Give one seed"),
    ],
)
def test_what_cannot_be_run_is_refused(table, settings, said):
    with pytest.raises(FedcrcError, match=said):
        library.sweep(table, "local", **settings)


def test_patients_that_a_partitioner_leaves_out_are_counted_in_latex_too(table, tmp_path):
    sizes = {"partition_sizes": [40, 40]}
    some = Partition(target="flwr_datasets.partitioner.SizePartitioner", options=sizes)
    result = library.simulate(table, "pooled", partition=some, repeats=2)
    library.write_report(result, tmp_path / "run", latex=True)
    text = (tmp_path / "run/tables/comparison.tex").read_text()
    assert "left out: up to 28" in text and "The table has no sizes" in text


def test_ray_gives_what_inline_gives(table):
    settings = {"partition": Partition("iid", 4), "repeats": 3}
    ray, inline = (
        library.simulate(table, "hierarchical", engine=e, **settings) for e in ("ray", "inline")
    )
    assert ray.runs == inline.runs


@pytest.mark.skipif(not (ROOT / "../shared/data/retina").exists(), reason="needs the retina data")
def test_the_retina_sites_give_their_known_figures():
    """Under `pooled`, the largest site is within 0.001 of α in a quarter of the draws."""
    known = {"pooled": (0.28, 2.7), "shrinkage": (0.09, 3.9), "hierarchical": (0.002, 4.8)}
    retina = ROOT / "../shared/data/retina"
    result = library.simulate(retina, list(known), partition="sites", repeats=200, dial=[])
    for row, (over, size) in zip(result.rows("configuration"), known.values(), strict=True):
        assert row["share_truly_over"] == pytest.approx(over, abs=0.03)
        assert row["true_stretch"] == pytest.approx(size, rel=0.06)
