"""Calls into another process of ours, by pipe. A strategy thus runs where its user does."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from fedcrc.errors import FedcrcError

Call = Callable[[Callable[[Any], Any]], Any]  # applies a function to what that process holds


def send(value: Any, pipe: IO[bytes]) -> None:
    pipe.write(cloudpickle.dumps(value))
    pipe.flush()


def remote(calls: IO[bytes], replies: IO[bytes], if_stopped: str) -> Call:
    """Waits until that process serves."""

    def call(function: Callable[[Any], Any] | None) -> Any:
        try:
            if function:
                send(function, calls)
            result = pickle.load(replies)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            with suppress(BrokenPipeError):
                calls.close()
            raise FedcrcError(if_stopped) from None
        if isinstance(result, FedcrcError):
            raise result
        return result

    call(None)
    return call


def serve(subject: Any, receive: Callable[[], Any], replies: IO[bytes]) -> None:
    """Until the caller has gone."""
    with suppress(EOFError, BrokenPipeError):
        send("ready", replies)
        while True:
            send(receive()(subject), replies)
