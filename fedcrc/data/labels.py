"""Tells a mask's classes from its soft edges and JPEG noise, and lists them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Mask
from fedcrc.errors import FedcrcError

_HALF = 128
_MIDDLE = (64, 175)  # greys that JPEG noise can carry across the half
_FEW = 4  # labels that count from 1 have a class among the first few
_NOISE = 16  # JPEG leaves flat areas this close to black and to white
_FAINTEST = 1e-5  # a label of 1, divided by 65,535, is above this
_SAME_HUE = 0.9  # the least cosine between shades of one colour


def whole_labels(
    array: NDArray[Any],
    source: str,
    *,
    listed: bool = False,
    picture: bool = False,
    jpeg: bool = False,
    hard: bool = False,
    step: float = 0,
) -> NDArray[Any]:
    """A whole number for each voxel, with any soft edges cut at half.

    `listed` says that the user named labels. With `hard`, fractions are refused, since they would
    be a model's probabilities. `step` is the gap between the values that the file can hold.
    """
    if array.dtype.kind == "f":
        array = _whole_numbers(array, source, hard, step)
    if array.dtype.kind == "b":
        return array
    top = int(array.max())
    if array.dtype == np.uint16 and top == 65535 and not listed:
        array, top = np.where(array > 255, array >> 8, array).astype(np.uint8), 255
    if jpeg and 0 < top < _HALF:
        raise FedcrcError(f"{source} is a JPEG no brighter than {top}. Save labels as PNG.")
    if jpeg and not _grown(_grown((array < _MIDDLE[0]) | (array > _MIDDLE[1]))).all():
        raise FedcrcError(
            f"{source} is a JPEG with an area of middle grey, which a cut at half would "
            "riddle with holes, or drop a class. Save labels as PNG."
        )
    if not (jpeg or 2 * _NOISE <= top <= 255) or (array.dtype.kind == "i" and array.min() < 0):
        return array
    grey = array.astype(np.uint8, copy=False)
    if jpeg or top >= 248:
        return _without_soft_edges(grey, listed, source, picture, jpeg, hard)
    if picture and not hard and len(labels_in(grey)) > 2 * _FEW and not _flat_levels(grey, 1, top):
        return (grey >= top / 2) * np.uint8(top)  # the soft edges of one shade
    return grey


def whole_colours(rgb: NDArray[Any], source: str, jpeg: bool, hard: bool) -> NDArray[np.int32]:
    """Each pixel's colour as 0xRRGGBB, with the soft edges of a single colour cut at half."""
    rgb = (rgb >> 8 if rgb.max() > 255 else rgb).astype(np.uint8)
    codes: NDArray[np.int32] = rgb @ np.array([2**16, 2**8, 1], np.int32)
    colours = labels_in(codes)
    if not jpeg and len(colours) < 256:
        ranks = np.searchsorted(colours, codes, "right").astype(np.uint8)
        if len(colours) <= _FEW or 2 * _flat_levels(ranks, 1, 256) >= len(colours):
            return codes
    cut = whole_labels(rgb.max(axis=-1), source, picture=True, jpeg=jpeg, hard=hard)
    if not (inside := cut != 0).any():
        return np.zeros_like(codes)
    shades, counts = np.unique(codes[inside], return_counts=True)
    main = shades[counts.argmax()]
    pixels, hue = rgb[inside].astype(float), rgb[codes == main][0].astype(float)
    alike = pixels @ hue >= _SAME_HUE * np.linalg.norm(pixels, axis=1) * np.linalg.norm(hue)
    if len(labels_in(cut)) > 1 or alike.mean() < (0.9 if jpeg else 0.99):
        raise _mixed(source)
    return np.asarray(inside * np.int32(0xFFFFFF if jpeg else main))  # JPEG keeps no exact colour


def labels_in(array: NDArray[Any]) -> list[int]:
    """The values other than 0, in order. Labels come in runs, so only a run's first is sorted."""
    if array.dtype.kind == "b":
        return [1] if array.any() else []
    flat = array.ravel("K")
    firsts = np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])
    return [int(value) for value in np.unique(firsts) if value]


def is_rough(array: NDArray[Any]) -> bool:
    """Whether most of the voxels other than 0 differ from the one before."""
    flat = array.ravel("K")
    return bool(2 * np.count_nonzero(flat[1:][flat[1:] != flat[:-1]]) > np.count_nonzero(flat))


