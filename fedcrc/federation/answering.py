"""A site turns its case table into the summaries that it is asked for, and nothing else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import get_args

import numpy as np

from fedcrc.core.doubt import doubt_counts
from fedcrc.core.levels import Floats
from fedcrc.core.loss import Loss
from fedcrc.core.table import CaseTable, Measure, Profile, Summary, defined, mean_of
from fedcrc.errors import FedcrcError
from fedcrc.federation.betting import verdict
from fedcrc.federation.calibration import Calibration, Figure, Pick, pick
from fedcrc.federation.deciding import Question, calibration_of, sized, summaries_of, without_level
from fedcrc.federation.replies import Header, RefusedError, Reply
from fedcrc.federation.requests import (
    DOUBT_COUNTS,
    Assess,
    CrossValidate,
    Deliver,
    ForHospitals,
    Part,
    Request,
    Scope,
    Summarise,
    parts_of,
)
from fedcrc.federation.rounding import rounded
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import TIE, first_level, local_bounds
from fedcrc.strategies.registry import NAMES, build_strategy, is_sealable
from fedcrc.strategies.shrinkage import cross_validate
from fedcrc.validation import parse, plain

Measures = Callable[[Measure], Floats]  # (patients, trajectories, levels), NaN where undefined
_SIZES: tuple[Measure, ...] = ("stretch", "fpr")
Thin = Callable[[CaseTable], CaseTable]
Own = Mapping[str, RiskStrategy]  # whose summary each of these needs is


def answer(
    request: Request,
    site: str,
    table_of: Callable[[Scope], CaseTable],
    min_cases: int = 0,
    own: Own | None = None,
    losses: Mapping[str, Loss] | None = None,
    thin: Thin = lambda table: table,
) -> Reply:
    """With fewer than `min_cases` patients with the structure, a site sends no summary.

    Such a site still works out its own `result`, which a real one takes out of the reply.
    `own` and `losses` are users' code, which only a simulated site holds. Only a deployed one
    has reason to `thin` its patients.
    """
    if isinstance(request, ForHospitals):
        raise RefusedError("request", f"{request.action} is for deployed sites only")
    parts = parts_of(request)
    return Reply.of(
        [_part(p, site, table_of(p.scope), min_cases, own or {}, losses or {}, thin) for p in parts]
    )


def measures_of(table: CaseTable, scope: Scope) -> Measures:
    loss, measured = scope.loss, cache(partial(table.measure, empty=scope.empty, loss=scope.loss))
    return lambda name: measured(loss.name if name == "loss" and not loss.is_own else name)


def _part(
    request: Part,
    site: str,
    whole: CaseTable,
    min_cases: int,
    own: Own,
    losses: Mapping[str, Loss],
    thin: Thin,
) -> Reply:
    scope = request.scope
    if scope.loss.is_own and scope.loss.name not in losses:
        raise RefusedError("request", "this site runs only the built-in losses")
    table = thin(kept := whole.kept(scope.review))
    header = Header(site, scope, getattr(request, "alpha", None), table.profile)
    if len(whole.ill) >= min_cases:
        thinned = len(kept.ill) - len(table.ill)
        header = replace(header, referred=whole.referred(scope.review), thinned=thinned)
    if scope.loss.is_own:
        scope = replace(scope, loss=replace(scope.loss, function=losses[scope.loss.name].function))
    measures = measures_of(table, scope)
    loss = defined(measures("loss"))
    count = len(loss)
    # Without the structure, it would still send its counts, digest and spacings.
    patient_count = len(table.ill) if count else len(np.unique(table.patients))
    withheld = bool(len(table.patients) and patient_count < min_cases)
    cases, empty = len(table.patients), int(table.empty.sum())
    header = replace(header, count=count, cases=cases, empty=empty, digest=whole.digest)
    header, result = replace(header, withheld=withheld), None
    if isinstance(request, Deliver) and request.totals is not None:
        result = _from_totals(request, header, measures, known_figures(request.needs, table))
    elif isinstance(request, Deliver) and withheld:
        result = _confirmed(request, measures)
    if withheld:
        return Reply(
            replace(header.bare(), referred=header.referred, thinned=header.thinned, result=result)
        )
    header = replace(header, result=result)
    if not count:
        return Reply(header)
    if isinstance(request, Summarise):
        needs = [need for need in request.needs if need != DOUBT_COUNTS]
        curves = summarise(needs, request.alpha, measures, rounded, own)
        if DOUBT_COUNTS in request.needs:
            curves[DOUBT_COUNTS] = doubt_counts(whole.doubts, whole.empty)
        return Reply(header, curves)
    if isinstance(request, CrossValidate):
        stretch = np.nan_to_num(measures("stretch")[~np.isnan(measures("loss")[:, 0, 0]), 0])
        return Reply(header, rounded(cross_validate(request.folds, loss[:, 0], stretch), count))
    picks = (
        request.picks
        if isinstance(request, Assess)
        else [_level(result or request.calibration, scope)]
    )
    arrays = figures_at(measures, known_figures(request.needs, table), picks)
    if isinstance(request, Assess) and request.alpha:
        finding, more = verdict(loss[:, picks[0][0], picks[0][1]], request.alpha, request.sites)
        header = replace(header, finding=finding, more=more)
    return Reply(header, rounded(arrays, count))


def _level(made: Calibration, scope: Scope) -> Pick:
    (name,) = made.sites
    return pick(made, scope.scoring, name)


def _from_totals(
    request: Deliver, header: Header, measures: Measures, needs: Sequence[Figure]
) -> Calibration:
    """The site's own calibration. No word of its promise is the coordinator's."""
    sent, scope = request.calibration, request.scope
    ((name, entry),) = sent.sites.items()
    if sent.strategy not in NAMES or not is_sealable(
        rule := build_strategy(sent.strategy, sent.options)
    ):
        raise RefusedError("request", "that strategy cannot be worked out from totals")
    means = summarise(rule.needs, sent.alpha, measures, rounded, {}) if header.count else {}
    question = Question(
        sent.alpha, scope, partial=request.partial, privacy=sent.privacy, noise_seed=sent.noise_seed
    )
    common = Profile((header.profile or entry).inputs, sent.unit, kind=entry.kind)
    try:
        sites = summaries_of({name: Reply(header, means)}, scope.scoring, request.totals)
        with np.errstate(divide="raise", invalid="raise"):
            made = calibration_of(rule, question, sites, {name: header}, common)
        made = parse(Calibration, plain(made))  # as it will be stored: in range, and with no NaN
    except (KeyError, ValueError, ArithmeticError) as error:
        raise RefusedError("request", f"no sites have such totals: {error!r:.200}") from None
    figures = figures_at(measures, needs, [_level(made, scope)]) if header.count else {}
    return replace(made, sites={name: sized(made.sites[name], rounded(figures, header.count))})


def _confirmed(request: Deliver, measures: Measures) -> Calibration:
    """A level that was made without the site's cases, unless they fail it."""
    made, loss = request.calibration, defined(measures("loss"))
    (name,), (along, level) = made.sites, _level(made, request.scope)
    if not len(loss) or loss[:, along, level].mean() <= made.alpha + TIE:
        return made
    reason = "its own cases do not confirm the borrowed level; more labelled cases would help"
    return replace(made, sites={name: without_level(made.sites[name], reason)})


