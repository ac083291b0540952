"""Where results go. Earlier ones are never overwritten."""

import csv
import io
import os
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from fedcrc.core.structure import merged
from fedcrc.errors import FedcrcError, public
from fedcrc.federation.calibration import CALIBRATION_FILE
from fedcrc.federation.multi import AnyCalibration
from fedcrc.federation.results import RESULT_FILE, Result, Run, new_result, opened
from fedcrc.frames import Rows
from fedcrc.storage import write_text
from fedcrc.workflows.staging import staged

if TYPE_CHECKING:
    from fedcrc.workflows.settings import Settings

OUTPUTS = Path("outputs")
_RESULTS = {CALIBRATION_FILE, RESULT_FILE, "report.html", "figures", "resolved.yaml"}
_OF_A_SWEEP = {"summary.csv", "sweep.csv", "sites.csv", "batches"}


def new_folder(command: str) -> Path:
    return OUTPUTS / f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def out_folder(out: object, must_be_empty: bool = False) -> Path:
    """The folder to write to, which is not made yet."""
    if out in (None, ""):
        raise FedcrcError("out must name a folder.")
    folder = Path(str(out)).expanduser()
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise FedcrcError(f"out={out} cannot be a folder, because {nearest} is a file.")
    if not os.access(nearest, os.W_OK):
        raise FedcrcError(f"out={out} cannot be written, because {nearest} is read-only.")
    _refuse_taken(folder, must_be_empty)
    return folder


def writing_to(folder: Path, must_be_empty: bool = False) -> AbstractContextManager[Path]:
    """A draft of `folder`. Another run may have taken that since `out_folder` looked."""
    return staged(folder, lambda: _refuse_taken(folder, must_be_empty))


def _refuse_taken(folder: Path, must_be_empty: bool) -> None:
    held = sorted(path.name for path in folder.glob("[!.]*"))
    if clash := [name for name in held if must_be_empty or name in _RESULTS | _OF_A_SWEEP]:
        what = "a sweep of other settings, or of another fedcrc" if "batches" in held else clash[0]
        raise FedcrcError(f"out={folder} already holds {what}. Give a new or empty folder.")


def described(calibration: AnyCalibration, given: Settings | None = None) -> Result:
    """A calibration, with its figures on the cases that it was made from."""
    from fedcrc.federation.judging import judge  # SciPy is slow to import

    every, runs = calibration.structures, []
    for name, made in every.items():
        rule = {"strategy": made.strategy, "alpha": made.alpha}
        labels = (
            given.labels(name) if given else rule | ({"structure": name} if len(every) > 1 else {})
        )
        judged = judge(made, made.figures, structures=len(every))
        runs.append(Run(labels, made.with_cases({}), *judged, by_review=made.by_review))
    more: Any = {"curves": {name: made.curves for name, made in every.items()}}
    more["notes"] = tuple(merged({name: made.notes for name, made in every.items()}))
    return (given.result if given else new_result)("calibrate", runs, **more)


def write_result(result: Result, settings: Sequence[Settings], draft: Path) -> None:
    from fedcrc.report.page import write_page  # matplotlib is slow to import

    write_typed(settings, draft)
    result.save(draft)
    write_page(result, draft)


def write_typed(settings: Sequence[Settings], folder: Path) -> None:
    """One YAML document per configuration of a command. Each runs again with `--config`."""
    if documents := [one.typed for one in settings if one.typed]:
        style: Any = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True}
        text = yaml.dump_all(documents, Dumper=yaml.CSafeDumper, **style)
        write_text(folder / "resolved.yaml", text)


def write_csv(path: Path, rows: Rows) -> None:
    def cell(value: object) -> object:
        """An apostrophe keeps a spreadsheet from running text as a formula."""
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"
        return int(value) if isinstance(value, bool) else value

    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([map(cell, rows[0]), *(map(cell, row.values()) for row in rows)])
    write_text(path, text.getvalue())


@public
def write_report(
    result: Result | AnyCalibration | str | Path,
    out: str | Path | None = None,
    *,
    pdf: bool = False,
    latex: bool = False,
) -> Path:
    """Draw `report.html`, with each of its figures in `figures/`.

    Args:
        result: A `Result` or a `Calibration`; or a stored `result.json`, or its folder. A
            calibration that was loaded has its levels, and no figures or curves.
        out: A folder that holds no results yet. By default, that of the stored result.
        pdf: Whether to write the figures as PDF too, beside SVG.
        latex: Whether to write each table as LaTeX too, in `tables/`.

    Returns:
        The page's path.

    Raises:
        FedcrcError: If the result cannot be read, or `out` is missing or taken.

    Example:
        >>> calibration = fedcrc.calibrate([fedcrc.testing.example_site("north", 40)])
        >>> fedcrc.write_report(calibration, "run").as_posix()
        'run/report.html'
    """
    from fedcrc.report.page import write_page

    if isinstance(result, AnyCalibration):
        result = described(result)
    if isinstance(result, Result) or out:
        folder = out_folder(out)
    else:
        folder = path if (path := Path(result).expanduser()).is_dir() else path.parent
    result = opened(result, Result)
    with staged(folder) as draft:
        return folder / write_page(result, draft, pdf, latex).name
