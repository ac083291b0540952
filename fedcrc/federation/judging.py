"""How calibrations fare on cases that they have not seen. With few, much of that is noise."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import get_args

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.core.structure import concerning
from fedcrc.core.table import CaseTable, defined
from fedcrc.federation.answering import figures_at, known_figures, measures_of
from fedcrc.federation.calibration import DOUBT, Calibration, Figure, Figures, Pick, pick
from fedcrc.federation.fit import require_fit
from fedcrc.federation.replies import Ask, Header, Reply, ask_each
from fedcrc.federation.requests import Assess, Scope
from fedcrc.federation.results import SiteResult, Verdict
from fedcrc.federation.rounding import STEP
from fedcrc.strategies.choice import TIE
from fedcrc.strategies.p_values import hinge, holm


def held_out(
    table: CaseTable, site: str, scope: Scope, picks: Sequence[Pick]
) -> dict[Pick, Figures]:
    """The simulator's own, exact figures on the patients that a site did not calibrate on."""
    assert scope.split
    part = table.part(scope.split, site, held_out=True)
    measures = measures_of(part.kept(scope.review), scope)
    if not (count := len(defined(measures("loss")))):
        return {}
    header = Header(site, count=count, referred=part.referred(scope.review))
    reply = Reply(header, figures_at(measures, known_figures(get_args(Figure), table), picks))
    return {at: reply.figures(i) for i, at in enumerate(picks)}


def evaluate_sites(
    ask: Ask, calibrations: Mapping[str, Calibration], own_models: bool = False
) -> dict[str, dict[str, Figures]]:
    """By structure, the figures and finding of each certified site, on the cases it holds now."""
    tests = sum(
        bool(site.threshold) for own in calibrations.values() for site in own.sites.values()
    )
    every = ask_each(ask, [_tests(calibration, tests) for calibration in calibrations.values()])
    figures: dict[str, dict[str, Figures]] = {}
    for (structure, made), replies in zip(calibrations.items(), every, strict=True):
        for name, reply in replies.items():
            assert reply.header.profile
            with concerning(structure, calibrations):
                require_fit(
                    made, made.sites[name], reply.header.profile, f"site {name}", own_models
                )
        figures[structure] = {
            n: reply.figures() for n, reply in replies.items() if reply.header.count
        }
    return figures


def scope_of(made: Calibration) -> Scope:
    return Scope(made.scoring, made.empty, None, made.loss, made.structure, made.review)


def _tests(made: Calibration, tests: int) -> dict[str, Assess]:
    scope = scope_of(made)
    return {
        name: Assess(
            scope,
            get_args(Figure),
            (pick(made, scope.scoring, name),),
            site.digest if site.n else None,
            made.alpha,
            tests,
        )
        for name, site in made.sites.items()
        if site.threshold
    }


Intervals = Mapping[tuple[int, float], tuple[float, float]]  # by count and mean


def intervals(figures: Iterable[Figures]) -> Intervals:
    """95% intervals that hold for any losses in [0, 1], however skewed or few."""
    samples = list({(f.n, f.risk) for f in figures})
    n, mean = np.array(samples).reshape(-1, 2).T
    lows, highs = 1 - _upper(n * (1 - mean), n), _upper(n * mean, n)
    return dict(zip(samples, zip(lows.tolist(), highs.tolist(), strict=True), strict=True))


def _upper(total: Floats, n: Floats) -> Floats:
    """The least risk that the hinge test rejects, rounded up."""
    high = np.ones(len(n))
    for step in 0.5 ** np.arange(1, 15):
        high -= step * (hinge(total, n, high - step) <= DOUBT / 2)
    return high


def judge(
    calibration: Calibration,
    figures: Mapping[str, Figures],
    known: Intervals | None = None,
    truth: Mapping[str, tuple[float, float, float]] | None = None,
    structures: int = 1,
    exact: bool = False,
) -> tuple[dict[str, SiteResult], Verdict]:
    """`truth` is each site's true risk, stretch and FNR. `known` saves working intervals out anew.

    The chance of a false alarm is shared among the run's `structures`. Figures that are `exact`
    are of whole populations, so chance has no part in them.
    """
    alpha, truth, doubt = calibration.alpha, truth or {}, DOUBT / structures
    known, sure = known or {}, {}
    if not exact:
        known = known or intervals(figures.values())
        n, risk = np.array([(f.n, f.risk) for f in figures.values()]).reshape(-1, 2).T
        p = hinge(n * (1 - risk), n, 1 - alpha)
        sure = dict(zip(figures, holm(p, np.full(len(p), doubt / max(len(p), 1))), strict=True))
    sites = {}
    for name in calibration.sites:
        own = figures.get(name)
        sites[name] = SiteResult(
            own,
            known.get((own.n, own.risk)) if own else None,
            own is not None and own.risk > alpha + TIE,
            own.finding == "over" if own and own.finding else bool(sure.get(name)),
            *truth.get(name, (None, None, None)),
        )

    def values(key: str) -> list[float]:
        """None at all if a site withholds its own, since the rest would pass for the whole."""
        given = [getattr(own, key) for own in figures.values()]
        return [] if None in given else given

    def mean(key: str) -> float | None:
        return fmean(values(key)) if values(key) else None

    certified = [own for name, own in figures.items() if calibration.sites[name].threshold]
    total, lost = sum(own.n for own in certified), sum(own.n * own.risk for own in certified)
    at_least = max(lost - STEP * len(certified), 0)  # each site rounds its sum up
    over = [name for name, (true_risk, *_) in truth.items() if true_risk > alpha + TIE]
    patients = {
        name: site.n * (not exact) + (figures[name].n if name in figures else 0)
        for name, site in calibration.sites.items()
    }
    return sites, Verdict(
        sites=len(sites),
        uncertified=sum(site.status == "uncertified" for site in calibration.sites.values()),
        judged=len(figures),
        over=sum(site.over for site in sites.values()),
        beyond_doubt=sum(site.beyond_doubt for site in sites.values()),
        risk=mean("risk"),
        worst_risk=max(values("risk"), default=None),
        fnr=mean("fnr"),
        worst_fnr=max(values("fnr"), default=None),
        lesions=mean("lesions"),
        patients=mean("patients"),
        referred=mean("referred"),
        stretch=mean("stretch"),
        fpr=mean("fpr"),
        dice=mean("dice"),
        iou=mean("iou"),
        p90=mean("p90"),
        missed=int(sum(values("missed"))) if values("missed") else None,
        pooled_risk=lost / total if total else None,
        pooled_fnr=sum(own.n * (own.fnr or 0) for own in certified) / total
        if total and values("fnr")
        else None,
        pooled_beyond_doubt=bool(
            total and not exact and hinge(total - at_least, total, 1 - alpha) <= doubt
        ),
        truly_over=len(over) if truth else None,
        patients_truly_over=sum(map(patients.__getitem__, over)) / sum(patients.values())
        if truth
        else None,
        worst_true_risk=max((risk for risk, _, _ in truth.values()), default=None),
        worst_true_fnr=max((fnr for _, _, fnr in truth.values()), default=None),
        true_stretch=fmean(stretch for _, stretch, _ in truth.values()) if truth else None,
    )
