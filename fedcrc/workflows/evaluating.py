"""`evaluate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from fedcrc.core.case import Inputs
from fedcrc.core.loss import loss_of, own_losses
from fedcrc.core.structure import concerning, merged
from fedcrc.core.table import Profile, Tables, case_marks, refuse_own_outlines, unseen
from fedcrc.data.building import Job, Spread, score_structures
from fedcrc.data.finding import for_each, validate_named_cases
from fedcrc.data.settings import Files
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.structures import readings_as
from fedcrc.errors import FedcrcError, listed, public
from fedcrc.federation.calibration import Calibration, Figures, pick
from fedcrc.federation.drawing import calibrated_inputs
from fedcrc.federation.fit import require_fit
from fedcrc.federation.judging import evaluate_sites, judge, scope_of
from fedcrc.federation.multi import CALIBRATIONS, AnyCalibration, selected
from fedcrc.federation.replies import FAILURES
from fedcrc.federation.results import Result, Run, new_result, opened
from fedcrc.flower.engines import Engine
from fedcrc.parallel import threaded
from fedcrc.report.words import plural
from fedcrc.validation import parse
from fedcrc.workflows.output import out_folder, writing_to
from fedcrc.workflows.settings import Settings, Source, sites_in, source_of

Structures = Mapping[str, Calibration]
Tested = tuple[Structures, dict[str, dict[str, Figures]], dict[str, list[str]]]  # with its notes


@public
def evaluate(
    calibration: AnyCalibration | str | Path,
    sites: Any = None,
    *,
    new_site: bool = False,
    engine: Engine | str = "inline",
    out: str | Path | None = None,
    own_models: bool = False,
    structure: str | Sequence[str] | None = None,
    loss: Any = None,
    **reading: Any,
) -> Result:
    """Test a calibration on new labelled cases. Patients that it was calibrated on are left out.

    Args:
        calibration: A `Calibration`, or its file or folder.
        sites: The new cases, as in `calibrate`. Each site's files are read as its own were then.
        new_site: Whether sites that took no part get the level for newcomers.
        engine: An `Engine`, or its name.
        out: A folder for `result.json`. By default nothing is written.
        own_models: Whether the model may have another name than it was calibrated under.
        structure: Which of several to test. By default, all.
        loss: Your own loss, or a list of them, if the calibration has any. No file holds code.
        **reading: Fields of `Files`.

    Returns:
        A row for each site and structure, whose `finding` is "holds", "over" or "unknown"; and an
        `alarm`.

    Raises:
        FedcrcError: If the cases are unlike the calibrated ones, or none can be tested.

    Example:
        >>> calibration = fedcrc.calibrate([fedcrc.testing.example_site("north", 60)])
        >>> later = fedcrc.testing.example_site("north", 200, seed=1)
        >>> result = fedcrc.evaluate(calibration, [later])
        >>> result.to_frame().finding.tolist(), result.alarm
        (['holds'], None)
    """
    given = Settings(source_of(sites, reading), engine=cast(Engine, engine), own_models=own_models)
    folder, whole = out_folder(out) if out else None, opened(calibration, *CALIBRATIONS)
    chosen = {name: _with_code(own, loss) for name, own in selected(whole, structure).items()}
    if loss is not None and not any(made.loss.is_own for made in chosen.values()):
        raise FedcrcError("loss has no effect: evaluate tests the calibration's loss. Remove it.")
    if not (stored := {name: own for name, own in chosen.items() if _serves_any(own)}):
        if any(s.status == "undisclosed" for c in chosen.values() for s in c.sites.values()):
            raise FedcrcError(
                "The sites keep their levels to themselves. Evaluate at each hospital, with its "
                "own calibration.json."
            )
        raise FedcrcError("No site of this calibration is certified, so nothing can be tested.")
    if deployed := given.engine.name == "deployed":
        if given.sites is not None and getattr(given.sites, "root", True):
            raise FedcrcError("With engine=deployed each hospital sets its own data. Remove it.")
        tested, figures, notes = _across_silos(stored, given)
    else:
        tested, figures, notes = _here(stored, whole, given, parse(bool, new_site, "new_site"))
    if not any(figures.values()):
        remedy = "Cases that were calibrated on, are referred or lack the structure are no test."
        if deployed:
            remedy += " A hospital offers them with `fedcrc site join new.root=DIR`."
        cause = "No certified site has new labelled cases that count, so nothing was tested."
        raise FedcrcError(" ".join([cause, *merged(notes), remedy]))

    runs = []
    for name, made in tested.items():
        certified = {n for n, site in (stored[name].sites | made.sites).items() if site.threshold}
        if untested := sorted(certified - figures[name].keys()):
            why = f"for want of new labelled cases with {made.noun}"
            if deployed:
                why = f"having too few new cases with {made.noun}, releasing no result, or left out"
            notes[name].append(f"Not tested, {why}: {listed(untested)}.")
        if earned := {site: _as_earned(own) for site, own in figures[name].items()}:
            labels: dict[str, Any] = {"strategy": made.strategy, "alpha": made.alpha}
            labels |= {"structure": name} if len(chosen) > 1 else {}
            judged = judge(made, earned, structures=len(tested))
            runs.append(Run(labels, replace(made.with_cases({}), candidates=()), *judged))
    notes |= {
        name: ["Not tested, since no site is certified."] for name in chosen if name not in stored
    }
    result = new_result("evaluate", runs, notes=tuple(merged(notes)))
    if folder:
        with writing_to(folder) as draft:
            result.save(draft)
    return result


def _as_earned(figures: Figures) -> Figures:
    """Cases that may have been calibrated on can show a failure, but not a success."""
    if figures.reused != 0 and figures.finding != "over":
        return replace(figures, finding="unknown", more=None)
    return figures


def _serves_any(calibration: Calibration) -> bool:
    return any(own.threshold for own in (*calibration.sites.values(), calibration.new_site) if own)


def _with_code(made: Calibration, given: Any) -> Calibration:
    if not made.loss.is_own:
        return made
    offered = own_losses(map(loss_of, given if isinstance(given, list | tuple) else [given]))
    if (function := offered.get(made.loss.name, made.loss).function) is None:
        raise FedcrcError(
            f"The calibration is for your own loss {made.loss.name}, and no file holds its code. "
            "Give it again as `loss`, or by its `loss._target_`, with the options in that name."
        )
    return replace(made, loss=replace(made.loss, function=function))


def _across_silos(stored: Structures, given: Settings) -> Tested:
    from fedcrc.deployment.engine import coordinator_of, hospitals

    if own_losses(made.loss for made in stored.values()):
        raise FedcrcError("A real site runs no loss of your own. Use engine=inline or engine=ray.")
    coordinator, held = coordinator_of(given.engine), {n for m in stored.values() for n in m.sites}
    gone = sorted(held - {site.name for site in coordinator.federation.sites})
    if gone and (not given.engine.partial or len(gone) == len(held)):
        raise FedcrcError(
            f"The calibration holds {listed(gone)}, which {coordinator.folder} has not "
            "enrolled. To test any others, add engine.partial=true."
        )
    asked = {
        name: replace(
            made, sites={n: s for n, s in made.sites.items() if s.threshold and n not in gone}
        )
        for name, made in stored.items()
    }
    asked = {name: made for name, made in asked.items() if made.sites}
    with hospitals(given.engine, {n for made in asked.values() for n in made.sites}) as sites:
        figures = evaluate_sites(sites.ask, asked, given.own_models)
    why = dict.fromkeys(gone, "is not enrolled")
    why |= {name: FAILURES[kind] for name, kind in sites.left_out.items()}
    notes = {name: [f"Left out: site {site} {why[site]}." for site in why] for name in stored}
    return stored, {name: figures.get(name, {}) for name in stored}, notes


def _here(stored: Structures, whole: AnyCalibration, given: Settings, new_site: bool) -> Tested:
    def find(source: Source, name: str) -> list[SiteCases]:
        def inputs(site: str | None) -> Inputs:
            return stored[name].site(site or min(stored[name].sites), new_site).new_inputs

        return sites_in(source, len(inputs(None).models) > 1, inputs, name)

    if isinstance(given.sites, Files):
        each = readings_as(given.sites, calibrated_inputs(whole.structures))
        sites = for_each({n: each[n] for n in stored}, lambda data: find(data, data.focus.name))
        validate_named_cases(given.sites, chain.from_iterable(sites.values()))
    else:
        sites = {name: find(given.sites, name) for name in stored}
    tested = {
        name: replace(made, sites={s.name: made.site(s.name, new_site) for s in sites[name]})
        for name, made in stored.items()
    }
    tables = score_new(tested, sites, given.own_models, given.engine.spread)
    reused, notes = {}, {}
    for name, made in tested.items():
        with concerning(name, tested):
            reused[name], notes[name] = _leave_out_known(made, tables[name])
    scopes = [scope_of(made) for made in tested.values()]
    with given.engine.federation(tables, scopes=scopes) as ask:
        figures = evaluate_sites(ask, tested, given.own_models)
    for name, own in figures.items():
        own |= {site: replace(own[site], reused=reused[name].get(site)) for site in own}
    return tested, figures, notes


def _leave_out_known(made: Calibration, tables: Tables) -> tuple[dict[str, int], list[str]]:
    """Gives the known masks that each site keeps, where that can be told; and what to say."""
    scoring, marks = made.scoring, [m for own in made.calibrated_on.values() for m in own]
    reused, notes = {}, []
    for name, site in made.sites.items():
        whole = tables[name][scoring]
        known_marks = case_marks(whole) if whole.digest == site.digest else marks
        new, kept = unseen(whole, known_marks, made.patient_keys.get(name, ()))
        tables[name][scoring] = new
        if name in made.calibrated_on or not (site.n or site.withheld):
            reused[name] = kept
        if site.threshold:
            refuse_own_outlines(new, pick(made, scoring, name), name)
        if made.patient_keys.get(name) and len(whole.digests) and not whole.patient_keys:
            notes.append(
                f"The new cases at {name} name no patients, while its calibration cases did, so "
                "later scans of those patients are not left out. Name the patients as before."
            )
        left_out = {
            "as patients that were calibrated on": len(whole.digests) - len(new.digests),
            "by data.exclude": whole.profile.excluded,
            "as copies of other cases": whole.profile.copies,
            f"since {made.noun} was not drawn": whole.profile.undrawn,
            "as referred for review": len(new.digests) - len(new.kept(made.review).digests),
        }
        notes += [
            f"Left out at {name}, {why}: {plural(n, 'case')}." for why, n in left_out.items() if n
        ]
    return reused, notes


def score_new(
    calibrations: Structures,
    sites: Mapping[str, Sequence[SiteCases]],
    own_models: bool,
    spread: Spread = threaded,
) -> dict[str, Tables]:
    """Score labelled cases on the calibrations' sets. Each site is held against its own past."""
    jobs = {}
    for name, made in calibrations.items():
        for site in sites[name]:
            with concerning(name, calibrations):
                then, now = made.sites[site.name], Profile(site.inputs)
                require_fit(made, then, now, f"site {site.name}", own_models)
        jobs[name] = Job(
            sites[name], [made.scoring], {n: own.kind for n, own in made.sites.items()}
        )
    return score_structures(jobs, spread)
