"""ROOT/<site>/masks beside ROOT/<site>/<model> or images; or nnU-Net's two folders."""

import re
from dataclasses import replace
from pathlib import Path

from fedcrc.data.formats import ENDINGS
from fedcrc.data.layouts import MASKS, Listing
from fedcrc.data.names import Named, cases_in, folders_in, holding_only, named_in
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, complain, listed, stop_at_problems

_LIKE_MASKS = re.compile(
    r"(masks?|maks|labels?|gts?|(ground[-_ ]?)?truths?|annotations?|segs?|segmentations?|"
    r"references?|manual)([-_ ]?(tr|ts|train|test|val))?|(gt|true|manual)[-_ ].*",
    re.IGNORECASE,
)
_HINT_OF_MASKS = re.compile(r"^(?!.*pred).*(mask|label|truth|annot|contour)", re.IGNORECASE)
_LIKE_IMAGES = re.compile(r"(images?|imgs?)(tr|ts)?", re.IGNORECASE)


def listings(data: Files) -> list[Listing]:
    root = data.place("root")
    folders = [root] if _is_site(root) else folders_in(root)
    sites = [site for folder in folders if (site := _site(folder, data))]
    if not sites:
        stop_at_problems()
        raise FedcrcError(
            f"{root} holds no site. fedcrc reads ROOT/<site>/masks/<case>.* and "
            "ROOT/<site>/<model>/<case>.*; for other arrangements, use data=manifest or data=dicom."
        )
    # Other folders, such as earlier results, share no model with the sites that have masks.
    known = {model for site in sites if site.masks for model in site.maps}
    keep_all = data.own_models or not any(site.masks for site in sites)
    kept = [s for s in sites if keep_all or s.masks or s.images or known & set(s.maps)]
    others = sorted({folder.name for folder in folders} - {site.name for site in kept})
    notes = (f"Folders of {root} that hold no site: {listed(others)}.",) if others else ()
    return [replace(site, notes=notes) for site in kept]


def model_folders(folder: Path, data: Files) -> tuple[dict[str, Named], dict[str, Named]]:
    """What `cases_in` finds in each subfolder that may hold a model's predictions."""
    named = data.named_models
    found = {
        sub.name: cases_in(sub, data.focus.file_names)
        for sub in folders_in(folder)
        if sub.name not in (MASKS, str(data.within))
        and (
            sub.name in named
            or not (_LIKE_MASKS.fullmatch(sub.name) or _LIKE_IMAGES.fullmatch(sub.name))
        )
    }
    maps = {name: files for name, (files, _) in found.items() if files or name in named}
    return maps, {name: unread for name, (_, unread) in found.items()}


def _is_site(root: Path) -> bool:
    """Whether the root's subfolders hold cases, rather than more folders."""
    inside = folders_in(root)
    if any(sub.name == "masks" for sub in inside):
        return True
    nested = any(named_in(deeper) for sub in inside for deeper in folders_in(sub))
    return not nested and any(named_in(sub) for sub in inside)


def _site(folder: Path, data: Files) -> Listing | None:
    inside = {sub.name: sub for sub in folders_in(folder)}
    masks, other_masks = (
        cases_in(inside[MASKS], data.focus.file_names) if MASKS in inside else ([], [])
    )
    images = named_in(inside["images"]) if "images" in inside else []
    maps, unread = model_folders(folder, data)
    if masks:
        # With nothing else to go by, a folder that is not read may be the model's.
        maps = maps or {name: [] for name, paths in unread.items() if paths and not data.networks}
        within = cases_in(folder / data.within)[0] if data.within else []
        unread |= {MASKS: other_masks}
        return Listing(folder.name, masks, maps, images, unread=unread, within=within)
    others = [name for name in inside if name not in (MASKS, str(data.within), *data.named_models)]
    if suspects := [n for n in others if _LIKE_MASKS.fullmatch(n) or _HINT_OF_MASKS.match(n)]:
        complain(
            f"{folder} has no masks in a folder called masks, but has {listed(suspects)}. "
            "Rename that to masks, or use data=manifest."
        )
    elif other_masks:
        complain(
            f"{inside[MASKS]} holds no file that fedcrc reads{holding_only(other_masks)}. Put "
            f"one file for each case directly in it, as {listed(ENDINGS)}, or use data=manifest "
            "or data=dicom."
        )
    elif any(maps.values()) or images:
        return Listing(folder.name, [], maps, images)
    elif "masks" in inside or named_in(folder):
        complain(
            f"{folder} has no cases in a masks folder or a model's folder. "
            "Add them, or move it out of data.root."
        )
    return None


def nnunet_listings(data: Files) -> list[Listing]:
    model = next(iter(data.named_models), "model")
    masks, other_masks = ([], []) if data.masks is None else _files(data, "masks")
    maps, other_maps = _files(data, "root")
    unread = {MASKS: other_masks, model: other_maps}
    within = _files(data, "within")[0] if data.within else []
    return [Listing(data.site, masks, {model: maps}, unread=unread, within=within)]


def _files(data: Files, key: str) -> tuple[Named, Named]:
    files, unread = cases_in(folder := data.place(key), data.focus.file_names)
    if not files:
        raise FedcrcError(
            f"data.{key}={folder} holds no cases{holding_only(unread)}. "
            f"fedcrc reads {listed(ENDINGS)}."
        )
    return files, unread
