"""For `apply`: predictions or images in DICOM, and the series that other predictions belong to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcrc.core.case import Inputs
from fedcrc.data.beside import with_versions
from fedcrc.data.case import Case
from fedcrc.data.dicom import export
from fedcrc.data.dicom.cases import with_values
from fedcrc.data.dicom.headers import Drawn
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.names import case_key
from fedcrc.data.pairing import Pairing, confined
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, complain, gathering, likewise, listed
from fedcrc.storage import digest


@gathering()
def in_export(
    input: Path, images: Path | None, inputs: Inputs, data: Files, case_filter: CaseFilter
) -> list[Case]:
    """The cases of an export. Its series may lie apart, under `images`."""
    scans, strays = export.scans_under(*filter(None, (images, input)), case_filter=case_filter)

    def given(objects: Sequence[Drawn], folder: Path) -> list[Drawn]:
        return [one for one in objects if one.path.is_relative_to(folder)]

    if strays := [one for one in given(strays, input) if not one.is_ours]:
        complain(f"{export.stray_words(strays)} If it lies elsewhere, add images=FOLDER.")
    maps = {}
    for model in (model for model in inputs.models if model not in data.networks):
        folder = input / model if inputs.models[1:] else input
        own = [replace(scan, objects=given(scan.objects, folder)) for scan in scans]
        labels: Any = {"labels": inputs.labels, "prediction_labels": inputs.prediction_labels}
        maps[model] = _predictions(own, input, replace(data, **labels))
    paths = [path for own in maps.values() for _, path in own]
    if (
        inputs.hard
        and paths
        and not with_values(replace(inputs, values="probabilities"), paths).hard
    ):
        raise FedcrcError(
            f"{input} holds probabilities, and the calibration is for hard masks. Give those."
        )
    drawn_on = {case for own in maps.values() for case, _ in own}
    series = export.usable(scan for scan in scans if scan.name in drawn_on or not maps)
    pictures = [(case, one.path) for case, one in series.items()]
    inputs = with_versions(inputs, maps, data.model_version)
    pairing = Pairing(inputs, data.networks, maps, pictures, data.focus, case_filter)
    pairing = confined(pairing, inputs, data)
    if not pairing.cases and not strays:
        raise FedcrcError(f"{input} holds no DICOM series{' with a prediction' if maps else ''}.")
    for title, lacking in pairing.gaps(pairing.cases).items():
        complain(f"{input} has no {title} for {len(lacking)} case(s): {listed(lacking, 100)}.")
    return [
        Case(
            case,
            tuple(replace(s, series=(one,)) for s in sources),
            inputs,
            within=pairing.within(case_key(case)),
        )
        for case, one in series.items()
        if (sources := pairing.sources(case_key(case)))
    ]


def _predictions(scans: Sequence[export.Scan], input: Path, data: Files) -> list[tuple[str, Path]]:
    """Where nothing is marked as automatic, all are predictions: new cases have no truth."""
    roles = export.Roles.from_settings(input, data)
    candidates = roles.find_predictions(scans)
    if not (data.prediction or any(candidates.values())):
        roles = replace(roles, names=roles.prediction_names)
        candidates = {scan.name: roles.truths(scan) for scan in scans}
    chosen = export.one_each(candidates, "prediction")
    if lacking := [scan.name for scan in scans if roles.truths(scan) and scan.name not in chosen]:
        complain(
            f"{input} has structures, but none of the model's, for {listed(lacking, 100)}. Add "
            "them, or list those cases in data.exclude."
        )
    if not data.prediction:
        export.require_one_maker(chosen.values())
    return [(case, one.path) for case, one in chosen.items()]


@gathering()
def on_images(cases: Sequence[Case], images: Path, case_filter: CaseFilter) -> list[Case]:
    """Each case with its series, which goes by name: two patients' can have one geometry."""
    scans, by_name = export.scans_under(images, case_filter=case_filter)[0], defaultdict(list)
    for scan in scans:
        first = scan.slices[0]
        folders = first.path.parent.relative_to(images.parent).parts
        for name in {*map(case_key, (scan.name, *folders, first.series)), first.patient}:
            by_name[name].append(scan)
    found, unpaired = [], {}
    for case in cases:
        named, of_patient = by_name[case_key(case.name)], by_name[digest(case_key(case.name))]
        own = [scan for scan in named if scan in of_patient or not of_patient] or named + of_patient
        own = scans if len(cases) == len(scans) == 1 else own
        if len(own) != 1:
            unpaired[case.name] = len(own)
        elif series := tuple(export.usable(own).values()):
            found.append(
                replace(case, sources=tuple(replace(s, series=series) for s in case.sources))
            )
    if unpaired:
        first_case, *rest = unpaired
        complain(
            f"{images} has {unpaired[first_case]} series for case {first_case}. Name each "
            "prediction as its series' folder, its SeriesInstanceUID or its PatientID."
            + likewise(rest)
        )
    return found


def without_outline(input: Path, cases: Sequence[Case], case_filter: CaseFilter) -> list[str]:
    """The series of patients for whom there is no prediction at all."""
    served = {case.series[0].patient for case in cases}
    scans = export.scans_under(input, case_filter=case_filter)[0]
    return [scan.name for scan in scans if scan.slices[0].patient not in served]
