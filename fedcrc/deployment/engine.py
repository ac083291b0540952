"""`engine=deployed`: a run on the coordinator's SuperLink, and the hospitals' part in it."""

import os
import secrets
import select
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from fedcrc import __version__
from fedcrc.deployment.bundle import own_bundle
from fedcrc.deployment.control import Control
from fedcrc.deployment.coordinator import Coordinator
from fedcrc.deployment.identity import Enrolment
from fedcrc.deployment.private import locked, open_pipe
from fedcrc.deployment.sealed import sealed
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibrating import decided, delivered, with_cutoffs
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.deciding import Question, partial_words
from fedcrc.federation.replies import FAILURES, SitesFailedError
from fedcrc.federation.requests import Commit
from fedcrc.flower.engines import Engine
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.relay import remote
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.registry import is_sealable

_POLL = 0.05  # seconds


def coordinator_of(engine: Engine) -> Coordinator:
    return Coordinator.open(Path(engine.folder or "federation"), "engine.folder")


@contextmanager
def hospitals(engine: Engine, only: Collection[str] | None = None) -> Iterator[Exchange]:
    """The run lasts as long as this block, or this process."""
    coordinator = coordinator_of(engine)
    # Two at once could leave the sites with different calibrations.
    busy = "Another run is under way in this federation. Wait for it, or stop it."
    ended = f"The run ended without a result. See {coordinator.log}."
    with ExitStack() as stack:
        control = stack.enter_context(closing(Control(coordinator)))
        stack.enter_context(locked(coordinator.folder / "run.lock", busy))
        nodes = {n: own.node_id for n, own in control.nodes().items() if only is None or n in only}
        if control.link.version != __version__:
            raise FedcrcError(
                f"The coordinator was started with fedcrc {control.link.version}, and this is "
                f"{__version__}. Restart it."
            )
        if not nodes:
            raise FedcrcError("No site is enrolled. Run `fedcrc coordinator enrol FILE...`.")
        (folder := coordinator.folder / "jobs" / secrets.token_hex(16)).mkdir(parents=True)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        for name in ("calls", "replies"):
            os.mkfifo(folder / name, 0o600)
        replies = stack.enter_context(open_pipe(folder / "replies", "rb"))
        with open_pipe(folder / "calls", "rb"):  # a pipe opens for writing only while it is read
            calls = stack.enter_context(open_pipe(folder / "calls", "wb"))
        run = control.start(own_bundle(), folder.name)
        while not select.select([replies], [], [], 1)[0]:
            if control.has_finished(run):
                raise FedcrcError(ended)
        grid = remote(calls, replies, ended)
        yield Exchange(grid, sorted(nodes), engine.timeout, nodes, engine.partial, _POLL)


def deliver(
    sites: Exchange,
    roster: Sequence[Enrolment],
    strategy: RiskStrategy,
    questions: Sequence[Question],
    run: str | None,
) -> list[Calibration]:
    """Each hospital keeps its part aside as `run`, or not at all if that is None."""
    if is_sealable(strategy):
        decisions = sealed(sites, roster, strategy, questions)
    else:
        decisions = [
            replace(
                one,
                made=replace(
                    one.made, assumption=one.made.assumption + partial_words(sites.absence)
                ),
            )
            for one in decided(sites.ask, strategy, with_cutoffs(sites.ask, questions))
        ]
    made = delivered(sites.ask, strategy, decisions, run)
    for calibration in made:
        _refuse_duplicate_sites(calibration)
    later = " after its summaries were used, so it keeps the calibration that it had"
    why = {name: FAILURES[kind] for name, kind in sorted(sites.left_out.items())}
    why |= {name: why[name] + later for name in why if name in made[0].sites}
    return [replace(own, left_out=why, trial=run is None) for own in made]


def _refuse_duplicate_sites(calibration: Calibration) -> None:
    names_by_digest = defaultdict(list)
    for name, site in calibration.sites.items():
        if site.n and site.digest:
            names_by_digest[site.digest].append(name)
    for names in names_by_digest.values():
        if len(names) > 1:
            raise FedcrcError(
                f"The sites {listed(names)} hold the same cases, which would count twice. Correct "
                "the data settings at one of them, or revoke it. No calibration was changed."
            )


def commit(sites: Exchange, run: str) -> list[str]:
    """Tell every site that holds the run that it is stored, and say what became of it there."""
    holders = [name for name in sites.names if name not in sites.left_out]
    tolerated, sites.partial, replies = sites.partial, True, {}
    with suppress(SitesFailedError):  # it is raised once all have failed
        replies = sites.ask(dict.fromkeys(holders, Commit(run)))
    groups = {
        "Now live at {}.": [name for name, reply in replies.items() if reply.header.live],
        "Not live at {}: it is weaker than the calibration there, or than the hospital's limit, "
        "and waits for `fedcrc site accept`.": [
            n for n, r in replies.items() if r.header.live is False
        ],
        "Whether it is live at {} is for that hospital alone to know.": [
            name for name, reply in replies.items() if reply.header.live is None
        ],
        "The run is stored, but may not be live where a site failed: {}.": [
            f"{name} {FAILURES[sites.left_out[name]]}" for name in holders if name not in replies
        ],
    }
    notes = [text.format(listed(names)) for text, names in groups.items() if names]
    if len(replies) < len(holders) and not tolerated:
        raise FedcrcError(*notes)
    return notes
