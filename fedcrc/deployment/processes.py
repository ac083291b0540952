"""Runs Flower's processes as one group, which ends with the command that started it."""

import logging
import os
import signal
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedcrc.deployment.logs import copy_to_log, open_log
from fedcrc.parallel import NO_CALLS_HOME

_FOLDER = "FEDCRC_FOLDER"
_GRACE = 5  # seconds for a SuperNode to say that it goes offline
LOOPBACK = "127.0.0.1"


def run_group(module: str, folder: Path, log: Path, sockets: Sequence[int] = ()) -> int:
    """Run `module` until it ends or we are interrupted, then end all that it started."""
    handler = open_log(log)  # first: without a reader, the group would block on its error pipe
    leader = subprocess.Popen(
        [sys.executable, "-Pum", module, *map(str, sockets)],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=_environment(folder),
        pass_fds=sockets,
        start_new_session=True,
        umask=0o077,
    )
    log_writer = threading.Thread(target=copy_to_log, args=(leader.stderr, handler), daemon=True)
    log_writer.start()
    with leader:
        try:
            return leader.wait()
        finally:
            try:
                leader.terminate()
                with suppress(subprocess.TimeoutExpired):
                    leader.wait(_GRACE)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(leader.pid, signal.SIGKILL)
                log_writer.join(_GRACE)


def _environment(folder: Path) -> dict[str, str]:
    # Some of Flower's variables open further ports, so none is inherited.
    kept = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), LOOPBACK]))
    return {
        **kept,
        **NO_CALLS_HOME,
        "FLWR_LOG_LEVEL": "WARNING",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",  # seconds
        _FOLDER: str(folder),
        "FLWR_HOME": str(folder / "flower"),
        # Flower finds its programs on PATH, which under systemd lacks the environment.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), kept.get("PATH", os.defpath)]),
        "PYTHONIOENCODING": f"{sys.stdout.encoding}:backslashreplace",
        "no_proxy": direct,
        "NO_PROXY": direct,
    }


def own_folder() -> Path:
    """In a process of the group: the coordinator's or the site's folder."""
    return Path(os.environ[_FOLDER])


def lead_group() -> None:
    """End the group once the command is gone, even by SIGKILL."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    handler = logging.StreamHandler()  # its standard error is the log file
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    logging.getLogger("fedcrc").addHandler(handler)


def start_superexec(port: int, secret: Path, authority: Path) -> None:
    """Start Flower's launcher of apps. If it ends, so does the group."""
    command = ["flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{port}"]
    command += ["--superexec-auth-secret-file", str(secret)]
    command += ["--root-certificates", str(authority)]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)

    def watch() -> None:
        process.wait()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
