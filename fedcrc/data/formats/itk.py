"""NRRD and MHA, through SimpleITK."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from isal import igzip_lib
from numpy.typing import NDArray

from fedcrc.data.formats.stored import DEFLATE_RATIO, Segment, Stored, check_size, outline_note
from fedcrc.data.geometry import LPS_TO_RAS, Volume
from fedcrc.errors import FedcrcError

_MILLIMETRES = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 0.001, "microns": 0.001}
_NRRD = "NrrdImageIO"
_NOTE = "outline"  # the key of our `outline_note`
_PLACED = {"space directions", "offset", "position", "origin", "transformmatrix"}
_SIZED = {"space directions", "spacings", "elementspacing", "elementsize"}


def read(path: Path, ending: str) -> Stored:
    fields, start = _fields(path)
    if {"data file", "datafile"} & set(fields) or fields.get("elementdatafile", "local") != "local":
        raise FedcrcError(f"{path} keeps its voxels in another file. Save it as a single file.")
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_io(ending))
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    components, axes = reader.GetNumberOfComponents(), reader.GetDimension()
    check_size(path, reader.GetSize() + ((components,) if components > 1 else ()), 1, DEFLATE_RATIO)
    array = sitk.GetArrayFromImage(reader.Execute())
    compressed = fields.get("compresseddata") in ("true", "t", "1")
    if compressed and _inflated_length(path, start, array.nbytes) != array.nbytes:
        raise ValueError("its voxels do not fit its header")
    channel = _channel_axis(fields, axes)
    spatial = [axis for axis in range(axes) if axis != channel]
    # x, y, z as in NIfTI; 2-D files stay rows by columns, as pictures are.
    order = spatial[::-1] if len(spatial) == 2 else spatial
    order = [*order, *set(range(axes)) - set(order)]
    array = array.transpose(*(axes - 1 - axis for axis in order), *range(axes, array.ndim))
    placed = spatial[:3]
    geometry = (
        np.take(reader.GetSpacing(), placed).tolist(),
        np.take(reader.GetOrigin(), placed).tolist(),
        np.reshape(reader.GetDirection(), (axes, axes))[np.ix_(placed, placed)],
    )
    return Stored(
        path,
        _placed(path, array, geometry, fields),
        partial(_write, geometry, _io(ending)),
        ending,
        len(spatial) if len(spatial) < 4 else None,
        segments=_segments(reader),
        note=fields.get(_NOTE, "").lstrip("="),
    )


def _channel_axis(fields: dict[str, str], axes: int) -> int | None:
    """The axis that a NRRD gives no spacing, where ITK has taken it for a spatial one."""
    spacings = fields.get("spacings", "").split()
    unspaced = [axis for axis, spacing in enumerate(spacings) if spacing == "nan"]
    return unspaced[0] if len(spacings) == axes > 2 and len(unspaced) == 1 else None


def _io(ending: str) -> str:
    return "MetaImageIO" if ending.lower() == ".mha" else _NRRD


def _fields(path: Path) -> tuple[dict[str, str], int]:
    """What the header really states, and where it ends. ITK fills in 1 mm for no spacing."""
    fields = {}
    with path.open("rb") as file:
        while line := file.readline(2**16).decode("latin-1").strip().lower():
            key, *value = re.split(r"\s*[:=]\s*", line, maxsplit=1)
            fields[key] = "".join(value)
            if key == "elementdatafile" or file.tell() > 2**22:
                break
        return fields, file.tell()


def _inflated_length(path: Path, start: int, most: int) -> int:
    """Test an MHA's compressed stream. ITK only prints a line when it is damaged, and goes on."""
    stream, length = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB), 0
    with path.open("rb") as file:
        file.seek(start)
        while not stream.eof and length <= most:
            block = file.read(2**18) if stream.needs_input else b""
            if stream.needs_input and not block:
                raise EOFError("it ends before its last voxel")
            length += len(stream.decompress(block, 2**18))
    return length


def _placed(path: Path, array: NDArray[Any], geometry: Any, fields: dict[str, str]) -> Volume:
    if not _SIZED & set(fields):
        return Volume(array)
    units = set(re.findall(r'"(.*?)"', fields.get("space units", fields.get("units", "")))) - {""}
    if len(units) > 1 or not units <= set(_MILLIMETRES):
        raise FedcrcError(f"{path} gives lengths in {sorted(units)}. Save it in millimetres.")
    spacing, origin, direction = geometry
    n = len(spacing)
    affine = np.eye(4)
    affine[:n, :n], affine[:n, 3] = direction * spacing, origin
    affine[:3] *= _MILLIMETRES["".join(units)]
    volume = Volume(array, LPS_TO_RAS @ (affine[:, [1, 0, 2, 3]] if n == 2 else affine))
    return volume if _PLACED & set(fields) else Volume(array, None, volume.spacing)


def _segments(reader: Any) -> tuple[Segment, ...]:
    def field(index: int, name: str, default: object) -> Any:
        key = f"Segment{index}_{name}"
        return reader.GetMetaData(key) if reader.HasMetaDataKey(key) else default

    segments: list[Segment] = []
    while reader.HasMetaDataKey(f"Segment{(i := len(segments))}_ID"):
        # Before Slicer 4.11, each segment had a layer to itself and neither was written down.
        label, layer = int(field(i, "LabelValue", 1)), int(field(i, "Layer", i))
        segments.append(Segment(field(i, "Name", ""), label, layer))
    return tuple(segments)


def _write(geometry: Any, io: str, mask: NDArray[np.uint8], path: Path) -> None:
    spacing, origin, direction = geometry
    image = sitk.GetImageFromArray(mask if len(spacing) == 2 else np.atleast_3d(mask).T)
    image.SetMetaData(_NOTE, outline_note(mask))
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(direction.ravel().tolist())
    try:
        sitk.WriteImage(image, str(path), useCompression=True, imageIO=io, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(str(error).splitlines()[-1].removeprefix("Reason: ")) from None
    # ITK says nothing when a NRRD does not fit on the disk. A gzip stream ends with its length.
    if io == _NRRD and not path.read_bytes().endswith((mask.size % 2**32).to_bytes(4, "little")):
        raise OSError("a file was cut short, as on a full disk")
