"""DICOM: series of images, and the structure sets (RTSTRUCT) and segmentations (SEG) on them.

An *object* is one of the latter two. Only modules that need it import pydicom.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcrc.errors import FedcrcError, reading_files, require_extra

MAKER = "fedcrc"  # the Manufacturer of what we write
_FILE_META_STARTS = (b"\x02\x00\x00\x00UL", b"\x02\x00\x01\x00OB")  # tag and VR, as in PS3.10 7.1


def remove_dicom_suffix(name: str) -> str:
    return re.sub(r"(?i)\.(dcm|ima)$", "", name)


def is_dicom(path: Path) -> bool:
    """By its content, whatever it is called. Older planning systems write no preamble."""
    if not path.is_file():
        return False
    with reading_files(), path.open("rb") as file:
        start = file.read(132)
    starts_with_dataset = start[:2] == b"\x08\x00" and start[3:4] == b"\x00"
    return start[128:] == b"DICM" or starts_with_dataset or start.startswith(_FILE_META_STARTS)


def require_dicom_extra() -> None:
    require_extra("dicom", "Reading DICOM", "pydicom", "SimpleITK")


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """pydicom parses as values are read, and raises nearly every type on damaged bytes."""
    try:
        yield
    except FedcrcError, MemoryError:
        raise
    except Exception as error:  # whose text may quote the header
        raise FedcrcError(
            f"{path} cannot be read as DICOM ({type(error).__name__}). It may be truncated or "
            "corrupt: copy or export it again."
        ) from None
