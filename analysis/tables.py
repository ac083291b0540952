"""Writes a table into a page of the docs, between its markers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STUDIES = Path("outputs/studies")


def put_table(
    page: str | Path | None, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """`page` is relative to the repository. The table is printed too; without a page, only."""
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    print(table)
    if page is None:
        return
    path, start, end = ROOT / page, f"<!-- table:{name} -->\n", "<!-- /table -->"
    pattern = re.compile(f"{re.escape(start)}.*?{end}", re.DOTALL)
    text, found = pattern.subn(lambda _: f"{start}\n{table}\n{end}", path.read_text("utf-8"))
    if not found:
        raise SystemExit(f"{path} has no marker {start}")
    path.write_text(text, "utf-8")


def with_error(mean: float, error: float | None, digits: int, scale: float = 1) -> str:
    shown = (f"{scale * value:.{digits}f}" for value in (mean, error) if value is not None)
    return " ± ".join(shown)


def of_draws(figures: Mapping[str, float], key: str, digits: int, scale: float = 1) -> str:
    """From what `simulations.draws.means` gives."""
    return with_error(figures[key], figures[f"{key}_error"], digits, scale)
