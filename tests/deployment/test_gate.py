"""The gate's own decisions, with a connection that is a list of what passed."""

import json
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.date import now
from flwr.supercore.fab import Fab
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.run import Run

from fedcrc import __version__
from fedcrc.deployment.bundle import APP_ID, is_own, own_bundle
from fedcrc.deployment.gate import MAX_REQUEST_BYTES, Connection, Gate
from fedcrc.deployment.node import WaryClient, _end_if_forgotten
from fedcrc.deployment.sent import read_ledger_entry_count
from fedcrc.federation.replies import Header, Reply
from fedcrc.federation.requests import Scope, Summarise
from fedcrc.flower.records import read_reply, request_records

REQUEST = request_records(Summarise(Scope(), ("risk",)))


def own_files():
    with zipfile.ZipFile(BytesIO(own_bundle().content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files):
    with zipfile.ZipFile(buffer := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def stored(message):
    message.metadata.__dict__["_message_id"] = message.object_id
    return {key: part.deflate() for key, part in get_all_nested_objects(message).items()}


def gated(folder, content=REQUEST, kind="query.summarise", answer=None, **run):
    """The replies that leave for one message."""
    about = Metadata(7, "", 1, 2, "", "", now().timestamp(), 60, kind)
    message, left = Message(content=content, metadata=about), []
    objects = stored(message)
    known = replace(Run.create_empty(7), fab_id=APP_ID, fab_version=__version__)
    link = Connection(
        2,
        None,
        lambda reply, *_: left.append(reply) or (set(), ""),
        lambda _: replace(known, **run),
        lambda *_: Fab("", zipped(own_files()), {}),
        lambda _, identity: objects[identity],
        None,
        lambda *_: None,
    )
    site = SimpleNamespace(folder=folder, answer=answer, ledger_entry_count=3)
    Gate(site, link, "hub:1").answer(message, get_object_tree(message))
    return left


def test_the_bundle_holds_no_code_data_or_settings():
    assert set(own_files()) == {"pyproject.toml", ".info/CONTENT"}


def test_a_bundle_is_known_by_its_files_and_not_its_bytes():
    files = own_files()
    assert zipped(files) != own_bundle().content and is_own(zipped(files))
    assert not is_own(zipped(files | {"fedcrc/__init__.py": b""}))
    assert not is_own(zipped(files | {"pyproject.toml": files["pyproject.toml"] + b"\n"}))
    assert not is_own(zipped({"pyproject.toml": files["pyproject.toml"]}))
    assert not is_own(b"no zip")


def test_a_reply_is_on_record_with_whom_it_was_for(tmp_path):
    (left,) = gated(tmp_path, answer=lambda _: Reply(Header("north")), override_config={"job": "1"})
    line = json.loads((tmp_path / "sent.jsonl").read_text())
    assert read_reply(left.content).header.site == line["header"]["site"] == "north"
    assert (line["to"], line["run"], line["request"]) == ("hub:1", "7", "summarise")
    assert read_ledger_entry_count(tmp_path) == 3


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({"primary_task_type": TaskType.AGENT_APP}, "app"),
        ({"override_config": {"data.root": "/"}}, "app"),
        ({"kind": "train"}, "request"),
        ({"kind": "query.cross_validate"}, "request"),
        ({"content": RecordDict({**REQUEST, "more": ConfigRecord({"a": 1})})}, "request"),
        ({"content": RecordDict({"r": ConfigRecord({"a": "x" * MAX_REQUEST_BYTES})})}, "request"),
    ],
)
def test_other_runs_and_messages_never_reach_the_site(tmp_path, given, kind):
    left = gated(tmp_path, **given)
    assert [reply.error.reason for reply in left] == [kind]
    assert json.loads((tmp_path / "sent.jsonl").read_text())["failure"] == kind


def test_no_errors_text_leaves(tmp_path):
    def fail(_):
        raise OSError("/data/smith.nii")

    assert [reply.error.reason for reply in gated(tmp_path, answer=fail)] == ["error"]
    assert "smith" not in (tmp_path / "sent.jsonl").read_text()


def test_a_node_that_the_coordinator_has_forgotten_ends_at_once(monkeypatch):
    ended = []
    monkeypatch.setattr("os._exit", ended.append)
    for route, endings in (("activate-node", 0), ("send-node-heartbeat", 1), ("pull-messages", 2)):
        request = httpx.Request("POST", f"https://127.0.0.1/v1/fleet/{route}")
        _end_if_forgotten(httpx.Response(401, request=request))
        assert len(ended) == endings


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (307, {"location": "/elsewhere", "content-length": "0"}),
        (200, {"content-length": str(2**30)}),
        (200, {}),
    ],
)
def test_a_site_follows_no_redirect_and_reads_no_unbounded_response(status, headers):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        refused = pytest.raises((httpx.HTTPStatusError, httpx.DecodingError))
        with WaryClient(f"http://127.0.0.1:{server.server_port}") as client, refused:
            client.PullMessages(PullMessagesRequest())
        server.shutdown()
    assert asked == ["/v1/fleet/pull-messages"]
