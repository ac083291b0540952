"""A real site's copy of a calibration: what it checks, and what it keeps."""

from dataclasses import replace

from fedcrc.core.kinds import Kind
from fedcrc.core.levels import build_levels
from fedcrc.core.table import CaseTable, defined
from fedcrc.errors import FedcrcError
from fedcrc.federation.answering import figures_at, measures_of
from fedcrc.federation.calibrating import own_part
from fedcrc.federation.calibration import MISSED, Calibration, pick
from fedcrc.federation.deciding import level_at, sized, without_level
from fedcrc.federation.replies import RefusedError, Reply
from fedcrc.federation.requests import Deliver, Scope
from fedcrc.federation.rounding import rounded
from fedcrc.strategies.choice import first_level


def check_level(request: Deliver, table: CaseTable) -> None:
    """Refuse a calibration that is not one level of this site's own sets."""
    calibration, scope, profile = request.calibration, request.scope, table.profile
    if len(calibration.sites) != 1 or calibration.new_site or calibration.candidates:
        raise RefusedError("request", "the calibration is not for one site")
    ((name, own),) = calibration.sites.items()
    scoring = scope.scoring
    if (
        (calibration.sets, calibration.grid) != (scoring.sets, scoring.grid)
        or (calibration.empty, calibration.loss) != (scope.empty, scope.loss)
        or (calibration.structure, calibration.review) != (scope.structure, scope.review)
        or own.trajectory not in scoring.trajectories
        or (profile.unit is not None and profile.unit != calibration.unit)
        or (calibration.unit is None) != (scoring.sets.name == "threshold")
        or own.inputs.hard != profile.inputs.hard
    ):
        raise RefusedError("request", "the calibration is for other sets than this site's")
    try:
        pick(calibration, scoring, name)
    except FedcrcError as error:
        raise RefusedError("request", str(error)) from None


def own_copy(request: Deliver, reply: Reply, table: CaseTable) -> Calibration:
    """The calibration with this site's own account of its cases and inputs."""
    header, made = reply.header, reply.header.result or request.calibration
    ((name, own),) = made.sites.items()
    if request.totals is None:
        if (own.digest, own.n, own.withheld) != (header.digest, header.count, header.withheld):
            raise RefusedError("moved", "the calibration was made from other cases than these")
        own = sized(own, reply.arrays)
    kind = table.profile.kind
    if not header.count and len(own.kind.gradings) == len(table.profile.inputs.models):
        kind = Kind.of_all([kind, own.kind])  # its level rests on the other sites' cases
    sites = {header.site: replace(own, inputs=table.profile.inputs, kind=kind)}
    made = replace(own_part(made, name), sites=sites, structure=table.profile.inputs.structure)
    return made.with_cases({header.site: table})


def passed_by_own_cases(made: Calibration, scope: Scope, table: CaseTable) -> Calibration:
    """A level that the site's own cases fail gives way to the first larger one that they pass.

    A larger set misses no more, so whatever was promised of the smaller one holds for it too.
    """
    ((name, own),) = made.sites.items()
    measures = measures_of(table.kept(scope.review), scope)
    if not own.threshold or not len(loss := defined(measures("loss"))):
        return made
    along, given = pick(made, scope.scoring, name)
    if (first := int(first_level(loss[:, along].mean(axis=0), made.alpha))) <= given:
        return made
    levels = build_levels(made.sets, made.grid, made.unit, own.inputs.hard)
    threshold, margin = level_at(levels, first)
    if threshold is None:
        own = without_level(own, "its own cases fail every set short of the whole image")
    else:
        figures = figures_at(measures, ("stretch", *MISSED), [(along, first)])
        own = replace(own, threshold=threshold, margin=margin, basis="borrowed")
        own = sized(own, rounded(figures, len(loss)))
    return replace(made, sites={name: replace(own, raised=True)})
