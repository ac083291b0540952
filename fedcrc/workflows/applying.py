"""`apply`, and what it can tell from names alone of input that is not the calibration's."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np

from fedcrc.core.case import Inputs, Voxels
from fedcrc.core.doubt import BLANK, Review
from fedcrc.core.drift import can_tell, has_drifted
from fedcrc.core.structure import SEPARATELY, about, merged
from fedcrc.core.table import kept_doubt
from fedcrc.data.case import Case
from fedcrc.data.checks.census import Census
from fedcrc.data.exclusion import CaseFilter, validate_case_names
from fedcrc.data.finding import for_each
from fedcrc.data.formats import ending_of
from fedcrc.data.models.network import Network
from fedcrc.data.names import entries, is_paperwork, named_in
from fedcrc.data.settings import NEW_READING, Files
from fedcrc.errors import FedcrcError, gathering, listed, public
from fedcrc.federation.calibration import site_outline
from fedcrc.federation.drawing import (
    Drawing,
    Outline,
    new_readings,
    outline_all,
    served,
)
from fedcrc.federation.multi import CALIBRATIONS, AnyCalibration, selected
from fedcrc.federation.results import opened
from fedcrc.frames import Findings, Rows
from fedcrc.parallel import threaded, tracked
from fedcrc.report import words
from fedcrc.validation import parse
from fedcrc.workflows.output import out_folder, write_csv, writing_to
from fedcrc.workflows.planning_systems import Format, Objects, new_cases, unserved

LIST_FILE, REVIEW_FOLDER = "outlines.csv", "review"
Written = Mapping[str, dict[str, Any]]  # each case's row


@public
def apply(
    calibration: AnyCalibration | str | Path,
    input: str | Path,
    out: str | Path,
    site: str | None = None,
    *,
    new_site: bool = False,
    saved_maps: bool = False,
    structure: str | Sequence[str] | None = None,
    format: Format | None = None,
    images: str | Path | None = None,
    **reading: Any,
) -> Findings:
    """Write a mask for each new prediction, under the same name and with the same geometry.

    Args:
        calibration: A `Calibration`, or its file or folder.
        input: A file or folder of predictions, or of images for a network; or a DICOM export.
        out: A new or empty folder. It gets all of the masks, or none. A calibration of several
            structures makes a subfolder for each that is certified at the site. Cases that are
            referred go to `review` in there, and `outlines.csv` lists all.
        site: Whose outline to draw. It may be left out where there is one site.
        new_site: Whether to serve a hospital that took no part.
        saved_maps: Whether the input is the saved maps of the network that was calibrated.
        structure: Which of several to draw. By default, all.
        format: "rtstruct" or "seg": write one DICOM object for each case, with all its structures.
            By default, outlines are in the input's own format.
        images: The folder of the DICOM series that the predictions are of, unless `input` has them.
        **reading: `values`, `activation`, `model_version`, `background`, `reviewed`, `exclude`,
            `prediction` or `networks`, as in `Files`; or `within`, the folder of body or organ
            masks.

    Returns:
        A row for each case and structure, as in `outlines.csv`; and whether there is `drift`. A
        row has its `doubt`, whether it is for `review`, its `file` and its outline's `voxels` and
        `millilitres`.

    Raises:
        FedcrcError: If the site is uncertified, or the cases are unlike the calibrated ones.

    Example:
        >>> fedcrc.testing.write_examples("DATA", {"north": 40})
        >>> written = fedcrc.apply(fedcrc.calibrate("DATA"), "DATA/north/unet", out="masks")
        >>> len(written.to_frame())
        40
    """
    data = Files.of(reading, (*NEW_READING, "networks", "within", "prediction", "exclude"))
    format = parse(cast(Any, Format | None), format, "format")
    series = None if images is None else Path(str(images)).expanduser().absolute()
    every = (whole := opened(calibration, *CALIBRATIONS)).structures
    name, levels, uncertified = served(selected(whole, structure), site, new_site)
    source, readings = Path(str(input)).expanduser(), new_readings(levels, data, every)
    first, inputs = every[next(iter(levels))], next(iter(readings.values()))[0]
    refuse_other_networks(inputs, data.networks, parse(bool, saved_maps, "saved_maps"))
    case_filter = CaseFilter(data.exclude, name)
    with gathering():
        cases = for_each(
            {part: own for part, (_, own) in readings.items()},
            lambda own: new_cases(
                source, series, format, readings[own.focus.name][0], own, case_filter
            ),
        )
        found = [case for own in cases.values() for case in own]
        case_names = (case.name for case in found)
        validate_case_names(data.exclude, data.reviewed, case_names, {name: case_filter.excluded})
    if name in first.sites:
        refuse_other_site(source, name, first.sites, inputs)
    if not data.networks:
        refuse_other_model(source, inputs, found)
    others = [n for n in passed_over(source, found) if case_filter.keep_case(n.partition(".")[0])]
    folder = out_folder(out, must_be_empty=True)
    objects = Objects(format, every, levels)

    def write(part: str, voxels: Voxels, outline: Outline) -> dict[str, Any]:
        row = {
            "doubt": outline.doubt,
            "review": outline.review,
            "voxels": int(np.count_nonzero(outline.mask)),
            "millilitres": outline.millilitres,
        }
        if not voxels.save:
            return row | {"outlined": objects.outlined(part, voxels, outline)}
        place = Path(part if len(every) > 1 else "", REVIEW_FOLDER if outline.review else "")
        (draft / place).mkdir(parents=True, exist_ok=True)
        return row | {"file": place / voxels.save(outline.mask, draft / place).name}

    def finish(case: Case, rows: dict[str, dict[str, Any]]) -> None:
        if case.series:
            place = Path(REVIEW_FOLDER if any(row["review"] for row in rows.values()) else "")
            file = objects.write(
                case, [row.pop("outlined") for row in rows.values()], draft / place
            )
            for row in rows.values():
                row["file"] = place / file.name

    drawings = {
        part: Drawing(every[part], levels[part], cases[part], Census(str(source), *reading, {}))
        for part, reading in readings.items()
    }
    with writing_to(folder, must_be_empty=True) as draft:
        written = outline_all(drawings, write, _in_threads, finish)
        rows = [
            {"case": case, **({"structure": part} if part else {}), **row}
            for part, (own, _) in written.items()
            for case, row in own.items()
        ]
        _write_list(draft / LIST_FILE, rows)

    rows = [row | {"file": str(folder / row["file"])} for row in rows]
    notes, doubts, drifts = {}, {}, {}
    for part, (own, census) in written.items():
        drifts[part], untested = _drift(every[part].doubts.get(name, ()), own, len(written))
        notes[part] = [*_notes(drawings[part], own), *untested]
        doubts[part] = [*_referrals(every[part].review, own), *_doubts(drawings[part], own, census)]
    whose = f"site {name}" if name in first.sites else "a hospital that took no part"
    files = words.plural(
        len({row["file"] for row in rows}), "DICOM file" if found[0].series else "mask"
    )
    wrote = f"Wrote {files} to {folder}, with the outline for {whose}:"
    large = [words.too_large({name: (own.stretch, None)}, part) for part, own in levels.items()]
    drifted = [
        about(part, text) if len(every) > 1 else text for part in drifts for text in drifts[part]
    ]
    urgent = [*drifted, *uncertified, *filter(None, large)]  # these are said first
    said = [about(part, n) if len(every) > 1 else n for part, own in notes.items() for n in own]
    unread = [f"No mask for these, which fedcrc does not read: {listed(others, len(others))}."]
    skipped = [*(unread if others else []), *unserved(source, found, case_filter)]
    if excluded := sorted(case_filter.excluded):
        skipped.append(f"Left out by data.exclude: {listed(excluded, len(excluded))}.")
    return Findings(
        rows,
        [*urgent, wrote, *said, *([SEPARATELY] if len(levels) > 1 else [])],
        [*urgent, *skipped, *merged(doubts)],
        drift=bool(drifted),
    )


def _write_list(path: Path, rows: Rows) -> None:
    """The most doubtful first."""

    def shown(row: dict[str, Any]) -> dict[str, Any]:
        volume = row["millilitres"] and round(row["millilitres"], 4)
        review, file = str(row["review"]).lower(), row["file"].as_posix()
        return row | {
            "doubt": kept_doubt(row["doubt"]),
            "review": review,
            "millilitres": volume,
            "file": file,
        }

    write_csv(path, [shown(row) for row in sorted(rows, key=lambda row: -row["doubt"])])


def _drift(old: Sequence[float], written: Written, structures: int) -> tuple[list[str], list[str]]:
    """The alarm, if any; and why there could be none, if so."""
    new = [kept_doubt(row["doubt"]) for row in written.values()]
    if not old:
        return [], ["Drift was not tested: this calibration has no record of the site's cases."]
    if not can_tell(len(old), len(new), structures):
        return [], [f"Drift was not tested: {words.plural(len(new), 'case')} cannot show it."]
    if not has_drifted(old, new, structures):
        return [], []
    alarm = (
        "These cases no longer look like the calibrated ones, so the promise may not hold for "
        f"them. Their doubt is {_spread(new)}, and it was {_spread(old)}. Check the "
        "scanner, the preprocessing and the model; then label some, and run `fedcrc evaluate`."
    )
    return [alarm], []


def _spread(doubts: Sequence[float]) -> str:
    low, middle, high = np.quantile(doubts, [0.1, 0.5, 0.9])
    blank = f", with {doubts.count(BLANK) / len(doubts):.0%} blank" if BLANK in doubts else ""
    return f"about {middle:.2g} (mostly {low:.2g} to {high:.2g}{blank})"


def _referrals(review: Review | None, written: Written) -> list[str]:
    if not review:
        return []
    count = sum(row["review"] for row in written.values())
    said = [f"Referred to a person: {count} of {len(written)}."]
    if count:
        said[0] += f" No promise covers those. They are in the folder {REVIEW_FOLDER}."
    if len(written) > 1 and 2 * count > len(written):
        said.append("So the promise covers under half of these cases.")
    if blank := sum(row["doubt"] == BLANK and not row["review"] for row in written.values()):
        said.append(
            f"In {words.plural(blank, 'case')} no voxel reaches a half. This calibration refers "
            f"none of those, and counts what they miss against alpha. {LIST_FILE} lists them first."
        )
    return said


def _notes(drawing: Drawing, written: Written) -> list[str]:
    notes = [site_outline(drawing.calibration, drawing.site)]
    covered = [row for row in written.values() if not row["review"]]
    if volumes := [row["millilitres"] for row in covered if row["millilitres"] is not None]:
        notes.append(f"The outlines hold {words.millilitres(fmean(volumes))} on average.")
    rests = f"The level rests on: {words.rests_on(drawing.site)}."
    return [*notes, *drawing.calibration.promise.split("\n"), rests]


def _doubts(drawing: Drawing, written: Written, census: Census) -> list[str]:
    site, reviewed = drawing.site, drawing.calibration.review
    most = site.kind.most_unsure(few=True) if site.kind.storages else 1
    doubts = {
        "Check these. They look like images, or failed predictions": [
            case for case, facts in census.cases.items() if any(m.unsure > most for m in facts.maps)
        ],
        "Check these. Nothing was predicted, so their masks are empty": [
            case for case, row in written.items() if not (row["voxels"] or reviewed)
        ],
    }
    return [f"{why}: {listed(names, len(names))}." for why, names in doubts.items() if names]


def _in_threads(work: Callable[[Any], Any], cases: Sequence[Any]) -> list[Any]:
    with closing(threaded(work, cases)) as results:  # no thread writes on once this is left
        return list(tracked(results, len(cases), "Writing masks"))


def refuse_other_networks(inputs: Inputs, networks: Mapping[str, Network], saved: bool) -> None:
    fingerprints = dict(zip(inputs.models, inputs.fingerprints, strict=False))
    for name, network in networks.items():
        if name not in fingerprints:
            raise FedcrcError(f"The calibration is for {listed(inputs.models)}, not {name}.")
        if fingerprints[name] not in (None, network.fingerprint()):
            raise FedcrcError(
                f"data.networks.{name} is not the model that was calibrated: its weights or "
                "settings differ. Use that model, or calibrate this one."
            )
    absent = [name for name, known in fingerprints.items() if known and name not in networks]
    if saved and not absent:
        raise FedcrcError("saved_maps=true has no effect: it replaces no network here. Remove it.")
    if absent and not saved:  # the images themselves would be thresholded
        raise FedcrcError(
            f"The calibration ran the network {absent[0]} on images. Give its data.networks "
            "settings again; or, if the input is that network's saved maps, add saved_maps=true."
        )


def refuse_other_model(source: Path, inputs: Inputs, cases: Sequence[Case]) -> None:
    """A folder beside the calibrated model's, with maps of the same cases, is another model's."""
    folder = _folder(source)
    calibrated = folder.parent / inputs.models[0]
    if len(inputs.models) > 1 or not calibrated.is_dir() or calibrated.samefile(folder):
        return
    if {name for name, _ in named_in(calibrated)} & {case.name for case in cases}:
        raise FedcrcError(
            f"The calibration is for the model {inputs.models[0]}, and {folder} holds other maps "
            f"of the cases in {calibrated}. Calibrate with data.model={folder.name}; or, if it is "
            "the same model, move the folder elsewhere."
        )


def refuse_other_site(source: Path, site: str, sites: Collection[str], inputs: Inputs) -> None:
    """In the layout <site>/<model>, the path says whose predictions they are."""
    folder = _folder(source)
    owner = folder.parent if folder.name in (*inputs.models, "images") else folder
    if owner.name != site and owner.name in sites:
        raise FedcrcError(
            f"{folder} looks like site {owner.name}'s, and the outline of {site} does not hold "
            f"there. Use site={owner.name}; or, if the files are {site}'s, rename that folder."
        )


def passed_over(source: Path, cases: Sequence[Case]) -> list[str]:
    """What lies among the input files and gets no mask, such as a format that is not read."""
    used = {path for case in cases for one in case.sources if not one.own for path in one.files()}
    used = set(filter(ending_of, used))  # a DICOM export holds much else
    used |= {path.with_suffix(".pkl") for path in used}  # nnU-Net's
    used |= {path.parent for path in used}
    # A folder for each case lies in one that may hold cases too.
    folders = {path.parent for path in used if source.absolute() in path.parents}
    return [
        entry.name
        for folder in sorted(folders)
        for entry in entries(folder)
        if folder / entry.name not in used and not is_paperwork(entry.name)
    ]


def _folder(source: Path) -> Path:
    return (source if source.is_dir() else source.parent).resolve()
