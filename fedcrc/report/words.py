"""Results in words that a clinician can read, for the terminal and the page alike."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from fedcrc.core.case import Inputs
from fedcrc.core.loss import Loss, share
from fedcrc.core.structure import noun
from fedcrc.errors import listed
from fedcrc.federation.calibration import BLANKS_KEPT, DASH, Calibration, SiteCalibration
from fedcrc.federation.results import Result, Run, SiteResult

_USELESS_STRETCH = 5
_USELESS_FPR = 0.5  # a large structure's outline can fill the image at a small stretch

_LITTLE_REVIEW = 0.2
_CASES = {
    "simulate": "held-out cases",
    "sweep": "held-out cases",
    "calibrate": "the calibration cases",
    "evaluate": "the new cases",
}


def percent(share: float | None) -> str:
    return DASH if share is None else f"{100 * share:.1f}%"


def times(stretch: float | None) -> str:
    return DASH if stretch is None else f"{stretch:.1f}x"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def judged_on(result: Result) -> str:
    return "all of each site's patients" if result.partitioned else _CASES[result.command]


def alpha(calibration: Calibration) -> str:
    return f"{100 * calibration.alpha:.4g}%"


def millilitres(volume: float) -> str:
    return f"{float(f'{volume:.2g}'):g} ml"


def size(stretch: float | None, volume: float | None) -> str:
    """Such as "5.8x (41 ml)"."""
    return times(stretch) + (f" ({millilitres(volume)})" if stretch and volume else "")


def rests_on(site: SiteCalibration) -> str:
    """How much of a site's level comes from its own cases."""
    if not site.threshold:
        return DASH
    if site.unlike:
        return "own cases: unlike the rest"
    if site.basis == "own cases" or site.weight == 1:
        return "own cases"
    if not site.n:
        return "other sites"
    if site.weight is None:
        return "own cases and other sites"
    return f"{percent(min(site.weight, 0.999))} own cases"


def patients(site: SiteCalibration) -> str:
    if site.n or not (site.withheld or site.status == "undisclosed"):
        return str(site.n)
    return "few" if site.withheld else DASH


def is_too_large(stretch: float | None, fpr: float | None = None) -> bool:
    return (stretch or 0) >= _USELESS_STRETCH or ((stretch or 0) > 1 and (fpr or 0) >= _USELESS_FPR)


def too_large(
    sizes: Mapping[str, tuple[float | None, float | None]],
    structure: str = "",
    fpr: Mapping[str, float | None] | None = None,
) -> str:
    """A sentence on any sites whose outlines are of little use, from their stretch and volume."""
    large = {
        name: size(stretch, volume)
        for name, (stretch, volume) in sorted(sizes.items(), key=lambda item: -(item[1][0] or 0))
        if is_too_large(stretch, (fpr or {}).get(name))
    }
    if not large:
        return ""
    sites = listed((f"{shown} at {name}" for name, shown in large.items()), 5)
    return (
        f"The outlines are too large to be of use. Against the size of {noun(structure)} they are "
        f"{sites}. More cases, some review, a better model or a larger alpha would shrink them."
    )


def too_large_of(made: Calibration) -> str:
    return too_large(
        {name: (own.stretch, None) for name, own in made.sites.items()}, made.structure
    )


def too_large_in(run: Run) -> str:
    seen = run.certified_figures
    sizes = {name: (own.stretch, own.volume) for name, own in seen.items()}
    return too_large(
        sizes, run.calibration.structure, {name: own.fpr for name, own in seen.items()}
    )


def reading(inputs: Inputs) -> dict[str, str]:
    """The settings that say what was calibrated."""
    versions = [version or "none" for version in inputs.versions]
    shown = {
        "data.models": inputs.models,
        "data.model_version": versions,
        "data.values": [inputs.values],
        "data.activation": [inputs.activation] if inputs.activation else [],
        "data.within_labels": inputs.within_labels or (["all non-zero"] if inputs.within else []),
        "data.labels": inputs.listed or ["all non-zero"],
        "data.channels": [*map(str, inputs.channels or ())] or ["none chosen"],
    }
    return {key: ", ".join(values) for key, values in shown.items() if values}


