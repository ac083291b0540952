"""A table as LaTeX, for the booktabs package."""

import re
from collections.abc import Sequence
from itertools import starmap

from fedcrc.report.labels import printable
from fedcrc.report.tables import Table

# Users' names stay text, and what pdfLaTeX has no letter for becomes a formula.
_SPELLED = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "[": "{[}",  # else it would be an argument of the line break before it
        "*": "{*}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "±": r"$\pm$",
        "α": r"$\alpha$",
        "–": "--",
    }
)
_OPENING_QUOTE = re.compile(r'(?<![^\s(\[])"')


def as_latex(table: Table, remarks: Sequence[str]) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(_text, cells)) + r" \\"

    def column(index: int, numeric: bool) -> str:
        longest = max(len(row.cells[index]) for row in rows)
        return "r" if numeric else "l" if longest < 45 else r"p{0.35\linewidth}"

    rows = table.rows + table.folded
    caption = " ".join(filter(None, [f"{table.title}.", table.note, *remarks]))
    alignments = "".join(starmap(column, enumerate(table.numeric)))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_text(caption.strip())}}}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *(line(row.cells) for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return _OPENING_QUOTE.sub("``", printable(text)).translate(_SPELLED)
