"""A table with one row for each case, and paths relative to it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from fedcrc.core.case import ALL
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.formats import stem_of
from fedcrc.data.layouts import Listing
from fedcrc.data.layouts.table import Table, column_name, read_table
from fedcrc.data.masks import label_key
from fedcrc.data.names import Named, case_key, case_name, check_spelling
from fedcrc.data.own_files import GAP
from fedcrc.data.settings import Files
from fedcrc.data.structures import file_names
from fedcrc.errors import FedcrcError, complain, listed, nearest

_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)

Rows = dict[int, dict[str, str]]  # by line, then by role; a model's is `prediction_<model>`


def listings(data: Files) -> list[Listing]:
    path = data.place("manifest")
    table = read_table(
        path, is_header, "the columns site, case, mask and prediction", data.encoding
    )
    roles, models = columns_of(path, table, data)
    roles |= {f"prediction_{model}": column for model, column in models.items()}
    ignored = [title for column, title in table.titles.items() if column not in roles.values()]
    notes = (f"Columns of {path} that are ignored: {listed(ignored)}.",) if ignored else ()
    sites: dict[str, Rows] = defaultdict(dict)
    faults = _Faults(path)
    if "site" in roles and data.site != Files.site:
        raise FedcrcError(f"data.site has no effect, since {path} has a site column. Remove it.")
    case_filters: dict[str, CaseFilter] = {}
    for line, cells in table.rows.items():
        row = {"site": data.site} | {role: cells[column] for role, column in roles.items()}
        if "case" not in row:
            files = [row.get("mask"), *(cells[c] for c in models.values()), row.get("image")]
            row["case"] = case_name(stem_of(_path(path, next(filter(None, files), ""))))
        if row["site"] not in case_filters:
            case_filters[row["site"]] = CaseFilter(data.exclude, row["site"])
        if row["site"] and not case_filters[row["site"]].keep_case(row["case"]):
            sites.setdefault(row["site"], {})
        elif blank := [role for role in ("site", "case") if not row[role]]:
            faults.add(line, f"has no {blank[0]}. Fill it in on every row")
        elif rounded := [r for r in ("case", "patient") if _ROUNDED.fullmatch(row.get(r, ""))]:
            faults.add(
                line,
                f"has a {rounded[0]} that a spreadsheet has rounded. Format that column as text "
                "and enter it again",
                row[rounded[0]],
            )
        else:
            sites[row["site"]][line] = row
    found = [
        replace(
            _site(name, rows, list(models), data, faults) if rows else Listing(name, [], {}),
            notes=notes,
            excluded=frozenset(case_filters[name].excluded),
        )
        for name, rows in sites.items()
    ]
    for site in found:
        check_spelling(path, "patient", set(site.patients.values()))
    complain(*faults.messages())
    return found


class _Faults:
    """One message for each kind of fault, with all of its lines."""

    def __init__(self, manifest: Path) -> None:
        self.manifest = manifest
        self._lines: dict[str, list[str]] = defaultdict(list)

    def add(self, line: int, fault: str, detail: object = "") -> None:
        self._lines[fault].append(f"{line} ({detail})" if detail else str(line))

    def messages(self) -> list[str]:
        return [
            f"{self.manifest}, line {listed(lines, 10)}, {fault}."
            for fault, lines in self._lines.items()
        ]


def _path(manifest: Path, cell: str) -> Path:
    return manifest.parent / cell.replace("\\", "/")


def _site(name: str, rows: Rows, models: list[str], data: Files, faults: _Faults) -> Listing:
    first: dict[str, int] = {}
    for line, row in rows.items():
        if (earlier := first.setdefault(case_key(row["case"]), line)) != line:
            fault = "lists a case of its site again. Keep one, or name them apart"
            faults.add(line, fault, f"{row['case']}, as on line {earlier}")
    rows = {line: rows[line] for line in first.values()}

    def is_there(path: Path, role: str) -> bool:
        if path.is_file() or (role.startswith("image") and path.is_dir()):  # a DICOM series
            return True
        return bool(data.focus.name) and (path.is_dir() or GAP in str(path))

    def files(role: str, used: bool, suffix: str = "") -> Named:
        given = {n: _path(faults.manifest, row[role]) for n, row in rows.items() if row.get(role)}
        absent = {n: file for n, file in given.items() if not is_there(file, role)}
        if used and (not data.skip_unpaired or len(absent) == len(given)):
            for n, file in absent.items():
                fault = "names files that do not exist. Paths are relative to the manifest"
                faults.add(n, fault, file)
        return [(rows[n]["case"] + suffix, file) for n, file in given.items() if n not in absent]

    patients = {row["case"]: row["patient"] for row in rows.values() if row.get("patient")}
    for line, row in rows.items():
        if row.get("patient") == "" and (patients or row.get("mask")):
            remedy = (
                "" if patients else "; or, to ignore that column, add data.columns.patient=none"
            )
            faults.add(line, f"has no patient. Fill in the patient column{remedy}")
    images = [role for role in next(iter(rows.values())) if role.partition("_")[0] == "image"]
    named = data.named_models
    maps = {model: files(f"prediction_{model}", not named or model in named) for model in models}
    return Listing(
        name,
        files("mask", True),
        {model: found for model, found in maps.items() if found},
        [file for r in images for file in files(r, bool(data.networks), r.removeprefix("image"))],
        tuple(row["case"] for row in rows.values()),
        patients,
        {row["case"]: row["group"] for row in rows.values() if "group" in row},
        within=files("within", True),
        undrawn=_undrawn(rows, data, faults),
    )


def _undrawn(rows: Rows, data: Files, faults: _Faults) -> tuple[str, ...]:
    """Return the cases whose `not_drawn` cell names the structure, and report unknown names."""
    aliases = {*data.names_in_files, *file_names(data.focus.name, data.labels)}
    known = {*aliases, *data.focus.file_names, *map(label_key, data.focus.other_labels)}
    background = set(map(label_key, data.background or ()))
    cases = []
    for line, row in rows.items():
        names = {label_key(name): name.strip() for name in re.split("[,;|]", row.get(_UNDRAWN, ""))}
        for key in names.keys() - known - background - {""}:
            is_similar = get_close_matches(key, known, cutoff=0.75) or known & set(key.split("_"))
            if is_similar or data.background != ALL:
                fault = (
                    f"names no structure of this run under {_UNDRAWN}. Use the names in "
                    "`structures`, with semicolons between them, and list the names of any other "
                    "structures in data.background"
                )
                faults.add(line, fault, names[key])
        if names.keys() & aliases:
            cases.append(row["case"])
    return tuple(cases)


_PLAIN = re.compile(r"(site|case|patient|mask|prediction|image)s?(_?(id|name|path|file))?")
_LIKE = {
    "site": ("site", "centre", "center", "hospital", "institution", "clinic"),
    "patient": ("patient", "subject", "participant", "person", "pat", "pt", "p", "mrn", "video"),
    "mask": ("mask", "label", "gt", "ground_truth", "segmentation"),
}
_AT_STAKE = {
    "site": "Hospitals that are taken for one get one outline, which can fail either.",
    "patient": "One patient's cases, counted as several patients, make the promise too bold.",
}
_NONE = "none"
_UNDRAWN = "not_drawn"


def is_header(titles: list[str]) -> bool:
    words = {role_of(title).partition("_")[0] for title in titles if re.fullmatch(r"[\w-]+", title)}
    return len(words & {"site", "case", "mask", "prediction", "image"}) > 1


def columns_of(
    path: Path, table: Table, data: Files, masks: bool = True
) -> tuple[dict[str, str], dict[str, str]]:
    """The column of each role, such as `mask` or `image_t1`, and the column of each model."""
    settled = {role: column_name(title) for role, title in vars(data.columns).items() if title}
    for role, column in settled.items():
        if column != _NONE:
            setting = "partition.by" if role == "group" else f"data.columns.{role}"
            _require_column(path, table, column, setting)
    roles = {role: c for role, c in settled.items() if c != _NONE and role != "group"}
    for column in table.titles:
        role = role_of(column)
        if role in settled.keys() - {"group"} or (column in roles.values() and role != "case"):
            continue
        if roles.setdefault(role, column) != column:
            raise FedcrcError(f"{path} has more than one column for {role}. Keep one.")
    models = {model: roles[role] for model, role in _model_roles(list(roles), data).items()}
    roles = {r: c for r, c in roles.items() if _PLAIN.fullmatch(r) or r.startswith("image_")}
    roles |= {"group": settled["group"]} if "group" in settled else {}
    if masks and _UNDRAWN in table.titles:
        roles[_UNDRAWN] = _UNDRAWN
    if data.within:
        roles["within"] = column_name(str(data.within))
        _require_column(path, table, roles["within"], "data.within")
    unused = [
        column for column in table.titles if column not in (*roles.values(), *models.values())
    ]
    if masks and "mask" not in roles and (like := [c for c in unused if _is_like(c, "mask")]):
        raise FedcrcError(
            f"{path} has a column {table.titles[like[0]]}, but none called mask. "
            "Rename it to mask, or remove it if it is something else."
        )
    open_roles = [role for role in _AT_STAKE if role not in roles and role not in settled]
    questions = [_question(path, table, role, unused, roles.get("site")) for role in open_roles]
    if any(questions):
        raise FedcrcError(*filter(None, questions))
    return roles, models


def _require_column(path: Path, table: Table, column: str, setting: str) -> None:
    if column not in table.titles:
        hint = nearest(column, table.titles.values())
        raise FedcrcError(f"{path} has no column {column}, from {setting}. {hint}")


def role_of(column: str) -> str:
    return match[1] if (match := _PLAIN.fullmatch(column)) else column


def _model_roles(roles: list[str], data: Files) -> dict[str, str]:
    """Each model's role: `prediction_<model>`, the model's bare name, or `prediction`."""
    models = {r.removeprefix("prediction_"): r for r in roles if r.startswith("prediction_")}
    saved = [model for model in data.named_models if model not in data.networks]
    for model in saved:
        title = column_name(model)
        if title in models or title in roles:
            models[model] = models.pop(title, title)
    if "prediction" in roles and "prediction" not in models.values():
        models[saved[0] if len(saved) == 1 and not models else "model"] = "prediction"
    return models


def _is_like(column: str, role: str) -> bool:
    words = [re.sub(r"_?(id|name|path|file|no|number)$", "", column), *column.split("_")]
    return any(get_close_matches(word, _LIKE[role], cutoff=0.75) for word in words)


def _question(path: Path, table: Table, role: str, unused: list[str], site: str | None) -> str:
    """What to ask, if an unused column could have this role."""
    suspects = [column for column in unused if _could_be(role, column, table.rows.values(), site)]
    if not suspects:
        return ""
    titles = [table.titles[c] for c in sorted(suspects, key=lambda c: not _is_like(c, role))]
    example = titles[0] if _is_like(column_name(titles[0]), role) else "HEADING"
    setting = shlex.quote(f"data.columns.{role}={example}")
    return (
        f"{path} has no {role} column, but cases fall into groups under {listed(titles)}. "
        f"{_AT_STAKE[role]} If one of those is the {role}, add {setting}. If not, add "
        f"data.columns.{role}=none."
    )


def _could_be(role: str, column: str, rows: Iterable[dict[str, str]], site: str | None) -> bool:
    """Whether its values repeat. A remark on a few rows, or one value on all, needs the heading."""
    cells = [(row[site] if site else "", row[column]) for row in rows]
    filled = [cell for cell in cells if cell[1]]
    repeats = len(set(filled)) < len(filled)
    varies = len(set(filled)) > len({own_site for own_site, _ in filled})
    if _is_like(column, role):
        return repeats if role == "patient" else varies
    return repeats and varies and 2 * len(filled) > len(cells)
