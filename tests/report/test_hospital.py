"""A hospital's own page, in a real browser."""

import json
from pathlib import Path

import pytest

from fedcrc import Files
from fedcrc.deployment import sent
from fedcrc.deployment.answering import DeployedSite
from tests.deployment.structured import run, started
from tests.helpers import ROOT, fedcrc, write_sites

OTHER = "<b>south</b>"


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sites(Path("data"), {"north": 30, "south": 20})
    fedcrc("site", "init", "name=north", "data.root=data/north")


def shown(opened):
    fedcrc("site", "report")
    return opened(Path("site").absolute())


def test_before_anything_has_happened(opened):
    text = shown(opened).inner_text("body")
    assert "no live calibration" in text and "Nothing has left" in text


def test_it_shows_the_live_calibration_its_history_its_curves_and_what_left(opened):
    north = DeployedSite(Path("site").absolute())
    south = started(Path("other").absolute(), Files("data/south"), OTHER)
    answer, runs = north.answer, iter(range(99))

    def logged(request):
        nonlocal number
        number = next(runs) if request.action == "greet" else number
        reply = answer(request)
        sent.record(
            north.folder, number, request.action, reply, to="hub:1", **sent.context(request)
        )
        return reply

    north.answer, number = logged, 0
    for alpha in (0.2, 0.15, 0.3):
        run(north, south, strategy="hierarchical", alpha=alpha)
    page = shown(opened)
    header = page.inner_text("header")
    assert "at most 15% of the structure is missed" in header and "waits for" in header
    assert page.locator("#table-history tbody tr").count() == 2
    assert page.locator("figure svg").count() == 1 and not page.locator("b").count()
    rows = page.locator("#table-sent tbody tr").all_inner_texts()
    assert len(rows) == 3 and all(
        "hub:1" in row and OTHER in row and "Masked" in row for row in rows
    )
    assert "patient0x" not in page.content() and OTHER in page.inner_text("#table-roster")


def test_a_folder_of_the_first_release_goes_on(opened, capsys):
    stored, site = ROOT / "tests/stored/1", Path("site")
    settings = (
        (stored / "settings.yaml").read_text().replace("DATA", str(Path("data/north").absolute()))
    )
    (site / "settings.yaml").write_text(settings)
    for name in ("ledger.json", "sent.jsonl", "invitation.json"):
        (site / name).write_bytes((stored / name).read_bytes())
    enrolment = json.loads((site / "enrolment.json").read_text())
    fedcrc("site", "init")
    assert json.loads((site / "enrolment.json").read_text()) == enrolment
    assert "max_checks" in settings and "max_checks" not in (site / "settings.yaml").read_text()
    assert run(
        DeployedSite(site.absolute()),
        started(Path("b").absolute(), Files("data/south"), "b"),
        strategy="hierarchical",
    )[1]
    assert "own rounded curves, unmasked" in shown(opened).inner_text("#table-sent")


def test_it_replaces_no_other_file():
    Path("notes.html").write_text("mine")
    fedcrc("site", "report", "out=notes.html", status=1)
    assert Path("notes.html").read_text() == "mine"
