"""Finds each site's cases and pairs their files, without decoding any."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from shlex import quote

from fedcrc.core.case import ALL, Inputs
from fedcrc.core.structure import merged
from fedcrc.data import formats
from fedcrc.data.beside import LabelNames, output_names, require_numbering, with_versions
from fedcrc.data.case import Case
from fedcrc.data.dicom import is_dicom
from fedcrc.data.dicom.cases import with_series, with_values
from fedcrc.data.exclusion import CaseFilter, validate_case_names
from fedcrc.data.formats import ENDINGS, stem_of
from fedcrc.data.layouts import MASKS, Listing, brats, dicom, folders, manifest
from fedcrc.data.masks import label_key
from fedcrc.data.names import Named, by_case, case_key, case_name, check_spelling, is_other_format
from fedcrc.data.own_files import OfStructure, of_structure
from fedcrc.data.pairing import Pairing
from fedcrc.data.patients import assign_patients
from fedcrc.data.settings import Files
from fedcrc.data.site_cases import SiteCases
from fedcrc.errors import (
    FedcrcError,
    complain,
    gathering,
    likewise,
    listed,
    nearest,
    stop_at_problems,
)

_LAYOUTS = {
    "folders": folders.listings,
    "manifest": manifest.listings,
    "brats": brats.listings,
    "dicom": dicom.listings,
    "nnunet": folders.nnunet_listings,
}
_EMPTY_PREDICTION = (
    " If the model ran and found nothing, add an empty prediction: skipping would hide that miss."
)
_NOTHING_PAIRED = (
    "Give a case's files the same name, or use data=manifest. "
    f"The formats that are read are {listed(ENDINGS)}."
)


@gathering()
def find_sites(
    data: Files, ensemble: bool = False, calibrated: Callable[[str | None], Inputs] | None = None
) -> list[SiteCases]:
    """Every site, by name. What cannot be paired is left out and complained of.

    With `calibrated`, each site is read as that says of its name. None stands for any site.
    """
    if calibrated is None:
        return _paired(_listings(data), data, ensemble)
    usual = data.as_calibrated(calibrated(None))
    by_models, sites = {usual.named_models: _listings(usual)}, []
    for name in [site.name for site in by_models[usual.named_models]]:
        own = data.as_calibrated(calibrated(name))
        if own.named_models not in by_models:  # a layout looks for the models that it is told of
            by_models[own.named_models] = _listings(own)
        sites += _paired([s for s in by_models[own.named_models] if s.name == name], own, ensemble)
    return sites


@gathering()
def find_site(data: Files, name: str, ensemble: bool = False) -> SiteCases:
    """A hospital's own site: the only one that `data` describes, or else the one called `name`."""
    sites = _listings(data)
    if len(sites) > 1:
        names = [site.name for site in sites]
        if name not in names:
            raise FedcrcError(
                f"The data holds {len(sites)} sites ({listed(names)}), and none is called {name}. "
                "Point it at this hospital's files alone."
            )
        sites = [sites[names.index(name)]]
    return _paired([replace(sites[0], name=name)], data, ensemble)[0]


@gathering()
def for_each[T](readings: Mapping[str, Files], find: Callable[[Files], T]) -> dict[str, T]:
    """What is found for each structure. A problem that all of them have is said once."""
    found, problems = {}, {}
    with gathering() as noted:
        earlier = [*noted]
        for name, data in readings.items():
            noted.clear()
            try:
                found[name] = find(data)
            except FedcrcError as error:
                noted += error.args
            problems[name] = [*noted]
        noted[:] = [*earlier, *merged(problems)]
        if len(found) < len(readings):
            stop_at_problems()
    return found


@gathering()
def validate_named_cases(data: Files, sites: Iterable[SiteCases]) -> None:
    """Report the cases that `data` names and that none of `sites`, of any structure, has."""
    case_names: set[str] = set()
    excluded_keys: dict[str, set[str]] = defaultdict(set)
    for site in sites:
        case_names.update(site.cases, site.maskless)
        excluded_keys[site.name] |= site.excluded
    validate_case_names(data.exclude, data.reviewed, case_names, excluded_keys)


def _listings(data: Files) -> list[Listing]:
    data.validate_layout_settings()
    if not (sites := _LAYOUTS[data.kind](data)):
        stop_at_problems()
    check_spelling(data.manifest or data.partition or data.root, "site", [s.name for s in sites])
    return sorted(sites, key=lambda site: site.name)


def _paired(sites: list[Listing], data: Files, ensemble: bool) -> list[SiteCases]:
    if data.own_models and not data.named_models:
        models = [_models([site], data, ensemble) for site in sites]
    else:
        models = [_models(sites, data, ensemble)] * len(sites)
    used = {model for chosen in models for model in chosen}
    fingerprints = {name: net.fingerprint() for name, net in data.networks.items() if name in used}
    return [
        _site(site, data, data.inputs(chosen, fingerprints))
        for site, chosen in zip(sites, models, strict=True)
    ]


