"""A site's cases as they were when it came online, scored, so that a round opens no image."""

import pickle
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from fedcrc import __version__
from fedcrc.core.case import Inputs
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Scoring, build_levels
from fedcrc.core.table import CaseTable
from fedcrc.data.building import Job, score_structures
from fedcrc.data.rows import lacking
from fedcrc.data.site_cases import SiteCases
from fedcrc.deployment.cohort import Keyed, keyed_patients
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.policy import Role, SiteSettings
from fedcrc.errors import FedcrcError
from fedcrc.federation.replies import RefusedError
from fedcrc.storage import digest, file_digest, replacing

_FILE = Path("snapshot", __version__)  # only this version's own processes read it


@dataclass
class Snapshot:
    folder: Path
    settings: SiteSettings
    sites: dict[Role, dict[str, SiteCases]]  # by structure
    files: dict[Role, str]  # a digest of each set's files
    keyed: dict[Role, Keyed] = field(default_factory=dict)
    resting: dict[Role, tuple[str, ...]] = field(default_factory=dict)  # as in the ledger

    @classmethod
    def take(cls, settings: SiteSettings, folder: Path) -> Snapshot:
        """And keep it, in place of any earlier one."""
        snapshot, ledger = cls.of(settings, folder), Ledger.read(folder)
        replace(ledger, resting=snapshot.resting, caches=ledger.every_cache).write(folder)
        snapshot.write()
        return snapshot

    @classmethod
    def of(cls, settings: SiteSettings, folder: Path) -> Snapshot:
        """Score the usual sets, and those that earlier requests asked for."""
        sites = settings.find()
        snapshot = cls(folder, settings, sites, {role: _files(own) for role, own in sites.items()})
        snapshot._score(snapshot.usual)
        ledger = Ledger.read(folder)
        for scoring in ledger.scorings:
            if scoring.trajectories[0].models == len(snapshot.inputs.models):
                with suppress(FedcrcError):  # it is reported if a request asks again
                    snapshot._score(scoring)
        # Those who rest after a withdrawal come back as soon as that singles nobody out.
        resting = ledger.resting.items()
        snapshot.resting = {role: own for role, own in resting if snapshot.objection(ledger, role)}
        if snapshot.objection(ledger, "calibration"):
            snapshot._defer_new_patients(ledger)
        return snapshot

    def _defer_new_patients(self, ledger: Ledger) -> None:
        """Leave out the patients who came after the last release, if the ledger allows the rest."""
        current_keys = {key for key, _ in self.keyed["calibration"]}
        cohorts = (cohort.patients for cohort in reversed(ledger.cohorts))
        last_keys = next((keys for keys in cohorts if not current_keys.isdisjoint(keys)), ())
        remaining_keys, deferred_cases = Counter(last_keys), list[str]()
        for key, case_names in self.keyed["calibration"]:
            remaining_keys[key] -= 1
            deferred_cases += case_names if remaining_keys[key] < 0 else ()
        original_resting = self.resting
        self.resting = original_resting | {"calibration": tuple(deferred_cases)}
        if not last_keys or self.objection(ledger, "calibration"):
            self.resting = original_resting

    @staticmethod
    def read(folder: Path) -> Snapshot:
        if not (folder / _FILE).exists():
            raise RefusedError("version", "fedcrc was upgraded. Start `fedcrc site join` again")
        snapshot: Snapshot = pickle.loads((folder / _FILE).read_bytes())
        return replace(snapshot, folder=folder)

    @property
    def inputs(self) -> Inputs:
        return next(iter(self.sites["calibration"].values())).inputs

    @property
    def usual(self) -> Scoring:
        return self.settings.usual_scoring(self.inputs)

    def patients(self, role: Role) -> tuple[str, ...]:
        """Their keys. The new are without the old."""
        resting = set(self.resting.get(role, ()))
        keys = Counter(key for key, own in self.keyed.get(role, ()) if not resting.issuperset(own))
        if role == "new":
            keys -= Counter(key for key, _ in self.keyed["calibration"])
        return tuple(keys.elements())

    def objection(self, ledger: Ledger, role: Role) -> RefusedError | None:
        """Why the site would send no means of these cases."""
        try:
            for structure in self.settings.wanted:
                table = self.table(role, self.usual, structure, is_exact=True)
                ledger = ledger.with_means(table, self.patients(role), self.settings.min_cases)
        except RefusedError as error:
            return error
        return None

    def table(
        self, role: Role, scoring: Scoring, structure: str = "", is_exact: bool = False
    ) -> CaseTable:
        """Without the cases that rest. With a privacy budget, they do so only if `is_exact`."""
        structure = self.settings.structure(structure)
        if role not in self.sites:
            inputs = self.sites["calibration"][structure].inputs
            return SiteCases(self.settings.name, inputs).table(scoring)
        site = self.sites[role][structure]
        if any(lacking(row.columns, [scoring], row.facts.spacing) for row in site.rows.values()):
            build_levels(scoring.sets, scoring.grid, None, self.inputs.hard)
            most = self.settings.max_scorings
            Ledger.read(self.folder).with_one("scorings", scoring, most).write(self.folder)
            self._score(scoring)
            self.write()
        site = self.sites[role][structure]
        resting = set(self.resting.get(role, ()) if is_exact or not self.settings.privacy else ())
        return site.table(scoring).take(
            np.array([c.name not in resting for c in site.originals], bool)
        )

    def _score(self, scoring: Scoring) -> None:
        """Every table of a snapshot is of the same files. New cases are held against the old."""
        kinds: dict[str, dict[str, Kind]] = {}
        for role, sites in self.settings.find().items():
            if same := _files(sites) == self.files[role]:
                score_structures(
                    {n: Job([own], [scoring], kinds.get(n)) for n, own in sites.items()}
                )
                keyed = keyed_patients(sites.values())
            if not same or _files(sites) != self.files[role]:
                raise FedcrcError(
                    "The site's files have changed since `fedcrc site join` began. Start it again."
                )
            for structure, site in sites.items():
                earlier = self.sites[role][structure].rows  # the cache may have lost them
                for name, row in earlier.items():
                    site.rows[name].columns.update(row.columns)
                kinds[structure] = {site.name: site.census.kind}
            self.sites[role], self.keyed[role] = sites, keyed

    def write(self) -> None:
        for other in set((self.folder / _FILE.parent).glob("*")) - {self.folder / _FILE}:
            other.unlink()  # an earlier release's
        with replacing(self.folder / _FILE) as draft:
            draft.write_bytes(pickle.dumps(self))


def _files(sites: Mapping[str, SiteCases]) -> str:
    digest_of = cache(file_digest)
    cases = [
        [(c.name, c.patient, c.key(digest_of)) for c in s.cases.values()] for s in sites.values()
    ]
    return digest([site.inputs for site in sites.values()], cases)
