"""A case's counts: scored once, then kept in the user's cache.

A *column* holds the counts along one trajectory, with shape (2, levels). It is known by its unit,
grid and trajectory, so whatever settings come to the same sets find it again. Beside it lie
the same counts by connected part, for a mask that has several.
"""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedcrc.core.case import Spacing, Voxels
from fedcrc.core.levels import Scoring, Unit, margin_unit
from fedcrc.data.case import Case
from fedcrc.data.checks.census import Facts, Fault, Identity
from fedcrc.data.formats.stored import Known
from fedcrc.errors import FedcrcError, naming
from fedcrc.storage import cache_folder, digest, file_digest, replacing
from fedcrc.validation import parse, plain

Columns = dict[str, NDArray[np.int32]]
_PARTS = " parts"


@dataclass(frozen=True, eq=False)
class Row:
    identity: Identity
    facts: Facts
    columns: Columns


@cache
def code_digest(*folders: str) -> str:
    """Part of every cache key, so that no upgrade is served what older code computed."""
    package = Path(__file__).parents[1]
    files = sorted(file for name in folders for file in (package / name).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


@lru_cache(maxsize=256)
def _keys(scoring: Scoring, unit: Unit | None) -> tuple[str, ...]:
    return tuple(digest(unit, scoring.grid, trajectory) for trajectory in scoring.trajectories)


def counts_in(columns: Columns, scoring: Scoring, spacing: Spacing) -> NDArray[np.int32] | None:
    """The columns of a scoring, stacked before the levels' axis. None if any is missing."""
    keys = _keys(scoring, margin_unit(scoring.sets, spacing))
    return np.stack([columns[key] for key in keys], -2) if columns.keys() >= set(keys) else None


def parts_in(columns: Columns, scoring: Scoring, spacing: Spacing) -> tuple[NDArray[np.int32], ...]:
    keys = (key + _PARTS for key in _keys(scoring, margin_unit(scoring.sets, spacing)))
    return tuple(columns[key] for key in keys if key in columns)


def lacking(columns: Columns, scorings: Sequence[Scoring], spacing: Spacing) -> list[Scoring]:
    return [s for s in scorings if set(_keys(s, margin_unit(s.sets, spacing))) - columns.keys()]


def counted(voxels: Voxels, scorings: Sequence[Scoring], hard: bool = False) -> Columns:
    from fedcrc.core.sets import score  # numba takes half a second to import

    columns: Columns = {}
    for scoring in scorings:
        keys = _keys(scoring, margin_unit(scoring.sets, voxels.spacing))
        counts, parts = score(voxels, scoring, hard)
        columns.update(zip(keys, counts.swapaxes(0, 1), strict=True))
        columns.update(zip((key + _PARTS for key in keys), parts, strict=False))
    return columns


def scored_row(
    case: Case, scorings: Sequence[Scoring], known: Columns, shared: Known | None = None
) -> Row:
    """Decode the case, and add the columns that are not `known`."""
    from fedcrc.data.checks.survey import survey

    voxels = case.load(shared)
    with naming(case):
        added = counted(voxels, lacking(known, scorings, voxels.spacing), case.inputs.hard)
    return Row(*survey(voxels), known | added)


def cached_rows(work: Sequence[tuple[Case, Sequence[Scoring]]]) -> list[Row | Fault]:
    """One case, for each structure. Its files are decoded once, if anything is not in the cache."""
    shared: Known | None = {} if len(work) > 1 else None
    before, after = cache(file_digest), cache(file_digest)
    found = [_attempt(case, partial(_row, case, own, before, shared)) for case, own in work]
    return [
        own if isinstance(own, Fault) else _attempt(case, partial(_kept, case, after, *own))
        for (case, _), own in zip(work, found, strict=True)
    ]


def _attempt[T](case: Case, step: Callable[[], T]) -> T | Fault:
    try:
        return step()
    except FedcrcError as error:
        text = str(error)
    except OSError as error:
        text = f"{error.filename or case} cannot be used: {error.strerror}."
    return Fault.of_files(text, case.files())


def _row(
    case: Case, scorings: Sequence[Scoring], digest_of: Callable[[Path], str], shared: Known | None
) -> tuple[Row, str, list[str] | None]:
    """With its key and, if it was scored just now, the checks that it has passed."""
    about, columns = recall(key := case.key(digest_of))
    if about and set(case.checks) <= set(about["checks"]):
        row = Row(Identity(*about["identity"]), parse(Facts, about["facts"]), columns)
        if not lacking(columns, scorings, row.facts.spacing):
            return row, key, None
    checks = sorted({*case.checks, *about.get("checks", ())})
    return scored_row(case, scorings, columns, shared), key, checks


def _kept(
    case: Case, digest_of: Callable[[Path], str], row: Row, key: str, checks: list[str] | None
) -> Row:
    if checks is None:
        return row
    if case.key(digest_of) != key:
        raise FedcrcError(f"{case} changed while it was being read. Run again once it is saved.")
    remember(
        key, {"identity": row.identity, "facts": plain(row.facts), "checks": checks}, row.columns
    )
    return row


def _entry(key: str) -> Path:
    return cache_folder("rows") / digest(code_digest("core", "data"), key)


def remember(key: str, about: dict[str, Any], columns: Columns) -> None:
    header = json.dumps([about, {name: column.shape for name, column in columns.items()}])
    body = f"{header}\n".encode() + b"".join(c.astype("<i4").tobytes() for c in columns.values())
    with suppress(OSError), replacing(_entry(key)) as draft:  # on a full disk, it is scored again
        draft.write_bytes(xxhash.xxh3_64_digest(body) + body)


def recall(key: str) -> tuple[dict[str, Any], Columns]:
    """What was remembered, or nothing if that is missing or damaged."""
    stored = path.read_bytes() if (path := _entry(key)).exists() else b""
    if stored[:8] != xxhash.xxh3_64_digest(memoryview(stored)[8:]):
        return {}, {}
    start = stored.index(b"\n", 8) + 1
    (about, shapes), columns = json.loads(stored[8:start]), {}
    for name, shape in shapes.items():
        columns[name] = np.frombuffer(stored, "<i4", math.prod(shape), start).reshape(shape)
        start += columns[name].nbytes
    return about, columns
