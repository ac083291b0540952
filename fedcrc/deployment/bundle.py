"""The Flower app bundle. It holds no code: only the name of the installed fedcrc's ServerApp."""

import hashlib
import zipfile
from functools import cache
from io import BytesIO

from flwr.cli.build import build_fab_from_files
from flwr.supercore.fab import Fab

from fedcrc import __version__

APP_ID = "fedcrc/fedcrc"
JOB = "job"  # the one key of the run config, which every site sees

_MAX_BYTES = 2**14
_PROJECT = """\
[project]
name = "fedcrc"
version = "{version}"

[tool.flwr.app]
publisher = "fedcrc"
components.serverapp = "fedcrc.deployment.server:app"
components.clientapp = "never:loaded"  # Flower wants one; a site answers in its own process
config.job = ""
"""


@cache
def own_bundle(version: str = __version__) -> Fab:
    content, _ = build_fab_from_files({"pyproject.toml": _PROJECT.format(version=version).encode()})
    return Fab(hashlib.sha256(content).hexdigest(), content, {})


def is_own(content: bytes) -> bool:
    """Whether a bundle holds exactly our files. Its zip bytes may differ between machines."""
    if len(content) > _MAX_BYTES:
        return False
    try:
        return _files(content) == _files(own_bundle().content)
    except Exception:  # zipfile and its codecs have no common error
        return False


def _files(content: bytes) -> list[tuple[str, bytes]]:
    with zipfile.ZipFile(BytesIO(content)) as archive:
        return sorted((m.filename, archive.open(m).read(_MAX_BYTES)) for m in archive.infolist())