def missed(site: SiteResult) -> str:
    """Such as "4.5% (2.1 to 7.9)"."""
    if not site.figures or not site.interval:
        return percent(site.figures.risk if site.figures else None)
    low, high = (100 * end for end in site.interval)
    return f"{percent(site.figures.risk)} ({low:.1f} to {high:.1f})"


def label(run: Run, runs: Sequence[Run]) -> str:
    """The strategy, and the settings in which this run differs from others."""
    varied = [
        f"{key.removeprefix('strategy.')}={value}"
        for key, value in run.settings.items()
        if key != "strategy" and any(r.settings.get(key) != value for r in runs)
    ]
    return " ".join([run.strategy, *varied])


def answer(run: Run) -> str:
    """Which sites got an outline, and of what size. The promise follows it."""
    calibration, count = run.calibration, len(run.calibration.sites)
    names = [name for name, site in calibration.sites.items() if site.threshold]
    silent = sum(site.status == "undisclosed" for site in calibration.sites.values())
    aim = calibration.controlled + (" on average" if calibration.loss.name != "patients" else "")
    if silent == count:
        return f"With {calibration.strategy}, each site decided for itself, for the aim that {aim}."
    if not names:
        who = "no site" + (" that released a result" if silent else "")
        return f"With {calibration.strategy}, {who} could be certified for the aim that {aim}."
    everyone = {1: f"the site {names[0]}", 2: "both sites"}.get(count, f"all {count} sites")
    who = f"{len(names)} of {count} sites" if len(names) < count else everyone
    if silent:
        who = f"{len(names)} of the {count - silent} that released a result"
    text = f"With {calibration.strategy}, {who} got an outline, with the aim that {aim}"
    sizes = [f.stretch for name in names if (f := run.sites[name].figures) and f.stretch]
    if len(sizes) == len(names):
        text += f"; the outlines are {times(fmean(sizes))} the size of {calibration.noun}"
    if calibration.review:
        shares = sorted(run.referred(name) or 0 for name in names)
        span = " to ".join(dict.fromkeys(f"{own:.0%}" for own in (shares[0], shares[-1])))
        text += f". Of a site's cases, {span} go to a person instead, and the aim is for the rest"
    if not calibration.per_site:
        text += ". No single site is promised that"
    elif not calibration.proven:
        text += ". That aim rests on a model, and a site can be over it"
    if run.verdict.truly_over:
        worst = percent(run.verdict.worst_true_risk)
        text += f". Truly over α are {run.verdict.truly_over}, and the worst is at {worst}"
    return text + "."


def cautions(run: Run) -> list[str]:
    """What a reader must not overlook."""
    calibration, notes = run.calibration, []
    if bare := [name for name, site in calibration.sites.items() if site.status == "uncertified"]:
        notes.append(f"Uncertified, and counted as the whole image: {listed(bare)}.")
    if unlike := [name for name, site in calibration.sites.items() if site.unlike]:
        notes.append(
            "Sites that are so much worse than the others that they may not borrow, and stand on "
            f"their own cases: {listed(unlike)}."
        )
    notes += _of_review(run)
    if calibration.left_out:
        absent = listed(f"{name} ({why})" for name, why in calibration.left_out.items())
        notes.append(f"This calibration is partial. Left out: {absent}.")
    if empty := sum(site.empty for site in calibration.sites.values()):
        use = (
            "left out of the risk" if calibration.empty == "exclude" else "counted with a loss of 0"
        )
        notes.append(f"Calibration cases with an empty mask, {use}: {empty}.")
    if undrawn := sum(site.undrawn for site in calibration.sites.values()):
        notes.append(
            f"Calibration cases left out, since {calibration.noun} was not drawn: {undrawn}."
        )
    if specks := sum(site.figures.specks or 0 for site in run.sites.values() if site.figures):
        notes.append(f"{speck_words(calibration.loss)}, in the cases measured: {specks:.0f}.")
    if unpaired := sum(site.unpaired for site in calibration.sites.values()):
        notes.append(f"Cases left out for want of a partner file: {unpaired}.")
    if excluded := sum(site.excluded for site in calibration.sites.values()):
        notes.append(f"Cases that data.exclude left out of the calibration: {excluded}.")
    if copies := sum(site.copies for site in calibration.sites.values()):
        notes.append(f"Calibration cases left out as copies of others, which count once: {copies}.")
    if small := [name for name, site in calibration.sites.items() if site.withheld]:
        notes.append(f"Too few cases to send a summary: {listed(small)}.")
    return notes


