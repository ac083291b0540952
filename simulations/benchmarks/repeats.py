"""Many repeats of an experiment, beside one."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from simulations.benchmarks.inputs import write_brains
from simulations.benchmarks.timing import Row, best, cold, fedcrc


def measure(labels: Path, work: Path) -> Iterator[Row]:
    outs = (f"out={work}/out{i}" for i in itertools.count())
    fedcrc("simulate", "engine=inline", next(outs))  # compiles the kernels
    write_brains(labels, work / "brains", 48, "sparse")
    brains = ["data=folders", f"data.root={work / 'brains'}"]

    def simulate(words: list[str], repeats: int) -> None:
        cold("simulate", *words, f"repeats={repeats}", next(outs))

    for job, words in {
        "48 sparse brain pairs, `partition=sites`": [*brains, "partition=sites"],
        "The same, `partition=dirichlet` into 5": [
            *brains,
            "partition=dirichlet",
            "partition.sites=5",
        ],
        "20 synthetic sites, `partition=sites`": ["partition=sites"],
        "20 synthetic sites, held-out patients": [],
    }.items():
        one, many = (best(partial(simulate, words, repeats), 1) for repeats in (1, 200))
        yield Row(job, many, "one repeat", one, 1 / 3)
