"""NPY and NPZ, with nnU-Net's axis order and geometry. Nothing is ever unpickled."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedcrc.data import formats
from fedcrc.data.formats.stored import DEFLATE_RATIO, Stored, check_size, outline_note
from fedcrc.data.geometry import Volume
from fedcrc.data.maps import holds_classes
from fedcrc.errors import FedcrcError, listed

_NNUNET_KEYS = ("probabilities", "softmax")  # version 2, version 1


def read(path: Path, ending: str) -> Stored:
    if ending.lower() == ".npy":
        with path.open("rb") as file:
            array, note = _array(path, file, 1), file.read(64).decode("latin-1")
        return Stored(path, Volume(array), write_npy, ending, note=note)
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
        chosen = [key for key in keys if key in _NNUNET_KEYS] or keys
        if len(chosen) != 1:
            raise FedcrcError(
                f"{path} holds {len(keys)} arrays ({listed(keys)}). "
                "Save only one, or call the right one `probabilities`."
            )
        with archive.open(f"{chosen[0]}.npy") as member:
            array = _array(path, member, DEFLATE_RATIO)
    saved = Stored(path, Volume(array), _write_npz, ending, note=archive.comment.decode("latin-1"))
    return _as_nnunet(saved) if chosen[0] in _NNUNET_KEYS and array.ndim == 4 else saved


def _array(path: Path, file: IO[bytes], ratio: int) -> NDArray[Any]:
    first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise FedcrcError(f"{path} holds pickled objects, which could run code. Save an array.")
    check_size(path, shape, dtype.itemsize, ratio)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def write_npy(mask: NDArray[np.uint8], path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, mask)
        file.write(outline_note(mask).encode())  # NPY has no field for text; readers stop before it


def _write_npz(mask: NDArray[np.uint8], path: Path) -> None:
    with path.open("wb") as file:
        np.savez_compressed(file, mask=mask)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = outline_note(mask).encode()


_TIE = 1e-3  # float16 can round a winning class below another
_SAMPLE = 5000  # voxels of each label
_AGREED = 0.98  # of a label's voxels; nnU-Net's own files agree in all


def _as_nnunet(saved: Stored) -> Stored:
    """`saved` holds channel, z, y, x; a 2-D picture has one slice."""
    path, array, write = saved.path, saved.volume.array, saved.write
    assert write
    rows_first = np.moveaxis(array[:, 0] if array.shape[1] == 1 else array, 0, -1)
    if (beside := formats.companion_of(path)) is None:
        if array.shape[1] == 1:
            return Stored(path, Volume(rows_first), saved.write, saved.ending, 2, "nnunet")
        return Stored(
            path, Volume(array.T), lambda m, to: write(m.T, to), saved.ending, 3, "nnunet"
        )
    hard = formats.read(beside)
    labels = hard.volume.array
    array = rows_first if hard.is_picture else array.T
    if labels.ndim == 2 and array.shape[2:-1] == (1,):
        array = array[:, :, 0] if ".nii" in hard.ending.lower() else rows_first
    turned = sorted(array.shape[:-1]) == sorted(labels.shape)
    if array.shape[:-1] != labels.shape and not turned:
        raise FedcrcError(
            f"{path} has the shape {array.shape[:-1]}, and {beside.name} has {labels.shape}. "
            "nnU-Net v1 saves probabilities cropped to the body. Save them at full size, or use "
            "the hard masks with data.values=labels."
        )
    if array.shape[:-1] != labels.shape or not _agree(array, labels):
        raise FedcrcError(
            f"{path} does not line up with {beside.name} beside it, as happens when nnU-Net "
            "reorients images. Save the probabilities as NIfTI, or use data.values=labels."
        )
    volume = replace(hard.volume, array=array)
    return Stored(path, volume, hard.write, hard.ending, labels.ndim, "nnunet")


def _agree(probabilities: NDArray[Any], labels: NDArray[Any]) -> bool:
    """Whether the labels were drawn from these probabilities, as they lie.

    Then each label lies where certain channels win, and no two labels have the same ones. Labels
    are judged apart, since a mirrored lesion may still lie inside its organ.
    """
    inside = np.nonzero(labels)
    own, softmax, winners = labels[inside], holds_classes(probabilities, -1), []
    order = np.argsort(own, kind="stable")
    for voxels in np.split(order, np.flatnonzero(np.diff(own[order])) + 1) if len(own) else ():
        sample = voxels[:: len(voxels) // _SAMPLE + 1]
        values = probabilities[tuple(axis[sample] for axis in inside)].astype(np.float32)
        if softmax:
            wins = (values >= values.max(axis=1, keepdims=True) - _TIE)[:, 1:]  # 0: the background
        else:
            wins = values >= 0.5 - _TIE
        winners.append(tuple(wins.mean(axis=0) >= _AGREED))
    return all(map(any, winners)) and len(set(winners)) == len(winners)
