"""A partition's sites in each repeat: their patients, their draws, and what is true of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.levels import Floats, Scoring
from fedcrc.core.table import CaseTable, Split, Tables, joined
from fedcrc.data.names import case_key
from fedcrc.data.partitions import Partition
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.tabled import Tabled
from fedcrc.errors import FedcrcError
from fedcrc.federation.answering import known_figures, measures_of
from fedcrc.federation.calibration import Calibration, Figure, Figures, pick
from fedcrc.federation.deciding import Question
from fedcrc.federation.draws import Draw, Pool, from_own_patients
from fedcrc.federation.fit import common_profile
from fedcrc.federation.requests import Scope
from fedcrc.federation.results import DialPoint
from fedcrc.parallel import tracked
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import TIE, Choice

_FIGURES: tuple[Figure, ...] = (
    "risk",
    "fnr",
    "lesions",
    "patients",
    "stretch",
    "fpr",
    "dice",
    "iou",
)
_MOST_CELLS = 50_000_000  # sites times patients


class Populations:
    """All sites' patients in one table for each structure. A patient has one number in all."""

    def __init__(
        self,
        partition: Partition,
        sites: Mapping[str, Sequence[SiteCases]],
        tables: Mapping[str, Tables],
        seeds: Sequence[int],
        own_models: bool,
    ) -> None:
        rows = {
            structure: [
                row for site in own for row in _patients(site, tables[structure][site.name])
            ]
            for structure, own in sites.items()
        }
        groups = dict(row for own in rows.values() for row in reversed(own))
        numbers = {patient: number for number, patient in enumerate(sorted(groups))}
        self._whole: dict[str, dict[Scoring, CaseTable]] = {}
        for structure, each in tables.items():
            patients = np.array([numbers[patient] for patient, _ in rows[structure]], np.int64)
            self._whole[structure] = {}
            for scoring in next(iter(each.values())):
                common_profile(
                    {name: own[scoring].profile for name, own in each.items()}, own_models
                )
                self._whole[structure][scoring] = joined(
                    [own[scoring] for own in each.values()], patients
                )
        origins, kinds = [site for site, _ in numbers], [groups[patient] for patient in numbers]
        dealing = tracked(seeds, len(seeds), "Dealing patients")
        self._owners = {seed: partition.dealt(origins, kinds, seed) for seed in dealing}
        count = 1 + max(int(owners.max()) for owners in self._owners.values())
        if count * len(numbers) > _MOST_CELLS:
            raise FedcrcError(f"A partition is limited to {_MOST_CELLS:,} sites times patients.")
        width = max(len(str(partition.sites)), 2)
        made = [f"site-{k + 1:0{width}}" for k in range(count)]
        self.names = sorted(set(origins)) if partition.name == "sites" else made
        self._pool = lru_cache(maxsize=16)(self._measured)

    @property
    def tables(self) -> dict[str, Tables]:
        return {structure: dict.fromkeys(self.names, own) for structure, own in self._whole.items()}

    def drawn(self, splits: Sequence[Split]) -> dict[str, dict[Split, NDArray[np.int64]]]:
        """For each site, the patients that it calibrates on."""
        drawn: dict[str, dict[Split, NDArray[np.int64]]] = {name: {} for name in self.names}
        for split in splits:
            for name, picks in zip(self.names, self._drawn(split)[1], strict=True):
                drawn[name][split] = np.repeat(np.arange(len(picks)), picks)
        return drawn

    def repeat(self, scope: Scope) -> Repeat:
        assert scope.split
        whole, owners = self._whole[scope.structure][scope.scoring], self._owners[scope.split.seed]
        referred = [
            whole.take(owners[whole.patients] == k).referred(scope.review) if scope.review else None
            for k in range(len(self.names))
        ]
        pool = self._pool(replace(scope, split=None))
        return Repeat(
            self.names,
            Draw(pool, *self._drawn(scope.split)),
            scope,
            referred,
            known_figures(_FIGURES, whole),
        )

    def _drawn(self, split: Split) -> tuple[Floats, NDArray[np.int64]]:
        return from_own_patients(self._owners[split.seed], len(self.names), split)

    def _measured(self, scope: Scope) -> Pool:
        table = self._whole[scope.structure][scope.scoring].kept(scope.review)
        measured, present = measures_of(table, scope), np.unique(table.patients)
        measures: dict[str, Floats] = {}
        for figure in _FIGURES:
            values = measured({"risk": "loss", "fnr": "voxels"}.get(figure, figure))  # type: ignore[arg-type]
            measures[figure] = np.full(
                (len(next(iter(self._owners.values()))), *values.shape[1:]), np.nan
            )
            measures[figure][present] = values
        return Pool(measures, scope.scoring.trajectories)


