"""Scores sites' cases into tables, and takes each site's census on the way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedcrc.core.case import ALL
from fedcrc.core.kinds import Kind
from fedcrc.core.levels import Scoring, Sets
from fedcrc.core.structure import merged
from fedcrc.core.table import Tables
from fedcrc.data.case import Case, together
from fedcrc.data.checks.census import Census, Fault, in_order, one_each
from fedcrc.data.checks.label_faults import label_faults, site_labels
from fedcrc.data.checks.map_faults import map_faults
from fedcrc.data.checks.roi_faults import find_roi_faults
from fedcrc.data.copies import find_copies
from fedcrc.data.masks import label_key
from fedcrc.data.rows import cached_rows
from fedcrc.data.site_cases import SiteCases
from fedcrc.errors import complain, gathering, listed, nearest
from fedcrc.parallel import threaded, tracked

Spread = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # an ordered `map`


@dataclass(frozen=True)
class Job:
    """One structure's scoring.

    New cases are held against what each site was `calibrated` on. For them, a failing model or
    a batch without the structure is a finding, not a fault.
    """

    sites: Sequence[SiteCases]
    scorings: Sequence[Scoring]
    calibrated: Mapping[str, Kind] | None = None


def score_sites(
    sites: Sequence[SiteCases],
    scorings: Sequence[Scoring],
    spread: Spread = threaded,
    calibrated: Mapping[str, Kind] | None = None,
) -> Tables:
    return score_structures({"": Job(sites, scorings, calibrated)}, spread)[""]


@gathering()
def score_structures(jobs: Mapping[str, Job], spread: Spread = threaded) -> dict[str, Tables]:
    """Score every case, from one queue so that no core idles, and complain of all faults."""
    if any(site.draw for job in jobs.values() for site in job.sites):
        return {structure: _ready(job) for structure, job in jobs.items()}
    sites: dict[str, dict[str, SiteCases]] = defaultdict(dict)
    for structure, job in jobs.items():
        for site in job.sites:
            sites[site.name][structure] = site
    cases = [(own, group) for own in sites.values() for group in _unscored(own)]
    work = [[(case, jobs[name].scorings) for name, case in group.items()] for _, group in cases]
    results = tracked(spread(cached_rows, work), len(work), "Scoring cases")
    faults: dict[str, list[Fault]] = {structure: [] for structure in jobs}
    for outcomes, (own, group) in zip(results, cases, strict=True):
        for outcome, (structure, case) in zip(outcomes, group.items(), strict=True):
            if isinstance(outcome, Fault):
                faults[structure].append(outcome)
            else:
                own[structure].keep(case.name, outcome)

    where = "" if cases else " Settings go to Site(...), before its cases are added."
    problems = merged({name: one_each(_faults(job, faults[name])) for name, job in jobs.items()})
    complain(*(problem + where for problem in problems))
    return {
        name: {site.name: {s: site.table(s) for s in job.scorings} for site in job.sites}
        for name, job in jobs.items()
    }


def _unscored(site: Mapping[str, SiteCases]) -> list[dict[str, Case]]:
    return together({n: (c for c in own.cases.values() if c.sources) for n, own in site.items()})


def _ready(job: Job) -> Tables:
    draws = {site.name: site.draw for site in job.sites if site.draw}
    made = threaded(lambda draw: draw.tables(job.scorings), list(draws.values()))
    return dict(zip(draws, list(tracked(made, len(draws), "Scoring sites")), strict=True))


def _faults(job: Job, of_files: Sequence[Fault]) -> list[Fault]:
    faults, scored = [*of_files], [site for site in job.sites if site.rows]
    if job.calibrated is None and not faults and (undrawn := _never_drawn(job.sites)):
        return [undrawn]
    for site in scored:
        faults += _mixed_units(site, job.scorings)
        faults += census_faults(site.census, job.calibrated[site.name] if job.calibrated else None)
    if job.calibrated is None and not faults:
        censuses = [site.census for site in scored]
        faults += [*_absent_labels(censuses), *_unlike_labels(censuses)]
    return [*faults, *_shared_cases(scored)]


def _never_drawn(sites: Sequence[SiteCases]) -> Fault | None:
    if any(site.originals for site in sites) or not any(site.undrawn for site in sites):
        return None
    if all(site.data.background == ALL for site in sites):
        return None
    wanted = listed(sites[0].inputs.labels or [sites[0].inputs.structure or "anything"])
    names = {
        name for site in sites for held in site.census.masks.values() for name in held.segments
    }
    hint = nearest(wanted, names) if names else "Check its name against the masks' files."
    hint = "It has its name, and no contours." if wanted in names else hint
    going_on = "If only other sites draw it, add data.background=all."
    return Fault("", f"No case has {wanted} drawn. {hint} {going_on}", "undrawn")


def census_faults(census: Census, calibrated: Kind | None) -> list[Fault]:
    """Where the labels are in doubt so are the masks, and nothing is held against them."""
    faults = label_faults(census, calibrated) or find_roi_faults(census, calibrated is not None)
    alone = calibrated is None and not census.data.focus.several  # else the site may just lack it
    if alone and not faults and not any(facts.share for facts in census.cases.values()):
        text = (
            f"Every mask of {census.place} is empty, so there is nothing to miss. Check "
            "data.labels, or take its masks away to serve it as a site without labels."
        )
        faults.append(Fault(census.place, text, "empty"))
    outside = [facts.outside for facts in census.cases.values() if facts.share]
    if not faults and 2 * sum(outside) > len(outside):
        text = (
            f"Most true voxels at {census.place} lie outside the masks of data.within, where no "
            "outline can reach them. Check those masks, and data.within_labels."
        )
        faults.append(Fault(census.place, text, "outside"))
    return [*faults, *map_faults(census, calibrated, masks_known=not faults)]


def _mixed_units(site: SiteCases, scorings: Sequence[Scoring]) -> Iterator[Fault]:
    spaced = {bool(row.facts.spacing): site.cases[name] for name, row in site.rows.items()}
    if len(spaced) > 1 and any(scoring.sets == Sets("margin", "auto") for scoring in scorings):
        text = (
            f"{spaced[True]} has a voxel spacing and {spaced[False]} has none, so their "
            "margins have no common unit. Save all with a spacing, or add sets.unit=diagonal."
        )
        yield Fault(str(spaced[False]), text, "units")


def _absent_labels(censuses: Sequence[Census]) -> Iterator[Fault]:
    """A label that no site has is a slip, unless the user has accounted for the labels found."""
    checked = [
        c for c in censuses if not (c.data.background or any(m.dicom for m in c.masks.values()))
    ]
    asked = {label_key(label) for census in checked for label in census.inputs.listed or ()}
    held = (held for census in censuses for held in census.masks.values())
    if absent := asked - {label_key(label) for own in held for label in own.labels}:
        text = (
            f"No mask holds the label {listed(in_order(absent))}. Check data.labels or "
            "data.region. If these cases just happen to lack it, add data.background=all."
        )
        yield Fault("", text, "absent")


def _unlike_labels(censuses: Sequence[Census]) -> Iterator[Fault]:
    places = {label: census.place for census in censuses for label in site_labels(census)}
    if len(places) > 1:
        found = listed(f"{label} at {place}" for label, place in places.items())
        text = (
            f"The sites' masks hold different labels: {found}. If each is the structure, add "
            "data.labels=all."
        )
        yield Fault("", text, "unlike")


def _shared_cases(sites: Sequence[SiteCases]) -> Iterator[Fault]:
    cases = {(site.name, case.name): case for site in sites for case in site.originals}
    rows = {
        (site.name, name): row
        for site in sites
        for name, row in site.rows.items()
        if (site.name, name) in cases and row.facts.share
    }
    owners: dict[tuple[str, str], dict[str, Case]] = {}
    for copy, original in find_copies(rows).items():
        owners.setdefault(original, {original[0]: cases[original]})[copy[0]] = cases[copy]
    for same in owners.values():
        text = (
            f"{' and '.join(map(str, same.values()))} are the same case, at the sites "
            f"{listed(same)}. It would count double: keep it at one site."
        )
        yield Fault(next(iter(same.values())).name, text, tuple(same))
