"""A command's files appear in their folder together, or not at all."""

import shutil
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fedcrc.errors import FedcrcError

_CLAIM = ".fedcrc-moving"


@contextmanager
def staged(folder: Path, check: Callable[[], object] = lambda: None) -> Iterator[Path]:
    """Yield a hidden folder to write in. If all goes well, its files then move to `folder`.

    `check` may refuse `folder` at the last moment, when no other run can be moving files there.
    """
    folder = folder.resolve()
    home = folder if folder.exists() else folder.parent  # on the same disk
    home.mkdir(parents=True, exist_ok=True)
    draft = home / f".fedcrc-{uuid.uuid4().hex[:8]}"
    try:
        draft.mkdir()
        yield draft
        with _uninterrupted():
            if home == folder or not _renamed(draft, folder):
                _merge(draft, folder, check)
    except OSError as error:
        cause = error.strerror or error
        raise FedcrcError(
            f"{folder} cannot be written: {cause}. No result was put there."
        ) from None
    finally:
        with _uninterrupted():
            shutil.rmtree(draft, ignore_errors=True)


def _renamed(source: Path, target: Path) -> bool:
    """False if the target has files already. That test and the move are one step."""
    try:
        source.rename(target)
    except OSError:
        if not target.exists():
            raise
        return False
    return True


def _merge(draft: Path, folder: Path, check: Callable[[], object]) -> None:
    """Into a folder that is there: it may be the working folder, a mount, or hold other files."""
    claim = folder / _CLAIM
    if not _renamed(draft, claim):
        raise FedcrcError(
            f"Another run is putting its files in {folder}. Give another out; or, if that run was "
            f"killed, delete {claim} and what it had written."
        )
    with ExitStack() as undo:
        undo.callback(claim.rename, draft)  # which is then deleted
        check()
        with ExitStack() as moved:
            for source in sorted(claim.rglob("*")):
                target = folder / source.relative_to(claim)
                if not target.exists():
                    moved.callback(_remove, target)
                if source.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    source.replace(target)
            moved.pop_all()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C comes too late for a step that only finishes the work."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other is interrupted
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
