"""A picture as a viewer shows it: upright, on black, and grey where its bands are equal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.errors import FedcrcError

# By the orientation tag of TIFF and EXIF: swap rows and columns, then flip these axes.
_TURNS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def upright(array: NDArray[Any], orientation: object, rows: int = 0) -> NDArray[Any]:
    """`rows` is the axis of the rows, and the columns follow it."""
    if not isinstance(orientation, int) or orientation not in _TURNS:
        return array
    swap, flips = _TURNS[orientation]
    array = array.swapaxes(rows, rows + 1) if swap else array
    return np.ascontiguousarray(np.flip(array, tuple(rows + axis for axis in flips)))


def plain_colours(array: NDArray[Any], source: object) -> NDArray[Any]:
    """Lay a transparent picture on black, and keep one of three equal bands."""
    if array.shape[-1] in (2, 4):
        array = _on_black(array[..., :-1], array[..., -1:], source)
    grey = array[..., 0]
    if all(np.array_equal(grey, array[..., band]) for band in range(1, array.shape[-1])):
        return np.ascontiguousarray(grey)
    return array


def through_palette(indices: NDArray[Any], palette: NDArray[Any], source: object) -> NDArray[Any]:
    """The picture that `indices` into rows of RGB or RGBA make. Unused rows play no part."""
    used = np.flatnonzero(np.bincount(indices.ravel()))
    colours = plain_colours(palette[used], source)
    if len(used) > 1 and not colours.any():
        raise FedcrcError(
            f"{source} has several palette entries that all show as black. Save it as a grey PNG."
        )
    table = np.zeros((len(palette), *colours.shape[1:]), colours.dtype)
    table[used] = colours
    return np.take(table, indices, axis=0)


def _on_black(paint: NDArray[Any], alpha: NDArray[Any], source: object) -> NDArray[Any]:
    if not (densest := alpha.max()):
        if np.ptp(paint.reshape(-1, paint.shape[-1]), axis=0).any():
            raise FedcrcError(
                f"{source} is wholly transparent, but has a picture under that, which some "
                "programs show. Save it without transparency."
            )
        return np.zeros_like(alpha)
    if alpha.min() == densest:
        return paint
    shown = (paint * (alpha / densest)).round().astype(paint.dtype)
    return shown if shown.any() else alpha  # black paint on a clear layer shows in the alpha alone
