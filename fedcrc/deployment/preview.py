"""Rehearses a calibration at home, through the code that really answers. Nothing leaves."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from fedcrc.core.table import Summary
from fedcrc.deployment import sent
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.engine import deliver
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.policy import SiteSettings
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.errors import FedcrcError
from fedcrc.federation.deciding import Question
from fedcrc.federation.replies import RefusedError, Reply
from fedcrc.federation.requests import DOUBT_COUNTS, Add, Request, Scope, Summarise, as_one
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.records import client_app
from fedcrc.strategies.hierarchical import Hierarchical
from fedcrc.strategies.mixture import Mixture


def previewed(hospital: Hospital, given: SiteSettings) -> list[dict[str, Any]]:
    """The lines that the default calibration would add to `sent.jsonl`, and what the masks hide.

    A twin with the same cases stands in for the other sites. A site that shares its curves is
    also asked for all of them. One with a privacy budget rehearses `mixture` at that whole budget.
    """
    lines: list[dict[str, Any]] = []

    def answer(site: DeployedSite, request: Request) -> Reply:
        if site is not sites[0]:
            return site.answer(request)
        line = {"request": request.action} | sent.context(request)
        try:
            reply = site.answer(request)
        except RefusedError as error:
            lines.append(line | sent.content(error.kind))
            raise
        if isinstance(request, Add):
            line["under_the_masks"] = [
                {name: words.tolist() for name, words in terms.items()} for terms in site.last_terms
            ]
        lines.append(line | sent.content(reply))
        return reply

    with tempfile.TemporaryDirectory(dir=hospital.folder) as root:
        ledger = replace(Ledger.read(hospital.folder), privacy_costs=())
        names = (given.name, f"{given.name:.50} (twin)")
        homes = [Hospital(Path(root, str(i))) for i in range(len(names))]
        sites = [
            _stand_in(home, replace(given, name=name, roster=None), ledger)
            for home, name in zip(homes, names, strict=True)
        ]
        app = client_app(
            lambda asked, _, node: answer(sites[int(node.node_config["partition-id"])], asked)
        )
        grid, rule, models = (
            InlineGrid(app, len(sites), emulate_run=False),
            Mixture() if given.privacy else Hierarchical(),
            sites[0].snapshot.inputs.models,
        )
        exchange = Exchange(grid, names, 600, dict(zip(names, grid.get_node_ids(), strict=True)))
        scoring = replace(sites[0].snapshot.usual, trajectories=rule.trajectories(len(models)))
        scopes = [Scope(scoring, structure=name) for name in given.wanted]
        with suppress(FedcrcError):  # a refusal is in `lines`, and a small site has said all
            questions = [
                Question(scope=scope, structure_count=len(scopes), privacy=given.privacy or None)
                for scope in scopes
            ]
            deliver(exchange, [home.enrolment for home in homes], rule, questions, None)
        if given.share_curves:
            needs = tuple(n for n in (*get_args(Summary), DOUBT_COUNTS) if n in given.summaries)
            with suppress(RefusedError):
                answer(sites[0], as_one([Summarise(s, needs, Question().alpha) for s in scopes]))
    return lines


def _stand_in(home: Hospital, given: SiteSettings, ledger: Ledger) -> DeployedSite:
    home.create()
    home.write_enrolment(given.name)
    ledger.write(home.folder)
    Snapshot.take(given, home.folder)
    return DeployedSite(home.folder, say=lambda _: None)
