"""TIFF of any number type, with one page or a stack, through tifffile."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from fedcrc.data.formats.colours import plain_colours, through_palette, upright
from fedcrc.data.formats.stored import Stored, check_size, outline_note
from fedcrc.data.geometry import Volume
from fedcrc.errors import FedcrcError

_ALPHAS = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}
_NOT_RGB = {PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB}


def read(path: Path, ending: str) -> Stored:
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        array, axes = _stack(file, path)
        array = upright(array, page.tags.valueof("Orientation"), axes.index("Y"))
        array = _dark_is_zero(array, file, path)
        indices = array if page.photometric == PHOTOMETRIC.PALETTE else None
        colour = _has_bands(array, axes, page)
        if indices is not None and (table := page.colormap) is not None:
            palette = (table.T >> (8 if table.max() > 255 else 0)).astype(np.uint8)
            array = through_palette(indices, palette, path)
        if channels := [axis for axis, name in enumerate(axes) if name in "SC"]:
            array = np.moveaxis(array, channels[-1], -1)
            array = plain_colours(array, path) if colour else array
        jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        note = page.software
    spatial = len(axes) - bool(channels)
    named = bool(channels) or indices is not None or not set(axes) & set("QI")
    # A tile's resolution is mostly a printer's 72 dpi, so it is never taken for spacing.
    return Stored(
        path,
        Volume(array),
        _write,
        ending,
        axes=spatial if named and spatial < 4 else None,
        kind="jpeg" if jpeg else "picture",
        colour=(colour or indices is not None) and array.ndim > spatial,
        indices=indices,
        note=note,
    )


def _stack(file: Any, path: Path) -> tuple[NDArray[Any], str]:
    """The file's one array, and a letter for each axis. Pages added one by one form a stack."""
    page, series = file.pages.first, file.series
    pages = (len(series),) if len(series) > 1 else ()
    check_size(path, (*pages, *series[0].shape))
    ends = (a + b for a, b in zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > path.stat().st_size:
        raise EOFError("it ends before its last pixel")
    file.filehandle.seek(file.pages.next_page_offset or 0)  # 0 there marks the last page
    if file.filehandle.read(4) != bytes(4):
        raise EOFError("it ends before its last page")
    if page.photometric in _NOT_RGB:
        raise FedcrcError(f"{path} has its colours as CMYK or Lab. Save it as grey or RGB.")
    if not pages:
        return series[0].asarray(maxworkers=1), series[0].axes
    if {(one.shape, one.dtype) for one in series} != {(page.shape, page.dtype)}:
        raise FedcrcError(
            f"{path} holds {len(series)} images that are not the equal pages of one stack. "
            "Save one to a file."
        )
    return np.stack([one.asarray(maxworkers=1) for one in series]), f"I{series[0].axes}"


def _dark_is_zero(array: NDArray[Any], file: Any, path: Path) -> NDArray[Any]:
    """Undo WhiteIsZero. tifffile gives that tag to every boolean array, and means nothing by it."""
    page = file.pages.first
    if page.photometric != PHOTOMETRIC.MINISWHITE or (array.dtype == bool and file.is_shaped):
        return array
    if array.dtype.kind not in "bu" or page.samplesperpixel > 1:
        raise FedcrcError(
            f"{path} is tagged WhiteIsZero, which programs read in two ways for such values. "
            "Save it with BlackIsZero."
        )
    return ~array if array.dtype == bool else 2**page.bitspersample - 1 - array


def _has_bands(array: NDArray[Any], axes: str, page: Any) -> bool:
    """Whether the samples are colours or transparency. Four planes are how classes get saved."""
    if "S" not in axes or "C" in axes or array.dtype.kind != "u":
        return False
    if _ALPHAS & set(page.extrasamples):
        return axes.endswith("S")
    return page.photometric != PHOTOMETRIC.MINISBLACK and not page.extrasamples


def _write(mask: NDArray[np.uint8], path: Path) -> None:
    tifffile.imwrite(
        path,
        mask * np.uint8(255),
        photometric="minisblack",
        compression="zlib",
        software=outline_note(mask),
    )
