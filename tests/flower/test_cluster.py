"""`engine.address`, on a real Ray cluster of two nodes on loopback."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import fedcrc, in_subprocess, stored, write_sites

# `ray start` would listen on every interface once a second node joins.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster

cluster, small = Cluster(), {"object_store_memory": 10**8}
cluster.add_node(num_cpus=0, include_dashboard=False, **small)
cluster.add_node(num_cpus=2, **small)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """The head has no CPUs, so every case and every site runs on the other node."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", CLUSTER]
        with subprocess.Popen(command, env=environment, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address


def test_a_cluster_scores_and_simulates_as_inline_does(cluster, tmp_path, monkeypatch):
    data = write_sites(tmp_path / "in", {"a": 30, "b": 20, "c": 9})
    done = in_subprocess("simulate", *data, f"engine.address={cluster}", f"out={tmp_path}/ray")
    assert (done.returncode, done.stderr) == (0, "")
    monkeypatch.setenv("FEDCRC_CACHE", str(tmp_path / "other-cache"))
    fedcrc("simulate", *data, "engine=inline", f"out={tmp_path}/inline")
    assert stored(tmp_path / "ray/result.json") == stored(tmp_path / "inline/result.json")


def test_resources_that_no_node_has_are_refused(cluster, tmp_path):
    data = write_sites(tmp_path / "in", {"a": 3})
    done = in_subprocess(
        "simulate", *data, f"engine.address={cluster}", "engine.gpus=1", cwd=tmp_path
    )
    assert done.returncode == 1 and "No Ray node has" in done.stderr
