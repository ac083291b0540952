"""Calibration as the last step of a Flower app of the user's own."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedcrc.core.table import CaseTable
from fedcrc.data.building import Job, score_structures
from fedcrc.data.site import Site
from fedcrc.errors import FedcrcError, public
from fedcrc.federation.calibrating import calibrate_structures
from fedcrc.federation.calibration import CALIBRATION_FILE, Calibration, pick
from fedcrc.federation.delivery import own_copy, passed_by_own_cases
from fedcrc.federation.differencing import Release, ReleaseLog
from fedcrc.federation.multi import combined
from fedcrc.federation.replies import Reply
from fedcrc.federation.requests import Deliver, ForHospitals, Part, Request, parts_of, run_name
from fedcrc.flower.engines import Engine
from fedcrc.flower.exchange import WEIGHTS, Exchange
from fedcrc.flower.records import client_app
from fedcrc.storage import read_json, write_json
from fedcrc.strategies.base import RiskStrategy
from fedcrc.validation import parse
from fedcrc.workflows.settings import DEFAULT_ALPHA, Settings

_STATE = "fedcrc.site"  # in the node's own context, since each message may get a new process


@public
def register(
    app: ClientApp,
    make_site: Callable[[ArrayRecord, Context], Site],
    folder: str | Path | Callable[[Context], str | Path] = "calibrations",
    min_cases: int = 5,
) -> None:
    """Let a ClientApp answer `fedcrc.flower.calibrate`.

    Args:
        app: Your ClientApp. It gains the queries "summarise", "cross_validate" and "deliver".
        make_site: Called once for each calibration, with the final weights and the node's
            context. It returns a `Site` of cases that the model was not trained on.
        folder: Where the node keeps its own calibration, as `<site>/calibration.json`, with a
            dated copy and its `ledger/`. It may be a function of the context.
        min_cases: With fewer patients with the structure the node sends no curves and no level. It
            works out its own, from the other sites' totals. It also refuses a set of patients that
            differs from an earlier one by fewer than this.

    Raises:
        FedcrcError: If an argument is not valid. What `make_site` raises goes to the node's own
            log; the server learns only that the site failed.

    Example:
        >>> from flwr.clientapp import ClientApp
        >>> def make_site(arrays, context):
        ...     name = f"site-{context.node_config['partition-id']}"
        ...     return fedcrc.testing.example_site(name, 40)
        >>> fedcrc.flower.register(ClientApp(), make_site)
    """
    if not isinstance(app, ClientApp) or not callable(make_site):
        raise FedcrcError("register takes a ClientApp, and then a function that makes a Site.")
    least = parse(int, min_cases, "min_cases")

    @public
    def respond(request: Request, message: Message, context: Context) -> Reply:
        assert not isinstance(request, ForHospitals)
        parts = parts_of(request)
        if WEIGHTS in message.content:
            site = make_site(message.content.array_records[WEIGHTS], context)
            if not isinstance(site, Site):
                raise FedcrcError(f"make_site must return a fedcrc.Site, not {type(site)}.")
            scopes = {part.scope.structure: part.scope for part in parts}
            jobs = {name: Job([site.part(name)], [own.scoring]) for name, own in scopes.items()}
            scored = score_structures(jobs)
            held = {name: scored[name][site.name][own.scoring] for name, own in scopes.items()}
            context.state[_STATE] = ConfigRecord({"name": site.name, "tables": pickle.dumps(held)})
        kept: Any = context.state[_STATE]
        tables = pickle.loads(kept["tables"])
        site_directory = Path(folder(context) if callable(folder) else folder, kept["name"])
        site_directory = site_directory.expanduser()
        replies = _answer_and_record(parts, kept["name"], tables, least, site_directory)
        if copies := [
            passed_by_own_cases(own_copy(part, reply, table), part.scope, table)
            for part, reply in zip(parts, replies, strict=True)
            if isinstance(part, Deliver) and (table := tables[part.scope.structure])
        ]:
            for name in (f"{run_name(datetime.now(UTC))}.json", CALIBRATION_FILE):
                write_json(site_directory / name, combined(copies))
        return Reply.of([Reply(r.header.bare()) if r.header.withheld else r for r in replies])

    client_app(respond, app, ("summarise", "cross_validate", "deliver"))


def _answer_and_record(
    parts: Sequence[Part],
    site: str,
    tables: Mapping[str, CaseTable],
    min_cases: int,
    site_directory: Path,
) -> list[Reply]:
    """Answer under the rule against differencing. Its ledger is on disk before a reply leaves."""
    ledger_path, replies = site_directory / "ledger" / "releases.json", []
    log = read_json(ledger_path, ReleaseLog) if ledger_path.exists() else ReleaseLog()
    for part in parts:
        table = tables[part.scope.structure]
        reply, log = log.answer_request(part, site, table, Release.of(table).everyone, min_cases)
        replies.append(reply)
    write_json(ledger_path, log)
    return replies


@public
def calibrate(
    grid: Grid,
    sites: Sequence[str],
    arrays: ArrayRecord | None = None,
    alpha: float = DEFAULT_ALPHA,
    strategy: str | RiskStrategy = "hierarchical",
    *,
    levels: Any = "logit",
    timeout: float = 600,
    **settings: Any,
) -> Any:
    """In a ServerApp: send the final weights to the nodes, and calibrate on their cases.

    Args:
        grid: Flower's, whose nodes have called `register`.
        sites: The names of the sites that must answer. Other nodes' replies are not used.
        arrays: The final weights.
        alpha, strategy: As in `fedcrc.calibrate`.
        levels: The `grid` that the nodes give to `Site`.
        timeout: Seconds to wait for the nodes, and again for each of the two rounds.
        **settings: `loss`, `empty`, `own_models`, the `sets` and `structures` that the nodes give
            to `Site`, an ensemble's `models`, and the strategy's options, as in `fedcrc.Settings`.

    Returns:
        Every site's level, as `fedcrc.calibrate` gives it. Each node has stored its own, with the
        record of its cases.

    Raises:
        FedcrcError: If a site fails, is late, or reads its cases otherwise than the rest.

    Example:
        >>> from flwr.clientapp import ClientApp
        >>> def make_site(arrays, context):
        ...     name = f"site-{context.node_config['partition-id']}"
        ...     return fedcrc.testing.example_site(name, 40)
        >>> fedcrc.flower.register(app := ClientApp(), make_site)
        >>> grid = fedcrc.testing.InlineGrid(app, nodes=2)
        >>> calibration = fedcrc.flower.calibrate(grid, sites=["site-0", "site-1"], alpha=0.2)
        >>> fedcrc.load("calibrations/site-1").sites["site-1"] == calibration.sites["site-1"]
        True
    """
    names = [] if isinstance(sites, str) or not isinstance(sites, Iterable) else [*map(str, sites)]
    if not names or len(set(names)) < len(names):
        raise FedcrcError("`sites` must list the names of the sites that must answer, each once.")
    if not isinstance(arrays, ArrayRecord | None):
        raise FedcrcError("`arrays` must be Flower's: ArrayRecord(model.state_dict()).")
    for key in settings.keys() & {"min_cases", "engine", "trial"}:
        raise FedcrcError(f"{key} is no setting here. A node gives `register` its min_cases.")
    if settings.get("privacy"):
        raise FedcrcError(
            "privacy needs secure aggregation, and the nodes of your own app send their curves "
            "unmasked. Use engine=deployed, or simulate it with fedcrc.calibrate."
        )
    engine = Engine(timeout=timeout)
    given = Settings.of(None, strategy, alpha=alpha, grid=levels, engine=engine, **settings)
    given.validate_single_run()
    exchange = Exchange(grid, names, given.engine.timeout, weights=arrays or ArrayRecord())
    questions = given.questions_for_real_sites()
    return combined(calibrate_structures(exchange.ask, given.strategy, questions))


def start(
    strategy: RiskStrategy, grid: Grid, arrays: Any, timeout: float, config: Any
) -> ArrayRecord:
    """For Flower's `Strategy.start`. An uncertified site has no level, so it is left out."""
    given = {"sites": None, "timeout": timeout, **config}
    given["models"] = [*map(str, range(config.get("models", 1)))]
    made = calibrate(grid, arrays=arrays, strategy=strategy, **given)
    if not isinstance(made, Calibration):
        raise FedcrcError("For several structures, call fedcrc.flower.calibrate.")
    scoring = made.scoring
    picks = {n: pick(made, scoring, n) for n, site in made.sites.items() if site.threshold}
    return ArrayRecord({name: Array(np.array(at)) for name, at in picks.items()})
