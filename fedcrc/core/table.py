"""The case table: voxel counts per case and level. All else is arithmetic on it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.case import Inputs
from fedcrc.core.doubt import Review
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Floats, Scoring, Unit
from fedcrc.core.loss import LOSSES, BuiltIn, Counts, Loss, is_missed, lesions_missed, part_sizes
from fedcrc.errors import FedcrcError
from fedcrc.storage import digest
from fedcrc.validation import Checked

Summary = Literal["risk", "square", "stretch", "fpr", "local_level"]  # that a site may send
Measure = Literal["loss", BuiltIn, "stretch", "fpr", "dice", "iou", "volume", "missed", "specks"]
_TOTALS = ("missed", "specks")  # counted over a patient's cases, where the rest are averaged
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")
_TIE = 1e-12  # a patient exactly at the limit is not over it
Empty = Literal["exclude", "zero"]  # what a case without the structure adds to the risk


@dataclass(frozen=True)
class Split(Checked):
    """A simulated site's seeded division of its patients."""

    seed: Annotated[int, Field(ge=0)]
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    partition: str = ""  # a digest of the partition, in whose sites patients are drawn instead


@dataclass(frozen=True)
class Profile(Checked):
    """What a site's counts refer to. Sites must agree on it."""

    inputs: Inputs
    unit: Unit | None = None  # None without margins, or without cases
    unpaired: Annotated[int, Field(ge=0)] = 0
    kind: Kind = field(default_factory=Kind)
    copies: Annotated[int, Field(ge=0)] = 0  # cases that repeat another, and are left out
    undrawn: Annotated[int, Field(ge=0)] = 0  # cases where the structure was not drawn, likewise
    excluded: Annotated[int, Field(ge=0)] = 0  # cases that `data.exclude` names


