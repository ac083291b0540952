"""Differentially private runs at deployed sites: what leaves, and how the budget is spent."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fedcrc
from fedcrc import FedcrcError, Files, Privacy
from fedcrc.cli.main import run as run_command
from fedcrc.core.doubt import CUTS, Review
from fedcrc.deployment import sent
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.masks import words_of
from fedcrc.deployment.withdrawal import withdraw
from fedcrc.federation.privacy.accountant import compute_rho
from fedcrc.federation.privacy.mechanism import NOISY_LOSSES, GaussianMechanism, sum_losses
from fedcrc.federation.replies import FAILURES, RefusedError, SitesFailedError
from fedcrc.federation.requests import Add, Assess, Deliver, Scope
from tests.deployment.structured import curves, refusal, run, started
from tests.helpers import write_sites
from tests.organs import NUMBERED, write

SIZES = {"north": 40, "south": 25, "east": 3}
BUDGET = Privacy(100)


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    for seed, (name, count) in enumerate(SIZES.items()):
        write_sites(root, {name: count}, ending=".nii.gz", seed=seed, shape=(16, 18, 12))
    return root


@pytest.fixture
def start_sites(source_directory, tmp_path):
    shutil.copytree(source_directory, tmp_path / "data")

    def start_sites(names=SIZES, **settings):
        return [started(tmp_path / n, Files(tmp_path / "data" / n), n, **settings) for n in names]

    return start_sites


def run_private(sites, privacy=20, **settings):
    return run(*sites, **{"strategy": "mixture", "privacy": privacy} | settings)


def intercept(site, change_request=lambda request: request):
    """Return the list that will hold each request to `site`, with its reply or refusal code."""
    messages, answer = [], site.answer

    def record_answer(request):
        try:
            messages.append((request, reply := answer(change_request(request))))
        except RefusedError as error:
            messages.append((request, error.kind))
            raise
        return reply

    site.answer = record_answer
    return messages


def get_costs(site):
    return Ledger.read(site.folder).privacy_costs


def get_refusal_code(sites, change_request=lambda request: request, **settings):
    """Run until the first site refuses."""
    messages = intercept(sites[0], change_request)
    with pytest.raises(SitesFailedError):
        run_private(sites, **settings)
    del sites[0].answer
    return messages[-1][1]


def replace_patient(data_directory, index=0):
    """Put in a patient with another image size and storage type, whom the model mostly misses."""
    for path in data_directory.glob(f"north/*/patient0x{index}.nii.gz"):
        path.unlink()
    change = lambda values: (values**8).astype(np.float64)  # noqa: E731
    write_sites(data_directory, {"north": 1}, ".nii.gz", seed=50, shape=(20, 14, 15), change=change)


@pytest.mark.parametrize("strategy", ["mixture", "pooled", "shrinkage"])
@pytest.mark.parametrize("budget", [BUDGET, None])
def test_only_the_site_learns_its_level(start_sites, strategy, budget):
    sites = start_sites(privacy=budget)
    calibrations, is_live = run_private(sites, strategy=strategy)
    assert {site.status for site in calibrations[""].sites.values()} == {"undisclosed"}
    assert is_live is None and not calibrations[""].figures
    for site in sites:
        local = fedcrc.load(site.folder)
        assert (local.privacy, local.noise_seed) == (Privacy(20), None)
        assert local.sites[site.name].status == "calibrated"
        assert get_costs(site) == (compute_rho(Privacy(20)),)


def test_replacing_a_patient_changes_nothing_but_the_noisy_sum(start_sites, tmp_path):
    def record_transcript(site_settings, privacy):
        sites = start_sites(**site_settings)
        messages = intercept(sites[0])
        run_private(sites, privacy)
        transcript = [sent.content(reply) for _, reply in messages]
        for content in transcript:
            content["header"] |= {"offer": None, "masked": None}  # both are uniformly random
        terms = sites[0].last_terms[0]
        for name in SIZES:
            shutil.rmtree(tmp_path / name)
        return json.dumps(transcript), terms["patients"].tolist(), sorted(terms)

    variants = [({"privacy": BUDGET}, 20), ({}, 20), ({}, None)]
    before = [record_transcript(*variant) for variant in variants]
    replace_patient(tmp_path / "data")
    after = [record_transcript(*variant) for variant in variants]
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, True, False]
    assert before[0][2] == [NOISY_LOSSES, "patients"]


def test_each_site_adds_fresh_noise_of_the_stated_scale(start_sites):
    """The noise cannot be seeded, so the tolerances are over 7 standard errors."""
    sites, scope = start_sites(privacy=BUDGET), Scope()
    mechanism = GaussianMechanism.from_privacy(Privacy(5), 200, len(sites))
    tables = [site.snapshot.table("calibration", scope.scoring) for site in sites[:2]]
    loss_sum = sum(sum_losses(table.measure("loss")[:, 0]) for table in tables)  # east adds none
    noiseless_total = replace(mechanism, site_scale=0).simulate_total(
        loss_sum, np.random.default_rng()
    )
    all_messages, noise = [intercept(site) for site in sites], []
    for _ in range(16):
        run_private(sites, 5, seed=1)
        total = sum(words_of(messages[-3][1].header.masked) for messages in all_messages)
        assert total[0] == SIZES["north"] + SIZES["south"]
        noise.append(total[1:-1].astype(np.int64) - noiseless_total)
        delivered_bound = all_messages[0][-2][0].totals["losses"]
        assert delivered_bound == mechanism.compute_upper_bound(total[1:-1].astype(np.int64))
    standardized = np.array(noise) / (mechanism.site_scale * np.sqrt(len(sites)))
    assert standardized.std() == pytest.approx(1, abs=0.09)
    assert abs(standardized.mean()) < 0.13
    assert abs(np.mean(standardized[1:] * standardized[:-1])) < 0.14


def test_the_budget_holds_across_runs_and_restarts_and_a_refusal_costs_no_site(start_sites):
    def restart():
        return [*start_sites(["north"], privacy=Privacy(4.5)), *start_sites(["south"])]

    for _ in range(2):
        run_private(restart(), 3)
    sites = restart()
    assert get_refusal_code(sites, privacy=3) == "budget"
    assert [len(get_costs(site)) for site in sites] == [2, 2]
    run_private(sites, 0.5)


def test_the_remaining_epsilon_that_is_shown_can_be_spent_exactly():
    budget = Privacy(8)
    ledger = Ledger().spend_budget(Privacy(3), budget)
    remaining = float(ledger.describe_budget(budget)[0].split()[-1].rstrip("."))
    assert len(ledger.spend_budget(Privacy(remaining), budget).privacy_costs) == 2
    with pytest.raises(RefusedError) as caught:
        ledger.spend_budget(Privacy(remaining + 0.02), budget)
    assert caught.value.kind == "budget"
    assert Ledger().spend_budget(budget, budget).entry_count == 1  # so a rollback is noticed


def test_structures_share_the_epsilon_of_their_run(tmp_path, monkeypatch):
    write(tmp_path / "data", {"north": 6, "south": 6})
    sites = [
        started(tmp_path / n, Files(tmp_path / "data" / n), n, structures=NUMBERED, privacy=BUDGET)
        for n in ("north", "south")
    ]
    mechanisms, sample_share = [], GaussianMechanism.sample_share

    def record_mechanism(self, loss_sum):
        mechanisms.append(self)
        return sample_share(self, loss_sum)

    monkeypatch.setattr(GaussianMechanism, "sample_share", record_mechanism)
    run_private(sites, 3, structures=list(NUMBERED))
    single_scale = GaussianMechanism.from_privacy(Privacy(3), 200, 2).site_scale
    expected_scales = [single_scale * np.sqrt(len(NUMBERED))] * 2 * len(NUMBERED)
    assert [mechanism.site_scale for mechanism in mechanisms] == pytest.approx(expected_scales)
    assert get_costs(sites[0]) == (compute_rho(Privacy(3)),)


def test_a_structure_that_no_site_has_enough_of_does_not_fail_the_run(tmp_path):
    write(tmp_path / "data", {"north": 3, "south": 3})
    sites = [
        started(tmp_path / n, Files(tmp_path / "data" / n), n, structures=NUMBERED, privacy=BUDGET)
        for n in ("north", "south")
    ]
    run_private(sites, structures=list(NUMBERED))
    local = fedcrc.load(sites[0].folder).structures.values()
    assert {calibration.sites["north"].status for calibration in local} == {"uncertified"}


def test_the_coordinator_is_told_the_common_level_that_the_totals_imply(start_sites):
    sites = start_sites()
    calibration, local = run_private(sites)[0][""], fedcrc.load(sites[0].folder).sites["north"]
    common_level = calibration.learned["common_threshold"], calibration.learned["common_margin"]
    assert local.raised or common_level == (local.threshold, local.margin)
    assert common_level[0] and "p >= " in calibration.describe_privacy()
    assert "common_threshold" not in run_private(sites, strategy="shrinkage")[0][""].learned


def test_patients_rest_after_a_withdrawal_once_the_budget_is_dropped(start_sites, tmp_path):
    run(*start_sites(), strategy="mixture")
    north, *_ = start_sites(privacy=BUDGET)
    live_since = (north.folder / "calibration.json").stat().st_mtime_ns
    for path in tmp_path.glob("data/north/*/patient0x0.nii.gz"):
        path.unlink()
    withdraw(Hospital(north.folder), north.settings, 1)
    assert (north.folder / "calibration.json").stat().st_mtime_ns == live_since
    run_private(start_sites(privacy=BUDGET), strategy="shrinkage")
    assert north.calibrations.waiting.after.sites["north"].n == SIZES["north"] - 1
    calibrations, _ = run(*start_sites(), strategy="mixture")
    assert calibrations[""].sites["north"].n == SIZES["north"] - 5


def test_a_site_with_a_budget_answers_no_exact_request(start_sites):
    sites = start_sites(privacy=Privacy(100, colluding_sites=2))
    for strategy in ("mixture", "local", "hierarchical", "lagrangian"):
        assert get_refusal_code(sites, strategy=strategy, privacy=None) == "privacy"
    assert refusal(sites[0], curves("")) == "privacy"
    assert refusal(sites[0], Assess(Scope(), ("risk",), ((0, 5),), alpha=0.1)) == "privacy"
    assert get_refusal_code(sites, privacy=Privacy(3, colluding_sites=1)) == "collusion"
    with pytest.raises(FedcrcError, match="share_curves"):
        start_sites(privacy=BUDGET, share_curves=True)


def change_shares(request, **changes):
    return replace(request, shares=tuple(replace(share, **changes) for share in request.shares))


@pytest.mark.parametrize(
    ("request_type", "change"),
    [
        (Add, lambda request: change_shares(request, terms=("patients", "losses"))),
        (Add, lambda request: replace(request, privacy=None)),
        (Add, lambda request: replace(request, privacy=Privacy(50))),
        (Add, lambda request: change_shares(request, scope=Scope(review=Review(0.1, CUTS[9])))),
        (Deliver, lambda r: replace(r, calibration=replace(r.calibration, privacy=None))),
        (Deliver, lambda r: replace(r, calibration=replace(r.calibration, privacy=Privacy(1)))),
    ],
)
def test_a_private_run_cannot_be_turned_into_another(start_sites, request_type, change):
    def change_request(request):
        return change(request) if isinstance(request, request_type) else request

    assert get_refusal_code(start_sites(), change_request) == "request"


def test_the_masks_do_not_cancel_if_another_site_was_asked_for_less_noise(start_sites):
    sites = start_sites()
    intercept(sites[1], lambda request: replace(request, privacy=Privacy(100)))
    with pytest.raises(FedcrcError) as caught:
        run_private(sites, 1)
    assert not isinstance(caught.value, SitesFailedError)  # every site answered
    assert not any(site.calibrations.files for site in sites)


def test_the_rule_against_differencing_applies_only_without_a_budget(start_sites, tmp_path):
    run(*start_sites(), strategy="mixture")
    replace_patient(tmp_path / "data")
    sites = start_sites()
    assert get_refusal_code(sites) == "changed"
    assert not any(map(get_costs, sites))
    sites = start_sites(privacy=BUDGET)
    run_private(sites)
    assert fedcrc.load(sites[0].folder).sites["north"].n == SIZES["north"]


def test_a_single_site_sends_an_unmasked_noisy_sum_only_within_a_budget(start_sites):
    assert get_refusal_code(start_sites(["north"])) == "curves"
    (site,) = start_sites(["north"], privacy=BUDGET)
    run_private([site], 0.01)
    assert len(get_costs(site)) == 1


def test_preview_spends_nothing_and_status_and_report_show_the_budget(
    source_directory, tmp_path, capsys
):
    directory = f"folder={tmp_path / 'site'}"
    settings = ["name=north", f"data.root={source_directory / 'north'}", "privacy.epsilon=8"]
    assert run_command(["site", "init", directory, *settings]) == 0
    ledger = Ledger.read(tmp_path / "site").spend_budget(Privacy(2.75), Privacy(8))
    ledger.write(tmp_path / "site")
    capsys.readouterr()
    assert run_command(["site", "preview", directory]) == 0
    lines = json.loads(capsys.readouterr().out)
    assert [line["request"] for line in lines] == ["greet", "add", "add", "deliver"]
    assert sorted(lines[2]["under_the_masks"][0]) == [NOISY_LOSSES, "patients"]
    assert not any(line.get("failure") in FAILURES for line in lines)
    assert Ledger.read(tmp_path / "site") == ledger
    run_command(["site", "status", directory])
    assert run_command(["site", "report", directory]) == 0
    assert "2.75" in capsys.readouterr().out
    assert "2.75" in (tmp_path / "site/report.html").read_text()
    sent.record(tmp_path / "site", 1, "add", "error", ledger_entries=ledger.entry_count + 1, to="a")
    assert run_command(["site", "status", directory]) == 1  # the ledger is now out of date
    assert "2.75" not in capsys.readouterr().out


def test_a_site_with_delta_but_no_epsilon_does_not_start(source_directory, tmp_path):
    settings = ["name=north", f"data.root={source_directory / 'north'}", "privacy.delta=1e-6"]
    assert run_command(["site", "init", f"folder={tmp_path / 'site'}", *settings]) == 1
    assert not (tmp_path / "site").exists()
