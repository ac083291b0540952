"""What `check` shows of each site. It names cases, so it stays with the user."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from fedcrc.core.kinds import spacing_words
from fedcrc.core.loss import Loss
from fedcrc.core.table import CaseTable
from fedcrc.data.checks.census import Census
from fedcrc.data.site_cases import SiteCases
from fedcrc.errors import listed
from fedcrc.federation.calibration import DASH, MISSED, Calibration, site_outline
from fedcrc.frames import Findings, Rows
from fedcrc.report import words
from fedcrc.report.terminal import say, show_table

_WORST = 3
_MISSED = ("fnr", "lesions", "patients_over_limit")  # `patients` is their number here


def census_row(
    site: SiteCases, table: CaseTable, made: Calibration | None, loss: Loss
) -> dict[str, Any]:
    """`made` is None where problems stand in the calibration's way."""
    census, models = site.census, range(len(site.inputs.models))
    dice = [_dice(census, model) for model in models]
    means = [fmean(own.values()) if own else None for own in dice]
    lowest = sorted(dice[0].items(), key=lambda item: item[1])[:_WORST]
    own = made.sites[site.name] if made else None
    return {
        "site": site.name,
        "structure": site.inputs.structure or None,
        "model": ", ".join(site.inputs.models),
        "cases": len(table.patients) if site.cases or site.maskless else None,
        "patients": len(np.unique(table.patients)),
        "empty": int(table.empty.sum()),
        "undrawn": table.profile.undrawn,
        "specks": int(np.nansum(table.measure("specks", loss=loss)[:, 0, 0])),
        "dice": means if len(means) > 1 else means[0],
        "strategy": made and made.strategy,
        "alpha": made and made.alpha,
        "outline": made and own and site_outline(made, own),
        "loss": loss.name,
        "referred": own and own.referred,
        "stretch": own and own.stretch,
        **{column: own and getattr(own, key) for column, key in zip(_MISSED, MISSED, strict=True)},
        "labels": listed(census.label_words(census.masks.values()), 12) or "none",
        "predictions": "; ".join(_values(census, i) for i in models) if census.cases else None,
        "spacing": spacing_words(census.kind.spacings) if census.kind.spacings else "none",
        "lowest_dice": ", ".join(f"{name} ({value:.2f})" for name, value in lowest) or None,
    }


def _dice(census: Census, model: int) -> dict[str, float]:
    maps = census.maps(model).items()
    return {n: own.dice for n, own in maps if own.dice is not None and n not in census.copies}


def _values(census: Census, model: int) -> str:
    maps, inputs = census.maps(model).values(), census.inputs
    version = f" (version {inputs.versions[model]})" if inputs.versions else ""
    title = f"{inputs.models[model]}{version}"
    if inputs.hard:
        return f"{title}: labels {listed(census.label_words(m.held for m in maps), 12) or 'none'}"
    storages = " and ".join(sorted({own.storage for own in maps}))
    low, high = min(own.low for own in maps), max(own.high for own in maps)
    return f"{title}: {storages}, {round(low, 2):g} to {round(high, 2):g}"


def census_notes(site: SiteCases, specks: int, loss: Loss) -> list[str]:
    copies, notes = site.census.copies, list(site.notes)
    every = {"masks": list(site.census.masks.values())}
    every |= {"predictions": [m.held for facts in site.census.cases.values() for m in facts.maps]}
    for what, held in every.items():
        if names := site.census.label_words(own for own in held if own.dicom):
            notes.append(f"{site.name}: names that are drawn in the {what}: {listed(names, 500)}.")
    predictions = (held for held in every["predictions"] if held.dicom and not held.is_imported)
    if origin_counts := Counter(held.origin for held in predictions):
        origins = listed(f"{origin} (in {count})" for origin, count in origin_counts.items())
        notes.append(f"{site.name}: the predictions are by {origins}.")
    if site.excluded:
        notes.append(
            f"{site.name}: left out by data.exclude: {listed(sorted(site.excluded), 100)}."
        )
    if site.unpaired:
        left = words.plural(site.unpaired, "case")
        notes.append(f"{site.name}: {left} left out for want of a partner file.")
    if undrawn := site.undrawn:
        notes.append(f"{site.name}: not drawn, and so left out, in {listed(undrawn, 100)}.")
    if specks:
        notes.append(f"{words.speck_words(loss)}, at {site.name}: {specks}.")
    if beyond := [name for name, facts in site.census.cases.items() if facts.outside]:
        notes.append(
            f"{site.name}: true voxels lie outside the mask of data.within, and are always "
            f"missed, in {listed(beyond, 100)}."
        )
    if copies:
        pairs = listed((f"{copy} = {original}" for copy, original in copies.items()), 100)
        repeats = words.plural(len(copies), "repeated case")
        notes.append(f"{site.name} has {repeats}, and copies count once: {pairs}.")
    return notes


def show_census(found: Findings, alone: bool = False) -> None:
    for problem in found.problems:
        say(problem, "red")
    for warning in found.warnings:
        say(warning, "bold yellow")
    to_fix = f"{words.plural(len(found.problems), 'problem')} to fix"
    say(f"{to_fix if found.problems else 'No problems in the files'}.\n", "bold")
    structures = dict.fromkeys(row["structure"] for row in found.rows)
    for structure in structures:
        if len(structures) > 1:
            say(f"== {structure} ==", "bold")
        _show_rows([row for row in found.rows if row["structure"] == structure], alone)
    for note in found.notes:
        say(note, "yellow")


def _show_rows(rows: Rows, alone: bool) -> None:
    made = next((row for row in rows if row["strategy"]), None)
    title = (
        f"With {made['strategy']}{' alone' if alone else ''} at alpha = {made['alpha']:g}"
        if made
        else ""
    )
    title += f" for {made['loss']}" if made and made["loss"] != "voxels" else ""
    header = [
        "Site",
        "Model",
        "Cases",
        "Patients",
        "Empty masks",
        "Not drawn",
        "Dice at 0.5",
        title,
    ]
    show_table(header, map(_counts, rows), text=("Model", title))
    if missed := [
        [r["site"], r["model"], *(words.percent(r[k]) for k in _MISSED)]
        for r in rows
        if r["fnr"] is not None
    ]:
        header = ["Site", "Model", "Voxels missed", "Lesions missed", "Patients over limit"]
        show_table(header, missed, text=("Model",))
    header = ["Site", "Labels (in how many masks)", "Predictions", "Spacing", "Lowest Dice"]
    keys = ("site", "labels", "predictions", "spacing", "lowest_dice")
    if held := [[row[key] or DASH for key in keys] for row in rows if row["predictions"]]:
        show_table(header, held, text=header)


def _counts(row: dict[str, Any]) -> list[object]:
    dice = ", ".join(DASH if own is None else f"{own:.3f}" for own in np.atleast_1d(row["dice"]))
    size = f", size {words.times(row['stretch'])}" if row["stretch"] else ""
    size += f", {row['referred']:.0%} referred" if row["referred"] is not None else ""
    counts = "no labels" if row["cases"] is None else row["cases"], row["patients"], row["empty"]
    return [
        row["site"],
        row["model"],
        *counts,
        row["undrawn"] or DASH,
        dice,
        (row["outline"] or DASH) + size,
    ]
