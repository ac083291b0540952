"""An export of DICOM files, in any folders and under any names. They are paired by their UIDs."""

from pathlib import Path

from fedcrc.data.dicom import require_dicom_extra
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.layouts import Listing
from fedcrc.data.names import folders_in
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, complain, listed


def listings(data: Files) -> list[Listing]:
    require_dicom_extra()
    if data.within or len(data.named_models) > 1:
        raise FedcrcError("For data.within or several models, list the files with data=manifest.")
    root = data.place("root")
    roots = {f.name: f for f in folders_in(root)} if data.sites_by_folder else {data.site: root}
    if not roots:
        raise FedcrcError(f"{root} has no folders, so data.sites_by_folder finds no site.")
    matched_texts: set[str] = set()
    sites = [_site(name, folder, data, matched_texts) for name, folder in roots.items()]
    from fedcrc.data.dicom.export import validate_texts

    validate_texts(root, data, matched_texts)
    return sites


def _site(name: str, root: Path, data: Files, matched_texts: set[str]) -> Listing:
    """Adds to `matched_texts` the entries of `data.truth` and `data.prediction` found here."""
    from fedcrc.data.dicom import export

    case_filter = CaseFilter(data.exclude, name)
    scans, strays = export.scans_under(root, case_filter=case_filter)
    if case_filter.excluded and not scans:
        return Listing(name, [], {}, excluded=frozenset(case_filter.excluded))
    if not scans:
        raise FedcrcError(
            f"{root} holds no DICOM series of CT, MR or PET slices. Export the images with their "
            "structure sets."
        )
    roles = export.Roles.from_settings(root, data)
    matched_texts |= roles.find_matched_texts(scans)
    truths = export.one_each({scan.name: roles.truths(scan) for scan in scans}, "truth")
    candidates = {} if data.networks else roles.find_predictions(scans)
    predictions = export.one_each(candidates, "prediction")
    if not data.prediction:
        export.require_one_maker(predictions.values())
    if not (predictions or data.networks):
        found = f"has {listed(data.prediction)}" if data.prediction else "is marked as automatic"
        raise FedcrcError(
            f"No structure set or segmentation in {root} {found}. Say which are the model's, with "
            "data.prediction=TEXT: a part of their path, label, description or maker. If the "
            "model's ROI is in the clinician's file, give its name in data.prediction_labels."
        )
    roles.require_clear(scans, truths.values())
    used = [scan for scan in scans if scan.name in truths or scan.name in predictions] or scans
    refused: list[str] = []
    series = export.usable(used, refused.append if data.skip_unpaired else complain)
    if (strays := [one for one in strays if not one.is_ours]) and not data.skip_unpaired:
        complain(f"{export.stray_words(strays)} To use the rest, add data.skip_unpaired=true.")
    ours = sum(
        one.is_ours and one not in predictions.values() for scan in scans for one in scan.objects
    )
    passed = {
        "series on which nothing is drawn": len(scans) - len(used),
        "of fedcrc's own outlines": ours,
    }
    lost = [scan.name for scan in used if scan.name not in series] + [
        str(one.path) for one in strays
    ]
    maps = [(case, one.path) for case, one in predictions.items() if case in series]
    return Listing(
        name,
        [(case, one.path) for case, one in truths.items() if case in series],
        {} if data.networks else {next(iter(data.named_models), "model"): maps},
        [(case, one.path) for case, one in series.items()],
        tuple(lost) if data.skip_unpaired else (),
        notes=(
            " ".join(
                [
                    f"Site {name} is a DICOM export.",
                    *export.chosen_words(scans, truths, predictions),
                ]
            ),
            *(f"Passed over at {name}: {n} {what}." for what, n in passed.items() if n),
            *refused,
        ),
        series={one.path: one for one in series.values()},
        excluded=frozenset(case_filter.excluded),
    )
