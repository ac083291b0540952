"""Reads a file by its ending. Each reader's library is imported only when it is needed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedcrc.data.dicom import is_dicom, require_dicom_extra
from fedcrc.data.formats.stored import Stored
from fedcrc.data.geometry import Volume
from fedcrc.errors import FedcrcError, listed, require_extra

if TYPE_CHECKING:
    from fedcrc.data.dicom.series import Series

_READERS = {
    ".nii.gz": "nifti",
    ".nii": "nifti",
    ".seg.nrrd": "itk",
    ".nrrd": "itk",
    ".mha": "itk",
    ".npy": "arrays",
    ".npz": "arrays",
    ".png": "pictures",
    ".bmp": "pictures",
    ".gif": "pictures",
    ".jpg": "pictures",
    ".jpeg": "pictures",
    ".tif": "tiff",
    ".tiff": "tiff",
}
ENDINGS = tuple(_READERS)
_ENDING = re.compile(rf"({'|'.join(map(re.escape, ENDINGS))})\Z", re.IGNORECASE | re.ASCII)


def ending_of(path: Path) -> str:
    """The ending as the file spells it, or nothing if no reader knows it."""
    return found[0] if (found := _ENDING.search(path.name)) else ""


def stem_of(path: Path) -> str:
    return path.name.removesuffix(ending_of(path))


def companion_of(path: Path) -> Path | None:
    """The hard mask that nnU-Net wrote beside this `.npz`, which holds its geometry."""
    if path.suffix != ".npz" or not path.with_suffix(".pkl").exists():
        return None
    beside = (path.with_suffix(e) for e, reader in _READERS.items() if reader != "arrays")
    return next((other for other in beside if other.exists()), None)


def holds_dicom(path: Path) -> bool:
    """A file of it, or a folder that is given as an image."""
    return not ending_of(path) and (path.is_dir() or is_dicom(path))


def read(path: Path, series: Sequence[Series] = (), grid: Volume | None = None) -> Stored:
    """Decode a file into real numbers in native byte order, or raise `FedcrcError`.

    The case's `series`, and else its prediction's `grid`, are where DICOM contours are drawn.
    """
    if holds_dicom(path):
        require_dicom_extra()
        from fedcrc.data.formats import dicom

        return dicom.read(path, series, grid)
    if not (ending := ending_of(path)):
        raise FedcrcError(f"{path} is not a format that fedcrc reads. Use {listed(ENDINGS)}.")
    if (kind := _READERS[ending.lower()]) == "itk":
        require_extra("itk", f"Reading {path}", "SimpleITK")
    reader = import_module(f"{__name__}.{kind}")
    try:
        stored: Stored = reader.read(path, ending)
    except FedcrcError:
        raise
    except MemoryError:
        raise FedcrcError(f"{path} does not fit in this machine's memory. Crop it.") from None
    except (FileNotFoundError, PermissionError) as error:
        raise FedcrcError(f"{path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # decoders raise nearly every type on damaged bytes
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")
        raise FedcrcError(
            f"{path} cannot be read as {ending} ({cause[:200]}). "
            "It may be truncated or corrupt: copy or export it again."
        ) from None
    array, affine = stored.volume.array, stored.volume.affine
    if array.dtype.kind not in "buif" or array.dtype.itemsize > 8:
        raise FedcrcError(f"{path} holds {array.dtype} values. Save it as integers or floats.")
    if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine)):
        raise FedcrcError(f"{path} has a zero or undefined spacing or direction. Export it again.")
    if array.dtype.isnative:
        return stored
    native = array.astype(array.dtype.newbyteorder("="))
    return replace(stored, volume=replace(stored.volume, array=native))
