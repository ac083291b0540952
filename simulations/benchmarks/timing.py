"""Clocks and meters."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Row:
    job: str
    ours: float
    beside: str = ""
    theirs: float | None = None
    target: float | None = None  # the least theirs / ours that is aimed at
    unit: str = "s"


def best(work: Callable[[], object], repeats: int = 5) -> float:
    """The least of several wall times, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def fedcrc(*words: object) -> None:
    python(Path(sys.executable).with_name("fedcrc"), *words)


def forget() -> None:
    shutil.rmtree(os.environ["FEDCRC_CACHE"], ignore_errors=True)


def cold(*words: object) -> None:
    forget()
    fedcrc(*words)


def peak_megabytes(*words: object) -> float:
    """Of a `fedcrc` command with all its processes. Shared pages count once."""
    command = [sys.executable, "-m", "fedcrc", *map(str, words)]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = (process, *process.children(recursive=True))
            peak = max(peak, sum(one.memory_full_info().pss for one in family))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak / 1e6