def _whole_numbers(array: NDArray[Any], source: str, hard: bool, step: float) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        small = array.astype(np.uint8)
    if (small == array).all():
        return small
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise FedcrcError(f"{source} holds NaN or infinity. Save its background as 0.")
    if _FAINTEST < high < 0.5 and low >= 0:
        raise FedcrcError(
            f"{source} holds values up to {high:.3g}, of which a cut at half would leave nothing. "
            "If its labels were divided by 255, save it with whole numbers."
        )
    rounded = np.rint(array)
    if np.abs(array - rounded).max() < max(0.02, 0.501 * step) and abs(high) < 2**31:
        return np.asarray(rounded, np.int32)
    if hard:
        raise FedcrcError(
            f"{source} holds fractions from {low:.3g} to {high:.3g}, but hard masks are expected "
            "(data.values=labels). Give values of one kind throughout."
        )
    if low < -0.25 or high > 1.25:
        raise FedcrcError(
            f"{source} holds fractions from {low:.3g} to {high:.3g}, which are not labels. "
            "If it was resampled, do that again with nearest-neighbour interpolation."
        )
    if _flat_levels((np.clip(array, 0, 1) * 255).astype(np.uint8), _NOISE):
        raise _mixed(source)
    return array >= 0.5


def _without_soft_edges(
    grey: NDArray[np.uint8], listed: bool, source: str, picture: bool, jpeg: bool, hard: bool
) -> NDArray[np.uint8]:
    """Cut a black-and-white mask at half. One with several classes is left as it is."""
    between = grey[(grey - np.uint8(1)) < 254]
    if not between.size:
        return grey
    levels = np.flatnonzero(np.bincount(between))
    if hard and not jpeg and (picture or not listed) and len(levels) > 4 * _NOISE:
        raise FedcrcError(
            f"{source} holds {len(levels)} shades of grey, but hard masks are expected "
            "(data.values=labels). Give values of one kind throughout."
        )
    ringing = jpeg or levels[-1] > 255 - _NOISE
    bright = grey >= _HALF
    if not (ringing and picture) and _flat_levels(grey, 1, _FEW + 1):
        return grey  # labels counted from 1, beside one near 255
    if ringing or len(levels) > 2 * _FEW or np.count_nonzero(levels < _NOISE) > _FEW:
        if _flat_levels(grey, _NOISE, 256 - _NOISE if listed else _HALF):
            if picture and (ringing or len(levels) > 2 * _NOISE):
                raise _mixed(source)
            return grey
    elif listed or levels[0] >= _HALF or _flat_levels(grey, 1):
        return grey
    elif stray := int(grey[~_grown(bright)].max(initial=0)):  # not on the white area's edge
        if stray >= 2 * _NOISE:
            return grey
        if stray <= _FEW:
            raise FedcrcError(
                f"{source} holds specks of {stray} beside white, which may be noise or a label. "
                f"Say which values count, such as data.labels=[{grey.max()}]."
            )
    return bright * np.uint8(255)


def _flat_levels(grey: NDArray[np.uint8], low: int, high: int = _HALF) -> int:
    """How many levels in [low, high) fill an area, as a class does and an edge does not."""
    grey = grey.squeeze()
    chosen = (grey >= low) & (grey < high)
    inner = chosen.copy()
    for axis in np.argsort(grey.shape)[-2:]:  # in the plane: slices can be thick
        for step in (-1, 1):
            inner &= grey == np.roll(grey, step, axis)
    flat, every = np.bincount(grey[inner], minlength=256), np.bincount(grey[chosen], minlength=256)
    return int(((flat >= 4) & (flat * 5 >= every)).sum())


def looks_like_labels(grey: NDArray[Any]) -> bool:
    """Whether 8-bit values hold a few flat areas of middle grey, and no slopes between them."""
    flat = grey.ravel("K")
    middle = (flat - np.uint8(_NOISE)) < 256 - 2 * _NOISE
    if np.count_nonzero(middle[1:] & (flat[1:] == flat[:-1])) <= np.count_nonzero(middle) / 2:
        return False
    levels = labels_in(grey)
    return 2 * len(levels) < levels[-1] - int(grey.min())


def _grown(mask: Mask) -> Mask:
    for axis in range(mask.ndim):
        mask = mask | np.roll(mask, 1, axis) | np.roll(mask, -1, axis)
    return mask


def _mixed(source: str) -> FedcrcError:
    return FedcrcError(
        f"{source} has several classes and blurred or fractional values, so a cut at half would "
        "drop a class. Save it with one whole number for each class, as PNG or NIfTI."
    )
