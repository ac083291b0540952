"""Counts, in one pass, the voxels at or above each of many thresholds.

Non-negative floats are ordered like their bit patterns, so every type is handled as unsigned
integers. A threshold becomes a *cut*, the least pattern whose value reaches it, which makes the
comparison exact. A table on the top bits gives a voxel's bin to within a step or two.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Map, Mask
from fedcrc.core.levels import Floats


def jit[F: Callable[..., Any]](function: F) -> F:
    """Cached on disk, where a folder can be written. It frees the GIL, for threads."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # as numba says that no folder can
        compiled.enable_caching()
    return cast(F, compiled)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Numba would compile once for writable input and again for mapped files."""
    view = array.view()
    view.flags.writeable = False
    return view


_BLOCK = 128
_LANES = 4  # counters for each bin, so that a voxel need not wait for its neighbour's addition
_SHIFT = {1: 0, 2: 0, 4: 14, 8: 45}  # by item size: what the table drops


def count_at_least(values: Map, mask: Mask, thresholds: Floats) -> tuple[NDArray[np.int64], bool]:
    """Rows of tumour voxels and all voxels with value >= each descending threshold.

    A further last column counts the whole image. Both arrays are C-contiguous. Negative values
    count as 0. The flag is true if every value was within [0, 1].
    """
    counts, (_, highest) = count_with_range(values, mask, thresholds)
    return counts, values.dtype.kind == "u" or bool(highest <= 1 and not np.signbit(highest))


def count_with_range(values: Map, mask: Mask, thresholds: Floats) -> tuple[NDArray[np.int64], Map]:
    """The same counts, with the least and the greatest value. Negatives and NaN are greatest."""
    cuts, table, negative = _lookup(thresholds.tobytes(), values.dtype)
    bins = np.zeros((len(cuts), 2), np.int64)
    keys = frozen(values.reshape(-1).view(cuts.dtype))
    truth = frozen(mask.reshape(-1).view(np.uint8))
    shift = np.uint64(_SHIFT[values.itemsize])
    extremes = _fill_bins(keys, truth, table, shift, cuts, negative, bins)
    bins[:, 0] += bins[:, 1]
    return bins.cumsum(axis=0).T[::-1], np.array(extremes, cuts.dtype).view(values.dtype)


def first_reached(values: Map, thresholds: Floats) -> NDArray[np.int64]:
    """For each of a row of values, the first descending threshold that counts it, or else none:
    their number.
    """
    cuts, table, _ = _lookup(thresholds.tobytes(), values.dtype)
    keys, shift = frozen(values.view(cuts.dtype)), np.uint64(_SHIFT[values.itemsize])
    return np.asarray(_bins(keys, table, shift, cuts))


def at_least(values: Map, threshold: float) -> Mask:
    """The voxels that `count_at_least` counts for a threshold above 0."""
    cut = _cuts(np.array([threshold]), values.dtype)
    if values.dtype.kind == "u":
        return np.asarray(values >= cut[0])
    signed = f"i{values.itemsize}"  # NumPy compares float16 slowly
    return np.asarray(values.view(signed) >= cut.view(signed)[0])


def is_graded(values: Map) -> bool:
    """Whether any value lies strictly between 0 and 1, which none of a hard mask does."""
    one = _cuts(np.ones(1), values.dtype)[0]
    return _any_between(frozen(values.ravel("K").view(one.dtype)), one)


def _cuts(thresholds: Floats, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "u":
        top = np.iinfo(dtype).max
        return np.searchsorted(np.arange(top + 1) / top, thresholds).astype(dtype)
    nearest = np.abs(thresholds).astype(dtype)
    cuts: NDArray[Any] = nearest.view(f"u{dtype.itemsize}") + (nearest < thresholds)
    return cuts


@lru_cache(maxsize=16)
def _lookup(thresholds: bytes, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any], Any]:
    cuts = _cuts(np.append(np.frombuffer(thresholds), 0.0), dtype)
    shift = _SHIFT[dtype.itemsize]
    cells = 2 ** (8 * dtype.itemsize - shift)
    # A cell's entry is the number of cuts that lie above the whole cell.
    starts = (cuts >> shift).astype(np.int64)[::-1]
    widths = np.diff(starts, append=cells)
    table = np.repeat(np.arange(len(cuts), dtype=np.uint32)[::-1], widths)
    negative = np.iinfo(cuts.dtype).max
    if dtype.kind == "f":
        table[cells // 2 :] = np.count_nonzero(cuts)
        negative = negative // 2 + 1
    return cuts, table, cuts.dtype.type(negative)


@jit
def _bin(key: Any, table: NDArray[Any], shift: Any, cuts: NDArray[Any]) -> Any:
    index = np.uint64(table[np.uint64(key) >> shift])
    index += np.uint64(key < cuts[index])  # the usual step, with no branch to mispredict
    while key < cuts[index]:
        index += np.uint64(1)
    return index


@jit
def _bins(keys: NDArray[Any], table: NDArray[Any], shift: Any, cuts: NDArray[Any]) -> Any:
    bins = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        bins[i] = _bin(keys[i], table, shift, cuts)
    return bins


@jit
def _fill_bins(
    keys: NDArray[Any],
    truth: NDArray[np.uint8],
    table: NDArray[Any],
    shift: Any,
    cuts: NDArray[Any],
    negative: Any,
    bins: NDArray[np.int64],
) -> Any:
    lowest = highest = keys[0]
    background = np.zeros((len(bins), _LANES), np.int64)
    for start in range(0, len(keys), _BLOCK):
        block, inside = keys[start : start + _BLOCK], truth[start : start + _BLOCK]
        low = high = block[0]
        tumour = np.uint8(0)
        for i in range(len(block)):
            low, high = min(low, block[i]), max(high, block[i])
            tumour = np.uint8(tumour + (inside[i] != 0))
        lowest, highest = min(lowest, low), max(highest, high)
        first = _bin(low, table, shift, cuts)
        # Most of an image is background, where a whole block falls in one bin.
        if high < negative and first == _bin(high, table, shift, cuts):
            bins[first, 0] += len(block) - tumour
            bins[first, 1] += tumour
        elif not tumour:
            for i in range(len(block)):
                background[_bin(block[i], table, shift, cuts), np.uint64(i & (_LANES - 1))] += 1
        else:
            for i in range(len(block)):
                bins[_bin(block[i], table, shift, cuts), np.uint64(inside[i] != 0)] += 1
    for index in range(len(bins)):
        bins[index, 0] += background[index].sum()
    return lowest, highest


@jit
def _any_between(keys: NDArray[Any], one: Any) -> bool:
    for start in range(0, len(keys), 32 * _BLOCK):
        block, found = keys[start : start + 32 * _BLOCK], False
        for i in range(len(block)):
            found |= (block[i] != 0) & (block[i] < one)
        if found:
            return True
    return False
