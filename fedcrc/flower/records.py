"""Requests, replies and failures as Flower's records, and the handler that every site runs."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile
from logging import getLogger

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from pydantic import NonNegativeInt, TypeAdapter

from fedcrc import __version__
from fedcrc.core.structure import MAX_STRUCTURES
from fedcrc.errors import FedcrcError
from fedcrc.federation.replies import FAILURES, Header, RefusedError, Reply
from fedcrc.federation.requests import REQUESTS, Request, Several
from fedcrc.validation import parse, plain

log = getLogger("fedcrc.site")
MAX_HEADER_BYTES = 2**22
_FLOWER_KINDS = {ErrorCode.INVALID_FAB: "app", ErrorCode.NODE_UNAVAILABLE: "lost"}
_SHAPES = TypeAdapter(dict[str, tuple[NonNegativeInt, ...]])
Respond = Callable[[Request, Message, Context], Reply]


def client_app(
    respond: Respond, app: ClientApp | None = None, actions: Iterable[str] = REQUESTS
) -> ClientApp:
    """A new app, or the one given, that answers these requests."""

    def handle(message: Message, context: Context) -> Message:
        try:
            reply = respond(read_request(message), message, context)
            return Message(reply_records(reply), reply_to=message)
        except RefusedError as error:
            kind = error.kind
            log.error("Refused a request (%s): %s", kind, error.detail)
        except FedcrcError as error:
            kind = "data"
            log.error("%s", error)
        except Exception:  # Flower would send its text, which can name a patient's file
            kind = "error"
            log.exception("The site failed")
        return Message(error_record(kind), reply_to=message)

    app = app or ClientApp()
    for action in actions:
        app.query(action)(handle)
    return app


def error_record(kind: str) -> Error:
    return Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, kind)


def read_error(error: Error) -> str:
    """The kind of failure. Any other text is dropped."""
    return str(error.reason) if error.reason in FAILURES else _FLOWER_KINDS.get(error.code, "error")


def read_outcome(message: Message) -> Reply | str:
    """The reply, or else the kind of failure."""
    try:
        return read_error(message.error) if message.has_error() else read_reply(message.content)
    except RefusedError as error:
        return error.kind


def request_records(request: Request) -> RecordDict:
    return RecordDict({"request": _json_record(request)})


def read_request(message: Message) -> Request:
    try:
        kind = REQUESTS[message.metadata.message_type.removeprefix("query.")]
        values = _json_values(message.content, "request")
        several = isinstance(values, dict) and "parts" in values
        request: Request = parse(Several, values) if several else parse(kind, values)
        if request.action != kind.action:
            raise ValueError("it is not what its envelope says")
    except (KeyError, ValueError, RecursionError) as error:
        raise RefusedError("request", str(error)) from None
    return request


def reply_records(reply: Reply) -> RecordDict:
    """Return a header record for each part, and all parts' arrays in one flat array.

    Flower moves each record and each array in HTTP requests of its own.
    """
    content, flat_arrays = RecordDict(), []
    for index, part in (("", reply), *enumerate(reply.parts)):
        content[f"header{index}"] = record = _json_record(part.header)
        record["shapes"] = json.dumps({name: array.shape for name, array in part.arrays.items()})
        flat_arrays += [array.ravel() for array in part.arrays.values()]
    if flat_arrays:
        content["arrays"] = ArrayRecord({"values": Array(np.concatenate(flat_arrays))})
    return content


def read_reply(content: RecordDict) -> Reply:
    part_keys = takewhile(content.__contains__, (f"header{i}" for i in range(MAX_STRUCTURES)))
    keys, replies, values = ["header", *part_keys], [], np.zeros(0)
    try:
        # First, so that another version is reported before its layout is read.
        headers = [parse(Header, _json_values(content, key)) for key in keys]
        if "arrays" in content:
            values = content.array_records["arrays"]["values"].numpy()
            values = values.astype(np.float64, casting="no").ravel()
        records = content.config_records
        for key, header in zip(keys, headers, strict=True):
            arrays = {}
            for name, shape in _SHAPES.validate_json(str(records[key]["shapes"])).items():
                flat_array, values = np.split(values, [math.prod(shape)])
                arrays[name] = flat_array.reshape(shape)
            replies.append(Reply(header, arrays))
    except KeyError, ValueError, TypeError, EOFError, MemoryError, RecursionError, OverflowError:
        raise RefusedError("reply") from None
    return replace(replies[0], parts=tuple(replies[1:]))


def _json_record(value: object) -> ConfigRecord:
    return ConfigRecord({"version": __version__, "json": json.dumps(plain(value))})


def _json_values(content: RecordDict, key: str) -> object:
    record = content.config_records[key]
    if record["version"] != __version__:
        raise RefusedError("version", f"this is {__version__}, that is {record['version']!r:.40}")
    text = record["json"]
    if not isinstance(text, str) or len(text) > MAX_HEADER_BYTES:
        raise FedcrcError(f"the {key} is not text of at most {MAX_HEADER_BYTES} characters")
    return json.loads(text)
