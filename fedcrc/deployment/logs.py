"""The error logs of a coordinator and a site, with timestamps and rotation."""

import logging
import re
import time
from collections.abc import Iterable
from contextlib import closing
from logging.handlers import RotatingFileHandler
from pathlib import Path

MAX_LOG_BYTES = 10 * 2**20
BACKUP_COUNT = 4
_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # Flower writes them to pipes too


def open_log(path: Path) -> logging.Handler:
    """Return a handler that appends to the log at `path`, with the UTC time of each line."""
    formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = RotatingFileHandler(path, "a", MAX_LOG_BYTES, BACKUP_COUNT, "utf-8")
    handler.setFormatter(formatter)
    return handler


def copy_to_log(lines: Iterable[bytes], handler: logging.Handler) -> None:
    """Write each of `lines` to `handler`, then close it."""
    with closing(handler):
        for line in lines:
            message = _COLOR_CODE.sub("", line.decode(errors="replace")).rstrip()
            handler.handle(logging.makeLogRecord({"msg": message}))


def delete_log(path: Path) -> None:
    """Delete the log at `path` and its rotated files."""
    for suffix in ("", *(f".{index + 1}" for index in range(BACKUP_COUNT))):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
