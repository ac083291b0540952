"""Runs `fedcrc` for a study. What is finished is kept, so a study can be stopped and run again."""

import sys
from pathlib import Path

from analysis.tables import STUDIES
from fedcrc.cli.main import run


def sweep(name: str, *words: str) -> None:
    if status := run(["sweep", f"out={STUDIES / name}", *words]):
        raise SystemExit(status)


def given_paths(count: int, usage: str) -> list[Path]:
    paths = [Path(word).resolve() for word in sys.argv[1:]]
    if len(paths) != count or not all(path.exists() for path in paths):
        raise SystemExit(usage)
    return paths
