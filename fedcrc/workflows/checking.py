"""`check`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedcrc.core.structure import concerning, merged
from fedcrc.data.building import Job, score_structures
from fedcrc.data.settings import Files
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.synthetic import Synthetic
from fedcrc.data.tabled import Losses
from fedcrc.errors import FedcrcError, complain, door, gathering, in_python
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.fit import common_profile
from fedcrc.frames import Findings
from fedcrc.report import words
from fedcrc.report.census import census_notes, census_row
from fedcrc.strategies.base import RiskStrategy
from fedcrc.workflows.calibrating import calibrate_tables
from fedcrc.workflows.settings import DEFAULT_ALPHA, Settings
from fedcrc.workflows.what_if import WhatIf

Group = Mapping[str, Sequence[SiteCases]]  # the sites of one calibration, by structure


def check(
    sites: Any,
    strategy: str | RiskStrategy = "hierarchical",
    alpha: float = DEFAULT_ALPHA,
    **settings: Any,
) -> Findings:
    """List every problem in the cases, and show what they hold.

    The calibration is really made, so that `calibrate` cannot find otherwise.

    Args:
        sites: A list of `Site`; or a `Files`, or the path of its folder or manifest. Where
            folders hold several models and none is named, each is checked.
        strategy, alpha, **settings: As in `calibrate`.

    Returns:
        The `problems`, and a row for each site, model and structure.

    Raises:
        FedcrcError: If a setting is not valid, or no site can be found at all.

    Example:
        >>> fedcrc.testing.write_examples("DATA", {"north": 40})
        >>> next(Path("DATA/north/masks").iterdir()).unlink()
        >>> fedcrc.check("DATA").problems[0][-40:]
        'or use the rest with skip_unpaired=True.'
    """
    with door(in_python) as spell, gathering() as problems:
        given = Settings.of(sites, strategy, alpha=alpha, **settings)
        given.validate_single_run()
        if isinstance(data := given.sites, Losses):
            raise FedcrcError("check is for masks and maps. `fedcrc calibrate` checks a table.")
        if isinstance(data, Synthetic):
            raise FedcrcError("check is for your own files. Add data=folders data.root=DIR.")
        each = isinstance(data, Files) and not (data.named_models or data.own_models)
        groups = [given.find(given.strategy.ensemble or each)]
        if each and not given.strategy.ensemble and len(models := _models(groups[0])) > 1:
            problems.clear()  # each model's are found again
            groups = [replace(given, sites=replace(data, model=m)).find(False) for m in models]
        found = inspected(groups, given)
        return replace(found, problems=list(map(spell, found.problems)))


def _models(group: Group) -> tuple[str, ...]:
    return next(iter(group.values()))[0].inputs.models


def inspected(groups: Sequence[Group], given: Settings, alone: bool = False) -> Findings:
    """A site `alone` may yet borrow from others."""
    warnings: list[str] = []
    rows, notes = [], []
    with gathering() as problems:
        for group in groups:
            questions = given.questions(len(_models(group)))
            (scoring,) = {question.scope.scoring for question in questions.values()}
            tables = score_structures(
                {name: Job(sites, [scoring]) for name, sites in group.items()}
            )
            made: Mapping[str, Calibration] = {}
            try:
                for name, own in tables.items():
                    with concerning(name, group):
                        common_profile(
                            {n: t[scoring].profile for n, t in own.items()}, given.own_models
                        )
                if not problems and (not alone or any(sites[0].cases for sites in group.values())):
                    made = calibrate_tables(given, questions, tables).structures
            except FedcrcError as error:
                complain(*error.args)
            remarks: dict[str, list[str]] = {name: [] for name in group}
            for name, sites in group.items():
                for site in sites:
                    table, loss = tables[name][site.name][scoring], questions[name].scope.loss
                    rows.append(census_row(site, table, made.get(name), loss))
                    remarks[name] += census_notes(site, rows[-1]["specks"], loss)
                if name in made:
                    remarks[name] += WhatIf.of(given, questions[name], tables[name]).advice(
                        made[name]
                    )
            notes += merged(remarks)
            warnings += map(words.too_large_of, made.values())
        texts = [list(filter(None, dict.fromkeys(own))) for own in (notes, warnings, problems)]
        problems.clear()  # they are the result
    return Findings(rows, texts[0], texts[1], texts[2])