def _models(sites: list[Listing], data: Files, ensemble: bool) -> tuple[str, ...]:
    saved = sorted({model for site in sites for model in site.maps} - set(data.networks))
    known = [*data.networks, *saved]
    if not known:
        raise FedcrcError(
            f"No predictions were found for {listed(site.name for site in sites)}. Put them in a "
            "folder beside masks, or in a manifest's prediction column, or give data.networks."
        )
    for model in data.named_models:
        if model not in known:
            raise FedcrcError(f"There is no model {model}. {nearest(model, known)}")
    if data.named_models or ensemble:
        return data.named_models or tuple(known)
    if len(offered := list(data.networks) or saved) > 1:
        raise FedcrcError(
            f"There are several models: {listed(offered)}. Choose one, as data.model={offered[0]}."
        )
    return tuple(offered)


def _site(site: Listing, data: Files, inputs: Inputs) -> SiteCases:
    inputs = with_values(
        inputs, [p for model in inputs.models for _, p in site.maps.get(model, [])]
    )
    names, truths = _label_names(site, data), of_structure(site.masks, data.focus, inputs.labels)
    case_filter = CaseFilter(data.exclude, site.name)
    case_filter.excluded |= site.excluded
    truths = replace(
        truths,
        files=case_filter.filter_files(truths.files),
        absent=case_filter.filter_names(truths.absent),
        strays=[path for path in truths.strays if case_filter.keep_case(path.parent.name)],
    )
    pairing = Pairing(inputs, data.networks, site.maps, site.images, data.focus, case_filter)
    inputs = _resolved(
        with_versions(inputs, site.maps, data.model_version), site, data, truths, names
    )
    if inputs.structure and truths.files and formats.holds_dicom(truths.files[0][1]):
        inputs = replace(inputs, aliased=True)
    found = SiteCases(site.name, inputs, notes=site.notes, excluded=case_filter.excluded)
    # A table's site with no files at all is missing, not unlabelled.
    if not site.masks and (site.images or any(site.maps.values())):
        return found

    background = set(map(label_key, data.background or ()))
    if strays := [p for p in truths.strays if not background & {*ALL, label_key(stem_of(p))}]:
        setting = quote(f"data.background=[{stem_of(strays[0])}]")
        complain(
            f"{strays[0].parent} has no file for {data.focus.name}, but has {strays[0].name}. If "
            f"that is it, rename it. If not, add {setting}.{likewise([*map(str, strays[1:])])}"
        )
    undrawn = truths.absent | case_filter.filter_names(map(case_key, site.undrawn))
    masks = {key: path for key, path in by_case(truths.files).items() if key not in undrawn}
    pairing.parts = {"mask": masks} | pairing.parts
    if inputs.within:
        pairing.confine(site.within)
    titles = {case_key(stem): case_name(stem) for stem, _ in truths.files}
    titles |= {case_key(case): case for case in case_filter.filter_names(site.expected)}
    patients = {case_key(case): patient for case, patient in site.patients.items()}
    images = _first_images(site.images)
    cases = [
        Case(
            titles[key],
            sources,
            inputs,
            mask,
            data.region_channels,
            patients.get(key),
            next((source.paths[0] for source in sources if source.network), images.get(key)),
            names.ignored,
            own_mask=mask in truths.own,
            within=pairing.within(key),
        )
        for key, mask in masks.items()
        if (sources := pairing.sources(key))
    ]
    cases = [own for case in cases if (own := with_series(case, site.series))]
    cases = assign_patients(cases, site.name, data, has_column=bool(site.patients))
    lost, others = map(case_filter.filter_files, _unread(site, inputs))
    lost_keys = {key for key, _ in lost}
    lacking = pairing.gaps({*titles, *pairing.cases} - lost_keys - undrawn)
    if not (data.skip_unpaired and cases):
        rest = "or use the rest with data.skip_unpaired=true."
        if lost:
            complain(f"{_unread_words(site.name, lost)}{f', {rest}' if cases else '.'}")
        for title, wanting in lacking.items():
            shown = listed((_shown(key, titles, pairing) for key in wanting), most=100)
            complain(
                f"Site {site.name} has no {title} for {len(wanting)} case(s): {shown}. "
                + (f"Add the files, {rest}" if cases else _NOTHING_PAIRED)
                + (_EMPTY_PREDICTION if cases and title.startswith("prediction") else "")
            )
    found.unpaired = len(lost_keys.union(*lacking.values())) if data.skip_unpaired else 0
    if passed := [f"{path.parent.name}/{path.name}" for _, path in (*lost, *others)]:
        found.notes += (f"Passed over at {site.name}: {listed(passed, 10)}.",)
    found.data, found.titles = data, names.titles
    found.groups = {case_key(case): group for case, group in site.groups.items()}
    found.maskless = tuple(titles.get(key, key) for key in sorted(undrawn))
    found.cases = {case.name: case for case in sorted(cases, key=lambda case: case.name)}
    return found


