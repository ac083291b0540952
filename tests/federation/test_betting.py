"""The verdict on new cases, against known true risk."""

import numpy as np
import pytest

from fedcrc.core.loss import LOSSES
from fedcrc.federation import betting
from fedcrc.federation.betting import verdict
from fedcrc.federation.calibration import DOUBT
from tests.helpers import losses_at_level

ALPHA, DRAWS = 0.1, 400
LAWS = {
    "binary": lambda rng, risk, size: 1.0 * (rng.random(size) < risk),
    "heavy": lambda rng, risk, size: rng.beta(0.5 * risk, 0.5 * (1 - risk), size),
    "smooth": lambda rng, risk, size: rng.beta(20 * risk, 20 * (1 - risk), size),
    **{
        name: lambda rng, risk, size, n=name: losses_at_level(n, risk)(rng, size) for name in LOSSES
    },
}


def ever(finding, law):
    """The share of sites at exactly alpha that get this finding, looking after every ten cases."""
    sites = LAWS[law](np.random.default_rng(0), ALPHA, (DRAWS, 150))
    looks = range(10, 151, 10)
    return np.mean([any(verdict(own[:n], ALPHA)[0] == finding for n in looks) for own in sites])


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("finding", ["over", "holds"])
def test_a_wrong_finding_is_rare_however_often_one_looks(monkeypatch, finding, law):
    assert ever(finding, law) <= DOUBT
    monkeypatch.setattr(betting, "DOUBT", 1)  # any gain at all would then do
    assert ever(finding, law) > 2 * DOUBT


def test_the_alarm_allows_for_the_number_of_sites():
    runs = LAWS["binary"](np.random.default_rng(0), ALPHA, (DRAWS, 60, 30))

    def alarms(sites):
        return np.mean(
            [any(verdict(own, ALPHA, sites)[0] == "over" for own in run) for run in runs]
        )

    assert alarms(60) <= DOUBT < alarms(1)


def test_many_cases_show_a_risk_that_is_only_a_little_over():
    assert verdict(1.0 * (np.arange(4000) % 8 == 0), ALPHA)[0] == "over"


def test_fifteen_cases_mostly_show_a_risk_of_24_percent():
    sites = LAWS["smooth"](np.random.default_rng(0), 0.24, (DRAWS, 15))
    assert np.mean([verdict(own, ALPHA)[0] == "over" for own in sites]) > 0.7


@pytest.mark.parametrize(("loss", "finding"), [(0.0, "holds"), (0.06, "holds"), (0.16, "over")])
def test_as_many_more_cases_as_it_asks_for_settle_it(loss, finding):
    found, more = verdict(np.full(4, loss), ALPHA)
    assert found == "unknown"
    assert verdict(np.full(4 + more, loss), ALPHA) == (finding, None)
    assert verdict(np.full(4 + more * 3 // 4, loss), ALPHA)[0] == "unknown"
