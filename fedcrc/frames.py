"""Results as tables: a pandas frame on request, and HTML in a notebook."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

Rows = list[dict[str, Any]]
_SHOWN = {"index": False, "max_rows": 60, "na_rep": ""}


class Tabular:
    """A subclass gives `_rows`, and the `_caption` that must be read with them."""

    _rows: Callable[[], Rows]
    _caption: Callable[[], list[str]]

    def to_frame(self) -> "DataFrame":  # noqa: UP037
        """The table, as a pandas frame."""
        return frame_of(self._rows())

    def _repr_html_(self) -> str:
        lines = "".join(f"<p>{html.escape(line)}</p>" for line in self._caption() if line)
        return f"{lines}{frame_of(self._rows()).dropna(axis=1, how='all').to_html(**_SHOWN)}"

    def __repr__(self) -> str:
        table = frame_of(self._rows()).dropna(axis=1, how="all").to_string(**_SHOWN)
        return "\n".join([*filter(None, self._caption()), table])


def frame_of(rows: Rows) -> DataFrame:
    import pandas  # it is slow to import, and no command needs it

    return pandas.DataFrame(rows)


@dataclass(frozen=True, repr=False)
class Findings(Tabular):
    """What `check`, `apply`, `overlay` or `plan` found. `to_frame()` gives its table.

    Attributes:
        rows: A dict for each site that was checked, each file that was written, or each projection.
        notes: What to know beside them.
        warnings: What needs a look, such as outlines too large to be of use.
        problems: From `check`: each thing that would stop a calibration, with its remedy.
        drift: From `apply`: whether the cases no longer look like the calibrated ones.

    Raises:
        Nothing of its own.

    Example:
        >>> findings = fedcrc.check([fedcrc.testing.example_site("north", 40)])
        >>> findings.problems, findings.to_frame().cases.tolist()
        ([], [40])
    """

    rows: Rows
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    drift: bool = False

    def _rows(self) -> Rows:
        return self.rows

    def _caption(self) -> list[str]:
        return list(dict.fromkeys([*self.problems, *self.warnings, *self.notes]))
