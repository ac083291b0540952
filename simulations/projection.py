"""`plan`'s projection from a few real patients, against really labelling more.

python -m simulations.projection DATA_FOLDER
"""

from pathlib import Path

import numpy as np

from fedcrc import Files, Settings
from fedcrc.core.table import CaseTable
from fedcrc.workflows.what_if import WhatIf
from simulations.draws import save
from simulations.losses import of_files
from simulations.runs import given_paths

SUBSAMPLES, DRAWS = 100, 40


def compared(table: CaseTable, have: int, more: int, alpha: float) -> dict[str, float | None]:
    """Both sizes are measured on the first patients, so they differ only in the level chosen."""
    given, rng, rows = Settings(alpha=alpha), np.random.default_rng(0), []
    for _ in range(SUBSAMPLES):
        order = rng.permutation(len(table.patients))
        what_if = WhatIf(given, given.questions(1)[""], {"site": table.take(order[:have])})
        (told,) = what_if.projected("site", [more], DRAWS)
        real = what_if.size_with("site", table.take(order[: have + more]))
        rows.append((told.certified, told.stretch, told.stretch_low, told.stretch_high, real))
    chance, middle, low, high, real = np.array(rows, float).T
    both = ~np.isnan(middle + real)
    sizes = {
        "projected": np.median(middle[both]),
        "real": np.median(real[both]),
        "inside": np.mean((low <= real + 1e-9)[both] & (real <= high + 1e-9)[both]),
        "above": np.mean((real > high + 1e-9)[both]),
    }
    return {"chance": chance.mean(), "certified": np.mean(~np.isnan(real)), **sizes}


def main(data: Path) -> None:
    sites = {
        **{
            n: (Files(data / "polyps" / n, model="su"), 0.1)
            for n in ("kvasir", "clinicdb", "colondb")
        },
        "lgg, DU": (Files(data / "lgg/DU"), 0.1),
        "prostate, PCNN": (Files(data / "picai/PCNN", values="labels", labels="all"), 0.2),
    }
    rows = []
    for name, (files, alpha) in sites.items():
        table = of_files(files)
        for have, more in ((15, 15), (30, 12), (30, 30), (50, 50)):
            if have + more <= len(table.patients):
                about = {"site": name, "have": have, "more": more}
                rows.append(about | compared(table, have, more, alpha))
    save("projection", rows)


if __name__ == "__main__":
    main(*given_paths(1, __doc__))
