"""`overlay`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from fedcrc.core.table import Measure
from fedcrc.data.finding import find_site
from fedcrc.data.settings import Files
from fedcrc.data.structures import readings_as
from fedcrc.errors import FedcrcError, listed, public
from fedcrc.federation.calibration import pick, site_outline
from fedcrc.federation.drawing import calibrated_inputs
from fedcrc.federation.fit import require_fit
from fedcrc.federation.multi import CALIBRATIONS, AnyCalibration, selected
from fedcrc.federation.results import opened
from fedcrc.frames import Findings
from fedcrc.parallel import tracked
from fedcrc.report import words
from fedcrc.validation import parse
from fedcrc.workflows.applying import refuse_other_site
from fedcrc.workflows.evaluating import score_new
from fedcrc.workflows.output import out_folder, writing_to
from fedcrc.workflows.settings import source_of


@public
def overlay(
    calibration: AnyCalibration | str | Path,
    files: Files | str | Path,
    out: str | Path,
    site: str | None = None,
    *,
    count: int = 6,
    new_site: bool = False,
    structure: str | None = None,
    **reading: Any,
) -> Findings:
    """At a site, draw the cases with the most missed. The pictures show patients' data.

    Args:
        calibration: A `Calibration`, or its file or folder.
        files: The site's labelled cases: a `Files`, or the path of its folder or manifest.
        out: A new or empty folder for the PNGs.
        site, new_site: As in `apply`.
        structure: Which of several to draw.
        count: How many cases to draw, up to 999.
        **reading: Fields of `Files`.

    Returns:
        A row for each picture, with its `file`, and its case's `fnr` and `stretch`.

    Raises:
        FedcrcError: If the site is uncertified, or the cases are unlike the calibrated ones.

    Example:
        >>> fedcrc.testing.write_examples("DATA", {"north": 40})
        >>> len(fedcrc.overlay(fedcrc.calibrate("DATA"), "DATA", out="worst", count=2).rows)
        2
    """
    count = parse(cast(Any, Annotated[int, Field(ge=1, le=999)]), count, "count")
    if not isinstance(data := source_of(files, reading), Files):
        raise FedcrcError("Overlays show a site's own files. Add data=folders data.root=DIR.")
    whole = opened(calibration, *CALIBRATIONS)
    stored, *others = selected(whole, structure).values()
    if others:
        raise FedcrcError(f"Add structure=NAME, one of: {listed(whole.structures)}.")
    part, (name, own) = stored.structure, stored.certified(site, new_site)
    data = readings_as(data, calibrated_inputs(whole.structures))[part]
    data, calibration = data.as_calibrated(own.new_inputs), replace(stored, sites={name: own})
    if data.root and name in stored.sites:
        refuse_other_site(data.place("root"), name, stored.sites, own.inputs)
    folder, found = out_folder(out, must_be_empty=True), find_site(data, name)
    if not found.cases:
        raise FedcrcError(f"Site {name} has no masks, so nothing can be shown as missed.")
    (table,) = score_new({part: calibration}, {part: [found]}, data.own_models)[part][name].values()
    require_fit(calibration, own, table.profile, f"site {name}", data.own_models)
    cases, at = found.originals, pick(calibration, calibration.scoring, name)
    by_case = replace(table, patients=np.arange(len(cases)))
    first: Measure = "lesions" if stored.loss.name == "lesions" else "voxels"
    measures: tuple[Measure, ...] = (first, "voxels", "stretch")
    loss, fnr, stretch = (by_case.measure(m, loss=stored.loss)[:, at[0], at[1]] for m in measures)
    covered = ~table.empty & ~(stored.review.refers(table.doubts) if stored.review else np.False_)
    worst = [i for i in np.lexsort((-stretch, -fnr, -loss)) if covered[i]][:count]
    rows, doubts = [], []
    with writing_to(folder, must_be_empty=True) as draft:
        from fedcrc.report.overlay import save_overlay  # a refusal needs no matplotlib

        for rank, i in enumerate(tracked(worst, len(worst), "Drawing"), 1):
            case, seen = cases[i], {"fnr": fnr[i], "stretch": stretch[i]}
            stem = re.sub(r"[^\w.-]", "_", case.name)[:50]
            file = f"{rank:0{len(str(len(worst)))}}-{stem}.png"
            if not save_overlay(case, calibration, draft / file, **seen) and case.image:
                doubts += [f"{case.image} cannot be read or lined up, so the prediction is shown."]
            rows.append({"case": case.name, "file": str(folder / file), **seen})
    if referred := len(table.doubts) - len(table.kept(stored.review).doubts):
        doubts.append(f"Left out, as referred for review: {words.plural(referred, 'case')}.")
    doubts.append("The pictures show patients' data. Keep them at the site.")
    notes = [
        f"Wrote the worst {len(rows)} of {words.plural(len(fnr), 'case')} to {folder}.",
        f"The outline is that of site {name}: {site_outline(calibration, own)}.",
    ]
    return Findings(rows, notes, doubts)
