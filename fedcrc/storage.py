"""Files that appear whole or not at all, and the user's cache folder."""

import atexit
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from platformdirs import user_cache_path
from pydantic_core import to_json

from fedcrc.errors import FedcrcError, naming, reading_files
from fedcrc.migrations import FORMAT_VERSION, migrated
from fedcrc.validation import parse, plain

MAX_TEXT_BYTES = 2**28
_SETTLED_NS = 3 * 10**9  # above the coarsest file clock (FAT, 2 s)
_WORTH_REMEMBERING_BYTES = 2**18


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same ending, which becomes `path` if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names none
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    """With `durable`, it is on the disk when this returns, and survives a loss of power."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
        if durable:
            flush(draft)
    if durable:
        flush(path.parent)


def flush(path: Path) -> None:
    """Force a file, or a folder's list of files, to the disk."""
    if os.name == "posix":  # Windows opens no folder, and flushes nothing that is read-only
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_text(path: Path, encoding: str | None = None, alternative: str = "") -> str:
    """Decode a user's text file, by default as UTF-8. `alternative` is a second remedy."""
    with reading_files():
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise FedcrcError(f"{path} is over the limit of {MAX_TEXT_BYTES // 2**20} MB for text.")
        content = path.read_bytes()
    try:
        return content.decode(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError:
        raise FedcrcError(
            f"{path} is not valid {encoding or 'UTF-8'}. Save it as UTF-8{alternative}."
        ) from None


def write_json(path: Path, value: object) -> None:
    """Store a dataclass, with the format version."""
    stored = {"format_version": FORMAT_VERSION, **plain(value)}
    text = to_json(stored, indent=1, inf_nan_mode="null").decode()  # json's indenting is slow
    write_text(path, text + "\n", durable=True)


def save(value: object, place: str | Path, *kinds: type) -> None:
    """For users. It replaces only a file of these kinds, and none that belongs with a report."""
    path, kind = Path(place).expanduser(), kinds[0]
    if path.is_dir() or str(place).endswith(("/", os.sep)):
        path /= f"{kind.__name__.lower()}.json"
    if path.exists():
        with naming(f"{path} is not replaced"):
            read_json(path, *kinds)
            if path.with_name("report.html").exists() and path.stem == kind.__name__.lower():
                raise FedcrcError("it belongs with the report beside it. Give another path.")
    write_json(path, value)


def read_json[T](path: Path, *kinds: type[T]) -> T:
    """Open what `write_json` stored. Of several kinds, it is the one whose first field it has."""
    names = " or ".join(dict.fromkeys(k.__name__.removeprefix("Multi").lower() for k in kinds))
    problem = f"{path} is no {names} file that fedcrc wrote"
    with reading_files():
        content = path.read_bytes()
    try:
        stored: Any = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FedcrcError(f"{problem}: {error}. Use an unedited copy.") from None
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise FedcrcError(f"{problem}: it has no format_version.")
    if (version := stored.pop("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise FedcrcError(
            f"{path} has format version {version!r}, and this fedcrc reads up to "
            f"{FORMAT_VERSION}. Upgrade fedcrc."
        )
    kind = next((k for k in kinds if next(iter(k.__annotations__)) in stored), kinds[0])
    try:
        stored = migrated(stored, kind.__name__, version)
    except KeyError, TypeError, AttributeError:
        raise FedcrcError(f"{problem}: a part is missing. Use an unedited copy.") from None
    with naming(problem):
        return parse(kind, stored)


def cache_folder(name: str) -> Path:
    """A folder of the user's cache. It holds per-case counts, so only its owner may open it.

    Where that cannot be written, as in a read-only home, it lasts for this process alone.
    """
    folder = Path(os.environ.get("FEDCRC_CACHE") or user_cache_path("fedcrc"), name)
    if os.access(folder, os.W_OK):
        return folder
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        (folder := _passing_cache() / name).mkdir(exist_ok=True)
    return folder


@cache
def _passing_cache() -> Path:
    root = tempfile.mkdtemp(prefix="fedcrc-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)


def digest(*parts: object) -> str:
    """A key for values whose `repr` says all about them."""
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def file_digest(path: Path) -> str:
    """A key for a file's content.

    It is remembered against the inode's change time, which no copy or `touch` can set back, and
    only once the file is too old for a further write to fall in the same tick of the clock.
    """
    stat = path.stat()
    memo = None
    if stat.st_size > _WORTH_REMEMBERING_BYTES and os.name == "posix":
        state = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = cache_folder("files") / digest(path.resolve(), state)
        if memo.exists() and len(known := memo.read_text()) == 32:
            return known
    settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            hasher.update(block)
    if memo and settled:
        with suppress(OSError):
            write_text(memo, hasher.hexdigest())
    return hasher.hexdigest()