def _of_review(run: Run) -> list[str]:
    notes, review = [], run.calibration.review
    shares = {name: run.referred(name) or 0 for name in run.sites}
    if most := [f"{name} ({own:.0%})" for name, own in shares.items() if own > 0.5]:
        notes.append(f"Most cases are referred, so the promise covers few, at: {listed(most)}.")
    if review and not review.blanks:
        notes.append(BLANKS_KEPT)
    if thinned := sum(site.thinned for site in run.calibration.sites.values()):
        notes.append(f"Further patients left out, so that none can be singled out: {thinned}.")
    return notes


def review_would_help(run: Run) -> str:
    """A sentence, if a little more review would halve the outlines."""
    asked = run.calibration.review_share
    now = next((point for point in run.by_review if point.share == asked), None)
    for point in run.by_review:
        if now and asked < point.share <= _LITTLE_REVIEW and point.uncertified <= now.uncertified:
            for which, before, after in (
                ("the", now.stretch, point.stretch),
                ("the largest", now.largest, point.largest),
            ):
                if before and after and 2 * after <= before:
                    return (
                        f"With review={point.share:g}, a person would check the most doubtful "
                        f"{share(point.share)} of cases, and {which} outlines would shrink from "
                        f"{times(before)} to {times(after)}."
                    )
    return ""


def speck_words(loss: Loss) -> str:
    return f"Specks under loss.min_voxels={loss.min_voxels}, which count as no lesion"


def verdict_words(site: SiteResult) -> str:
    assert site.figures
    if site.beyond_doubt:
        return "over α"
    if site.figures.finding == "holds":
        return "holds"
    if site.figures.more:
        return f"not yet known: about {plural(site.figures.more, 'more case')} would tell"
    if site.figures.finding and site.figures.reused == 0:
        return "not yet known: so near α that thousands more cases may not tell"
    return "not yet known"


def findings(run: Run) -> list[str]:
    """Of `evaluate`: the measured figure first, then what it does and does not show."""

    def measured(risk: float) -> str:
        return run.calibration.loss.measured(risk, run.calibration.structure)

    figures, verdict = run.certified_figures, run.verdict
    worst = max(figures, key=lambda name: figures[name].risk)
    where = f"site {worst}" if len(figures) == 1 else f"{worst}, the worst of {len(figures)} sites"
    sentences = [
        f"At {where}, {measured(figures[worst].risk)}, on average over "
        f"{plural(figures[worst].n, 'patient')}; α is {alpha(run.calibration)}."
    ]
    groups = {
        "Over α, beyond doubt": [name for name in figures if run.sites[name].beyond_doubt],
        "Well over α as measured, though not yet known for sure": run.suspects,
        "Holds": [name for name, own in figures.items() if own.finding == "holds"],
    }
    groups["Not yet known"] = sorted(set(figures).difference(*groups.values()))
    sentences += [f"{title}: {listed(names)}." for title, names in groups.items() if names]
    if len(figures) > 1 or verdict.pooled_beyond_doubt > verdict.beyond_doubt:
        sure = ", which is over α beyond doubt" if verdict.pooled_beyond_doubt else ""
        sentences.append(f"Over all patients, {measured(verdict.pooled_risk or 0)}{sure}.")
    return sentences


def risk_title(runs: Iterable[Run]) -> str:
    titles = {run.calibration.loss.title() for run in runs}
    return titles.pop() if len(titles) == 1 else "Risk"
