"""A hospital's own page: its calibrations and curves, and in plain words what has left it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from markupsafe import Markup

from fedcrc import __version__
from fedcrc.core.table import defined
from fedcrc.deployment import sent
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.ledger import Ledger
from fedcrc.deployment.live import Calibrations, own_words
from fedcrc.deployment.policy import SiteSettings
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.deployment.withdrawal import withdrawal_words
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.answering import measures_of
from fedcrc.federation.calibration import DASH, Calibration, site_outline
from fedcrc.federation.judging import scope_of
from fedcrc.federation.multi import AnyCalibration
from fedcrc.federation.requests import run_time
from fedcrc.report import style, words
from fedcrc.report.level_figure import own_plot
from fedcrc.report.page import rendered
from fedcrc.report.style import Plot
from fedcrc.report.tables import Row, Table, table
from fedcrc.storage import write_text

_MOST_DRAWN = 12  # structures


@style.styled()
def write_hospital_page(hospital: Hospital, given: SiteSettings, path: Path) -> None:
    calibrations = Calibrations(hospital.folder, given.max_alpha, given.wanted)
    live = [*calibrations.live.structures.values()] if calibrations.live else []
    cautions: list[str] = []
    plots: list[Plot] = []
    if waiting := calibrations.waiting:
        why = "; ".join(waiting.weaker)
        cautions.append(f"A newer calibration waits for `fedcrc site accept`, since {why}.")
        cautions.append(f"It offers {own_words(waiting.after)}.")
    for made in live[:_MOST_DRAWN]:
        cautions.append(words.too_large_of(made))
        try:
            plots += _curves(Snapshot.read(hospital.folder), made)
        except FedcrcError as error:
            cautions.append(f"No curves of {made.noun} can be drawn: {error}")
    records, damaged_line_numbers = sent.read_records(hospital.folder)
    if damaged_line_numbers:
        cautions.append(
            f"{sent.SENT_FILE} is damaged at line {listed(map(str, damaged_line_numbers))}, as "
            "after a power failure. Those messages are missing below."
        )
    answer = f"{given.name} has no live calibration."
    if live:
        since = (
            _when(run_time(calibrations.live_run)) if calibrations.live_run else "an unknown date"
        )
        answer = f"{given.name} draws its outlines by the calibration of {since}."
    ledger = Ledger.read(hospital.folder)
    page = rendered(
        "hospital.html",
        name=given.name,
        today=date.today(),
        version=__version__,
        answer=answer,
        live=live,
        terms=_terms,
        cautions=list(filter(None, cautions)),
        clinical=[*plots, *_history(calibrations.history)],
        policy=[
            *given.words,
            *ledger.describe_state(hospital.folder, given.privacy),
            *_parties(hospital),
            *withdrawal_words(ledger),
        ],
        protection=[*_sent(records), *_roster(hospital)],
        drawn={plot.name: Markup(style.svg(plot.figure, plot.name)) for plot in plots},
    )
    write_text(path, page)


def _when(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def _terms(made: Calibration) -> dict[str, str]:
    (own,) = made.sites.values()
    terms = {"Outline": site_outline(made, own)}
    if own.threshold and not own.inputs.hard:
        terms["Outline"] += ", where p is the model's probability for a voxel"
    if own.raised:
        terms["Outline"] += ". It is larger than the rule's, which this hospital's own cases fail"
    if not own.threshold:
        return terms
    terms["Rests on"] = f"{words.rests_on(own)}, with {words.plural(own.n, 'patient')} here"
    if own.fnr is not None and own.stretch:
        terms["Measured"] = (
            f"{words.percent(own.fnr)} of {made.noun} is missed, by outlines of "
            f"{words.times(own.stretch)} its size. That is on the cases that the outline was "
            "chosen on, so new patients may fare a little worse."
        )
    if made.review:
        terms["Review"] = f"{words.percent(own.referred)} of cases here go to a person"
    terms |= {made.claim: made.guarantee, "Assumption": made.assumption}
    return terms | ({"Privacy": made.describe_privacy()} if made.privacy else {})


def _curves(snapshot: Snapshot, made: Calibration) -> Iterator[Plot]:
    (own,), scope = made.sites.values(), scope_of(made)
    scope = replace(scope, scoring=replace(scope.scoring, trajectories=(own.trajectory,)))
    cases = snapshot.sites["calibration"][snapshot.settings.structure(made.structure)]
    measures = measures_of(cases.table(scope.scoring).kept(made.review), scope)
    if len(stretch := defined(measures("stretch"))):
        yield own_plot(
            made, defined(measures("loss"))[:, 0].mean(axis=0), stretch[:, 0].mean(axis=0)
        )


def _history(history: dict[str, AnyCalibration]) -> list[Table]:
    rows = [
        Row(
            [
                _when(run_time(run)),
                made.structure,
                made.strategy,
                made.controlled,
                site_outline(made, own),
                str(own.n),
                words.times(own.stretch),
            ]
        )
        for run, whole in reversed(history.items())
        for made in whole.structures.values()
        for own in made.sites.values()
    ]
    header = ["Run", "Structure", "Strategy", "Controls", "Outline", "Patients", "Size"]
    note = "Every calibration that has been live here, the newest first."
    return [table("history", "History", note, header, rows, ["Run"])] if rows else []


def _parties(hospital: Hospital) -> list[str]:
    if not hospital.invitation_file.exists():
        return ["It has joined no federation."]
    invitation = hospital.invitation
    return [f"Its coordinator is {invitation.address} (fingerprint {invitation.fingerprint})."]


def _sent(records: Sequence[Mapping[str, Any]]) -> list[Table]:
    runs = [_run([*lines]) for _, lines in groupby(records, lambda line: line["run"])]
    header = ["When", "To", "Strategy", "Summed with", "What left"]
    note = (
        "One row for each run, the newest first. Masked numbers show only as a total over the "
        "sites that have enough patients. A row is shaded where this hospital's curves left "
        f"unmasked, or were summed with only one other's. {sent.SENT_FILE} has every "
        "message in full."
    )
    title = "Every run" if runs else "Nothing has left"
    return [table("sent", title, note, header, runs[::-1], header)]


def _run(lines: Sequence[Mapping[str, Any]]) -> Row:
    headers = [part["header"] for line in lines for part in sent.parts_in(line)]
    others = {name for line in lines for name in line.get("with", ())} - {
        h["site"] for h in headers
    }
    few = min((line["sites_with_cases"] for line in lines if "sites_with_cases" in line), default=0)
    small = bool(others) and all(header["withheld"] for header in headers if header["scope"])
    sums = [line for line in lines if line["request"] == "add" and "header" in line]
    said = [sent.in_words(line) for line in lines if line not in sums]
    if sums:
        together = {**sums[0], "terms": [term for line in sums for term in line["terms"]]}
        said.insert(
            1, "masked: zeros, as it is under its minimum" if small else sent.in_words(together)
        )
    cells = [
        _when(datetime.fromisoformat(lines[0]["time"])),
        lines[0].get("to", "the coordinator"),
        next((line["strategy"] for line in lines if "strategy" in line), DASH),
        (listed(sorted(others), 50) or DASH)
        + (f" ({few} sites in all had enough patients)" if few else ""),
        " ".join(f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(said)),
    ]
    unmasked = any(
        p["arrays"] for one in lines if one["request"] == "summarise" for p in sent.parts_in(one)
    )
    return Row(cells, unmasked or (few == 2 and not small))


def _roster(hospital: Hospital) -> list[Table]:
    if not (roster := hospital.roster):
        return []
    rows = [Row([site.name, site.fingerprint]) for site in roster.sites]
    note = (
        f"The fingerprint of this roster is {roster.fingerprint}. Compare it with the other "
        "hospitals, by telephone: the masks protect this one only if they are who they seem."
    )
    return [
        table(
            "roster",
            "Who it was last asked to take part with",
            note,
            ["Site", "Key"],
            rows,
            ["Key"],
        )
    ]