def summarise(
    needs: Sequence[str],
    alpha: float | None,
    measures: Measures,
    rounding: Callable[[dict[str, Floats], int], dict[str, Floats]],
    own: Own,
) -> dict[str, Floats]:
    loss = defined(measures("loss"))
    means = {"risk": loss.mean(axis=0)}
    if "square" in needs:
        means["square"] = (loss**2).mean(axis=0)
    means |= {need: mean_of(defined(measures(need))) for need in _SIZES if need in needs}
    arrays = rounding(means, len(loss))
    arrays |= own_summaries({need: own[need] for need in needs if need in own}, loss)
    if "local_level" in needs:
        if alpha is None:
            raise RefusedError("request", "local_level needs alpha")
        bounds = local_bounds(np.array([len(loss)]), arrays["risk"][:1])
        arrays["local_level"] = first_level(bounds, alpha).astype(float)
    return {need: arrays[need] for need in needs}


def own_summaries(own: Own, loss: Floats) -> dict[str, Floats]:
    """Each with shape (trajectories, levels). They are for simulation, and are not rounded."""
    arrays = {}
    for need, strategy in own.items():
        name = need.partition(".")[2]
        given = [strategy.summarise(along.copy()) for along in loss.swapaxes(0, 1)]
        curves = np.array([isinstance(one, Mapping) and one.get(name) for one in given], float)
        taken = isinstance(given[0], Mapping) and given[0].keys() & get_args(Summary)
        if taken or curves.shape != loss.shape[1:] or not np.isfinite(curves).all():
            raise FedcrcError(
                f"{type(strategy).__name__}.summarise must give {{{name!r}: curve}} and no "
                f"built-in name, with {loss.shape[2]} finite numbers, even for one patient."
            )
        arrays[need] = curves
    return arrays


def known_figures(needs: Sequence[Figure], table: CaseTable) -> list[Figure]:
    """A table of losses says nothing of lesions, or of the rest of the image."""
    unknown = ("lesions", "specks", "fpr", "dice", "iou") if table.profile.inputs.tabled else ()
    return [need for need in needs if need not in unknown]


def figures_at(
    measures: Measures, needs: Sequence[Figure], picks: Sequence[Pick]
) -> dict[str, Floats]:
    """Each figure at each (trajectory, level)."""
    trajectories, levels = np.array(picks, np.int64).reshape(-1, 2).T
    loss = defined(measures("loss"))
    if np.any(trajectories >= loss.shape[1]) or np.any(levels >= loss.shape[2]):
        raise RefusedError("request", "no such level")
    arrays: dict[str, Floats] = {}
    for need in needs:
        if need == "p90":
            arrays[need] = np.quantile(defined(measures("voxels"))[:, trajectories, levels], 0.9, 0)
        elif need == "missed" or need == "specks":
            arrays[need] = defined(measures(need))[:, trajectories, levels].sum(axis=0)
        elif need == "volume":
            volumes = defined(measures(need))
            if len(volumes) == len(defined(measures("missed"))):  # every case has a spacing
                arrays[need] = mean_of(volumes)[trajectories, levels]
        else:
            # Averaged before it is picked, so that a figure does not depend on the other picks.
            values = (
                loss if need == "risk" else defined(measures("voxels" if need == "fnr" else need))
            )
            arrays[need] = mean_of(values)[trajectories, levels]
    return arrays
