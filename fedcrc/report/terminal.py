"""Results on the terminal."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.console import Console

from fedcrc.federation.calibration import SYNTHETIC_NOTE
from fedcrc.federation.configurations import configurations, truth_known
from fedcrc.federation.results import Result
from fedcrc.frames import Findings
from fedcrc.report import opening, tables, words
from fedcrc.report.labels import printable

_WIDE = 120  # columns, in which a site's outline and its figures fit side by side


def say(text: str = "", style: str = "") -> None:
    console = _console()
    lines = "\n".join(map(printable, text.split("\n")))  # a name could hold terminal escapes
    console.print(lines, style=style, soft_wrap=not console.is_terminal)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], text: Collection[str] = ()
) -> None:
    cells = [tables.Row([str(cell) for cell in row]) for row in rows]
    _show(tables.table("", "", "", list(header), cells, text), whole=True)


def show_findings(found: Findings) -> None:
    for line in dict.fromkeys([*found.notes, *found.warnings]):
        say(line, "yellow" if line in found.warnings else "")


def show_plan(found: Findings) -> None:
    def cells(row: dict[str, Any]) -> list[object]:
        low, high = words.times(row["stretch_low"]), words.times(row["stretch_high"])
        spread = f"{low} to {high}" if row["more"] and row["stretch"] else ""
        counts = row["patients"] + row["more"], row["more"] or "now", f"{row['certified']:.0%}"
        about = row.get("structure", ""), row["site"], words.percent(row["referred"])
        return [*about, *counts, words.times(row["stretch"]), spread]

    header = [
        "Structure",
        "Site",
        "Referred",
        "Patients",
        "More",
        "Chance certified",
        "Size",
        "80% between",
    ]
    show_table(header, map(cells, found.rows))
    show_findings(found)


def show(result: Result, folder: Path | None = None) -> None:
    if result.synthetic:
        say(f"{SYNTHETIC_NOTE}\n")
    for name, own in (parts := result.structures).items():
        if name:
            say(f"== {name} ==", "bold")
        _show_runs(own)
        if name:
            say()
    if len(parts) > 1:
        say(" ".join(opening.across_structures(result)), "bold")
        if not result.averaged:
            _show(tables.structure_table(result))
    if folder:
        say(f"\nWritten to {folder}")
    for note in result.notes:
        say(note, "yellow")


def _show_runs(result: Result) -> None:
    every, run = configurations(result.runs), result.runs[-1]
    if len(result.runs) > 1:
        _show(tables.comparison_table(every, truth_known(every)))
    if result.averaged or len(result.runs) > 1:
        if (paired := tables.paired_table(every, truth_known(every))).rows:
            _show(paired)
        say(" ".join(opening.answer(result, every)), "bold")
        for note in result.remarks if result.averaged else opening.cautions(result, run):
            say(note, "yellow")
        say("report.html shows each site, and what each strategy promises.")
        return
    say(" ".join(opening.answer(result, every)), "bold")
    say(f"{run.calibration.promise}\n")
    if run.calibration.candidates:
        _show(tables.ensemble_table(run))
    sites = tables.site_table(result, run)
    for part in tables.halves(sites) if _console().width < _WIDE else [sites]:
        _show(part)
    for note in opening.cautions(result, run):
        say(note, "yellow")
    if not result.synthetic:
        inputs = next(iter(run.calibration.sites.values())).inputs
        read = "; ".join(f"{key}: {value}" for key, value in words.reading(inputs).items())
        say(f"Made on {result.date}, with {read}.")


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def _show(table: tables.Table, whole: bool = False) -> None:
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
    for title, numeric in zip(table.header, table.numeric, strict=True):
        # A long title over short numbers goes on two lines, so that 80 columns are enough.
        gap = " (" if " (" in title else " "
        heading = printable(title).replace(gap, "\n" + gap[1:], int(numeric))
        drawn.add_column(
            heading,
            justify="right" if numeric else "left",
            overflow="fold",
            no_wrap=title == "Size" or title.endswith("interval)"),
        )
    for row in table.rows + (table.folded if whole else []):
        drawn.add_row(*map(printable, row.cells), style=("yellow" if row.alarm else ""))
    if table.title:
        say(table.title, "bold")
    _console().print(drawn)
    if table.folded and not whole:
        say(f"... and {len(table.folded)} more rows, which are in report.html and result.json.")
    say(f"{table.note}\n" if table.note else "")
