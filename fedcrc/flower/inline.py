"""The `inline` engine: a Grid that calls the ClientApp in this process."""

import contextvars
import copy
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import Context, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

_RUN = _SERVER = 1


class InlineGrid(Grid):
    """Flower's `Grid`, with every node in this process.

    Args:
        app: The ClientApp that each node runs.
        nodes: Each one's `node_config`; or how many, which gives each its `partition-id`.
        emulate_run: Whether to do what Flower's own strategies, such as `FedAvg`, expect of a run:
            give the process a Flower task identity if it has none, and copy each message.

    Raises:
        Nothing of its own.

    Example:
        >>> from flwr.clientapp import ClientApp
        >>> len(fedcrc.testing.InlineGrid(ClientApp(), nodes=3).get_node_ids())
        3
    """

    def __init__(
        self, app: ClientApp, nodes: int | Sequence[dict[str, Any]], *, emulate_run: bool = True
    ) -> None:
        self._emulate_run = emulate_run
        if emulate_run and TaskIdentity._run_id is None:
            TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = _RUN, _RUN, _SERVER
        self._app, self._run = app, Run.create_empty(_RUN)
        configs = [{"partition-id": i} for i in range(nodes)] if isinstance(nodes, int) else nodes
        numbered = enumerate(configs, _SERVER + 1)
        self._contexts = {n: Context(_RUN, n, own, RecordDict(), {}) for n, own in numbered}
        self._ids = map(str, itertools.count(1))
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """`Message(content, node, type)` would need the process to have an identity in a run."""
        about = _RUN, "", _SERVER, dst_node_id, "", group_id, time.time(), ttl or 3600, message_type
        return Message(content=content, metadata=Metadata(*about))  # type: ignore[call-overload,no-any-return]

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message, identity in zip(messages, self._ids, strict=False):
            metadata: Any = message.metadata
            metadata.__dict__["_message_id"] = identity  # as Flower's own grids do
            node = self._contexts[metadata.dst_node_id]  # it knows nothing of how we were called
            request = copy.deepcopy(message) if self._emulate_run else message
            self._replies[identity] = contextvars.Context().run(self._app, request, node)
            ids.append(identity)
        return ids

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:
        request_ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        selected_ids = list(self._replies if request_ids is None else request_ids)
        return [self._replies.pop(key) for key in selected_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
