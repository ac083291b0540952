"""One structure's cases at one site, wherever they come from, and their table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Inputs
from fedcrc.core.levels import FLOOR, Scoring, margin_unit
from fedcrc.core.table import CaseTable, Profile
from fedcrc.data.case import Case
from fedcrc.data.checks.census import Census
from fedcrc.data.copies import find_copies
from fedcrc.data.names import get_patient_key
from fedcrc.data.rows import Row, counts_in, parts_in
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError


class Ready(Protocol):
    """Cases that have no files of their own: synthetic ones, or a table's."""

    def tables(self, scorings: Sequence[Scoring]) -> dict[Scoring, CaseTable]: ...


@dataclass(eq=False)
class SiteCases:
    name: str
    inputs: Inputs
    data: Files = field(default_factory=Files)
    draw: Ready | None = None  # in place of `cases`
    titles: Mapping[str, str] = field(default_factory=dict)  # the labels' names
    cases: dict[str, Case] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)  # of the cases that are scored
    unpaired: int = 0  # cases left out, at the user's request, for want of a partner file
    maskless: tuple[str, ...] = ()  # cases that are known, unread, not to have it drawn
    notes: tuple[str, ...] = ()  # what was passed over, for `check` to say
    groups: Mapping[str, str] = field(default_factory=dict)  # by `case_key`, for a partition
    excluded: set[str] = field(default_factory=set)  # keys of the cases that `data.exclude` names

    def keep(self, name: str, row: Row) -> None:
        self.rows[name] = row
        vars(self).pop("census", None)

    @cached_property
    def census(self) -> Census:
        """Blank cases are alike, and yet no copies."""
        copies = find_copies(
            {
                name: row
                for name, row in self.rows.items()
                if (row.facts.share or any(own.high >= FLOOR for own in row.facts.maps))
                and not row.facts.held.undrawn
            }
        )
        facts = {name: row.facts for name, row in self.rows.items()}
        return Census(f"site {self.name}", self.inputs, self.data, facts, copies, self.titles)

    @property
    def originals(self) -> list[Case]:
        """The case of each row of its tables, which leave out copies and the undrawn."""
        left_out = {*self.census.copies, *self.undrawn}
        return [self.cases[name] for name in self.rows if name not in left_out]

    @property
    def undrawn(self) -> list[str]:
        """Cases where nobody drew the structure. Those that lack it have an empty mask."""
        return [*self.maskless, *(n for n, row in self.rows.items() if row.facts.held.undrawn)]

    def table(self, scoring: Scoring) -> CaseTable:
        cases = self.originals
        rows = [self.rows[case.name] for case in cases]
        counts = [counts_in(row.columns, scoring, row.facts.spacing) for row in rows]
        if any(own is None for own in counts):
            raise FedcrcError(
                f"The arrays of site {self.name} were not scored for {scoring.sets}, "
                f"{scoring.grid} and this strategy, and are not kept. Give Site the same `sets`, "
                "`grid` and `strategy`; for margins in millimetres, give each case its `spacing`."
            )
        shape = (len(rows), 2, len(scoring.trajectories), scoring.grid.size)
        unit = margin_unit(scoring.sets, rows[0].facts.spacing) if rows else None
        parts = {
            row.identity.digest: parts_in(row.columns, scoring, row.facts.spacing) for row in rows
        }
        left_out = len(self.census.copies), len(self.undrawn), len(self.excluded)
        return CaseTable(
            np.array(counts, np.int32).reshape(shape),
            self._patients(cases),
            np.array([row.identity.digest for row in rows], str),
            np.array([row.identity.mark for row in rows], str),
            np.array([row.facts.voxel_ml for row in rows], float),
            np.array([row.facts.doubt(unit) for row in rows], float),
            Profile(self.inputs, unit, self.unpaired, self.census.kind, *left_out),
            {key: own for key, own in parts.items() if own},
            {
                row.identity.digest: get_patient_key(case.patient)
                for case, row in zip(cases, rows, strict=True)
                if case.patient
            },
        )

    def _patients(self, cases: Sequence[Case]) -> NDArray[np.int64]:
        """A number for each case's patient. Two who share a mask are one under two names."""
        same_as: dict[str, str] = {}

        def patient(case: Case) -> str:
            name = f"patient {case.patient}" if case.patient else f"case {case.name}"
            while name in same_as:
                name = same_as[name]
            return name

        for copy, original in self.census.copies.items():
            alias, name = patient(self.cases[copy]), patient(self.cases[original])
            if alias != name and self.rows[copy].facts.share:
                same_as[alias] = name
        return np.unique([patient(case) for case in cases], return_inverse=True)[1]
