"""A new case's outline under a calibration, for files and arrays alike."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedcrc.core.case import Inputs, Mask, Voxels
from fedcrc.core.kinds import Kind
from fedcrc.core.structure import concerning, merged
from fedcrc.core.table import Profile
from fedcrc.data.beside import with_versions
from fedcrc.data.building import census_faults
from fedcrc.data.case import Arrays, Case, together
from fedcrc.data.checks.census import Census, Facts, Fault, one_each
from fedcrc.data.formats.stored import Known
from fedcrc.data.settings import NEW_READING, Files
from fedcrc.data.structures import readings_as
from fedcrc.errors import FedcrcError, naming
from fedcrc.federation.calibration import Calibration, SiteCalibration
from fedcrc.federation.fit import require_fit
from fedcrc.federation.rounding import STEP
from fedcrc.strategies.choice import TIE

_CALIBRATED_KEYS = ("data.channels", "data.labels", "data.slices", "data.values=labels")


@dataclass(frozen=True, eq=False)
class Outline:
    """What `Calibration.predict` draws for one case.

    Attributes:
        mask: Booleans, in the shape of the probabilities. If those have several channels, it has
            only their spatial axes.
        millilitres: Its volume; None unless the case is 3-D and has a spacing.
        doubt: From 0 to 1: how much the prediction itself suggests that it has failed.
        review: Whether the case is referred to a person. If so, no promise covers its mask.

    Raises:
        Nothing of its own.

    Example:
        >>> calibration = fedcrc.calibrate([fedcrc.testing.example_site("north", 40)])
        >>> ((probabilities, _),) = fedcrc.testing.example_cases(1, seed=7)
        >>> calibration.predict(probabilities, spacing=(2, 2, 2)).mask.shape
        (24, 24, 24)
    """

    mask: Mask
    millilitres: float | None
    doubt: float
    review: bool


def drawn(calibration: Calibration, site: SiteCalibration, voxels: Voxels) -> Mask:
    """The set that calibration counted at the site's level."""
    from fedcrc.core.sets import outline  # numba is slow to import, and a refusal needs none

    assert site.threshold
    level = site.trajectory, site.threshold, site.margin
    return outline(voxels, *level, calibration.unit)


def _require_approved_level(calibration: Calibration, name: str, site: SiteCalibration) -> None:
    if calibration.trial:
        raise FedcrcError(
            "This calibration is from a trial, so it draws no outlines. Run it without trial, and "
            "use the hospital's own calibration.json."
        )
    losses = {"voxels": site.fnr, "lesions": site.lesions, "patients": site.patients}
    risk = None if calibration.loss.is_own else losses[calibration.loss.name]
    # A stored mean is rounded up, by at most one step in its sum.
    if risk is not None and site.n and risk > calibration.alpha + STEP / site.n + TIE:
        raise FedcrcError(
            f"The own cases of {name} fail this level: their mean loss is {risk:.1%}, and alpha is "
            f"{calibration.alpha:.1%}. At a deployed hospital, use its own calibration.json. "
            "Otherwise calibrate with a strategy that protects each site, such as the default."
        )


def served(
    calibrations: Mapping[str, Calibration], site: str | None, new_site: bool
) -> tuple[str, dict[str, SiteCalibration], list[str]]:
    """The site's name, its level for each structure that is certified, and why others are not."""
    refusals: dict[str, list[str]] = {}
    levels, name = {}, ""
    for structure, calibration in calibrations.items():
        try:
            name, level = calibration.certified(site, new_site)
            _require_approved_level(calibration, name, level)
            levels[structure], refusals[structure] = level, []
        except FedcrcError as error:
            refusals[structure] = [*error.args]
    if not levels:
        raise FedcrcError(*merged(refusals))
    return name, levels, merged(refusals)


@dataclass(frozen=True)
class Drawing:
    """One structure's new cases, with their census still empty."""

    calibration: Calibration
    site: SiteCalibration
    cases: Sequence[Case]
    census: Census

    def require(self, kind: Kind, source: object) -> None:
        now = Profile(self.cases[0].inputs, kind=kind)
        require_fit(self.calibration, self.site, now, str(source))

    def outline(self, case: Case, shared: Known) -> tuple[Facts, Voxels, Outline]:
        from fedcrc.data.checks.survey import survey_maps

        facts = survey_maps(voxels := case.load(shared))
        self.require(self.census.kind_of(facts), case)
        with naming(case):
            mask = drawn(self.calibration, self.site, voxels)
        volume = facts.voxel_ml and facts.voxel_ml * int(np.count_nonzero(mask))
        doubt, review = facts.doubt(self.calibration.unit), self.calibration.review
        return facts, voxels, Outline(mask, volume, doubt, bool(review and review.refers(doubt)))


