"""Stands between a site and its connection, and vets all that comes in or goes out.

No bundle is ever loaded. The site answers in this process, and each reply is rebuilt from its
declared fields, so that no text of Flower's own can leave.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging import getLogger
from typing import NamedTuple, get_args

from flwr.app import Context, Message, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents, pull_objects
from flwr.supercore.run import Run

from fedcrc import __version__
from fedcrc.deployment import sent
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.bundle import APP_ID, JOB, is_own
from fedcrc.deployment.policy import Allowed
from fedcrc.federation.replies import RefusedError, Reply
from fedcrc.federation.requests import ForHospitals, Request
from fedcrc.flower.records import (
    client_app,
    error_record,
    read_outcome,
    read_request,
    reply_records,
)

log = getLogger("fedcrc.site")

MAX_REQUEST_BYTES = 2**22
_REQUEST_OBJECTS = 3  # the message, its records and its one record
_TYPES = {f"query.{kind.action}" for kind in get_args(Allowed | ForHospitals)}
_PAUSE = 0.5  # seconds between polls, where the coordinator does not hold them open


class Connection(NamedTuple):
    """What Flower's `http_request_response` yields."""

    node: int
    receive: Callable[[], tuple[Message, ObjectTree] | None]
    send: Callable[[Message, ObjectTree, float], tuple[set[str], str]]
    get_run: Callable[[int], Run]
    get_fab: Callable[[str, int], Fab]
    pull_object: Callable[[int, str], bytes]
    push_object: Callable[[int, str, str, bytes], None]
    confirm: Callable[[int, str], None]


@dataclass
class Gate:
    site: DeployedSite
    link: Connection
    coordinator: str  # its address
    _checked: int | None = None  # the last run that passed

    def serve(self) -> None:
        while True:
            began = time.monotonic()
            if received := self.link.receive():
                self.answer(*received)
            else:
                time.sleep(max(began + _PAUSE - time.monotonic(), 0))

    def answer(self, envelope: Message, tree: ObjectTree) -> None:
        self._asked, about = envelope, envelope.metadata
        try:
            if about.run_id != self._checked:
                self._check_run(self.link.get_run(about.run_id))
                self._checked = about.run_id
            message = self._fetch(tree)
            context = sent.context(read_request(message))
        except RefusedError as error:
            log.error("Refused a request (%s): %s", error.kind, error.detail)
            self._reply(error.kind, error.detail)
            return
        detail = "site.log has the details"

        def respond(request: Request, *_: object) -> Reply:
            nonlocal detail
            try:
                return self.site.answer(request)
            except RefusedError as error:
                detail = error.detail
                raise

        reply = client_app(respond)(
            message, Context(about.run_id, self.link.node, {}, RecordDict(), {})
        )
        self._reply(read_outcome(reply), detail, **context)
        self.link.confirm(about.run_id, about.message_id)

    def _check_run(self, run: Run) -> None:
        if run.fab_id == APP_ID and run.fab_version != __version__:
            raise RefusedError(
                "version",
                f"the coordinator runs fedcrc {run.fab_version!r:.40}, and this site runs "
                f"{__version__!r}. Install the same version at both",
            )
        if (
            run.primary_task_type != TaskType.SERVER_APP
            or run.override_config.keys() - {JOB}
            or not is_own(self.link.get_fab(run.fab_hash, run.run_id).content)
        ):
            raise RefusedError("app", "the run's app is not this site's fedcrc")

    def _fetch(self, tree: ObjectTree) -> Message:
        about = self._asked.metadata
        if about.message_type not in _TYPES or about.reply_to_message_id:
            raise RefusedError("request", f"a site takes no {about.message_type!r:.60} message")
        identities = [node.object_id for node in iterate_object_tree(tree)]
        if len(identities) != _REQUEST_OBJECTS or tree.object_id != about.message_id:
            raise RefusedError("request", "the message holds something other than one request")
        try:
            pull = partial(self.link.pull_object, about.run_id)
            contents = pull_objects(identities, pull, max_time=30, initial_backoff=0.05)
            if sum(map(len, contents.values())) > MAX_REQUEST_BYTES:
                raise ValueError(f"it is over {MAX_REQUEST_BYTES} bytes")
            inner = inflate_object_from_contents(tree.object_id, dict(contents))
            if not isinstance(inner, Message) or inner.metadata.message_type != about.message_type:
                raise ValueError("it is not what its envelope says")
        except Exception as error:
            raise RefusedError("request", f"the message is unusable: {error!r:.200}") from None
        return inner

    def _reply(self, outcome: Reply | str, detail: str, **context: object) -> None:
        about = self._asked.metadata
        request = about.message_type.removeprefix("query.") if about.message_type in _TYPES else "?"
        if not isinstance(outcome, str) and self.site.ledger_entry_count:
            context[sent.LEDGER_ENTRIES] = self.site.ledger_entry_count
        sent.record(
            self.site.folder, about.run_id, request, outcome, to=self.coordinator, **context
        )
        if isinstance(outcome, str):
            message = Message(error_record(outcome), reply_to=self._asked)
            print(f"Refused or failed a request ({outcome}): {detail}.")
        else:
            message = Message(reply_records(outcome), reply_to=self._asked)
            print(f"Sent {sent.in_words({'request': request} | context | sent.content(outcome))}.")
        message.metadata.__dict__["_message_id"] = message.object_id  # as Flower's own nodes do
        objects = get_all_nested_objects(message)
        wanted, session = self.link.send(message, get_object_tree(message), 0.0)
        for identity in wanted & objects.keys():
            self.link.push_object(about.run_id, session, identity, objects[identity].deflate())
