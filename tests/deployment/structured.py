"""Talking to deployed sites, through Flower's records but without their processes."""

from datetime import UTC, datetime

import pytest

from fedcrc import Loss
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.engine import deliver
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.policy import SiteSettings
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.federation.replies import RefusedError
from fedcrc.federation.requests import Commit, Scope, Summarise, run_name
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.inline import InlineGrid
from fedcrc.workflows.settings import Settings
from tests.helpers import app_of


def started(folder, data, name="north", **settings):
    """As after `site init`, or a restart."""
    (hospital := Hospital(folder)).create()
    hospital.write_enrolment(name)
    Snapshot.take(SiteSettings(name, data, **settings), folder)
    return DeployedSite(folder)


def exchange(*sites, partial=False):
    grid, names = InlineGrid(app_of(*sites), len(sites)), [site.name for site in sites]
    return Exchange(grid, names, 5, dict(zip(names, grid.get_node_ids(), strict=True)), partial)


def asked(site):
    return exchange(site).ask


def run(*sites, strategy="local", partial=False, **settings):
    """The coordinator's calibrations, and whether they went live at the first site."""
    given = Settings.of(None, strategy, **{"alpha": 0.2} | settings)
    name, roster = run_name(datetime.now(UTC)), [Hospital(site.folder).enrolment for site in sites]
    federation = exchange(*sites, partial=partial)
    made = deliver(federation, roster, given.strategy, given.questions_for_real_sites(), name)
    replies = federation.ask(Commit(name))
    return {own.structure: own for own in made}, replies[sites[0].name].header.live


def curves(structure="liver", loss="voxels", **rules):
    return Summarise(Scope(loss=Loss(loss, **rules), structure=structure), ("risk",))


def refusal(site, request):
    with pytest.raises(RefusedError) as caught:
        site.answer(request)
    return caught.value.kind
