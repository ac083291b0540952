"""The one place where a model's numbers become a map: its channels, and its range.

The mask plays no part in that, so `apply` reads a file exactly as calibration did.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Map, Values
from fedcrc.data.labels import whole_labels
from fedcrc.errors import FedcrcError

_IF_HARD = (
    "If they are a hard mask, add data.values=labels. If not, save probabilities as floats in "
    "[0, 1]."
)
OVERSHOOT = 0.25  # how far outside [0, 1] cubic resampling may leave a probability


def checked_map(array: NDArray[Any], values: Values, source: str, remedy: str = "") -> Map:
    """`array` as a map, without a copy if it is one. `remedy` is for callers without `values`."""
    if array.dtype.kind not in "buif" or array.dtype.itemsize > 8 or not array.size:
        raise FedcrcError(f"{source} holds {array.size} {array.dtype} values, which is no map.")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if values == "labels":
        return hard_map(whole_labels(array, source, hard=True) > 0)
    if values == "logits":
        return _from_logits(array, source)
    if array.dtype.kind == "b":
        return hard_map(array)
    if array.dtype.kind == "f":
        return _within_range(array, source, remedy)
    if is_grey(array):
        return array
    if not array.any():
        return np.zeros_like(array, np.uint8)
    raise FedcrcError(
        f"{source} holds {array.dtype} whole numbers from {array.min()} to {array.max()}. "
        + (remedy or _IF_HARD)
    )


def hard_map(mask: NDArray[np.bool_]) -> Map:
    return np.multiply(mask, np.uint8(255), dtype=np.uint8)


def is_grey(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "u" and array.itemsize <= 2


def _within_range(array: NDArray[Any], source: str, only_remedy: str) -> Map:
    # As unsigned bits, negatives, NaN and infinity all lie above 1.0: one pass finds them all.
    bits = f"u{array.itemsize}"
    if array.view(bits).max() <= np.ones((), array.dtype).view(bits):
        return array
    low, high = _finite_range(array, source)
    if low < -OVERSHOOT or high > 1 + OVERSHOOT:
        remedy = "If these are logits, add data.values=logits."
        if high <= 0:
            remedy = "If these are log-probabilities, save their exponential. " + remedy
        if low >= 0:
            remedy += (
                " If they are labels, add data.values=labels. If they are grey values or "
                "percentages, divide them by 255 or 100."
            )
        raise FedcrcError(
            f"{source} holds values from {low:.3g} to {high:.3g}, which are not probabilities. "
            + (only_remedy or remedy)
        )
    clipped: Map = np.clip(array, 0, 1)
    return np.abs(clipped, out=clipped)  # -0.0 survives clipping


def _require_logits(array: NDArray[Any], source: str) -> None:
    low, high = _finite_range(array, source)
    if array.dtype.kind in "bu" or (low >= -OVERSHOOT and high <= 1 + OVERSHOOT):
        raise FedcrcError(
            f"{source} holds values from {low:.3g} to {high:.3g}, which look like probabilities, "
            "but logits are expected (data.values=logits). Give values of one kind throughout."
        )


def _from_logits(array: NDArray[Any], source: str) -> Map:
    _require_logits(array, source)
    result: Map = np.negative(array, dtype=np.float64 if array.itemsize == 8 else np.float32)
    with np.errstate(over="ignore"):
        np.exp(result, out=result)
    result += 1
    return np.reciprocal(result, out=result)


def softmax(logits: NDArray[Any], source: str) -> NDArray[Any]:
    """Over the last axis."""
    if logits.shape[-1] == 1:
        raise FedcrcError(f"{source} has one channel, whose softmax is 1. Drop data.activation.")
    _require_logits(logits, source)
    wide = np.float64 if logits.itemsize == 8 else np.float32
    result = np.subtract(logits, logits.max(axis=-1, keepdims=True), dtype=wide)
    np.exp(result, out=result)
    result /= result.sum(axis=-1, keepdims=True)
    return np.asarray(result)


def _finite_range(array: NDArray[Any], source: str) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        count = array.size - np.count_nonzero(np.isfinite(array))
        raise FedcrcError(
            f"{source} holds NaN or infinity in {count:,} voxels. Run the model on this case again."
        )
    return low, high


Channels = tuple[int, ...] | None

FEW = 4  # an axis this short may be channels or slices
_MOST_IN_A_PLANE = 32  # three axes that are all longer than this are a volume


def holds_classes(array: NDArray[Any], axis: int) -> bool:
    """Whether the values along `axis` add up to 1 everywhere, as no volume's slices do."""
    classes = np.moveaxis(array, axis, -1)
    count = classes.shape[-1]
    wholes = [1, np.iinfo(array.dtype).max] if is_grey(array) else [1]
    corner = float(classes[(0,) * (array.ndim - 1)].sum(dtype=float))
    whole = next((w for w in wholes if abs(corner - w) <= 0.02 * w), None)
    if count < 2 or whole is None:
        return False
    lattice = tuple(slice(None, None, -(-size // 24)) for size in classes.shape[:-1])
    return bool(np.abs(classes[lattice].sum(axis=-1, dtype=float) - whole).max() <= 0.02 * whole)


def channels_last(
    array: NDArray[Any], axes: int | None, channels: Channels, source: str, slices: bool = True
) -> NDArray[Any]:
    """The array with a last axis of channels.

    `axes` is how many are spatial, where the format says so. With `slices`, a short third axis
    that could be either is known to be spatial.
    """
    if axes is not None and array.ndim > axes:
        return array
    while axes is None and array.shape[0] == 1 and array.ndim > 3:
        if array.ndim == 4 and not (channels and max(channels)) and not _class_axis(array[0]):
            break  # the one channel of a volume
        array = array[0]  # a batch of one
    if found := _class_axis(array):
        return np.moveaxis(array, found[0], -1)
    first, last = array.shape[0], array.shape[-1]
    if axes is not None or array.ndim < 3:
        return array[..., None]
    if array.ndim == 3 and (not channels or min(first, last) > _MOST_IN_A_PLANE):
        if not slices and 1 < min(first, last) <= FEW and sorted(array.shape)[1] > 2 * FEW:
            raise FedcrcError(
                f"{source} has the shape {array.shape}, whose short axis could be channels or "
                "slices. Choose the structure's channel, counting from 0, such as "
                "data.channels=[1]; or add data.slices=true."
            )
        return array[..., None]
    if channels and min(first, last) == 1 and max(channels):
        return np.moveaxis(array, 0, -1) if last == 1 else array
    if first == last > 1 and channels:
        raise FedcrcError(
            f"{source} has the shape {array.shape}, so its channels could be first or last. "
            "Save only the structure's channel."
        )
    return np.moveaxis(array, 0, -1) if first < last else array


def _class_axis(array: NDArray[Any]) -> list[int]:
    """The first axis or the last, whichever holds classes."""
    ends = (0, -1) if array.ndim > 2 else ()
    return [axis for axis in ends if holds_classes(array, axis)]


def sum_of_channels(array: NDArray[Any], channels: Channels, source: str) -> NDArray[Any]:
    """The sum of `channels` of the last axis; a view where there is only one."""
    count = array.shape[-1]
    if channels is None:
        if count == 1:
            return array[..., 0]
        raise FedcrcError(
            f"{source} has {count} channels. Choose the structure's, counting from 0, such as "
            "data.channels=[1]; several softmax classes add up."
        )
    if max(channels) >= count:
        remedy = "Count from 0." if count > 1 else "Choose with data.labels alone."
        raise FedcrcError(
            f"{source} has {count} channel(s), so no channel {max(channels)} "
            f"(from data.channels or data.region). {remedy}"
        )
    if len(channels) == 1:
        return array[..., channels[0]]
    full = np.iinfo(array.dtype).max if is_grey(array) else 1
    total: NDArray[Any] = array[..., channels[0]].astype("f8" if array.itemsize == 8 else "f4")
    for channel in channels[1:]:
        total += array[..., channel]
    if (top := total.max() / full) > 1 + OVERSHOOT:
        raise FedcrcError(
            f"Channels {list(channels)} of {source} add up to {top:.3g}, so they are not softmax "
            "probabilities. For overlapping (sigmoid) outputs, choose a single channel."
        )
    return np.minimum(total, full).astype(array.dtype) if is_grey(array) else total