def outline_all[T](
    drawings: Mapping[str, Drawing],
    keep: Callable[[str, Voxels, Outline], T],
    spread: Callable[..., Iterable[Any]] = map,
    finish: Callable[[Case, dict[str, T]], None] = lambda *_: None,
) -> dict[str, tuple[dict[str, T], Census]]:
    """By structure: `keep` each case's outline, and take the census. It raises unless all fit.

    `finish` is given all that was kept of one case, as soon as that is there.
    """

    def one(structure: str, case: Case, shared: Known) -> tuple[Facts, T] | Fault:
        try:
            facts, voxels, outline = drawings[structure].outline(case, shared)
            return facts, keep(structure, voxels, outline)
        except FedcrcError as error:
            return Fault.of_files(str(error), case.files() or [Path(case.name)])

    def each(group: Mapping[str, Case]) -> dict[str, tuple[Facts, T] | Fault]:
        shared: Known = {}
        done = {structure: one(structure, case, shared) for structure, case in group.items()}
        if kept := {name: own[1] for name, own in done.items() if not isinstance(own, Fault)}:
            finish(next(iter(group.values())), kept)
        return done

    for structure, drawing in drawings.items():  # before any is read
        with concerning(structure, drawings):
            drawing.require(Kind(), drawing.census.place)
    groups = together({structure: drawing.cases for structure, drawing in drawings.items()})
    done = list(zip(groups, list(spread(each, groups)), strict=True))

    found, problems = {}, {}
    for structure, drawing in drawings.items():
        outcomes = {
            group[structure].name: own[structure] for group, own in done if structure in own
        }
        good = {name: own for name, own in outcomes.items() if not isinstance(own, Fault)}
        census = replace(drawing.census, cases={name: facts for name, (facts, _) in good.items()})
        faults = [own for own in outcomes.values() if isinstance(own, Fault)]
        problems[structure] = map(
            _when_set, one_each([*faults, *census_faults(census, drawing.site.kind)])
        )
        found[structure] = {name: kept for name, (_, kept) in good.items()}, census
    if said := merged(problems):
        raise FedcrcError(*said)
    for structure, (_, census) in found.items():
        with concerning(structure, drawings):
            drawings[structure].require(census.kind, census.place)
    return found


def _when_set(problem: str) -> str:
    """A remedy may name a setting that only a calibration takes."""
    if not any(key in problem for key in _CALIBRATED_KEYS):
        return problem
    return (
        f"{problem} How cases are read is set when calibrating, and new ones are read the same "
        "way: give these as the calibrated ones were, or calibrate again."
    )


def calibrated_inputs(calibrations: Mapping[str, Calibration]) -> dict[str, Inputs]:
    """By structure, as far as its sites must agree."""
    return {name: next(iter(own.sites.values())).inputs for name, own in calibrations.items()}


def new_readings(
    levels: Mapping[str, SiteCalibration], data: Files, calibrations: Mapping[str, Calibration]
) -> dict[str, tuple[Inputs, Files]]:
    """As they were calibrated. Only between logits and probabilities may the user choose anew."""
    then = calibrated_inputs(calibrations) | {name: own.inputs for name, own in levels.items()}
    each, readings = readings_as(data, then), {}
    for name, site in levels.items():
        with concerning(name, calibrations):
            now = each[name].as_calibrated(site.inputs)
            activation = now.inputs(site.inputs.models, {}).activation
        values = data.values or site.inputs.values
        readings[name] = replace(site.new_inputs, values=values, activation=activation), each[name]
    return readings


def predict(
    calibrations: Mapping[str, Calibration],
    site: str | None,
    new_site: bool,
    given: Arrays,
    reading: Mapping[str, Any],
) -> dict[str, Outline]:
    _, levels, _ = served(calibrations, site, new_site)
    confined = {} if given.within is None else {"within": "within"}
    data = Files.of({**reading, **confined}, (*NEW_READING, *confined))
    shared: Known = {}
    drawings, shapes = {}, {}
    for name, (inputs, own) in new_readings(levels, data, calibrations).items():
        inputs, arrays = with_versions(inputs, {}, data.model_version), given.of(name, calibrations)
        case, maps = Case.of_arrays("0", arrays, inputs, shared), arrays.probabilities
        census = Census("this call", inputs, own, {})
        drawings[name] = Drawing(calibrations[name], levels[name], [case], census)
        shapes[name] = np.shape(next(iter(maps.values())) if isinstance(maps, Mapping) else maps)

    def shaped(name: str, _: Voxels, outline: Outline) -> Outline:
        fits = math.prod(shapes[name]) == outline.mask.size
        return replace(outline, mask=outline.mask.reshape(shapes[name])) if fits else outline

    return {name: outlines["0"] for name, (outlines, _) in outline_all(drawings, shaped).items()}