def _patients(
    site: SiteCases, tables: Mapping[Scoring, CaseTable]
) -> list[tuple[tuple[str, str], str]]:
    """For each row: its patient, known alike for every structure; and their group."""
    numbers = next(iter(tables.values())).patients.tolist()
    names = [case.patient or case.name for case in site.originals] or [f"{n:09}" for n in numbers]
    first: dict[int, str] = {}
    for number, name in zip(numbers, names, strict=True):
        first[number] = min(name, first.get(number, name))
    groups = [site.groups[case_key(case.name)] for case in site.originals if site.groups]
    groups = site.draw.groups if isinstance(site.draw, Tabled) else groups
    return [
        ((site.name, first[n]), group)
        for n, group in zip(numbers, groups or [site.name] * len(numbers), strict=True)
    ]


@dataclass(frozen=True)
class Repeat:
    """One partition and draw, for one structure."""

    names: Sequence[str]
    draw: Draw
    scope: Scope
    referred: Sequence[float | None]
    known: Sequence[Figure]

    @property
    def undealt(self) -> int:
        return int(np.count_nonzero(~self.draw.chances.any(axis=0)))

    def without_empty_sites(self, made: Calibration) -> Calibration:
        """A site that was dealt no patient does not exist."""
        dealt = zip(self.names, self.draw.chances, strict=True)
        return replace(made, sites={name: made.sites[name] for name, own in dealt if own.any()})

    def figures(self, made: Calibration) -> dict[str, Figures]:
        """Over each site's whole population."""
        at = [
            pick(made, self.scope.scoring, name) if name in made.sites else (0, 0)
            for name in self.names
        ]
        along, levels = np.transpose(at)
        true = {
            name: self.draw.true(name, Choice(levels, trajectories=along)).tolist()
            for name in self.known
        }
        patients = ((self.draw.chances > 0) @ self.draw.pool.defined["risk"].astype(int)).tolist()
        return {
            name: Figures(
                patients[k], **{key: own[k] for key, own in true.items()}, referred=self.referred[k]
            )
            for k, name in enumerate(self.names)
            if patients[k]
        }

    def dial(
        self, strategy: RiskStrategy, question: Question, times: Sequence[float]
    ) -> tuple[DialPoint, ...]:
        """Any rule is safer if it is asked for less, so rules are compared along these curves."""
        draw, alpha, points = self.draw, question.alpha, []
        dealt, judged = draw.chances.any(axis=1), draw.chances @ draw.pool.defined["risk"] > 0
        for asked in sorted({round(alpha * one, 12) for one in times if alpha * one < 1}):
            choice = draw.choose(strategy, asked, question.simulate_noise)
            over = np.count_nonzero(draw.true("risk", choice) > alpha + TIE)
            uncertified = np.count_nonzero(choice.levels[dealt] == draw.pool.levels - 1)
            size = draw.true("stretch", choice)[judged].mean() if judged.any() else 0
            points.append(DialPoint(asked, int(over), int(uncertified), float(size)))
        return tuple(points)
