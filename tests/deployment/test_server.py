"""The deployed run against enrolled sites that misbehave, on the in-process Grid."""

import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

from fedcrc.core.levels import Grid, Scoring
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_site
from fedcrc.data.settings import Files
from fedcrc.deployment.engine import deliver
from fedcrc.errors import FedcrcError
from fedcrc.federation.answering import answer
from fedcrc.federation.deciding import Question
from fedcrc.federation.replies import Reply, SitesFailedError
from fedcrc.federation.requests import Deliver, Scope, Summarise
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.inline import InlineGrid
from fedcrc.strategies.conservative import Conservative
from simulations.cross_silo import write_cases
from tests.helpers import app_of


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    write_cases(root := tmp_path_factory.mktemp("data"), 10, 0)
    table = score_sites([find_site(Files(root=root), "north")], [Scoring()])["north"][Scoring()]
    return Altered(table, lambda _, reply: reply)


@dataclass
class Altered:
    table: object
    change: object

    def answer(self, request):
        return self.change(request, answer(request, "north", lambda _: self.table))


def calibrated(honest, change, partial=False):
    grid = InlineGrid(app_of(honest, Altered(honest.table.take(np.arange(9)), change)), 2)
    nodes = dict(zip(("north", "south"), grid.get_node_ids(), strict=True))
    sites = Exchange(grid, sorted(nodes), 5, nodes, partial)
    return deliver(sites, (), Conservative(), [Question(0.2)], None)[0]


def curve(change):
    return lambda _, reply: Reply(reply.header, {"risk": change(reply.arrays["risk"])})


def header(**changes):
    return lambda _, reply: Reply(replace(reply.header, **changes), reply.arrays)


@pytest.mark.parametrize(
    "change",
    [
        curve(lambda risk: risk[:, 1:]),
        curve(lambda risk: risk + 1),
        curve(lambda risk: risk * np.nan),
        curve(lambda risk: risk[:, ::-1].copy()),
        header(scope=Scope(Scoring(grid=Grid("uniform")))),
        header(alpha=0.5),
        header(count=11),
    ],
)
def test_an_unsound_reply_is_refused_under_the_enrolled_name(honest, change):
    with pytest.raises(SitesFailedError, match="Site south sent a reply that is not valid"):
        calibrated(honest, change)


def test_another_unit_is_refused(honest):
    profile = replace(honest.table.profile, unit="diagonal")
    with pytest.raises(FedcrcError, match="differ in the unit of margins"):
        calibrated(honest, header(profile=profile))


def test_a_site_that_fails_only_the_delivery_is_recorded_as_such(honest):
    def fail(request, reply):
        assert not isinstance(request, Deliver)
        return reply

    with pytest.raises(FedcrcError, match="south failed"):
        calibrated(honest, fail)
    calibration = calibrated(honest, fail, partial=True)
    assert "after its summaries were used" in calibration.left_out["south"]
    assert "Partial" not in calibration.assumption


def test_a_pull_that_outlasts_the_deadline_does_not_lose_the_other_replies(honest):
    class Stalling(InlineGrid):
        pulls = 0

        def pull_messages(self, ids):
            self.pulls += 1
            if self.pulls == 1:
                time.sleep(1.1)
                return []
            return super().pull_messages(ids)

    grid = Stalling(app_of(honest), 1)
    assert Exchange(grid, ["north"], 1).ask(Summarise(Scope(), ("risk",)))["north"].arrays
