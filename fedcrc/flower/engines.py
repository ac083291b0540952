"""Where the sites run."""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from flwr.app import Context, Message
from flwr.serverapp import Grid
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.loss import own_losses
from fedcrc.core.table import CaseTable, Split, Tables, defined
from fedcrc.errors import FedcrcError, require_extra
from fedcrc.federation.answering import answer, own_summaries
from fedcrc.federation.replies import Ask, Reply
from fedcrc.federation.requests import Request, Scope
from fedcrc.flower.exchange import Exchange
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.ray_process import grid_on_ray, spread_on_cluster
from fedcrc.flower.records import client_app
from fedcrc.flower.relay import Call
from fedcrc.parallel import threaded
from fedcrc.storage import cache_folder, digest
from fedcrc.strategies.base import RiskStrategy
from fedcrc.validation import Options

_WITHOUT_RAY = (
    "; or add engine=inline, which gives the same numbers. Flower installs no Ray on Python 3.15, "
    "Windows or Intel Macs."
)


@dataclass(frozen=True)
class Engine(Options):
    """Where the sites run. All three engines give the same numbers.

    Attributes:
        name: "inline" is this process. "ray" is Flower's simulation engine, in a process of its
            own. "deployed" is real hospitals, through the coordinator that runs on this machine.
            "auto" becomes "ray" where Ray is installed, and otherwise "inline".
        timeout: Seconds, for each wait.
        address: For "ray": HOST:PORT of an existing cluster, which then scores the cases too.
        cpus, gpus: On that cluster, for each task.
        folder: For "deployed": the coordinator's. By default "federation".
        partial: For "deployed": go on without sites that fail, and record them.

    Raises:
        FedcrcError: If a field is out of range.

    Example:
        >>> sites = fedcrc.Synthetic(sizes=[40, 30], truth_cases=0)
        >>> fedcrc.calibrate(sites, engine=fedcrc.Engine("ray")) == fedcrc.calibrate(sites)
        True
    """

    name: Literal["ray", "inline", "deployed", "auto"] = "inline"
    timeout: Annotated[float, Field(gt=0, le=20_000)] = 600
    address: str | None = None
    cpus: Annotated[float, Field(gt=0)] = 1
    gpus: Annotated[float, Field(ge=0)] = 0
    folder: str | Path | None = None
    partial: bool = False

    def _check_together(self) -> None:
        if not self.address and (self.cpus, self.gpus) != (Engine.cpus, Engine.gpus):
            raise FedcrcError("engine.cpus and engine.gpus have no effect without engine.address.")
        if self.name != "deployed" and (self.folder or self.partial):
            raise FedcrcError("engine.folder and engine.partial need engine=deployed.")
        if self.name == "auto":
            vars(self)["name"] = "ray" if self.address or find_spec("ray") else "inline"
        if self.name == "ray" or self.address:
            require_extra("ray", "engine=ray", "ray", otherwise=_WITHOUT_RAY)

    def spread(self, work: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        """An ordered `map`: on the cluster if there is one, else in threads here."""
        if self.address and items:
            return spread_on_cluster(self, work, items)
        return threaded(work, items)

    @contextmanager
    def federation(
        self,
        tables: Mapping[str, Tables],
        min_cases: int = 0,
        strategies: Iterable[RiskStrategy] = (),
        scopes: Collection[Scope] = (),
        drawn: Mapping[str, Mapping[Split, NDArray[np.int64]]] | None = None,
    ) -> Iterator[Ask]:
        """Simulated sites that hold these structures' tables, and any of the user's own code.

        In a partition, all hold one table, and `drawn` has each site's patients in each split.
        """
        held: dict[Any, Any] = {
            (structure, name, scoring): table
            for structure, sites in tables.items()
            for name, own in sites.items()
            for scoring, table in own.items()
        }
        names = sorted({name for _, name, _ in held})
        own = {need: rule for one in strategies for need, rule in one.own_needs.items()}
        losses = own_losses(scope.loss for scope in scopes)
        # A slip in a user's summary or loss would otherwise show only in some site's log.
        for scope, name in product(
            {replace(s, split=None) for s in scopes if own or losses}, names
        ):
            if len((table := held[scope.structure, name, scope.scoring]).ill):
                own_summaries(own, defined(table.measure("loss", loss=scope.loss)))
        held |= drawn or {}
        with ExitStack() as stack:
            find = held.__getitem__ if self.name == "inline" else stack.enter_context(_stored(held))

            def respond(request: Request, _: Message, context: Context) -> Reply:
                def table(scope: Scope) -> CaseTable:
                    whole: CaseTable = found((scope.structure, name, scope.scoring))
                    if scope.split and scope.split.partition:
                        return whole.of_patients(found(name)[scope.split])
                    return whole.part(scope.split, name) if scope.split else whole

                name, found = names[int(context.node_config["partition-id"])], cache(find)
                return answer(request, name, table, min_cases, own, losses)

            app = client_app(respond)
            grid: Grid | Call = InlineGrid(app, len(names), emulate_run=False)
            if self.name != "inline":
                grid = stack.enter_context(grid_on_ray(self, app, len(names)))
            yield Exchange(grid, names, self.timeout).ask


@contextmanager
def _stored(held: Mapping[Any, Any]) -> Iterator[Callable[[Any], Any]]:
    """Flower pickles the ClientApp for every message, so it must hold no table."""
    with tempfile.TemporaryDirectory(dir=cache_folder("running").resolve()) as root:
        first: dict[int, Path] = {}
        for key, value in held.items():
            if first.setdefault(id(value), path := Path(root, digest(key))) == path:
                path.write_bytes(pickle.dumps(value))
            else:
                path.hardlink_to(first[id(value)])
        yield lambda key: pickle.loads(Path(root, digest(key)).read_bytes())
