"""Reads a table as a spreadsheet saves it, as text or as .xlsx. Every cell stays text."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fedcrc.errors import FedcrcError, complain, listed
from fedcrc.storage import MAX_TEXT_BYTES, read_text

Lines = Iterator[tuple[int, list[str]]]  # each row's cells, with its number

_ABOVE_HEADER = 50  # rows
_MAX_COLUMNS = 1000


@dataclass(frozen=True)
class Table:
    titles: dict[str, str]  # each column's heading as it is written, by its `column_name`
    rows: dict[int, dict[str, str]]  # by line number


def column_name(title: str) -> str:
    return re.sub(r"[\s_]+", "_", title.strip().casefold())


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], needs: str, encoding: str | None = None
) -> Table:
    """The rows under the first line that `is_header` accepts. `needs` describes that line."""

    def heads(cells: list[str]) -> bool:
        return is_header([column_name(cell) for cell in cells])

    if (is_workbook := zipfile.is_zipfile(path)) and encoding:
        raise FedcrcError(f"data.encoding has no effect on the workbook {path}. Remove it.")
    try:
        lines = _sheet(path, heads) if is_workbook else _text(path, heads, encoding)
        if lines is None:
            raise FedcrcError(
                f"{path} needs a header row with {needs}. Save it as .xlsx, or as text with "
                "commas, semicolons or tabs, in UTF-8 or in the encoding that data.encoding names."
            )
        return _table(path, lines)
    except csv.Error as error:
        raise FedcrcError(f"{path} is not valid CSV: {error}. Check its quotes.") from None


def _text(path: Path, heads: Callable[[list[str]], bool], encoding: str | None) -> Lines | None:
    """The header and the rows under it."""
    alternative = ", or name its encoding, such as data.encoding=cp1252 or data.encoding=utf-16"
    lines = io.StringIO(read_text(path, encoding, alternative), newline=None).readlines()
    for start, line in enumerate(lines[:_ABOVE_HEADER]):
        for delimiter in ",;\t":
            options: Any = {"delimiter": delimiter, "skipinitialspace": True}
            if heads(next(csv.reader([line], **options), [])):
                reader = csv.reader(lines[start:], strict=True, **options)
                return ((start + reader.line_num, cells) for cells in reader)
    return None


def _sheet(path: Path, heads: Callable[[list[str]], bool]) -> Lines | None:
    """The same, from the one sheet of a workbook that has such a header."""
    found = {}
    for title, rows in _workbook(path).items():
        starts = (i for i, cells in enumerate(rows[:_ABOVE_HEADER]) if heads(cells))
        if (start := next(starts, None)) is not None:
            found[title] = islice(enumerate(rows, 1), start, None)
    if len(found) > 1:
        raise FedcrcError(f"{path} has such a table on the sheets {listed(found)}. Keep one.")
    return next(iter(found.values()), None)


def _workbook(path: Path) -> dict[str, list[list[str]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_BYTES:
                raise ValueError(f"it unpacks to over {MAX_TEXT_BYTES // 2**20} MB")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs state them wrongly
            return {
                sheet.title: [list(map(_shown, row[:_MAX_COLUMNS])) for row in sheet.iter_rows()]
                for sheet in sheets
            }
    except Exception as error:  # zip and XML parsers have no common error
        raise FedcrcError(f"{path} cannot be read as .xlsx: {error}. Save it as CSV.") from None


def _shown(cell: Any) -> str:
    """A number in the format 000 is shown with its leading zeros."""
    text = "" if cell.value is None else str(cell.value)
    padded = text.isdecimal() and re.fullmatch("0+", cell.number_format)
    return text.zfill(len(cell.number_format)) if padded else text


def _table(path: Path, lines: Iterable[tuple[int, list[str]]]) -> Table:
    (_, header), *body = lines
    columns = [column_name(title) for title in header]
    if twice := {column for column in columns if column and columns.count(column) > 1}:
        raise FedcrcError(f"{path} has more than one column called {listed(twice)}. Keep one.")
    rows, too_long = {}, []
    for line, raw in body:
        cells = [cell.strip() for cell in raw]
        if any(cells[len(columns) :]):
            too_long.append(str(line))
        elif any(cells) and [column_name(cell) for cell in cells] != columns:
            rows[line] = dict(zip(columns, cells + [""] * len(columns), strict=False))
    if too_long:
        complain(
            f"{path}, line {listed(too_long)}, has more cells than the header. Give every column "
            "a heading, and put quotes around text that holds the separator."
        )
    if not rows:
        raise FedcrcError(f"{path} has no rows under its header. Add one for each case.")
    return Table({c: title.strip() for c, title in zip(columns, header, strict=True) if c}, rows)
