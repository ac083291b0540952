"""BraTS and FeTS: a folder for each subject, and a table that deals subjects to sites."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.layouts import Listing
from fedcrc.data.layouts.folders import model_folders
from fedcrc.data.layouts.table import read_table
from fedcrc.data.names import Named, case_key, cases_in, folders_in, named_in, of_modality
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, complain, listed


def listings(data: Files) -> list[Listing]:
    root = data.place("root")
    subjects = subject_files(root)
    if not subjects:
        raise FedcrcError(f"{root} holds no subject, such as <subject>/<subject>_seg.nii.gz.")
    maps, unread = _maps(data, subjects)
    sites = {data.site: list(subjects)}
    if data.partition is not None:
        sites = read_partition(data.place("partition"), data.encoding)
    dealt = {case_key(subject) for members in sites.values() for subject in members}
    found = {*subjects, *(stem for files in maps.values() for stem, _ in files)}
    stray_filter = CaseFilter(data.exclude, data.site)
    stray = stray_filter.filter_names({case_key(name) for name in found} - dealt)
    if stray and not data.skip_unpaired:
        complain(
            f"{data.partition or root} lacks {len(stray)} subject(s) that have files: "
            f"{listed(sorted(stray))}. Add them, or use the rest with data.skip_unpaired=true."
        )
    kept = {name: members for name, members in sites.items() if len(members) >= data.min_cases}
    if not kept:
        raise FedcrcError(f"No site has data.min_cases={data.min_cases} subjects. Lower it.")
    small = listed(sorted(sites.keys() - kept))
    notes = (f"Sites left out, under data.min_cases={data.min_cases}: {small}.",) if small else ()
    listings = [
        replace(
            _site(name, own, subjects, maps, data), notes=notes, unread=_own(unread, own, dealt)
        )
        for name, own in kept.items()
    ]
    # Subjects that the partition omits have no site, so the first site counts their exclusion.
    return [replace(listings[0], excluded=frozenset(stray_filter.excluded)), *listings[1:]]


def _own(unread: dict[str, Named], members: list[str], dealt: set[str]) -> dict[str, Named]:
    """Without what belongs to other sites' subjects."""
    others = dealt - set(map(case_key, members))
    return {m: [(key, p) for key, p in own if key not in others] for m, own in unread.items()}


def subject_files(root: Path, depth: int = 2) -> dict[str, Named]:
    """The files of each subject, whose folder may lie in one such as HGG or LGG."""
    subjects: dict[str, Named] = defaultdict(list)
    for folder in folders_in(root):
        if own := [(stem, path) for stem, path in named_in(folder) if stem.startswith(folder.name)]:
            subjects[folder.name] += own
        elif depth > 1:
            for subject, files in subject_files(folder, depth - 1).items():
                subjects[subject] += files
    return dict(subjects)


def read_partition(path: Path, encoding: str | None = None) -> dict[str, list[str]]:
    """Each site's subjects."""
    table = read_table(
        path,
        lambda titles: {"partition_id", "subject_id"} <= set(titles),
        "the columns Partition_ID and Subject_ID",
        encoding,
    )
    sites: dict[str, list[str]] = defaultdict(list)
    first: dict[str, int] = {}
    blank, twice = [], []
    for line, row in table.rows.items():
        site, subject = row["partition_id"], row["subject_id"]
        if not (site and subject):
            blank.append(str(line))
        elif (earlier := first.setdefault(subject, line)) != line:
            twice.append(f"{subject} (lines {earlier} and {line})")
        else:
            sites[site].append(subject)
    if blank:
        complain(f"{path}, line {listed(blank)}, lacks a partition or a subject. Fill it in.")
    if twice:
        complain(f"{path} lists a subject twice: {listed(twice, 10)}. Keep one.")
    return dict(sites)


def _maps(data: Files, subjects: dict[str, Named]) -> tuple[dict[str, Named], dict[str, Named]]:
    """Each model's files, and what lies unread beside them."""
    if data.predictions is None:
        if data.networks:
            return {}, {}
        raise FedcrcError("data.predictions is required: the folder of the model's saved maps.")
    folder = data.place("predictions")
    files, unread = cases_in(folder, data.focus.file_names)
    own = {path.resolve() for found in subjects.values() for _, path in found}
    by_subject = any(path.name in subjects for _, path in unread)
    if (by_subject and not files) or own & {path.resolve() for _, path in files}:
        raise FedcrcError(
            f"The folders in data.predictions={folder} are subjects. Predictions are wanted as "
            "<subject>.*, in a folder of their own; or list the files with data=manifest."
        )
    if all(path.is_dir() and stem not in subjects for stem, path in files) and files:
        raise FedcrcError(
            f"{folder} has a folder for each structure. With BraTS's layout, save them as "
            "<subject>/<structure>.*, or list the files with data=manifest."
        )
    if not files and any((found := model_folders(folder, data))[0].values()):
        return found
    saved = [model for model in data.named_models if model not in data.networks]
    model = saved[0] if len(saved) == 1 else "model"
    return {model: files}, {model: unread}


def _site(
    name: str, members: list[str], subjects: dict[str, Named], maps: dict[str, Named], data: Files
) -> Listing:
    files = [file for subject in members for file in subjects.get(subject, [])]
    masks = of_modality(files, "seg")
    within = of_modality(files, str(data.within)) if data.within else []
    mask_paths, keys = {path for _, path in masks + within}, set(map(case_key, members))
    return Listing(
        name,
        masks,
        {model: [f for f in found if case_key(f[0]) in keys] for model, found in maps.items()},
        [(stem, path) for stem, path in files if path not in mask_paths],
        tuple(members),
        within=within,
    )