def _resolved(
    inputs: Inputs, site: Listing, data: Files, truths: OfStructure, names: LabelNames
) -> Inputs:
    """With a named structure's labels and channels, where the files know them."""
    name, labels = data.focus.name, inputs.labels
    if name and not labels:
        known = (
            data.focus.several or truths.own or truths.absent or label_key(name) in names.numbers
        )
        labels = (name,) if known or _has_names(truths.files, inputs.hard) else None
    by_name = labels == (name,)
    inputs = replace(inputs, labels=names.numbered(labels))
    output_label_names = output_names(inputs, site.maps)[:1]
    if inputs.prediction_labels:
        if inputs.hard and inputs.channels and not data.region:
            raise FedcrcError("For hard masks, give data.prediction_labels or data.channels.")
        prediction_names = next((n for n in output_label_names if n.numbers), LabelNames())
        numbers = prediction_names.get_hard_labels(prediction_names.numbered(inputs.predicted))
        return replace(inputs, prediction_labels=numbers or ALL)
    for own in output_label_names if name and not inputs.channels else []:
        channels = own.outputs(name, inputs.hard) if by_name else None
        channels = channels or (None if inputs.hard else names.channels(inputs.labels))
        inputs = replace(inputs, channels=channels)
    if inputs.hard and inputs.listed and not inputs.channels:
        prediction_names = next((n for n in output_label_names if n.numbers), names)
        if (numbers := prediction_names.get_hard_labels(inputs.listed)) != inputs.listed:
            inputs = replace(inputs, channels=tuple(map(int, numbers or ())))
    require_numbering(inputs, site.maps)
    return inputs


def _has_names(masks: Named, hard: bool) -> bool:
    """A site without masks is at odds with none, unless its predictions are read by label."""
    if not masks:
        return not hard
    if formats.holds_dicom(masks[0][1]):
        return True
    with suppress(FedcrcError):  # it is reported when the case is scored
        stored = formats.read(masks[0][1])
        return bool(stored.segments or stored.titles)
    return False


def _label_names(site: Listing, data: Files) -> LabelNames:
    """nnU-Net keeps its dataset.json above the masks' folder, and copies it to its output."""
    folders = [folder for _, path in site.masks[:1] for folder in path.parents[:2]]
    if data.kind == "nnunet" or not site.masks:
        folders += [path.parent for files in site.maps.values() for _, path in files[:1]]
    return LabelNames.find([*folders, *([data.place("root")] if data.root else [])])


def _unread(site: Listing, inputs: Inputs) -> tuple[Named, Named]:
    """Of what no reader takes: the cases, known by their format or a partner; and the rest."""
    read = {MASKS: site.masks} | {model: site.maps.get(model, []) for model in inputs.models}
    keys = {part: {case_key(stem) for stem, _ in files} for part, files in read.items()}
    unread = {part: site.unread.get(part, []) for part in read}
    lost: Named = []
    others: Named = []
    for part, own in unread.items():
        partners = {k for p in read if p != part for k in (*keys[p], *dict(unread[p]))}
        for key, path in own:
            is_case = key not in keys[part] and (is_other_format(path) or key in partners)
            (lost if is_case else others).append((key, path))
    return lost, others


def _unread_words(site: str, lost: Named) -> str:
    first, *rest = (path for _, path in lost)
    shown = f"{first}{''.join(f', {p.name}' for p in rest[:3])}{', ...' if rest[3:] else ''}"
    if first.is_dir():
        return (
            f"Site {site} has cases in subfolders that fedcrc does not read: {shown}. Put one "
            "file for each case directly in the folder above, or list the files with data=manifest"
        )
    remedy = "Use data=dicom" if is_dicom(first) else f"Convert them to one of {listed(ENDINGS)}"
    return (
        f"Site {site} has {len(dict(lost))} case(s) in a format that fedcrc does not read: "
        f"{shown}. {remedy}"
    )


def _shown(key: str, names: dict[str, str], pairing: Pairing) -> str:
    """The name of a file that the case does have, if that shows the case."""
    paths = (path for files in pairing.parts.values() if (path := files.get(key)))
    file_names = (path.name for path in paths if case_key(stem_of(path)) == key)
    return next(file_names, names.get(key, key))


def _first_images(images: Named) -> dict[str, Path]:
    """An image to show for each case: the one with its bare name, or its first modality."""
    without_modality = {case_key(re.sub(r"[-_][^-_]+$", "", s)): p for s, p in reversed(images)}
    return without_modality | {case_key(stem): path for stem, path in images}
