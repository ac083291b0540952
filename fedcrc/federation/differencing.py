"""The rule against differencing: no two releases of a site differ in only a few patients."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from fedcrc.core.table import CaseTable, Empty
from fedcrc.federation.answering import answer
from fedcrc.federation.replies import RefusedError, Reply
from fedcrc.federation.requests import DOUBT_COUNTS, Part
from fedcrc.storage import digest
from fedcrc.validation import Checked

Patients = frozenset[tuple[str, int]]  # the number tells patients with equal keys apart


@dataclass(frozen=True)
class Release(Checked):
    """The patients behind means that left the site, as sorted digests.

    A patient's digest covers how that patient enters the mean: the cases, and their weight.
    """

    everyone: tuple[str, ...]
    ill: tuple[str, ...]  # most means are over these alone
    masks: tuple[str, ...]  # the ill again, known by their masks if predictions were saved anew
    structure: str = field(default="", compare=False)  # as in `Cohort`; "" before release 0.6.0

    @classmethod
    def of(cls, table: CaseTable, empty: Empty = "exclude") -> Release:
        """With `empty="zero"`, a patient's cases without the structure dilute the others' loss."""
        everyone, ill, masks = [], [], []
        sizes, is_empty = table.counts[:, :, 0, -1], table.empty
        for patient in np.unique(table.patients):
            rows = table.patients == patient
            everyone.append(digest(sorted(table.digests[rows].tolist())))
            zero_count = int(np.count_nonzero(rows & is_empty)) if empty == "zero" else 0
            weight = (zero_count,) if zero_count else ()
            if (rows := rows & ~is_empty).any():
                ill.append(digest(sorted(table.digests[rows].tolist()), *weight))
                masks.append(digest(sorted(sizes[rows].tolist()), *weight))
        structure = _get_structure_key(table)
        return cls(tuple(sorted(everyone)), tuple(sorted(ill)), tuple(sorted(masks)), structure)


def list_releases(table: CaseTable, empty: Empty) -> list[Release]:
    """Return the releases in one reply: its sizes skip empty cases, whatever its losses do."""
    return [*dict.fromkeys(Release.of(table, rule) for rule in dict.fromkeys(("exclude", empty)))]


def _get_structure_key(table: CaseTable) -> str:
    inputs = table.profile.inputs
    return digest(inputs.structure, sorted(inputs.listed or ()))


@dataclass(frozen=True)
class Cohort(Checked):
    """All the patients that a site held when it gave means of one structure."""

    structure: str  # a digest of its name and labels
    patients: tuple[str, ...]  # known in one way for all structures

    @classmethod
    def of(cls, table: CaseTable, patients: tuple[str, ...]) -> Cohort:
        return cls(_get_structure_key(table), patients)


def singled_out(new: Release, earlier: Sequence[Release], least: int) -> int:
    """The size of a group, under `least`, whose mean `new` would give away. 0 if there is none."""
    if new in earlier:
        return 0
    # Masks of different structures have equal sizes only by chance.
    comparable = [old for old in earlier if old.structure in ("", new.structure)]
    views = (
        [getattr(release, view) for release in (new, *others)]
        for view, others in (("everyone", earlier), ("ill", earlier), ("masks", comparable))
    )
    return next(filter(None, (_fewest(keys, least) for keys in views)), 0)


def _select_connected(releases: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Return the first release, and those linked to it through shared patients."""
    connected, keys, remaining = [releases[0]], set(releases[0]), releases[1:]
    while linked := [release for release in remaining if not keys.isdisjoint(release)]:
        remaining = [release for release in remaining if keys.isdisjoint(release)]
        connected += linked
        keys.update(*linked)
    return connected


def _fewest(releases: Sequence[Sequence[str]], least: int) -> int:
    # Unlinked releases, such as other structures', add nothing to a difference with the new one.
    now, *before = map(_patients, _select_connected(releases))
    changed = [max(len(now - then), len(then - now)) for then in before]
    isolated = _isolated([now, *before]) - _isolated(before)
    return min((size for size in (*changed, *map(len, isolated)) if 0 < size < least), default=0)


def _refuse(few: int, min_cases: int) -> None:
    if few:
        raise RefusedError(
            "changed",
            f"with what was sent earlier, means over these cases would single out {few} "
            f"patient(s), and min_cases is {min_cases}. If a patient has withdrawn, run "
            f"`fedcrc site withdraw`. Else wait until {min_cases} have changed. With empty=zero, "
            "each patient who has cases with and without the structure counts as changed",
        )


def _patients(keys: Iterable[str]) -> Patients:
    return frozenset((key, i) for key, count in Counter(keys).items() for i in range(count))


