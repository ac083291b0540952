"""No sequence of requests yields two means that differ in fewer than `min_cases` patients.

The oracle does not read the ledger. It records each patient's cases and weight in every mean.
"""

from collections import defaultdict
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest

from fedcrc import Files, Loss
from fedcrc.core.doubt import CUTS, Review
from fedcrc.core.levels import Grid, Scoring, Sets
from fedcrc.federation import answering, differencing
from fedcrc.federation.replies import RefusedError
from fedcrc.federation.requests import Scope, Summarise
from tests.deployment.structured import started
from tests.helpers import blob, save

MIN_CASES = 4
SCORING = Scoring(Sets("threshold"), Grid("uniform", 6))
STRUCTURES = {"left": {"labels": [1], "channels": [0]}, "right": {"labels": [2], "channels": [1]}}


class Manifest:
    """A site's synthetic cases, to which patients and scans are added."""

    def __init__(self, directory, rng):
        self.directory, self.rng, self.rows = directory, rng, []

    def add_case(self, patient, has_structure=True):
        (left_map, left_mask), (right_map, right_mask) = blob(self.rng), blob(self.rng)
        labels = np.concatenate([left_mask * has_structure * 1, right_mask * 2]).astype("u1")
        values = np.stack(
            [np.vstack([left_map, 0 * left_map]), np.vstack([0 * right_map, right_map])]
        )
        name = f"c{len(self.rows)}"
        save(self.directory / f"{name}_mask.npy", labels)
        save(self.directory / f"{name}_map.npy", values)
        self.rows.append(f"{name},{name}_mask.npy,{name}_map.npy,{patient}")

    def add_patients(self, count):
        for _ in range(count):
            self.add_case(f"P{len(self.rows)}")

    def restart_site(self):
        (path := self.directory / "cases.csv").write_text(
            "\n".join(["case,mask,prediction,patient", *self.rows])
        )
        settings = {"min_cases": MIN_CASES, "structures": STRUCTURES, "share_curves": True}
        data = Files(kind="manifest", manifest=path)
        return started(
            self.directory / "site", data, sets=SCORING.sets, grid=SCORING.grid, **settings
        )


def get_contributions(table, scope):
    """Return each patient's cases with the structure, and the divisor of their losses."""
    contributions = set()
    for patient in table.ill:
        rows = table.patients == patient
        digests = frozenset(table.digests[rows & ~table.empty].tolist())
        contributions.add((digests, rows.sum() if scope.empty == "zero" else len(digests)))
    return frozenset(contributions)


def find_least_difference(directory, seed, monkeypatch):
    """Return the fewest patients in which two unequal means differ, over a random sequence."""
    rng, measured, means = np.random.default_rng(seed), [], defaultdict(set)
    measures_of = answering.measures_of

    def record_measures(table, scope):
        measured.append(get_contributions(table, scope))
        return measures_of(table, scope)

    manifest = Manifest(directory, rng)
    manifest.add_patients(12)
    manifest.add_case("P0", has_structure=False)
    site = manifest.restart_site()
    with monkeypatch.context() as patches:
        patches.setattr(answering, "measures_of", record_measures)
        for _ in range(30):
            if (action := rng.random()) < 0.2:
                manifest.add_patients(rng.choice([0, 1, 2, 4, 5]))
                site = manifest.restart_site()
            elif action < 0.25:
                manifest.add_case(f"P{rng.integers(12)}", has_structure=rng.random() < 0.5)
                site = manifest.restart_site()
            structure = str(rng.choice([*STRUCTURES]))
            doubts = site.snapshot.table("calibration", SCORING, structure).doubts
            cutoff = float(
                CUTS[np.searchsorted(CUTS[:-1], np.quantile(doubts, rng.uniform(0.6, 1)))]
            )
            scope = Scope(
                SCORING,
                empty=str(rng.choice(["exclude", "zero"])),
                loss=Loss(str(rng.choice(["voxels", "lesions"]))),
                structure=structure,
                review=Review(0.1, cutoff) if seed % 2 and rng.random() < 0.3 else None,
            )
            with suppress(RefusedError):
                if site.answer(Summarise(scope, ("risk",))).arrays:
                    means[structure].add(measured[-1])
    pairs = [pair for sets in means.values() for pair in combinations(sets, 2)]
    return min((max(len(a - b), len(b - a)) for a, b in pairs), default=None)


@pytest.mark.parametrize("has_ledger", [True, False])
def test_no_two_means_differ_in_few_patients(tmp_path, monkeypatch, has_ledger):
    if not has_ledger:
        monkeypatch.setattr(differencing, "_fewest", lambda *_: 0)
    seeds = range(6 if has_ledger else 2)
    differences = [find_least_difference(tmp_path / str(seed), seed, monkeypatch) for seed in seeds]
    differences = [difference for difference in differences if difference]
    assert len(differences) >= 2
    assert (min(differences) >= MIN_CASES) is has_ledger
