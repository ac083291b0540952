"""Work spread over the cores, with a progress bar."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


# Flower and Ray read these when they are imported, and child processes inherit them.
NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def cores() -> int:
    return os.process_cpu_count() or 1


def threaded[T, R](
    work: Callable[[T], R], items: Sequence[T], workers: int | None = None
) -> Generator[R]:
    """Yield `work(item)` in order. Few items are queued at a time, so Ctrl-C is quick."""
    workers = workers or cores()
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(work, items, buffersize=8 * workers)
    finally:
        pool.shutdown(cancel_futures=True)


def tracked[T](items: Iterable[T], total: int, label: str) -> Iterable[T]:
    """Pass `items` through, with a bar where a person is watching."""
    if not sys.stderr.isatty():
        return items
    from rich.progress import track

    return track(items, label, total, console=_console(), transient=True)


def waiting(label: str) -> AbstractContextManager[object]:
    """A spinner, for work whose length is not known."""
    return _console().status(label) if sys.stderr.isatty() else nullcontext()


@cache
def _console() -> Console:
    from rich.console import Console

    return Console(stderr=True)