@dataclass(frozen=True, eq=False)
class CaseTable:
    """One site's cases. It stays at the site."""

    counts: NDArray[np.int32]  # (cases, 2, trajectories, levels): true voxels and all voxels
    patients: NDArray[np.int64]  # cases of one patient share a number
    digests: NDArray[np.str_]  # of each case's voxels
    marks: NDArray[np.str_]  # the same for a case that was saved anew
    millilitres: Floats  # of each case's voxel; NaN unless it is a volume with a spacing
    doubts: Floats
    profile: Profile
    # Where a case's mask has several connected parts: `Scored.parts`, by the case's digest.
    parts: Mapping[str, tuple[NDArray[np.int32], ...]] = field(default_factory=dict)
    # Where patients are named: a short hash of each case's patient, by the case's digest.
    patient_keys: Mapping[str, str] = field(default_factory=dict)

    @property
    def empty(self) -> NDArray[np.bool_]:
        """Which cases lack the structure."""
        return np.equal(self.counts[:, 0, 0, -1], 0)

    @property
    def ill(self) -> NDArray[np.int64]:
        """The patients with the structure."""
        return np.unique(self.patients[~self.empty])

    @property
    def digest(self) -> str:
        return digest(sorted(self.digests.tolist()))

    def measure(self, name: Measure, empty: Empty = "exclude", loss: Loss | None = None) -> Floats:
        """Shape (patients, trajectories, levels): the mean of each patient's cases.

        A patient for whom the measure is undefined, lacking the structure, holds NaN. `missed`
        counts the patient's cases that are missed wholly, and `specks` the parts that are too
        small to be lesions.
        """
        loss = loss or Loss()
        if name == "loss" and not loss.is_own:
            name = cast(BuiltIn, loss.name)
        if name == "patients":
            missed = self.measure("voxels", empty)
            return np.where(np.isnan(missed), np.nan, missed > loss.limit + _TIE)
        hit, size = self.counts[:, 0].astype(float), self.counts[:, 1]
        truth, voxels = hit[..., -1:], size[..., -1:]
        divisor = np.maximum(truth, 1)
        formulas: dict[Measure, Callable[[], Floats]] = {
            "loss": lambda: self._own(loss),
            "voxels": lambda: (truth - hit) / divisor,
            "lesions": lambda: self._lesions(hit, loss),
            "stretch": lambda: size / divisor,
            "fpr": lambda: (size - hit) / np.maximum(voxels - truth, 1),
            "dice": lambda: 2 * hit / (size + divisor),
            "iou": lambda: hit / (size + divisor - hit),
            "volume": lambda: size * self.millilitres[:, None, None],
            "missed": lambda: (hit == 0).astype(float),
            "specks": lambda: self._specks(loss),
        }
        if self.profile.inputs.tabled:  # it knows no background, so this only ranks the outlines
            formulas["fpr"] = lambda: size / voxels
        values = formulas[name]()
        counted = ~self.empty | (name == "fpr" or (name in ("loss", *LOSSES) and empty == "zero"))
        values[~counted] = 0

        order = np.argsort(self.patients, kind="stable")
        firsts = np.unique(self.patients[order], return_index=True)[1]
        values, cases = values[order], counted[order].astype(float)
        if len(firsts) < len(order):
            values, cases = np.add.reduceat(values, firsts), np.add.reduceat(cases, firsts)
        if name in _TOTALS:
            cases = np.minimum(cases, 1)
        means: Floats = values / np.where(cases > 0, cases, np.nan)[:, None, None]
        return means

    def _in_parts(self) -> Iterator[tuple[int, tuple[NDArray[np.int32], ...]]]:
        cases = enumerate(self.digests.tolist() if self.parts else ())
        return ((i, self.parts[key]) for i, key in cases if key in self.parts)

    def _lesions(self, hit: Floats, loss: Loss) -> Floats:
        missed = is_missed(hit, hit[..., -1:], loss.cover).astype(float)
        for i, parts in self._in_parts():
            missed[i] = [lesions_missed(entries, loss, hit.shape[-1]) for entries in parts]
        return missed

    def _specks(self, loss: Loss) -> Floats:
        specks = np.zeros(self.counts[:, 0].shape)
        for i, parts in self._in_parts():
            specks[i] = np.count_nonzero(~part_sizes(parts[0], loss.min_voxels)[1])
        return specks

    def _own(self, loss: Loss) -> Floats:
        values, parts = np.zeros(self.counts[:, 0].shape), dict(self._in_parts())
        for i in np.flatnonzero(~self.empty).tolist():
            for t, (found, size) in enumerate(self.counts[i].swapaxes(0, 1).astype(float)):
                entries = parts[i][t] if i in parts else None
                case = Counts(found, size, self.millilitres[i], entries, loss.min_voxels)
                values[i, t] = loss.of_own(case)
        return values

    def take(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> Self:
        return replace(
            self,
            counts=self.counts[rows],
            patients=self.patients[rows],
            digests=self.digests[rows],
            marks=self.marks[rows],
            millilitres=self.millilitres[rows],
            doubts=self.doubts[rows],
        )

    def of_patients(self, patients: NDArray[np.int64]) -> Self:
        """One who is listed twice becomes two patients. One who has no case here is left out."""
        order = np.argsort(self.patients, kind="stable")
        first, end = (np.searchsorted(self.patients[order], patients, side) for side in _SIDES)
        owners = np.repeat(np.arange(len(patients)), end - first)
        within = np.arange(len(owners)) - np.searchsorted(owners, owners)
        return replace(self.take(order[first[owners] + within]), patients=owners)

    def kept(self, review: Review | None) -> Self:
        """Without the cases that are referred to a person."""
        return self.take(~review.refers(self.doubts)) if review else self

    def referred(self, review: Review | None) -> float | None:
        """Their share."""
        return float(review.refers(self.doubts).mean()) if review and len(self.doubts) else None

    def part(self, split: Split, site: str, held_out: bool = False) -> Self:
        """Calibration gets `share` of the `ill` patients, at least 3, and so of the rest."""
        rng = np.random.default_rng([split.seed, int(digest(site), 16)])
        ill = self.ill
        well = np.setdiff1d(self.patients, ill)
        chosen = [
            *rng.permutation(ill)[: max(int(len(ill) * split.share + 1e-9), 3)],
            *rng.permutation(well)[: int(len(well) * split.share + 1e-9)],
        ]
        return self.take(np.isin(self.patients, chosen, invert=held_out))


def joined(tables: Sequence[CaseTable], patients: NDArray[np.int64]) -> CaseTable:
    """Several sites' cases in one table, with these numbers for their patients."""
    columns = {
        key: np.concatenate([getattr(table, key) for table in tables])
        for key in ("counts", "digests", "marks", "millilitres", "doubts")
    }
    profiles = [table.profile for table in tables if len(table.patients)] or [tables[0].profile]
    profile = Profile(
        profiles[0].inputs, profiles[0].unit, kind=Kind.of_all([p.kind for p in profiles])
    )
    parts = {key: own for table in tables for key, own in table.parts.items()}
    return CaseTable(**columns, patients=patients, profile=profile, parts=parts, patient_keys={})


Tables = dict[str, dict[Scoring, CaseTable]]  # by site


def defined(values: Floats) -> Floats:
    """The rows of a measure that are not NaN."""
    missing = np.isnan(values[:, 0, 0])
    return values[~missing] if missing.any() else values


def case_marks(table: CaseTable) -> tuple[str, ...]:
    """What a calibration keeps of each case with the structure. Those without can look alike."""
    return tuple(sorted(table.marks[~table.empty].tolist()))


def get_patient_keys(table: CaseTable) -> tuple[str, ...]:
    """Return the hashes of the named patients who have the structure, sorted."""
    digests = table.digests[~table.empty].tolist()
    return tuple(sorted({table.patient_keys[d] for d in digests if d in table.patient_keys}))


def case_doubts(table: CaseTable) -> tuple[float, ...]:
    """What a calibration keeps, for `apply` to hold new cases against."""
    return tuple(map(kept_doubt, sorted(table.doubts.tolist())))


def kept_doubt(doubt: float) -> float:
    return float(f"{doubt:.5g}")


def unseen(
    table: CaseTable, marks: Iterable[str], patient_keys: Iterable[str] = ()
) -> tuple[CaseTable, int]:
    """Without the patients that were calibrated on, who would hide a drift among the new ones.

    They are recognised by a case's mark, or by their key in `patient_keys`. A known mask with a
    new prediction is left out too, unless no other has the structure: such cases can still show
    that the model has changed. The number is how many of them are kept.
    """
    known, known_patients = set(marks), set(patient_keys)
    table = _without(table, [mark in known for mark in table.marks.tolist()])
    masks = Counter(map(mask_mark, known))  # a mask that several cases share identifies none
    is_later_scan = [
        table.patient_keys.get(case_digest) in known_patients and masks[mask_mark(mark)] != 1
        for case_digest, mark in zip(table.digests.tolist(), table.marks.tolist(), strict=True)
    ]
    table = table.take(~np.array(is_later_scan, bool))
    redone = [masks[mask_mark(mark)] == 1 for mark in table.marks.tolist()]
    rest = _without(table, redone)
    return (rest, 0) if len(rest.ill) else (table, sum(redone))


def _without(table: CaseTable, cases: list[bool]) -> CaseTable:
    return table.take(~np.isin(table.patients, table.patients[np.array(cases, bool)]))


def mask_mark(mark: str) -> str:
    """The part of a case's mark that does not depend on its prediction."""
    return mark.partition("-")[0]


def refuse_own_outlines(table: CaseTable, at: tuple[int, int], site: str) -> None:
    """Masks that are the outline at this level, voxel for voxel, and at hardly any other."""
    hit, size = table.counts[~table.empty, :, at[0]].swapaxes(0, 1)
    same = (hit == size) & (hit == hit[:, -1:])
    copied = same[:, at[1]] & (same.mean(axis=1) < 0.1) & (at[1] > 0)
    if 2 * copied.sum() > len(copied):
        raise FedcrcError(
            f"{copied.sum()} of the masks at site {site} equal fedcrc's own outlines, voxel for "
            "voxel. They cannot stand for the truth: give masks that were drawn without fedcrc."
        )


def mean_of(values: Floats) -> Floats:
    """Over patients; 0 where there are none."""
    return np.asarray(values.sum(axis=0) / max(len(values), 1))
