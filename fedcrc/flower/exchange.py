"""One round over a Flower Grid: a deadline, checked replies, and failures by name."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from fedcrc.core.doubt import COUNTS
from fedcrc.core.levels import Floats
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import Calibration, pick
from fedcrc.federation.replies import Reply, SitesFailedError
from fedcrc.federation.requests import (
    DOUBT_COUNTS,
    Add,
    Assess,
    Commit,
    CrossValidate,
    Deliver,
    Greet,
    Part,
    Partial,
    Request,
    Several,
    Summarise,
    parts_of,
)
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.records import read_outcome, request_records
from fedcrc.flower.relay import Call

WEIGHTS = "weights"


@dataclass
class Exchange:
    grid: Grid | Call  # here, or in another process
    names: Sequence[str]  # every site that must answer
    timeout: float  # seconds, for the sites to come online and again for each round
    nodes: dict[str, int] = field(default_factory=dict)  # as enrolled, or else as they answer
    partial: bool = False  # go on without sites that fail, and record them in `left_out`
    poll: float = 0.02
    weights: ArrayRecord | None = None  # sent with the first round
    left_out: dict[str, str] = field(default_factory=dict)  # site: kind of failure

    def ask(self, requests: Request | Mapping[str, Request]) -> dict[str, Reply]:
        """Send all sites one request, or some sites one each. Replies are sorted by name."""
        if not requests:
            return {}
        online = self._online
        if not isinstance(requests, Mapping):
            if not self.nodes:
                return self._round(dict.fromkeys(online, requests), set(self.names))
            requests = dict.fromkeys(self.names, requests)
        elif not self.nodes:  # Flower does not know the sites' names, and any reply gives them
            first = next(r for r in requests.values() if isinstance(r, Part | Several))
            self.ask(Summarise(parts_of(first)[0].scope, ()))
        wanted = [name for name in requests if name not in self.left_out]
        return self._round({self.nodes[name]: requests[name] for name in wanted}, set(wanted))

    @property
    def absence(self) -> Partial | None:
        return Partial(len(self.left_out), len(self.names)) if self.left_out else None

    @cached_property
    def _online(self) -> set[int]:
        """It waits for them, once."""
        deadline = time.monotonic() + self.timeout
        while True:
            online: set[int] = self._on_grid(lambda grid: set(grid.get_node_ids()))
            absent = [name for name, node in self.nodes.items() if node not in online]
            if (len(online) >= len(self.names) and not absent) or time.monotonic() >= deadline:
                self.fail(dict.fromkeys(absent, "absent"))
                return online
            time.sleep(self.poll)

    def _round(self, requests: Mapping[int, Request], expected: set[str]) -> dict[str, Reply]:
        deadline = time.monotonic() + self.timeout
        push, self.weights = partial(_push, requests, self.weights, 2 * self.timeout), None
        pushed = zip(self._on_grid(push), requests, strict=True)
        waiting = {identity: node for identity, node in pushed if identity}  # none if revoked
        known = {node: name for name, node in self.nodes.items()}
        replies: dict[str, Reply] = {}
        failures: dict[str, str] = {}
        unnamed: set[str] = set()  # how nodes failed that had not given a name
        strangers = []
        while waiting:
            overdue = time.monotonic() >= deadline  # a slow pull must not cost others their turn
            online_nodes, messages = self._on_grid(partial(_poll_grid, list(waiting)))
            for message in messages:
                request_id, node = (
                    message.metadata.reply_to_message_id,
                    message.metadata.src_node_id,
                )
                if waiting.get(request_id) != node:
                    continue  # a second reply, or a reply to another node's request
                del waiting[request_id]
                outcome = read_outcome(message)
                name = known.get(node, None if isinstance(outcome, str) else outcome.header.site)
                if name is None:
                    unnamed.add(str(outcome))
                elif name not in expected:
                    strangers.append(name)
                elif isinstance(outcome, str):
                    failures[name] = outcome
                elif name in replies or not is_sound(requests[node], outcome):
                    failures[name] = "twice" if name in replies else "reply"
                else:
                    replies[name], self.nodes[name] = outcome, node
            for request_id in [key for key, node in waiting.items() if node not in online_nodes]:
                if (node := waiting.pop(request_id)) in known:
                    failures[known[node]] = "lost"
                else:
                    unnamed.add("lost")
            if overdue or not waiting:
                break
            time.sleep(self.poll)
        kinds = unnamed | ({"late"} if waiting else set()) or {"absent" if not known else "late"}
        silent = sorted(expected - replies.keys() - failures.keys())
        if silent and strangers:
            raise FedcrcError(
                f"No node answered as {listed(silent)}, but some as {listed(strangers)}."
            )
        self.fail(dict.fromkeys(silent, kinds.pop() if len(kinds) == 1 else "unnamed") | failures)
        return dict(sorted(replies.items()))

    def _on_grid(self, function: Callable[[Grid], Any]) -> Any:
        return self.grid(function) if callable(self.grid) else function(self.grid)

    def fail(self, kinds: Mapping[str, str]) -> None:
        self.left_out.update(kinds)
        if kinds and (not self.partial or len(self.left_out) >= len(self.names)):
            raise SitesFailedError.of(self.left_out, self.timeout)


def _poll_grid(request_ids: list[str], grid: Grid) -> tuple[set[int], list[Message]]:
    """Return the online nodes, then the replies: a node may reply and disconnect in between."""
    return set(grid.get_node_ids()), list(grid.pull_messages(request_ids))


def _push(
    requests: Mapping[int, Request], weights: ArrayRecord | None, ttl: float, grid: Grid
) -> list[str]:
    def query(node: int, request: Request) -> Message:
        content, kind = request_records(request), f"query.{request.action}"
        if weights is not None:
            content[WEIGHTS] = weights
        if isinstance(grid, InlineGrid):
            return grid.create_message(content, kind, node, "", ttl)
        return Message(content, node, kind, ttl=ttl)

    return list(grid.push_messages([query(*one) for one in requests.items()]))


_SLACK = 1e-9
_DIRECTION = {"risk": -1, "square": -1, "stretch": 1, "fpr": 1}  # along the levels


def is_sound(request: Request, reply: Reply) -> bool:
    """Whether the reply holds what was asked for, in shape, in range and monotone."""
    header, arrays = reply.header, reply.arrays
    if isinstance(request, Several):
        return len(reply.parts) == len(request.parts) and all(
            map(is_sound, request.parts, reply.parts, strict=True)
        )
    if isinstance(request, Greet):
        parts = zip(request.asked, reply.parts, strict=True)
        return (
            header.offer is not None
            and len(reply.parts) == len(request.asked)
            and all(not own.header.count and is_sound(asked, own) for asked, own in parts)
        )
    if reply.parts or (header.result and not _is_own_level(request, header.result)):
        return False
    if isinstance(request, Commit):
        return not arrays
    if isinstance(request, Add):
        said = header.masked and (
            header.masked.nonce,
            header.masked.round,
            len(header.masked.words),
        )
        return not arrays and said == (request.nonce, request.round, 16 * request.size)
    if header.scope != request.scope or header.profile is None:
        return False
    if request.scope.structure not in ("", header.profile.inputs.structure):
        return False
    if header.alpha != getattr(request, "alpha", None):
        return False
    scoring = request.scope.scoring
    if not header.count:
        return not arrays
    if header.withheld or header.count > header.cases:
        return False
    if (header.profile.unit is None) != (scoring.sets.name == "threshold"):
        return False
    if len(header.profile.inputs.models) != scoring.trajectories[0].models:
        return False
    if isinstance(request, Summarise):
        shape = (len(scoring.trajectories), scoring.grid.size)
        if set(arrays) != set(request.needs):
            return False
        if not all(_is_curve(name, values, shape) for name, values in arrays.items()):
            return False
        if DOUBT_COUNTS in arrays and arrays[DOUBT_COUNTS][:-1].sum() != header.cases:
            return False
        if "risk" in arrays and "square" in arrays:  # as for any loss within [0, 1]
            risk, square = arrays["risk"], arrays["square"]
            return bool(np.all((risk**2 <= square + _SLACK) & (square <= risk + _SLACK)))
        return True
    if isinstance(request, CrossValidate):
        asked, required, size = {"risk", "stretch"}, {"risk", "stretch"}, len(request.folds.n0)
    elif isinstance(request, Assess):
        if (header.finding is None) != (request.alpha is None):
            return False
        asked, required, size = set(request.needs), {"risk"}, 1
    else:
        asked, required, size = set(request.needs), set(), 1
    return required <= set(arrays) <= asked and all(
        values.shape == (size,) and _in_range(name, values) for name, values in arrays.items()
    )


def _is_own_level(request: Request, result: Calibration) -> bool:
    if not isinstance(request, Deliver) or result.sites.keys() != request.calibration.sites.keys():
        return False
    (name,) = result.sites
    try:
        pick(replace(request.calibration, sites=result.sites), request.scope.scoring, name)
    except ValueError:
        return False
    return all(one.trajectory in request.scope.scoring.trajectories for one in result.candidates)


def _in_range(name: str, values: Floats) -> bool:
    top = 2**63 if name in ("stretch", "missed", "specks", "volume") else 1 + _SLACK
    return bool(np.all((values >= 0) & (values <= top)))


def _is_curve(name: str, values: Floats, shape: tuple[int, int]) -> bool:
    if name == "local_level":
        return values.shape == (1,) and values[0] in range(shape[1])
    if name == DOUBT_COUNTS:
        return values.shape == (COUNTS,) and bool(np.all((values >= 0) & (values < 2**32)))
    if name not in _DIRECTION:  # a strategy's own
        return values.shape == shape
    return (
        values.shape == shape
        and _in_range(name, values)
        and bool(np.all(_DIRECTION[name] * np.diff(values) >= -_SLACK))
    )
