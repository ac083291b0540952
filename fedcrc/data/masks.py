"""Reads a decoded file as a mask: by number, by colour, by channel or by segment name."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Held, Labels, Mask
from fedcrc.data.dicom.slice_gaps import has_skipped_slices
from fedcrc.data.formats.stored import Region, Regions, Stored, once
from fedcrc.data.geometry import Volume, three_axes
from fedcrc.data.labels import is_rough, labels_in, whole_colours, whole_labels
from fedcrc.data.maps import channels_last, holds_classes
from fedcrc.errors import FedcrcError, listed, nearest

_COLOUR = re.compile(r"#[0-9a-f]{6}")
_GREY = 0x010101
_MANY = 32  # labels


def is_number(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def label_key(label: str) -> str:
    """What the spellings of one label have in common. A grey is known by its number."""
    key = "_".join(unicodedata.normalize("NFC", label).casefold().split())
    if _COLOUR.fullmatch(key):
        return _colour_name(int(key[1:], 16))
    return str(int(key)) if is_number(key) else key


def mask_of(
    stored: Stored,
    labels: Labels,
    *,
    hard: bool = False,
    slices: bool = True,
    plane: tuple[int, ...] = (),
    ignored: int | None = None,
    own: bool = False,
    optional: bool = False,
) -> tuple[Volume, Held]:
    """The voxels with one of `labels`, or with any if there are none; and all that the file holds.

    `plane` is the shape of a 2-D prediction, beside which a third axis can only be channels.
    `ignored` is a label that marks what nobody judged, and is never the structure. A file that
    is the structure's `own` holds nothing else. An `optional` structure may not have been drawn.
    """
    array, source = stored.volume.array, str(stored.path)
    wanted = None if labels is None else [label_key(label) for label in labels]
    read = partial(mask_of, stored, hard=hard, slices=slices, plane=plane, ignored=ignored)
    if stored.named:
        chosen, held = regions_of(stored.named, labels, predicted=hard)
        values = stored.named.voxels(chosen)
        mask = values if values.dtype == bool else _binarize_fractions(values, source)
        if not hard:
            parts = (stored.named.voxels([region]) for region in (chosen if chosen[1:] else ()))
            fractions = tuple(int(np.count_nonzero(p)) / p.size for p in parts) if labels else ()
            skips_slices = has_skipped_slices(mask.T)
            held = replace(held, roi_fractions=fractions, skips_slices=skips_slices)
        return replace(stored.volume, array=mask), held
    if own:
        return _alone(stored, wanted, read)
    if wanted and stored.titles and not all(map(is_number, wanted)):
        return _by_title(stored, wanted, read, optional)
    if stored.segments:
        mask, held = _segments(stored, wanted)
        named = wanted is None or set(wanted) & set(map(label_key, held.segments))
        held = replace(held, undrawn=optional and not named)
    else:
        _refuse_other_kinds(stored, wanted or [])
        if stored.indices is not None and _means_indices(stored, wanted):
            mask, held = _by_index(stored, stored.indices, wanted or [])
        elif stored.colour:
            colours = once(stored.known, ("colours", hard), lambda: _colours(stored, hard))
            mask, held = _selected(*colours, wanted)
        else:
            beside_plane = array.ndim == 3 and plane in (array.shape[1:], array.shape[:-1])
            hint = (0,) if beside_plane else None
            layers = channels_last(array, stored.axes, hint, source, slices)
            if layers.shape[-1] > 1:
                mask, held = _by_channel(layers, wanted)
            else:
                mask, held = _by_number(stored, layers[..., 0], wanted, hard, ignored)
    if three_axes(mask) is None:
        raise FedcrcError(f"{source} has the shape {array.shape}. Save one 2-D or 3-D case.")
    return replace(stored.volume, array=mask), held


def _binarize_fractions(values: NDArray[Any], source: str) -> Mask:
    """Cut a fractional SEG at half. Some writers store a binary mask as 0 and 1 out of 255."""
    peak, half = values.max(), (255 if values.dtype == np.uint8 else 1) / 2
    if not 0 < peak < half:
        return np.asarray(values >= half)
    if np.count_nonzero(mask := values == peak) < np.count_nonzero(values):
        raise FedcrcError(
            f"{source} is a fractional SEG whose values reach only {peak / (2 * half):.2g}, so a "
            "cut at half would leave no reference. Export it as a binary SEG."
        )
    return np.asarray(mask)


def regions_of(named: Regions, labels: Labels, predicted: bool) -> tuple[list[Region], Held]:
    """Those of a DICOM object that have any of these names or numbers.

    In a truth, a name without a contour was not drawn. In a prediction, the model found nothing.
    """
    wanted = set(map(label_key, labels or ()))

    def title(region: Region) -> str:
        return str(region.number) if str(region.number) in wanted else region.name.strip()

    drawn = [region for region in named.regions if region.drawn]
    known = named.regions if predicted else drawn
    chosen = [region for region in known if labels is None or label_key(title(region)) in wanted]
    # Of a manual and an automatic ROI with one name, a prediction takes the automatic one.
    matched_names = {label_key(r.name) for r in chosen if r.drawn and r.automatic == predicted}
    chosen = [
        r for r in chosen if r.automatic == predicted or label_key(r.name) not in matched_names
    ]
    meanings = {title(region): region.name for region in drawn}
    every = tuple(map(title, named.regions)) or ("",)
    return chosen, Held(
        tuple(meanings),
        every,
        tuple(meanings.values()),
        undrawn=not chosen,
        origin=named.origin,
        modality=named.modality,
        selected_rois=tuple(region.name.strip() for region in chosen if region.drawn),
        automatic_rois=tuple(r.name.strip() for r in chosen if r.drawn and r.automatic),
    )


def _alone(
    stored: Stored, wanted: list[str] | None, read: Callable[[Labels], tuple[Volume, Held]]
) -> tuple[Volume, Held]:
    """Its one label is the structure, whatever its number."""
    volume, held = read(None)
    if wanted and held.labels[1:]:
        if all(map(is_number, wanted)):
            return read(tuple(wanted))
        raise FedcrcError(
            f"{stored.path} is for one structure, and holds the labels {listed(held.labels, 10)}. "
            "List those that count in data.labels, or add data.labels=all."
        )
    return volume, Held(tuple(wanted or ["1"]) if held.labels else (), shaded=held.shaded)


def _by_title(
    stored: Stored, wanted: list[str], read: Callable[[Labels], tuple[Volume, Held]], optional: bool
) -> tuple[Volume, Held]:
    """Each file's header says what its numbers are, so other structures' need no explaining."""
    numbers = {label_key(title): str(number) for number, title in stored.titles.items()}
    asked = {numbers.get(name, name): name for name in wanted if name in numbers or is_number(name)}
    if not asked and not optional:
        hint = nearest(wanted[0], numbers)
        raise FedcrcError(f"The header of {stored.path} has no label called {wanted[0]}. {hint}")
    volume, held = read(tuple(asked))
    found = tuple(asked[number] for number in held.labels if number in asked)
    return volume, Held(found) if asked else Held(segments=tuple(numbers), undrawn=True)


def _refuse_other_kinds(stored: Stored, wanted: list[str]) -> None:
    colours = [label for label in wanted if _COLOUR.fullmatch(label)]
    if colours and stored.kind == "jpeg":
        raise FedcrcError(f"{stored.path} is a JPEG, which blurs colours. Save labels as PNG.")
    usable = colours if stored.is_picture else []
    if names := [label for label in wanted if not is_number(label) and label not in usable]:
        raise FedcrcError(
            f"{stored.path} has numbers for labels, so it has none called {names[0]}. "
            "Give numbers in data.labels (for predictions alone, in channels), or put nnU-Net's "
            "dataset.json beside the masks."
        )


def _colours(stored: Stored, hard: bool) -> tuple[NDArray[Any], dict[str, int]]:
    codes = whole_colours(stored.volume.array, str(stored.path), stored.kind == "jpeg", hard)
    return codes, {_colour_name(code): code for code in labels_in(codes)}


def _by_number(
    stored: Stored, given: NDArray[Any], wanted: list[str] | None, hard: bool, ignored: int | None
) -> tuple[Mask, Held]:
    how = wanted is not None or ignored is not None, hard
    array, found, shaded = once(
        stored.known, (given.shape, how), lambda: _whole(stored, given, *how)
    )
    mask, held = _selected(array, found, wanted, ignored)
    titles = tuple(stored.titles.get(int(label), label) for label in held.labels if stored.titles)
    return mask, replace(held, meanings=titles, shaded=shaded)


def _whole(
    stored: Stored, given: NDArray[Any], listed: bool, hard: bool
) -> tuple[NDArray[Any], dict[str, int], bool]:
    """Whole numbers, those that occur, and whether soft edges were cut."""
    array = whole_labels(
        given,
        str(stored.path),
        listed=listed,
        picture=stored.is_picture,
        jpeg=stored.kind == "jpeg",
        hard=hard,
        step=stored.step,
    )
    found = {str(value): value for value in labels_in(array)}
    if len(found) > _MANY and is_rough(array):
        raise FedcrcError(
            f"{stored.path} holds {len(found)} values from {array.min()} to {array.max()} that "
            "change from voxel to voxel. Check that it is a mask, and not an image."
        )
    shaded = array is not given if given.dtype == np.uint8 else array.dtype == bool != given.dtype
    return array, found, shaded


def _selected(
    array: NDArray[Any], found: dict[str, int], wanted: list[str] | None, ignored: int | None = None
) -> tuple[Mask, Held]:
    """`found` has the array's values other than 0, by name."""
    names = [name for name, value in found.items() if value != ignored]
    held = Held(tuple(names))
    if wanted == ["0"]:
        return np.asarray(array == 0), Held(("0", *names) if not array.all() else held.labels)
    chosen = [found[n] for n in names if (found[n] > 0 if wanted is None else n in wanted)]
    if len(chosen) == len(found):
        return (array if array.dtype.kind == "b" else array != 0), held
    mask = array == chosen[0] if chosen else np.zeros_like(array, bool)
    for value in chosen[1:]:
        mask |= array == value
    return mask, held


