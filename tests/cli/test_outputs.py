"""A command's files appear whole or not at all, wherever it is run."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from fedcrc.errors import FedcrcError
from fedcrc.workflows.output import writing_to
from tests.data.files import save
from tests.helpers import ROOT, fedcrc, in_subprocess, write_sites


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    fedcrc("calibrate", *write_sites(root / "in", {"Zürich": 30}), f"out={root}/out")
    (root / "new").mkdir()
    for i in range(1500):
        os.link(root / "in/Zürich/unet/patient0x0.npy", root / f"new/{i}.npy")
    return root


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_apply_leaves_no_mask_and_runs_again(run, tmp_path, ending):
    words = ["apply", f"calibration={run}/out", f"input={run}/new", f"out={tmp_path}/m"]
    with subprocess.Popen([sys.executable, "-m", "fedcrc", *words]) as process:
        while not any(tmp_path.glob("*/*.npy")) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(ending)
    assert process.returncode and not (tmp_path / "m").exists()
    assert ending == signal.SIGKILL or not list(tmp_path.iterdir())
    fedcrc(*words, status=5)  # one case, over and over, is unlike any calibration
    assert len(list(tmp_path.glob("m/*.npy"))) == 1500


def test_ctrl_c_while_files_move_into_an_existing_folder_is_too_late(tmp_path, monkeypatch):
    def interrupted(source, target, replace=Path.replace):
        signal.raise_signal(signal.SIGINT)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with writing_to(tmp_path) as draft:
        for name in "abc":
            (draft / name).touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_a_move_that_fails_halfway_is_undone(tmp_path, monkeypatch):
    def failing(source, target, replace=Path.replace):
        if source.name == "z":
            raise OSError(28, "No space left on device")
        return replace(source, target)

    (tmp_path / "notes").touch()
    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(FedcrcError, match="No space left"), writing_to(tmp_path) as draft:
        (draft / "figures").mkdir()
        for name in ("a", "figures/b", "z"):
            (draft / name).touch()
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_runs_with_one_out_the_later_is_refused_whole(tmp_path, exists):
    out = tmp_path if exists else tmp_path / "out"
    with pytest.raises(FedcrcError, match="already holds"), writing_to(out) as later:
        for name in ("result.json", "calibration.json"):
            (later / name).write_text("later")
        with writing_to(out) as earlier:
            (earlier / "result.json").write_text("earlier")
    assert [(p.name, p.read_text()) for p in tmp_path.rglob("*") if p != out] == [
        ("result.json", "earlier")
    ]


def test_a_disk_that_fills_up_leaves_no_calibration_without_its_report(run, tmp_path):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    words = ["calibrate", "data=folders", f"data.root={run}/in", f"out={tmp_path}/out"]
    done = in_subprocess(*words, preexec_fn=small_files)
    assert done.returncode == 1 and "cannot be written" in done.stderr
    assert "Traceback" not in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".nii.gz", ".npy", ".npz", ".tif"])
def test_no_format_is_cut_short_in_silence(tmp_path, ending):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 9, size - 9))

    save(tmp_path / f"in/a{ending}", np.random.default_rng(0).random((150, 160), "f4") ** 9)
    words = [f"calibration={ROOT}/tests/stored/1", "site=north", f"input={tmp_path}/in"]
    fedcrc("apply", *words, f"out={tmp_path}/whole")
    size = (tmp_path / f"whole/a{ending}").stat().st_size
    done = in_subprocess("apply", *words, f"out={tmp_path}/m", preexec_fn=small_files)
    assert done.returncode == 1 and "m cannot be written" in done.stderr
    assert not (tmp_path / "m").exists()


def test_a_read_only_installation_and_home_and_an_ascii_terminal_work(run, tmp_path):
    """Even root cannot make a folder where a file stands."""
    for name in ("fedcrc", "conf"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    home, kernels = tmp_path / "home", ("core", "data", "data/checks")
    for blocked in (home, *(tmp_path / "fedcrc" / name / "__pycache__" for name in kernels)):
        blocked.touch()
    env = {"HOME": str(home), "PYTHONIOENCODING": "ascii", "PATH": os.environ["PATH"]}
    data = write_sites(tmp_path / "new", {"Zürich": 4}, seed=1)
    done = in_subprocess("evaluate", f"calibration={run}/out", *data, cwd=tmp_path, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert "alpha is 10%" in done.stdout and r"Z\xfcrich" in done.stdout
