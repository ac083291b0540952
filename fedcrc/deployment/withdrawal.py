"""Erases the patients who are no longer in a site's files, and lets the site go on without them.

It goes by who is left, so the withdrawn patient's name is never asked for, or kept.
"""

import os
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

import numpy as np

from fedcrc.core.doubt import BLANK
from fedcrc.core.table import CaseTable, case_doubts, mask_mark
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.live import Calibrations
from fedcrc.deployment.logs import delete_log
from fedcrc.deployment.policy import Role, SiteSettings
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.differencing import Release, list_releases
from fedcrc.federation.multi import CALIBRATIONS, combined
from fedcrc.storage import read_json, write_json

_STAND_IN = "gone-"


# Their entries go by digests of files that are gone. Release 0.1.0 wrote the last.
_CACHED = ("rows", "files", "calibrated")


@dataclass(frozen=True)
class Withdrawal:
    gone: int  # patients
    caches: tuple[str, ...]
    snapshot: Snapshot


def withdraw(hospital: Hospital, settings: SiteSettings, expected: int) -> Withdrawal:
    """It refuses to erase more than `expected` patients: a disk may just not be there."""
    folder, ledger = hospital.folder, Ledger.read(hospital.folder)
    caches = ledger.every_cache
    try:
        settings.find()
    except FedcrcError as error:
        raise FedcrcError(
            *error.args,
            "Nothing was erased. Remove all of the patient's files, predictions too. If no case is "
            f"left, the site ends: delete {folder}, and the cache in {listed(caches)}.",
        ) from None
    for path in (Path(cache, name) for cache in caches for name in _CACHED):
        if path.exists():
            shutil.rmtree(path)
    snapshot = Snapshot.of(settings, folder)
    every = (own for sites in snapshot.sites.values() for own in sites.values())
    known = _Known.of(tables := [own.table(snapshot.usual) for own in every], snapshot)
    gone = max([*map(known.missing, ledger.releases), _gone_since_last_start(snapshot)])
    if gone > expected:
        raise FedcrcError(
            f"{gone} patients that the site has known are no longer in its files. If all of them "
            f"are to be erased, add patients={gone}. Else put the others' files back."
        )
    for path in Calibrations(folder).files:
        each = read_json(path, *CALIBRATIONS).structures.values()
        status = path.stat()
        write_json(path, combined(_without_absent(own, tables) for own in each))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # it says when this went live
    delete_log(hospital.log)  # it can name their files
    ledger = known.erased(ledger)
    for role in snapshot.sites:
        _rest(snapshot, ledger, role)
    record = ledger.withdrawals + (((date.today().isoformat(), gone),) if gone else ())
    replace(ledger, resting=snapshot.resting, withdrawals=record, caches=caches).write(folder)
    snapshot.write()
    return Withdrawal(gone, caches, snapshot)


def _gone_since_last_start(now: Snapshot) -> int:
    """The ledger does not know those of whom nothing has left."""

    def patients(snapshot: Snapshot) -> Counter[str]:
        return Counter(key for keyed in snapshot.keyed.values() for key, _ in keyed)

    try:
        return (patients(Snapshot.read(now.folder)) - patients(now)).total()
    except FedcrcError:  # it is an earlier release's
        return 0


def withdrawal_words(ledger: Ledger) -> list[str]:
    said = [
        f"On {day}, {count} patient(s) were withdrawn and erased."
        for day, count in ledger.withdrawals
    ]
    if resting := sum(map(len, ledger.resting.values())):
        said.append(
            f"{resting} other case(s) are excluded from exact means until enough patients have "
            "changed, so that the difference gives nobody away."
        )
    return said


@dataclass
class _Known:
    """Every key by which a ledger may know those who are left."""

    keys: Counter[str]
    stand_ins: dict[tuple[str, int], str] = field(default_factory=lambda: defaultdict(_stand_in))

    @classmethod
    def of(cls, tables: Iterable[CaseTable], snapshot: Snapshot) -> _Known:
        keys = Counter(key for keyed in snapshot.keyed.values() for key, _ in keyed)
        parts = (part for table in tables for part in _reviewed(table))
        for release in (release for part in parts for release in list_releases(part, "zero")):
            for view in (release.everyone, release.ill, release.masks):
                keys |= Counter(view)
        return cls(keys)

    def missing(self, release: Release) -> int:
        """With another model's predictions, patients are known only by their masks."""
        same_model = any(key in self.keys for key in release.ill)
        view = release.everyone if same_model else release.masks
        return (Counter(key for key in view if not key.startswith(_STAND_IN)) - self.keys).total()

    def erased(self, ledger: Ledger) -> Ledger:
        """A random word takes the place of each other key, so the sets still differ as they did."""
        return replace(
            ledger,
            releases=tuple(
                Release(
                    self._only_known(release.everyone),
                    self._only_known(release.ill),
                    self._only_known(release.masks),
                    release.structure,
                )
                for release in ledger.releases
            ),
            cohorts=tuple(
                replace(c, patients=self._only_known(c.patients)) for c in ledger.cohorts
            ),
        )

    def _only_known(self, keys: Iterable[str]) -> tuple[str, ...]:
        numbered = ((key, i) for key, count in Counter(keys).items() for i in range(count))
        return tuple(
            sorted(
                key if i < self.keys[key] or key.startswith(_STAND_IN) else self.stand_ins[key, i]
                for key, i in numbered
            )
        )


def _stand_in() -> str:
    return _STAND_IN + secrets.token_hex(16)


def _reviewed(table: CaseTable) -> Iterator[CaseTable]:
    """The table, and what any cut-off for review leaves of each patient with several cases."""
    yield table
    patients, cases = np.unique(table.patients, return_counts=True)
    for patient in patients[cases > 1]:
        own = table.take(table.patients == patient)
        for cutoff in (0, *own.doubts):
            yield own.take(own.doubts <= cutoff)
            yield own.take((own.doubts <= cutoff) | (own.doubts == BLANK))


def _without_absent(made: Calibration, tables: list[CaseTable]) -> Calibration:
    """Its level and its means stay. Its record of single cases keeps only those that are left."""
    masks = {mask_mark(mark) for table in tables for mark in table.marks.tolist()}
    doubts = Counter(
        doubt
        for table in tables
        if table.profile.inputs.structure == made.structure or not made.structure
        for doubt in case_doubts(table)
    )
    patient_keys = {key for table in tables for key in table.patient_keys.values()}
    return replace(
        made,
        patient_keys={
            name: tuple(key for key in keys if key in patient_keys)
            for name, keys in made.patient_keys.items()
        },
        calibrated_on={
            n: tuple(m for m in own if mask_mark(m) in masks)
            for n, own in made.calibrated_on.items()
        },
        doubts={
            name: tuple((Counter(own) & doubts).elements()) for name, own in made.doubts.items()
        },
    )


def _rest(snapshot: Snapshot, ledger: Ledger, role: Role) -> None:
    """Leave further patients out, until the difference from earlier means singles nobody out.

    They go in the order of their keys, which has nothing to do with their losses.
    """
    before = set(snapshot.resting.get(role, ()))
    patients = sorted((own for _, own in snapshot.keyed[role]), key=lambda own: not before & {*own})
    already = sum(bool(before & {*own}) for own in patients)
    for count in range(already, len(patients) + 1):
        snapshot.resting[role] = tuple(name for own in patients[:count] for name in own)
        if not snapshot.objection(ledger, role):
            return
