"""A hospital with several structures: its policy, its ledger and its live calibration."""

import pytest

import fedcrc
from fedcrc import Files, Loss
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.policy import NewCases
from fedcrc.federation.judging import evaluate_sites
from fedcrc.federation.multi import combined
from fedcrc.federation.requests import Several
from fedcrc.report.tables import structure_table
from fedcrc.workflows.output import described
from tests.deployment.structured import asked, curves, refusal, run, started
from tests.organs import NAMES, NUMBERED, apart, by_case, write


def test_a_deployed_site_gives_what_a_simulated_one_gives(start, tmp_path):
    site = start(12, new=NewCases(write(tmp_path / "new", {"north": 8}, 99) / "north"))
    aims = {"liver": {"loss": "lesions"}, "spleen": {"alpha": 0.01}, "left_kidney": {}}
    made, live = run(site, structures=aims)
    both = {name: NUMBERED[name] | aims[name] for name in NAMES}
    inline = fedcrc.calibrate(tmp_path / "data", "local", 0.2, structures=both).structures
    assert live and fedcrc.load(site.folder).structures == inline
    assert [own.sites for own in made.values()] == [own.sites for own in inline.values()]
    figures = evaluate_sites(asked(site), {n: made[n] for n in ("liver", "left_kidney")})
    assert [own["north"].n for own in figures.values()] == [8, 8]


def test_a_run_for_one_structure_leaves_the_others_live(start):
    site = start(12)
    run(site, structures=["liver", "spleen"])
    assert run(site, structures=["spleen", "left_kidney"], alpha=0.15)[1]
    live = fedcrc.load(site.folder).structures
    assert {n: own.alpha for n, own in live.items()} == dict(
        zip(NAMES, (0.2, 0.15, 0.15), strict=True)
    )


def test_another_loss_a_looser_one_or_an_unwanted_one_waits(start, capsys):
    site = start(12, NUMBERED | {"spleen": NUMBERED["spleen"] | {"alpha": 0.1, "loss": "patients"}})
    assert run(site, structures=["liver"], loss="lesions")[1]
    assert not run(site, structures=["liver"])[1]
    assert not run(site, structures=["liver"], loss=Loss("lesions", cover=0.1))[1]
    assert run(site, structures=["liver"], loss=Loss("lesions", cover=0.6))[1]
    assert not run(site, structures=["spleen"], loss="patients")[1]
    assert not run(site, structures=["spleen"], alpha=0.1)[1]
    assert "another loss than this site has set" in capsys.readouterr().out
    assert run(site, structures=["spleen"], alpha=0.1, loss="patients")[1]


def test_a_calibration_without_a_name_still_guards_its_successor(start, tmp_path):
    data = Files(write(tmp_path / "data", {"north": 12}, 50) / "north", labels=1, channels=1)
    assert run(started(tmp_path / "site", data))[1]
    site = start(structures={"liver": NUMBERED["liver"]})
    assert not run(site, alpha=0.3)[1]
    assert run(site)[1] and fedcrc.load(site.folder).structure == "liver"


@pytest.mark.parametrize("mask", [None, apart(by_case)], ids=["label maps", "a file each"])
def test_the_ledger_knows_a_patient_across_structures(start, mask):
    def only(name):
        return {name: NUMBERED[name]}

    assert start(8, only("liver"), mask).answer(curves()).header.count == 8
    assert start(0, only("spleen")).answer(curves("spleen")).header.count == 8
    assert start(1, only("left_kidney"), mask).answer(curves("left_kidney")).header.count == 8
    assert start(4, only("left_kidney"), mask).answer(curves("left_kidney")).header.count == 13


def test_a_site_has_the_say_over_each_figure_and_loss(start):
    site = start(12, summaries=("risk", "stretch", "patients"), max_losses=1)
    made = run(site, structures=["liver"])[0]["liver"].figures["north"]
    assert (made.lesions, made.specks) == (None, None) and None not in (made.fnr, made.patients)
    assert refusal(site, curves(loss="lesions")) == "summary"
    assert refusal(site, curves(loss="mine", promise="x")) == "request"
    assert refusal(site, curves("heart")) == refusal(site, curves("")) == "structure"
    assert site.answer(curves(loss="patients", limit=0.3)).arrays
    assert refusal(start(max_losses=1), curves(loss="patients", limit=0.31)) == "limit"


def test_a_refused_part_spends_and_sends_nothing(start):
    site = start(12, max_losses=1)
    parts = (curves(limit=0.3), curves("spleen", limit=0.4))
    assert refusal(site, Several(parts)) == "limit"
    assert not (Ledger.read(site.folder).releases or Ledger.read(site.folder).losses)


def test_labels_that_a_coordinator_gives_must_be_the_hospitals(start):
    site = start(12)
    assert run(site, structures=NUMBERED)[1]
    with pytest.raises(fedcrc.FedcrcError, match=r"reads the labels \['1'\], not \['2'\]"):
        run(site, structures={"liver": {"labels": 2}})


def test_a_structure_that_is_too_rare_everywhere_holds_no_other_back(start):
    def rare(path, labels):
        apart(by_case)(path, labels if path.name.endswith("x0") else labels % 3)

    made, _ = run(start(12, mask=rare), structures=NAMES)
    assert [own.sites["north"].status for own in made.values()] == [
        *["calibrated"] * 2,
        "undisclosed",
    ]


def test_a_site_that_releases_no_result_gives_no_verdict_either(start, tmp_path):
    new = NewCases(write(tmp_path / "new", {"north": 8}, 99) / "north")
    made, _ = run(start(12, new=new), structures=["liver"])
    assert evaluate_sites(asked(start(new=new, share_result=False)), made) == {"liver": {}}


def test_an_undisclosed_site_does_not_count_as_certified(start):
    made, _ = run(start(12, share_result=False), structures=["liver", "spleen"])
    shown = structure_table(described(combined(made.values())))
    assert "0 of 0, and 1 undisclosed" in shown.rows[0].cells
