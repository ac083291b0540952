"""More cases, more sites, more configurations and more simulations."""

import contextlib
import gc
import io
import itertools
import os
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from fedcrc.cli.main import run
from simulations.benchmarks.inputs import brain
from simulations.benchmarks.timing import Row, best, cold, fedcrc, forget, peak_megabytes


def more_cases(labels: Path, work: Path, outs: Iterator[str]) -> Iterator[Row]:
    """One site, so this also shows whether a single large site keeps every core busy."""
    values, mask = (array[::2, ::2, ::2] for array in brain(labels, 5, "dense"))
    measured = []
    for count in (100, 1000):
        for folder, array in (("model", values), ("masks", mask)):
            (work / f"{count}/site/{folder}").mkdir(parents=True)
            for i in range(count):
                shifted = np.roll(array, (i % 10, i // 10 % 10, i // 100), (0, 1, 2))
                np.save(work / f"{count}/site/{folder}/{i}.npy", shifted)
        words = ["calibrate", "data=folders", f"data.root={work}/{count}"]
        seconds = best(lambda words=words: cold(*words, next(outs)), 2)
        forget()
        measured.append((seconds, peak_megabytes(*words, next(outs))))
    job, beside = "`calibrate`, 1,000 cases at one site", "100 cases"
    yield Row(job, measured[1][0], beside, measured[0][0], 1 / 11)
    yield Row(f"{job}: peak memory", measured[1][1], beside, measured[0][1], None, "MB")


def more_sites(outs: Iterator[str]) -> Iterator[Row]:
    for sites in (20, 200, 1000):
        words, job = ["simulate", f"data.sites={sites}"], f"`simulate` on Ray, {sites:,} sites"
        yield Row(job, best(partial(cold, *words, next(outs)), 1))
        forget()
        yield Row(f"{job}: peak memory", peak_megabytes(*words, next(outs)), unit="MB")


def many_simulations(outs: Iterator[str]) -> Iterator[Row]:
    def held() -> dict[str, float]:
        gc.collect()
        me = psutil.Process()
        return {
            "MB": me.memory_info().rss / 1e6,
            "open files": me.num_fds(),
            "threads": threading.active_count(),
            "processes": 1 + len(me.children(recursive=True)),
            "characters of environment": len(str(os.environ)),
        }

    states = []
    for seed in range(50):
        with contextlib.redirect_stdout(io.StringIO()):
            words = ["data.sites=4", "data.truth_cases=0", "strategy=pooled", f"seed={seed}"]
            assert run(["simulate", *words, next(outs)]) == 0
        states.append(held())
    for unit, last in states[-1].items():
        yield Row(
            f"After 50 simulations on Ray in one process: {unit}",
            last,
            "after 5",
            states[4][unit],
            None,
            unit,
        )


def measure(labels: Path, work: Path) -> Iterator[Row]:
    outs = (f"out={work}/out{i}" for i in itertools.count())
    fedcrc("simulate", "engine=inline", next(outs))  # compiles the kernels
    single = best(lambda: cold("simulate", next(outs)), 2)
    grid = best(lambda: cold("sweep", "experiment=paper_grid", next(outs)), 2)
    yield Row("The paper's grid of 180 on Ray", grid, "one `simulate`", single, 1 / 3)
    yield from more_cases(labels, work, outs)
    yield from more_sites(outs)
    yield from many_simulations(outs)
