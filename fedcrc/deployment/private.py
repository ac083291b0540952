"""Folders and files that only their owner may open, and locks that end with their process."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

from fedcrc.errors import FedcrcError
from fedcrc.storage import replacing


def make_folder(folder: Path) -> None:
    """A folder that holds other things is refused, since its mode would change."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedcrcError(f"{folder} is already there, and holds other things. Add folder=NEW.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)


def write_secret(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(content)


def read_secret(path: Path) -> bytes:
    if path.stat().st_mode & 0o077:
        raise FedcrcError(f"Other users may read the key {path}. Give it mode 600, with chmod.")
    return path.read_bytes()


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Wait for the lock, or with `busy` raise that message if it is held."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise FedcrcError(busy) from None
        yield


def is_locked(path: Path) -> bool:
    try:
        with locked(path, "held"):
            return False
    except FedcrcError:
        return True


def open_pipe(path: Path, mode: Literal["rb", "wb"]) -> IO[bytes]:
    """A named pipe, without waiting for its other end."""
    descriptor = os.open(path, os.O_NONBLOCK | (os.O_RDONLY if mode == "rb" else os.O_WRONLY))
    os.set_blocking(descriptor, True)
    return os.fdopen(descriptor, mode)
