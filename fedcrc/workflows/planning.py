"""`plan`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, cast

import numpy as np
from pydantic import Field

from fedcrc.errors import FedcrcError, listed, nearest, public
from fedcrc.frames import Findings
from fedcrc.parallel import tracked
from fedcrc.strategies.base import RiskStrategy
from fedcrc.validation import parse
from fedcrc.workflows.calibrating import scored
from fedcrc.workflows.settings import DEFAULT_ALPHA, Settings
from fedcrc.workflows.what_if import FEWEST, WhatIf

DRAWS = 100
_More = Annotated[list[Annotated[int, Field(ge=1, le=10_000)]], Field(min_length=1, max_length=20)]
_NOTE = (
    "This is a projection, and no promise. Further patients are drawn from the site's own, so it "
    "cannot foresee a failure that none of those shows. From under 30 patients, sizes tend to be "
    "too hopeful."
)


@public
def plan(
    sites: Any,
    strategy: str | RiskStrategy = "hierarchical",
    alpha: float = DEFAULT_ALPHA,
    *,
    site: str | None = None,
    more: int | Sequence[int] | None = None,
    **settings: Any,
) -> Findings:
    """Project what labelling more patients would do for a site, from the cases that it has.

    Args:
        sites, strategy, alpha, **settings: As in `calibrate`. The other sites stay as they are.
        site: Which one to project. By default, each in turn.
        more: The numbers of further patients to try. By default, five that suit the site.

    Returns:
        Rows of a `site`, its `patients` now and the share of them `referred`, a number `more`, its
        chance of being `certified`, and if it is, the median `stretch`, with 80% between
        `stretch_low` and `stretch_high`.

    Raises:
        FedcrcError: With every problem in the cases; or if a setting is not valid.

    Example:
        >>> planned = fedcrc.plan([fedcrc.testing.example_site("north", 6)], "local", more=[2, 3])
        >>> planned.to_frame().certified.tolist()
        [0.0, 0.0, 1.0]
    """
    given = Settings.of(sites, strategy, alpha=alpha, **settings)
    given.validate_single_run()
    if more is not None:
        more = parse(cast(Any, _More), [more] if isinstance(more, int) else more, "more")
    questions, tables = scored(given)
    rows, few = [], []
    for structure, question in questions.items():
        what_if = WhatIf.of(given, question, tables[structure])
        if site is not None and (site := str(site)) not in what_if.tables:
            raise FedcrcError(f"There is no site {site}. {nearest(site, what_if.tables)}")
        asked = [name for name in what_if.tables if site in (None, name)]
        names = list(filter(what_if.can_project, asked))
        few += [f"{name} {structure}".strip() for name in asked if name not in names]
        for name in tracked(names, len(names), "Projecting"):
            about: dict[str, Any] = {"structure": structure} if structure else {}
            about |= {"site": name, "patients": len(np.unique(what_if.tables[name].patients))}
            about |= {"referred": what_if.referred(name)}
            counts = [0, *(more or what_if.usual_more(name))]
            rows += [about | asdict(one) for one in what_if.projected(name, counts, DRAWS)]
    lack = (
        f"A projection needs {FEWEST} labelled patients who have the structure and are not "
        f"referred. There are fewer at: {listed(few)}."
    )
    if not rows:
        raise FedcrcError(lack)
    return Findings(rows, [_NOTE], ([lack] if few else []))
