"""Review at a hospital, where leaving a few patients out could give them away."""

from dataclasses import replace
from itertools import combinations

import pytest

import fedcrc
from fedcrc.core.doubt import CUTS, Review
from fedcrc.deployment.ledger import Ledger
from fedcrc.federation.requests import Scope, Summarise
from tests.deployment.structured import curves, refusal, run

LIVER = {"structures": ["liver"]}


def test_it_gives_what_a_simulated_site_gives_and_keeps_its_doubts_at_home(start, tmp_path):
    made, live = run(site := start(30), review=0.1, **LIVER)
    own = {"liver": {"labels": 1, "channels": 1}}
    inline = fedcrc.calibrate(tmp_path / "data", "local", 0.2, review=0.1, structures=own)
    assert live and fedcrc.load(site.folder) == inline and len(inline.doubts["north"]) == 30
    assert not made["liver"].doubts and made["liver"].sites == inline.sites


def test_review_after_none_and_none_after_review_single_nobody_out(start):
    site = start(30)
    run(site, **LIVER)
    made, live = run(site, review=0.05, **LIVER)
    own = made["liver"].sites["north"]
    assert (own.n, own.thinned, round(30 * own.referred)) == (25, 3, 2) and own.threshold
    assert not live  # it promises less than the live one
    assert run(site, **LIVER)[0]["liver"].sites["north"].n == 30
    assert run(site, review=0.05, **LIVER)[0]["liver"].sites["north"] == own


def test_no_series_of_cutoffs_gives_means_over_sets_that_differ_by_few(start):
    site, request = start(24), curves()
    for cutoff in CUTS[::-3]:
        site.answer(replace(request, scope=replace(request.scope, review=Review(0.1, cutoff))))
    releases = [set(release.ill) for release in Ledger.read(site.folder).releases]
    assert len(releases) > 2
    assert min(max(len(a - b), len(b - a)) for a, b in combinations(releases, 2)) >= 5


def test_doubts_leave_only_by_choice_and_never_for_one_new_patient(start):
    counts = Summarise(Scope(structure="liver"), ("doubt",))
    assert refusal(start(12, summaries=("risk",)), counts) == "summary"
    assert start().answer(counts).arrays["doubt"][:-1].sum() == 12
    assert start(1).answer(counts).arrays["doubt"][:-1].sum() == 12
    with pytest.raises(fedcrc.FedcrcError, match="not one of the cut-offs"):
        Review(0.1, 0.123)
