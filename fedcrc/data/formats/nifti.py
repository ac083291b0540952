"""NIfTI-1 and NIfTI-2: nibabel reads the header, and isal inflates the voxels."""

import math
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from fedcrc.data.formats.stored import DEFLATE_RATIO, Stored, check_size, outline_note
from fedcrc.data.geometry import Volume
from fedcrc.data.maps import FEW, holds_classes

_BLOCK = 2**18  # small enough to stay in the processor's cache on its way into the array
_MILLIMETRES = {1: 1000.0, 2: 1.0, 3: 0.001}  # by the low three bits of xyzt_units
_MOST_EXTENSION_BYTES = 2**20
# Caret's label table, which TotalSegmentator leaves in an extension.
_TITLE = re.compile(rb'<Label Key="(\d{1,9})"[^<>]*><!\[CDATA\[([^<>\]]{1,200})\]\]>')
_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read(path: Path, ending: str) -> Stored:
    zipped = ending.lower().endswith(".gz")
    with igzip.IGzipFile(path, "rb") if zipped else path.open("rb") as file:  # type: ignore[no-untyped-call]
        header = _header(file)
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        check_size(path, shape, dtype.itemsize, DEFLATE_RATIO if zipped else 1)
        offset = max(header.get_data_offset(), header.single_vox_offset)
        extensions = file.read(min(offset - header.sizeof_hdr, _MOST_EXTENSION_BYTES))
        file.seek(offset)
        raw = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        for start in range(0, raw.size, _BLOCK):
            block = raw[start : start + _BLOCK]
            if file.readinto(block.data) < block.size:
                raise EOFError("it ends before its last voxel")
        while file.read(_BLOCK):  # the checksum is tested at the end of the stream
            pass
    array = _scaled(raw.view(dtype).reshape(shape, order="F"), header)
    if array.ndim > 3:  # time and vector axes of length 1
        array = array.squeeze(tuple(a for a in range(3, array.ndim) if shape[a] == 1))
    slope = header.get_slope_inter()[0] or 1
    return Stored(
        path,
        _placed(array, header),
        partial(_write, header, zipped),
        ending,
        axes=None if _has_channels_first(array) else min(array.ndim, 3),
        step=abs(slope) if dtype.kind in "iu" and abs(slope) < 1 else 0,
        note=header["descrip"].item().decode("latin-1"),
        titles={
            int(key): name.decode(errors="replace") for key, name in _TITLE.findall(extensions)
        },
    )


def _has_channels_first(array: NDArray[Any]) -> bool:
    """The format puts channels last, but a network's output is also saved as it comes."""
    if array.ndim != 4 or holds_classes(array, -1):
        return False
    too_thin = array.shape[0] <= FEW and array.shape[3] > 2 * array.shape[0]
    return array.shape[0] == 1 or too_thin or holds_classes(array, 0)


def _header(file: Any) -> Any:
    block = file.read(348)
    if block[344:347] == b"n+1":
        return Nifti1Header(block, check=False)
    if block[4:7] == b"n+2":
        return Nifti2Header(block + file.read(192), check=False)
    raise ValueError("it has no NIfTI header")


def _scaled(array: NDArray[Any], header: Any) -> NDArray[Any]:
    slope, intercept = header.get_slope_inter()
    if slope is None or (slope, intercept) == (1, 0):
        return array
    scaled: NDArray[Any] = array.astype("f8" if array.itemsize == 8 else "f4")
    scaled *= slope
    scaled += intercept
    return scaled


def _placed(array: NDArray[Any], header: Any) -> Volume:
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7)
    if header["sform_code"] or header["qform_code"]:
        header = header.copy()
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
        header["pixdim"][1:4] = [abs(size) or 1 for size in header["pixdim"][1:4]]
        scale = np.diag([*[unit or 1.0] * 3, 1])  # viewers take unstated units for millimetres
        qform = None
        if header["sform_code"] and header["qform_code"]:
            with suppress(ValueError):  # its quaternion is no rotation
                qform = scale @ header.get_qform()
        return Volume(array, scale @ header.get_best_affine(), qform=qform)
    sizes = np.abs(header["pixdim"][1:4]).astype(float)
    sizes[array.ndim :] = 1
    # Without units, sizes of 1 are what a writer leaves there when it knows nothing.
    if not (np.isfinite(sizes).all() and sizes.all()) or (unit is None and (sizes == 1).all()):
        return Volume(array)
    return Volume(array, None, tuple(sizes * (unit or 1.0)))


def _write(source: Any, zipped: bool, mask: NDArray[np.uint8], path: Path) -> None:
    header = type(source)()  # a fresh one, so that no description or extension is passed on
    header.set_data_dtype(np.uint8)
    header.set_data_shape(mask.shape)
    header.set_data_offset(header.single_vox_offset)
    header["descrip"] = outline_note(mask)
    for field in _GEOMETRY:
        header[field] = source[field]
    with (
        path.open("wb") as plain,
        igzip.IGzipFile("", "wb", 1, plain, mtime=0) if zipped else plain as file,  # type: ignore[no-untyped-call]
    ):
        file.write(header.binaryblock + bytes(4))
        file.write(mask.ravel(order="F").data)
