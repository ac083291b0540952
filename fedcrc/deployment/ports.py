"""The two views of Flower's one web app: the hospitals' port, and the coordinator's on loopback."""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.fleet_pb2 import PushMessagesRequest
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedcrc.deployment.control import TOKEN_HEADER

_SMALL = 2**16
_LARGE = 6 * 2**20  # Flower cuts arrays into pieces of 5 MiB
_BODY_SECONDS = 60
_HOLD_SECONDS = 1

# Each route that a SuperNode needs, with the most bytes that it may send there.
FLEET_ROUTES = {
    b"/v1/fleet/activate-node": _SMALL,
    b"/v1/fleet/deactivate-node": _SMALL,
    b"/v1/fleet/send-node-heartbeat": _SMALL,
    b"/v1/fleet/pull-messages": _SMALL,
    b"/v1/fleet/push-messages": _LARGE,  # it lists every array of a reply
    b"/v1/fleet/get-run": _SMALL,
    b"/v1/fleet/get-fab": _SMALL,
    b"/v1/fleet/pull-object": _SMALL,
    b"/v1/fleet/push-object": _LARGE,
    b"/v1/fleet/confirm-message-received": _SMALL,
}


@dataclass
class Bell:
    """Rings when the coordinator has messages for the sites."""

    next: asyncio.Event = field(default_factory=asyncio.Event)

    def ring(self) -> None:
        self.next.set()
        self.next = asyncio.Event()


@dataclass(frozen=True)
class PublicPort:
    app: ASGIApp
    refresh: Callable[[], None]  # brings Flower's nodes in line with the roster
    bell: Bell

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await _admitted(Request(scope, receive))
        if isinstance(body, int):
            await Response(None, body, {"connection": "close"})(scope, receive, send)
            return
        rung = self.bell.next
        response = await self._response(scope, receive, body)
        empty = response[0]["status"] == 200 and not any(one.get("body") for one in response)
        if empty and scope["path"].endswith("/pull-messages"):
            # Held open, a poll gets a message at once, and an idle site still asks seldom.
            with suppress(TimeoutError):
                await asyncio.wait_for(rung.wait(), _HOLD_SECONDS)
            if rung.is_set():
                response = await self._response(scope, receive, body)
        for message in response:
            await send(message)

    async def _response(self, scope: Scope, receive: Receive, body: bytes) -> list[Message]:
        unread, response = [{"type": "http.request", "body": body}], []

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        async def keep(message: Message) -> None:
            response.append(message)

        self.refresh()
        # Starlette builds the URL that Flower's authentication goes by from the Host header.
        headers = [(k, v) for k, v in scope["headers"] if k != b"host"]
        await self.app({**scope, "headers": headers}, again, keep)
        return response


async def _admitted(request: Request) -> bytes | int:
    """The body, or the HTTP status of the refusal."""
    path = request.scope["raw_path"]  # as sent, so no other spelling of a route matches
    if request.method != "POST" or path not in FLEET_ROUTES or request.scope["query_string"]:
        return 404
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > FLEET_ROUTES[path]:
                    return 413
    except TimeoutError, ClientDisconnect:
        return 408
    if path.endswith(b"/push-messages") and not _is_own_reply(bytes(body)):
        return 400
    return bytes(body)


def _is_own_reply(body: bytes) -> bool:
    """Accept only a node's own reply to the coordinator. Flower would also relay to its peers."""
    try:
        push = PushMessagesRequest.FromString(body)
    except DecodeError:
        return False
    return len(push.messages_list) == 1 and all(
        message.metadata.src_node_id == push.node.node_id
        and message.metadata.dst_node_id == SUPERLINK_NODE_ID
        and message.metadata.reply_to_message_id
        for message in push.messages_list
    )


@dataclass(frozen=True)
class LocalPort:
    """Flower's Runtime API checks its own tokens. All else needs the one in the private folder."""

    app: ASGIApp
    refresh: Callable[[], None]
    token: str
    bell: Bell

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not scope["path"].startswith("/v1/runtime/"):
            given = dict(scope["headers"]).get(TOKEN_HEADER.encode(), b"")
            if not hmac.compare_digest(given, self.token.encode()):
                await Response(None, 401)(scope, receive, send)
                return
            self.refresh()
        await self.app(scope, receive, send)
        if scope.get("path") == "/v1/runtime/push-messages":
            self.bell.ring()
