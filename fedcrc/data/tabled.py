"""A table of each case's loss at each threshold, for those who have scores and no maps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import UNNAMED, Inputs, Word
from fedcrc.core.levels import MAX_LEVELS, Floats, Grid, Scoring, Sets
from fedcrc.core.table import CaseTable, Profile
from fedcrc.data.exclusion import CaseFilter, validate_case_names
from fedcrc.data.layouts.manifest import columns_of, role_of
from fedcrc.data.layouts.table import Table, read_table
from fedcrc.data.names import check_spelling, get_patient_key
from fedcrc.data.settings import Columns, Encoding, Files, Names, Place
from fedcrc.data.site_cases import SiteCases
from fedcrc.errors import FedcrcError, gathering, listed, reading_files
from fedcrc.storage import digest, file_digest
from fedcrc.validation import Options

_WIDE = re.compile(r"(?:(loss|size|stretch)[_@ ]?)?(\d[\d.,]*(?:e-?\d+)?|\.\d+)")
_NEEDS = "the columns case, threshold and loss; or case, and one such as loss_0.5 per threshold"
_LONG = ("threshold", "loss", "size", "stretch")
_MOST_VOXELS = 2**31 - 1
_MOST_SIZE = 10**5
_LIKE_VALUES = re.compile(r"(loss|size|stretch)[_@ ]?[.,]?\d.*")
UNCERTIFIED = (
    "A table has no whole image: an uncertified site counts with no loss and the table's largest "
    "size, which flatters it."
)
NO_SIZES = "The table has no sizes, so size only puts the thresholds in order, from 1 to 2."


@dataclass(frozen=True)
class Losses(Options):
    """A table of losses, in place of masks and maps. A loss is taken for the share that is missed.

    It has a row for each case, with a column `loss_0.5` for each threshold; or a row for each case
    and `threshold`, with its `loss`. `site`, `patient` and sizes (`size_0.5`, or `size`) are
    optional. A size is the outline's over the structure's.

    Attributes:
        table: A CSV or .xlsx file.
        site: The site's name, if there is no such column.
        columns: The headings for `site` and `patient`, or "none", where fedcrc asks.
        exclude, encoding: As in `Files`.

    Raises:
        FedcrcError: When it is used, if a loss is missing, not within [0, 1], or rises as the
            threshold falls.

    Example:
        >>> rows = [f"{case},0.3,0.05,0.01" for case in range(30)]
        >>> _ = Path("t.csv").write_text("\\n".join(["case,loss_0.9,loss_0.5,loss_0.1", *rows]))
        >>> fedcrc.calibrate(fedcrc.Losses("t.csv"), "local").sites["site"].threshold
        0.5
    """

    table: Place = None
    site: Word = "site"
    kind: Literal["losses"] = "losses"
    columns: Columns = field(default_factory=Columns)
    exclude: Names = None
    encoding: Encoding = None

    @property
    def scoring(self) -> Scoring:
        return self._read().scoring

    @property
    def remarks(self) -> tuple[str, ...]:
        return (UNCERTIFIED,) if self._read().has_sizes else (NO_SIZES, UNCERTIFIED)

    def find(self, structure: str = "") -> list[SiteCases]:
        read, inputs = self._read(), Inputs((UNNAMED,), structure=structure, tabled=True)
        sites = defaultdict(list)
        for i, row in enumerate(read.rows):
            sites[row.get("site", self.site)].append(i)
        return [
            SiteCases(name, inputs, draw=Tabled(read, np.array(own), inputs, name))
            for name, own in sites.items()
        ]

    def _read(self) -> _Read:
        if self.table is None:
            raise FedcrcError("data.table is required.")
        with reading_files():
            return _read(path := self.table.expanduser(), file_digest(path), self)


@dataclass(frozen=True, eq=False)
class _Read:
    scoring: Scoring
    rows: list[dict[str, str]]  # a case's first
    losses: Floats  # (cases, thresholds)
    sizes: Floats
    has_sizes: bool
    excluded: Mapping[str, set[str]]  # case keys, by site


@dataclass(frozen=True, eq=False)
class Tabled:
    """One site's rows, as the counts of a structure with very many voxels."""

    read: _Read
    cases: NDArray[np.int64]
    inputs: Inputs
    site: str

    @property
    def groups(self) -> list[str]:
        return [row["group"] for i in self.cases if "group" in (row := self.read.rows[i])]

    def tables(self, scorings: Sequence[Scoring]) -> dict[Scoring, CaseTable]:
        if any(
            (one.grid, one.trajectories) != (self.read.scoring.grid, self.read.scoring.trajectories)
            for one in scorings
        ):
            raise FedcrcError("A table of losses has one model, and no thresholds but its own.")
        rows, largest = [self.read.rows[i] for i in self.cases], max(self.read.sizes.max(), 1)
        whole = 10 ** int(np.log10(_MOST_VOXELS / largest))  # so that decimals stay exact
        found = whole - np.ceil(
            np.pad(self.read.losses[self.cases], ((0, 0), (0, 1))) * whole - 1e-6
        )
        sizes = np.pad(self.read.sizes[self.cases], ((0, 0), (0, 1)), constant_values=largest)
        counts = np.stack([found, np.maximum((sizes * whole).round(), found)], axis=1)[:, :, None]
        names = [(row.get("site"), row["case"]) for row in rows]
        keys = np.array(
            [digest(name, own.tolist()) for name, own in zip(names, found, strict=True)], str
        )
        patients = np.unique(
            [row.get("patient", row["case"]) for row in rows], return_inverse=True
        )[1]
        nothing = np.full(len(rows), np.nan)
        table = CaseTable(
            counts.astype(np.int32),
            patients,
            keys,
            keys,
            nothing,
            np.zeros(len(rows)),
            Profile(self.inputs, excluded=len(self.read.excluded[self.site])),
            patient_keys={
                key: get_patient_key(row["patient"])
                for key, row in zip(keys.tolist(), rows, strict=True)
                if "patient" in row
            },
        )
        return dict.fromkeys(scorings, table)