def _colour_name(code: int) -> str:
    return str(code // _GREY) if code % _GREY == 0 else f"#{code:06x}"


def _means_indices(stored: Stored, wanted: list[str] | None) -> bool:
    """Whether the numbers in `wanted` are a palette's indices, and not the greys that it shows."""
    if not wanted or not all(map(is_number, wanted)):
        return False
    shown = stored.volume.array
    if stored.colour:
        return True
    black_is_first = not shown[stored.indices == 0].any() and shown[stored.indices != 0].all()
    return bool(black_is_first) and not {str(grey) for grey in labels_in(shown)} & set(wanted)


def _by_index(stored: Stored, indices: NDArray[Any], wanted: list[str]) -> tuple[Mask, Held]:
    mask, held = _selected(indices, {str(index): index for index in labels_in(indices)}, wanted)
    colours = []
    for label in held.labels:
        shown = stored.volume.array[indices == int(label)][0]
        colours.append("#" + np.broadcast_to(shown, 3).astype(np.uint8).tobytes().hex())
    return mask, replace(held, meanings=tuple(colours))


def _by_channel(layers: NDArray[Any], wanted: list[str] | None) -> tuple[Mask, Held]:
    """A channel's number is its label. Of one-hot channels, the first is the background."""
    first = int(holds_classes(layers, -1) and wanted != ["0"])
    marked = layers > layers.max() / 2
    found = [str(i) for i in range(first, layers.shape[-1]) if marked[..., i].any()]
    chosen = [int(label) for label in found if wanted is None or label in wanted]
    return np.asarray(marked[..., chosen].any(axis=-1)), Held(tuple(found))


def _segments(stored: Stored, wanted: list[str] | None) -> tuple[Mask, Held]:
    array = stored.volume.array
    layers = array if array.ndim == 4 else array[..., None]
    names = [label_key(segment.name) for segment in stored.segments]
    for label in set(wanted or ()) - set(names):  # a number stands for the one segment that has it
        numbered = [i for i, segment in enumerate(stored.segments) if str(segment.label) == label]
        if len(numbered) > 1:
            sharing = listed(stored.segments[i].name for i in numbered)
            raise FedcrcError(
                f"{stored.path} uses label {label} for {sharing}, in different layers. "
                "Give segment names in data.labels."
            )
        for i in numbered:
            names[i] = label
    mask, found, titles = np.zeros_like(layers[..., 0], bool), {}, []
    for name, segment in zip(names, stored.segments, strict=True):
        if segment.layer >= layers.shape[-1]:
            raise FedcrcError(f"{stored.path} lacks the layer of {segment.name}. Export it again.")
        titles.append(segment.name.strip() if name == label_key(segment.name) else name)
        if (voxels := layers[..., segment.layer] == segment.label).any():
            found[titles[-1]] = segment.name
            if wanted is None or name in wanted:
                mask |= voxels
    return mask, Held(tuple(found), tuple(titles), tuple(found.values()))
