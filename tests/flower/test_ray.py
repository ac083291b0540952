"""Flower's simulation engine on a real Ray, through the command."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.helpers import SMALL, fedcrc, stored

# Loaded by every Python process of the run. It notes, and blocks, any way out of the machine.
WATCH = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        host = host[0] if isinstance(host, tuple) else host
        local = host in ("127.0.0.1", "::1", "localhost")
        if isinstance(host, str) and not local and "/" not in host:
            print("outbound", host, file=open(os.environ["WATCH_LOG"], "a"))
            raise OSError("blocked")
sys.addaudithook(watch)
print("watching", sys.orig_argv[1:3], file=open(os.environ["WATCH_LOG"], "a"))
"""


def start(tmp_path, *words):
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "FLWR_"))}
    environment = clean | {"PYTHONPATH": str(tmp_path), "WATCH_LOG": str(tmp_path / "watch.log")}
    return psutil.Popen(
        [sys.executable, "-m", "fedcrc", *words, f"out={tmp_path}/out"],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=(tmp_path / "stderr").open("w"),
        start_new_session=True,
    )


def follow(process, until=lambda: False):
    """The processes that it started, and the addresses that they listened on."""
    children, addresses, deadline = set(), set(), time.monotonic() + 240
    while process.poll() is None and not until():
        assert time.monotonic() < deadline
        with contextlib.suppress(psutil.Error):
            children.update(process.children(recursive=True))
            for one in (process, *children):
                addresses |= {c.laddr.ip for c in one.net_connections() if c.status == "LISTEN"}
        time.sleep(0.2)
    return children, addresses


def survivors(children):
    _, alive = psutil.wait_procs(children, timeout=10)
    return [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]


def test_the_default_run_is_quiet_private_tidy_and_equal_to_inline(tmp_path):
    process = start(tmp_path, "simulate")
    children, addresses = follow(process)

    assert process.returncode == 0 and (tmp_path / "stderr").read_text() == ""
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    log = (tmp_path / "watch.log").read_text()
    assert "dashboard.py" in log  # the process that would probe for cloud metadata
    assert "outbound" not in log
    assert children and not survivors(children)

    fedcrc("simulate", "engine=inline", f"out={tmp_path}/inline")
    result = stored(tmp_path / "out/result.json")
    assert result == stored(tmp_path / "inline/result.json")
    assert [run["verdict"]["sites"] for run in result["runs"]] == [20] * 6


SWEEP = ["sweep", *SMALL, "strategy=local", "repeats=400"]


@pytest.fixture(scope="module")
def uninterrupted_sweep(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("sweep") / "out"
    fedcrc(*SWEEP, "engine=inline", f"out={output_directory}")
    return (output_directory / "sites.csv").read_text()


@pytest.mark.parametrize("stop", ["ctrl-c", "terminate"])
def test_a_stopped_sweep_leaves_no_process_and_goes_on_where_it_was(
    tmp_path, stop, capsys, uninterrupted_sweep
):
    process = start(tmp_path, *SWEEP)
    children, _ = follow(process, until=lambda: any(tmp_path.glob("out/batches/*/0.json")))
    if stop == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.terminate()

    assert process.wait(60) == 130
    assert not survivors(children)
    assert (tmp_path / "stderr").read_text().startswith("Stopped.")
    assert not (tmp_path / "out/result.json").exists()

    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/batches/*/*.json")}
    fedcrc(*SWEEP, "engine=inline", f"out={tmp_path}/out")
    assert f"{100 * len(kept)} of 400 configurations are done" in capsys.readouterr().out
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    assert (tmp_path / "out/sites.csv").read_text() == uninterrupted_sweep