@lru_cache(maxsize=2)
@gathering()
def _read(path: Path, _: str, settings: Losses) -> _Read:
    table = read_table(path, _is_header, _NEEDS, settings.encoding)
    case_filters: dict[str, CaseFilter] = {}
    rows: dict[tuple[str, str], dict[str, str]] = {}
    values: dict[str, dict[tuple[str, str], dict[float, float]]] = defaultdict(dict)
    roles = _roles(path, table, settings.columns)
    if "site" in roles and settings.site != Losses.site:
        raise FedcrcError(f"data.site has no effect, since {path} has a site column. Remove it.")
    for line, cells in table.rows.items():
        row = {role: cells[column] for role, column in roles.items()}
        if (site := row.get("site", settings.site)) not in case_filters:
            case_filters[site] = CaseFilter(settings.exclude, site)
        if not case_filters[site].keep_case(row["case"]):
            continue
        if blank := [key for key in ("site", "case", "patient") if row.get(key) == ""]:
            raise FedcrcError(f"{path}, line {line}, has no {blank[0]}. Fill it in on every row.")
        rows.setdefault(case := (row.get("site", ""), row["case"]), row)
        for what, *texts in _cells(table, cells):
            threshold, value = (_number(text, f"{path}, line {line},") for text in texts)
            if threshold in (own := values[what.replace("stretch", "size")].setdefault(case, {})):
                raise FedcrcError(
                    f"{path}, line {line}, gives case {case[1]} a second {what} at "
                    f"{threshold:g}. Keep one."
                )
            own[threshold] = value
    excluded = {site: case_filter.excluded for site, case_filter in case_filters.items()}
    validate_case_names(settings.exclude, None, (case for _, case in rows), excluded)
    for column in ("site", "patient"):
        check_spelling(path, column, {row[column] for row in rows.values() if column in row})
    thresholds = sorted({t for own in values["loss"].values() for t in own} - {0}, reverse=True)
    if not 2 <= len(thresholds) < MAX_LEVELS or thresholds[0] > 1 or thresholds[-1] < 0:
        raise FedcrcError(
            f"{path} needs 2 to {MAX_LEVELS - 1:,} thresholds, above 0 and up to 1. "
            "A lower one marks more."
        )
    losses = _curves(path, "loss", values["loss"], [*rows], thresholds)
    sizes = np.broadcast_to(np.linspace(1, 2, len(thresholds)), losses.shape)
    if has_sizes := "size" in values:
        sizes = _curves(path, "size", values["size"], [*rows], thresholds)
    grid = Grid("uniform", len(thresholds) + 1, tuple(thresholds))
    scoring = Scoring(Sets("threshold"), grid)
    return _Read(scoring, [*rows.values()], losses, sizes, has_sizes, excluded)


def _is_header(titles: list[str]) -> bool:
    return "case" in map(role_of, titles) and (
        {"threshold", "loss"} <= {*titles} or any(map(_WIDE.fullmatch, titles))
    )


def _roles(path: Path, table: Table, columns: Columns) -> dict[str, str]:
    """The columns that say whose a row is, found and asked about as in a manifest."""
    values = {c for c in table.titles if c in _LONG or _WIDE.fullmatch(c)}
    for column in filter(_LIKE_VALUES.fullmatch, table.titles.keys() - values):
        raise FedcrcError(
            f"{path} has a column {table.titles[column]}, whose threshold is no number."
        )
    titles = {column: title for column, title in table.titles.items() if column not in values}
    cases = {tuple(row[c] for c in titles): line for line, row in table.rows.items()}
    about = Table(titles, {line: table.rows[line] for line in cases.values()})
    return columns_of(path, about, Files(columns=columns), masks=False)[0]


def _cells(table: Table, row: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """What each is, its threshold, and its value."""
    if "threshold" in table.titles:
        yield from ((what, row["threshold"], row[what]) for what in _LONG[1:] if what in row)
    else:
        yield from (
            (m[1] or "loss", m[2], row[c]) for c in table.titles if (m := _WIDE.fullmatch(c))
        )


def _number(text: str, place: str) -> float:
    """A comma can only be the decimal one, in shares and sizes."""
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise FedcrcError(
            f"{place} has {text!r:.40} where a number belongs. Fill it in; leave out cases that "
            "lack the structure."
        )
    return value


def _curves(
    path: Path,
    what: str,
    values: Mapping[tuple[str, str], Mapping[float, float]],
    cases: Sequence[tuple[str, str]],
    thresholds: Sequence[float],
) -> Floats:
    curves = np.array([[values[case].get(t, np.nan) for t in thresholds] for case in cases])
    most, direction, wrong = (1, -1, "rises") if what == "loss" else (_MOST_SIZE, 1, "shrinks")
    faults = {
        "is missing at some thresholds. Give every case the same ones": np.isnan(curves),
        f"lies outside 0 to {most:,}": (curves < 0) | (curves > most),
        f"{wrong} as the threshold falls, which it cannot as the outline grows": direction
        * np.diff(curves)
        < -1e-6,
    }
    for fault, where in faults.items():
        if names := [cases[i][1] for i in np.flatnonzero(where.any(axis=1)).tolist()]:
            raise FedcrcError(f"In {path}, the {what} of case {listed(names, 5)} {fault}.")
    return np.asarray(direction * np.maximum.accumulate(direction * curves, axis=1))
