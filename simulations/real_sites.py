"""Every strategy on real sites, along a dial of α, so that rules are compared at equal size.

python -m simulations.real_sites DATA_FOLDER
"""

import csv
from pathlib import Path

import numpy as np

from analysis.tables import STUDIES
from fedcrc.strategies.registry import NAMES
from simulations.runs import given_paths, sweep

REPEATS = 300
_DIAL = "dial=[0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.85,1,1.2,1.5,2,3]"
_POWERS = np.geomspace(0.3, 60, 119)
_FEWEST = 6


def as_losses(sensitivities: Path, region: str | None = None) -> list[str]:
    """Real losses at one operating point. Their curves and sizes are synthetic: powers of them."""
    with sensitivities.open(newline="") as file:
        rows = [
            row | {"patient": row.get("patient") or row["case"]} for row in csv.DictReader(file)
        ]
    patients = {(row["site"], row["patient"]) for row in rows}
    sites = [site for site, _ in patients]
    thresholds = [f"{1 - level / len(_POWERS):.4f}" for level in range(len(_POWERS))]
    titles = [f"{what}_{one}" for what in ("loss", "size") for one in thresholds]
    STUDIES.mkdir(parents=True, exist_ok=True)
    with (path := STUDIES / f"losses-{sensitivities.stem}{region or ''}.csv").open("w") as file:
        table = csv.writer(file)
        table.writerow(["site", "patient", "case", *titles])
        for row in rows:
            known = row.get("region") == region and row["sensitivity"] not in ("", "nan")
            if known and sites.count(row["site"]) >= _FEWEST:
                losses = (1 - float(row["sensitivity"])) ** _POWERS
                sizes = _POWERS / _POWERS[0]
                table.writerow([row["site"], row["patient"], row["case"], *losses, *sizes])
    return ["data=losses", f"data.table={path}"]


def main(data: Path) -> None:
    fets = {"whole-tumour": "WT", "core": "TC", "enhancing": "ET"}
    studies = {
        **{name: ["data=folders", f"data.root={data / name}"] for name in ("retina", "lgg")},
        "polyps": ["data=folders", f"data.root={data / 'polyps'}", "data.model=su"],
        **{f"FeTS-{name}": as_losses(data / "sites/fets.csv", key) for name, key in fets.items()},
        "ATLAS": [*as_losses(data / "sites/atlas.csv"), "alpha=0.2"],
    }
    rules = f"sweeps=['strategy={','.join(NAMES)}','strategy=hierarchical strategy.strict=true']"
    for name, words in studies.items():
        how = "partition=sites", f"repeats={REPEATS}", "engine=inline", _DIAL, rules
        sweep(f"real-sites/{name}", *words, *how)


if __name__ == "__main__":
    main(*given_paths(1, __doc__))