def _isolated(releases: Sequence[Patients]) -> set[Patients]:
    """The groups that some sum and difference of the releases leaves alone, as in C - A - B."""
    groups: dict[tuple[bool, ...], set[tuple[str, int]]] = {}
    for patient in frozenset().union(*releases):
        groups.setdefault(tuple(patient in release for release in releases), set()).add(patient)
    if not groups:
        return set()
    membership = np.array(list(groups), float)
    # A group's unit vector is in the releases' span if projecting onto it loses nothing.
    kept = (membership * np.linalg.pinv(membership, 1e-10).T).sum(axis=1)
    return {
        frozenset(g) for g, share in zip(groups.values(), kept, strict=True) if share > 1 - 1e-8
    }


@dataclass(frozen=True)
class ReleaseLog(Checked):
    """The sets of patients behind all means that a site has sent."""

    releases: tuple[Release, ...] = ()
    cohorts: tuple[Cohort, ...] = ()
    reviewed: bool = False  # it has answered a request with review

    def answer_request(
        self, request: Part, site: str, table: CaseTable, patients: tuple[str, ...], min_cases: int
    ) -> tuple[Reply, Self]:
        """Return the reply and the log that records it, or raise `RefusedError`.

        Args:
            request: What is asked about one structure.
            site: The site's name.
            table: The site's cases for that structure.
            patients: The keys of all patients that the site holds, as in `Cohort`.
            min_cases: The least number of patients in a release, and in a difference of two.
        """
        reply, included_table = self.compute_reply(request, site, table, min_cases)
        log = self
        if self._has_review(request) and len(table.ill) >= min_cases:
            log = replace(log.with_cohort(Cohort.of(table, patients), min_cases), reviewed=True)
        if reply.header.count and requests_means(request):
            log = log.with_release(included_table, patients, min_cases, request.scope.empty)
        return reply, log

    def compute_reply(
        self, request: Part, site: str, table: CaseTable, min_cases: int
    ) -> tuple[Reply, CaseTable]:
        """Return the reply, unchecked and unrecorded, and the cases that its means are over."""
        included_table = table.kept(request.scope.review)
        if self._has_review(request) and requests_means(request):
            included_table = self.thinned(included_table, min_cases, request.scope.empty)
        reply = answer(request, site, lambda _: table, min_cases, thin=lambda _: included_table)
        return reply, included_table

    def _has_review(self, request: Part) -> bool:
        asks_for_doubts = DOUBT_COUNTS in getattr(request, "needs", ())
        return self.reviewed or bool(request.scope.review) or asks_for_doubts

    def with_release(
        self, table: CaseTable, patients: tuple[str, ...], min_cases: int, empty: Empty = "exclude"
    ) -> Self:
        """One structure's releases are told apart exactly, and several structures' by cohort."""
        releases, cohort = self.releases, Cohort.of(table, patients)
        for release in list_releases(table, empty):
            _refuse(singled_out(release, releases, min_cases), min_cases)
            releases = tuple(dict.fromkeys((*releases, release)))
        has_other_structures = any(old.structure != cohort.structure for old in self.cohorts)
        is_checked = has_other_structures and releases != self.releases
        return replace(self.with_cohort(cohort, min_cases if is_checked else 0), releases=releases)

    def with_cohort(self, cohort: Cohort, min_cases: int) -> Self:
        held = dict.fromkeys(own.patients for own in self.cohorts)
        if min_cases and cohort.patients not in held:
            _refuse(_fewest([cohort.patients, *held], min_cases), min_cases)
        return replace(self, cohorts=tuple(dict.fromkeys((*self.cohorts, cohort))))

    def with_means(self, table: CaseTable, patients: tuple[str, ...], min_cases: int) -> Self:
        """As it would be after a calibration on these cases. With review, `thinned` helps."""
        if len(table.ill) < min_cases:
            return self
        if self.reviewed:
            return self.with_cohort(Cohort.of(table, patients), min_cases)
        return self.with_release(table, patients, min_cases)

    def thinned(self, table: CaseTable, min_cases: int, empty: Empty = "exclude") -> CaseTable:
        """Means with and without a few referred patients would give those away.

        So further ones are left out until that is no longer so. They go in an order that has
        nothing to do with their losses, which keeps every guarantee.
        """
        keys = {p: digest(sorted(table.digests[table.patients == p].tolist())) for p in table.ill}
        for patient in sorted(keys, key=keys.__getitem__)[: max(len(keys) - min_cases + 1, 0)]:
            releases = list_releases(table, empty)
            if not any(singled_out(release, self.releases, min_cases) for release in releases):
                break
            table = table.take(table.patients != patient)
        return table


def requests_means(request: Part) -> bool:
    """Return whether the reply holds more than the counts of cases by doubt."""
    return set(getattr(request, "needs", ())) != {DOUBT_COUNTS}
