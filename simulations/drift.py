"""How often `apply` raises its alarm: on cases like the calibrated ones, and on others.

python -m simulations.drift DATA_FOLDER
"""

import itertools
from pathlib import Path

import nibabel
import numpy as np

from fedcrc import Files, Site
from fedcrc.core.drift import has_drifted
from fedcrc.core.levels import Floats, Scoring
from simulations import hippocampus
from simulations.draws import Pool, save
from simulations.losses import two_parts
from simulations.runs import given_paths

BATCHES = (5, 10, 20, 50)
DRAWS, UNSHIFTED_DRAWS = 200, 2000


def alarms(old: Floats, new: Floats, calibrated: int, batch: int, draws: int, apart: bool) -> float:
    """With `apart`, both are of the same patients, and none is in the calibration and the batch."""
    rng, raised = np.random.default_rng(0), 0
    for _ in range(draws):
        order = rng.permutation(len(old))
        chosen = order[calibrated:] if apart else rng.permutation(len(new))
        raised += has_drifted(old[order[:calibrated]], new[chosen[:batch]])
    return raised / draws


def scanner_shifts(folder: Path) -> list[dict[str, object]]:
    """The whole hippocampus. The FNR is at the level where unshifted volumes have 0.1."""
    (predict, pairs), rng, tables = two_parts(folder), np.random.default_rng(0), {}
    for shift in hippocampus.SITES:
        site = Site(shift, labels="all", channels=[1, 2])
        for i, (image, label) in enumerate(pairs):
            values = predict(hippocampus.shifted(nibabel.load(image).get_fdata(), shift, rng))
            site.add(values, nibabel.load(label).get_fdata(), (1, 1, 1), name=f"{i:03}")
        tables[shift] = site.part().table(site.scoring)
    risks = {shift: table.measure("loss")[:, 0].mean(axis=0) for shift, table in tables.items()}
    level, old = np.argmax(risks["unshifted"] <= 0.1), tables["unshifted"].doubts
    rows = []
    for shift, table in tables.items():
        draws = UNSHIFTED_DRAWS if shift == "unshifted" else DRAWS
        rates = [alarms(old, table.doubts, 60, batch, draws, apart=True) for batch in BATCHES]
        rows.append({"cases": shift, "fnr": risks[shift][level], "alarms": rates, "draws": draws})
    return rows


def retina_sources(folder: Path) -> list[dict[str, object]]:
    """Half of one source calibrates. Batches come from its other half, or from another source."""
    pool = Pool.of(Files(folder), Scoring())
    sources = [pool.doubt[pool.origin == k] for k in range(pool.origin.max() + 1)]
    rows = []
    for name, draws, pairs in (
        ("the same source", 250, [(own, own) for own in sources]),
        ("another source", 10, list(itertools.permutations(sources, 2))),
    ):
        rates = [
            np.mean([alarms(a, b, len(a) // 2, batch, draws, a is b) for a, b in pairs])
            for batch in BATCHES[:3]
        ]
        rows.append({"cases": name, "alarms": rates, "draws": draws * len(pairs)})
    return rows


if __name__ == "__main__":
    (data,) = given_paths(1, __doc__)
    found = {"hippocampus": scanner_shifts(data / "hippocampus")}
    save("drift", found | {"retina": retina_sources(data / "retina")})
