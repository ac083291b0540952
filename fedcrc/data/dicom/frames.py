"""Decodes the frames of a DICOM segmentation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels.utils import iter_pixels

from fedcrc.errors import FedcrcError

# pydicom needs plugins for these transfer syntaxes. The values name functions of imagecodecs.
_DECODERS = {
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8_decode"),
}


def decode_frames(
    data: Dataset, path: Path, indices: Sequence[int] | None = None
) -> Iterator[NDArray[Any]]:
    """Yield the frames at the ascending `indices`, by default all, as (rows, columns) arrays."""
    indices = range(int(data.NumberOfFrames)) if indices is None else indices
    syntax = data.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    if syntax in _DECODERS:
        return _decode_compressed(data, _DECODERS[syntax], set(indices))
    if syntax in uid.UncompressedTransferSyntaxes and data.BitsAllocated == 1:
        return _unpack_bits(data, path, indices)
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless) and data.BitsAllocated > 1:
        return iter_pixels(data, indices=indices)
    raise FedcrcError(
        f"{path} is a SEG in the transfer syntax {syntax.name:.80}, which fedcrc does not decode. "
        "Export it uncompressed."
    )


def _decode_compressed(data: Dataset, decoder: str, indices: set[int]) -> Iterator[NDArray[Any]]:
    import imagecodecs

    dtype = np.uint16 if data.BitsAllocated > 8 else np.uint8
    frames = generate_frames(data.PixelData, number_of_frames=int(data.NumberOfFrames))
    for index, frame in enumerate(frames):
        if index in indices:  # `out` bounds what a frame's own header can claim
            yield getattr(imagecodecs, decoder)(
                frame, out=np.empty((data.Rows, data.Columns), dtype)
            )


def _unpack_bits(data: Dataset, path: Path, indices: Sequence[int]) -> Iterator[NDArray[Any]]:
    """A frame of single bits may start within a byte, which pydicom's own reader overlooks."""
    packed, pixel_count = np.frombuffer(data.PixelData, np.uint8), data.Rows * data.Columns
    frame_bit_count = _get_frame_stride(packed, pixel_count, int(data.NumberOfFrames), path)
    for index in indices:
        byte, bit = divmod(index * frame_bit_count, 8)
        bits = np.unpackbits(packed[byte : byte + pixel_count // 8 + 2], bitorder="little")
        yield bits[bit : bit + pixel_count].reshape(data.Rows, data.Columns)


def _get_frame_stride(
    packed: NDArray[np.uint8], pixel_count: int, frame_count: int, path: Path
) -> int:
    """Return the bits per frame. PS3.5 8.1.1 pads no frame, but some writers pad each to a byte."""
    for stride in (pixel_count, -(-pixel_count // 8) * 8):
        byte_count, last_bit_count = divmod(stride * frame_count, 8)
        expected_length = byte_count + bool(last_bit_count)
        unused_bits = np.unpackbits(packed[byte_count:expected_length], bitorder="little")
        # The value is padded to an even length with a null byte, or by highdicom with "0".
        has_excess_data = packed[expected_length:][:2].tobytes() not in (b"", b"\0", b"0")
        is_padded = pixel_count % 8 and (unused_bits[last_bit_count:].any() or has_excess_data)
        if len(packed) in (expected_length, expected_length + 1) and not is_padded:
            return stride
    raise FedcrcError(
        f"{path} has {len(packed):,} bytes of PixelData, which fits no layout of its {frame_count} "
        f"frames of {pixel_count:,} pixels. It may be truncated: export it again."
    )
