"""`calibrate`."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedcrc.core.table import Tables
from fedcrc.data.building import Job, score_structures
from fedcrc.errors import FedcrcError, public
from fedcrc.federation.calibrating import calibrate_structures
from fedcrc.federation.deciding import Question
from fedcrc.federation.multi import AnyCalibration, combined
from fedcrc.federation.requests import run_name
from fedcrc.strategies.base import RiskStrategy
from fedcrc.workflows.output import described, new_folder, out_folder, write_result, writing_to
from fedcrc.workflows.settings import DEFAULT_ALPHA, Settings, labelled
from fedcrc.workflows.what_if import WhatIf


@public
def calibrate(
    sites: Any = None,
    strategy: str | RiskStrategy = "hierarchical",
    alpha: float = DEFAULT_ALPHA,
    *,
    out: str | Path | None = None,
    **settings: Any,
) -> Any:
    """Find each site's outline, from all of its cases.

    Args:
        sites: A list of `Site`; a `Files`, or the path of its folder or manifest; or a
            `Synthetic`. None with `engine="deployed"`.
        strategy: A `RiskStrategy`, or its name.
        alpha: The mean loss that is allowed. By default, that is the share of voxels missed.
        out: A new folder for `calibration.json`, `result.json` and `report.html`. By default
            nothing is written, except by a deployed run, which must be stored to go live.
        **settings: As in `Settings`, such as `loss`, `review` and `structures`.

    Returns:
        A `Calibration`; for several structures, a `MultiCalibration`.

    Raises:
        FedcrcError: With every problem in the cases; or if a setting is not valid, a site fails,
            or `out` holds earlier results.

    Example:
        >>> from fedcrc.testing import example_site
        >>> sites = [example_site("north", 60), example_site("east", 4)]
        >>> calibration = fedcrc.calibrate(sites, strategy="local", alpha=0.1)
        >>> calibration.sites["east"].reason
        'this strategy needs 9 cases at alpha = 0.1, and there are 4'
    """
    given = Settings.of(sites, strategy, alpha=alpha, **settings)
    given.validate_single_run()
    if given.engine.name == "deployed":
        return _across_silos(given, out_folder(out or new_folder("calibrate")))
    folder = out_folder(out) if out else None
    questions, tables = scored(given)
    calibration = calibrate_tables(given, questions, tables)
    if folder:
        advised = []
        for name, made in calibration.structures.items():
            what_if = WhatIf.of(given, questions[name], tables[name])
            notes = tuple(what_if.advice(made))
            advised.append(replace(made, by_review=what_if.by_review(), notes=notes))
        _store(given, folder, calibration := combined(advised))
    return calibration


def scored(given: Settings) -> tuple[dict[str, Question], dict[str, Tables]]:
    """By structure."""
    inputs = labelled(found := given.find(given.strategy.ensemble), given.own_models)
    questions = given.questions(len(inputs.models), inputs.hard)
    jobs = {name: Job(found[name], [one.scope.scoring]) for name, one in questions.items()}
    return questions, score_structures(jobs, given.engine.spread)


def calibrate_tables(
    given: Settings, questions: Mapping[str, Question], tables: Mapping[str, Tables]
) -> AnyCalibration:
    """Sites score their cases before the federation starts, as deployed sites do."""
    scopes = [question.scope for question in questions.values()]
    with given.engine.federation(tables, given.min_cases, [given.strategy], scopes) as ask:
        made = calibrate_structures(ask, given.strategy, list(questions.values()))
    return combined(
        one.with_cases({name: own[scope.scoring] for name, own in tables[scope.structure].items()})
        for one, scope in zip(made, scopes, strict=True)
    )


def _store(given: Settings, folder: Path, calibration: AnyCalibration) -> None:
    with writing_to(folder) as draft:
        calibration.save(draft)
        write_result(described(calibration, given), [given], draft)


def _across_silos(given: Settings, folder: Path) -> AnyCalibration:
    """No hospital's calibration changes before the run is stored here, or at all in a trial."""
    from fedcrc.deployment.engine import commit, coordinator_of, deliver, hospitals

    if given.sites is not None or given.min_cases:
        raise FedcrcError(
            "With engine=deployed each hospital sets its own data and min_cases. Leave them out."
        )
    if getattr(given.strategy, "n0", None) == "loso":
        raise FedcrcError(
            "strategy.n0=loso asks about subsets of a site's cases, which a deployed site "
            "refuses. Give n0 as a number, such as one that `fedcrc simulate` chose."
        )
    questions = given.questions_for_real_sites()
    run, stored = None if given.trial else run_name(datetime.now(UTC)), False
    try:
        with hospitals(given.engine) as sites:
            roster = coordinator_of(given.engine).federation.sites
            made = deliver(sites, roster, given.strategy, questions, run)
            _store(given, folder, combined(made))
            stored = bool(run)
            notes = tuple(commit(sites, run)) if run else ()
            return combined(replace(own, notes=notes) for own in made)
    except (FedcrcError, KeyboardInterrupt) as error:
        if stored:
            error.add_note(
                f"The run is stored in {folder}, but some hospitals may not have heard. Run the "
                "command again, with a new out, to bring every hospital into line."
            )
        elif isinstance(error, KeyboardInterrupt):
            error.add_note("No hospital's calibration has changed.")
        raise
