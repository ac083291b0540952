"""python -m simulations.benchmarks LABELS [GROUP ...]

LABELS is a folder of BraTS label volumes, around which synthetic maps are built.
"""

import argparse
import importlib
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from analysis.tables import STUDIES

GROUPS = (
    "kernels",
    "arrays",
    "commands",
    "structures",
    "large",
    "dicom",
    "mapie",
    "models",
    "repeats",
    "scale",
)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    given = parser.parse_args()
    folder = STUDIES / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    for group in given.groups or GROUPS:
        with tempfile.TemporaryDirectory() as work:
            os.environ["FEDCRC_CACHE"] = f"{work}/cache"
            rows = []
            module = importlib.import_module(f"simulations.benchmarks.{group}")
            for row in module.measure(given.labels.resolve(), Path(work)):
                print(row, flush=True)
                rows.append(asdict(row))
        (folder / f"{group}.json").write_text(json.dumps(rows, indent=1))


main()
