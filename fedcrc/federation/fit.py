"""Whether sites fit each other, and whether new cases fit a calibration."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product, zip_longest
from shlex import quote
from typing import Any

from fedcrc.core.case import ONLY_SYNTHETIC
from fedcrc.core.table import Profile
from fedcrc.data.masks import label_key
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import Calibration, SiteCalibration


def common_profile(profiles: Mapping[str, Profile], own_models: bool = False) -> Profile:
    """What the sites' counts refer to, or an error that says where they differ."""
    aspects = {
        "the unit of margins": (
            lambda p: p.unit,
            "Give every file a voxel spacing, or add sets.unit=diagonal.",
        ),
        "their structure": (lambda p: p.inputs.structure or None, "Name one in `structures`."),
        "the labels that count": (_labels, "Set the same data.labels everywhere."),
        "what outlines stay within": (
            lambda p: "a mask" if p.inputs.within else "the image",
            "Give data.within everywhere, or nowhere.",
        ),
        "the kind of predictions": (
            lambda p: "labels" if p.inputs.hard else "probabilities",
            "Hard and soft predictions have no common levels.",
        ),
        "the models of the ensemble": (
            lambda p: p.inputs.models if len(p.inputs.models) > 1 else "one model",
            "List the same data.models, in the same order, everywhere.",
        ),
        "the values of their maps": (
            _get_gradings,
            "Hard and soft predictions have no common levels. Save probabilities at every site.",
        ),
        "the manufacturer, software version or modality of their DICOM predictions": (
            lambda p: None if own_models or p.inputs.versions else listed(p.kind.origins) or None,
            "`fedcrc check` shows them. Use one model version; or, if it is one, declare it with "
            "data.model_version; or add data.own_models=true if each site is to hold its own.",
        ),
        "their models' versions": (
            lambda p: (
                None if own_models else listed(map(str, p.inputs.versions)) or "none declared"
            ),
            "Give all the same model, and declare its version at each; or add "
            "data.own_models=true if each is to hold its own.",
        ),
        "their models' fingerprints": (
            lambda p: (
                None if own_models or not any(p.inputs.fingerprints) else p.inputs.fingerprints
            ),
            "Give all the same model, or add data.own_models=true if each is to hold its own.",
        ),
    }
    for aspect, (view, remedy) in aspects.items():
        groups: dict[str, list[str]] = {}
        for name, profile in profiles.items():
            if (seen := view(profile)) is not None:  # type: ignore[no-untyped-call]
                groups.setdefault(str(seen), []).append(name)
        if len(groups) > 1:
            found = "; ".join(f"{seen} at {listed(names, 5)}" for seen, names in groups.items())
            raise FedcrcError(f"The sites differ in {aspect}: {found}. {remedy}")
    unit = next((p.unit for p in profiles.values() if p.unit), None)
    first = next(iter(profiles.values()))
    return Profile(first.inputs, unit, kind=first.kind)


def _get_gradings(profile: Profile) -> str | None:
    """Return whether each model's maps hold only 0 and 1, or None if that is unknown."""
    gradings = profile.kind.gradings
    return listed(gradings) if gradings and not {"blank", "both"} & set(gradings) else None


def _labels(profile: Profile) -> list[str] | None:
    """Where files name the structure, they may number it as they like, and call it so too."""
    labels = sorted(map(label_key, profile.inputs.listed or ["all"]))
    if profile.inputs.aliased or labels == [label_key(profile.inputs.structure)]:
        return None
    return labels if profile.inputs.listed else ["all non-zero"]


def require_reading(asked: Mapping[str, Any], profiles: Mapping[str, Profile]) -> None:
    """A real site reads its cases as it has chosen, so a coordinator's settings can only agree."""
    for (key, wanted), (site, profile) in product(asked.items(), profiles.items()):
        theirs = getattr(profile.inputs, key) or ()
        if isinstance(wanted, bool):
            wanted, theirs = [wanted], [bool(theirs)]
        if {label_key(str(one)) for one in theirs} != {label_key(str(one)) for one in wanted}:
            raise FedcrcError(
                f"Site {site} reads the {key} {list(theirs)}, not {list(wanted)}. Each hospital "
                f"sets its own: leave out {key}, or have that one change them."
            )


def require_fit(
    calibration: Calibration,
    site: SiteCalibration,
    now: Profile,
    source: str,
    own_models: bool = False,
) -> None:
    """Refuse cases for which the site's level is not the set that was calibrated."""
    then = site.inputs
    if len(now.inputs.models) != len(then.models):
        raise FedcrcError(f"The calibration needs the models {listed(then.models)}.")
    if then.synthetic != now.inputs.synthetic:
        raise FedcrcError(
            ONLY_SYNTHETIC if then.synthetic else "Synthetic cases test no real model."
        )
    for model, version, found in zip_longest(then.models, then.versions, now.inputs.versions):
        if version and found != version:
            raise FedcrcError(
                f"The calibration is for version {version} of {model}, and {source} is of "
                f"version {found}. Use that version, or calibrate this one."
                if found
                else f"The calibration is for version {version} of {model}, and {source} declares "
                f"none. If it is that version, add data.model_version={quote(version)}."
            )
    before = Profile(replace(then, versions=now.inputs.versions), calibration.unit)
    common_profile({"the calibration": before, f"{source} now": now}, own_models)
    site.kind.require(now.kind, site.margin if calibration.unit == "mm" else 0, source)
    if then.activation and now.inputs.activation not in (None, then.activation):
        raise FedcrcError(f"The calibration is for data.activation={then.activation}. Keep to it.")
    if then.prediction_labels != now.inputs.prediction_labels and not own_models:
        raise FedcrcError("The calibration is for other data.prediction_labels. Leave them out.")
    if then.within_labels != now.inputs.within_labels:
        raise FedcrcError("The calibration is for other data.within_labels. Leave them out.")
    if then.channels != now.inputs.channels and not own_models:
        raise FedcrcError(
            f"The calibration is for the channels {then.channels}, and {source} reads "
            f"{now.inputs.channels}. Give the same data.channels."
        )
