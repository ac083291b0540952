"""The package as users install it. Its dependencies come from the environment under test."""

import shutil
import site
import subprocess
import sys

import pytest

from tests.helpers import ROOT, SMALL, stored, write_sites


def call(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("source", "engine"), [("wheel", "ray"), ("git", "inline")])
def test_simulate_runs_outside_the_checkout(tmp_path, source, engine):
    copy = tmp_path / "copy"
    for name in ("fedcrc", "conf"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            call("git", *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    target = tmp_path / "installed"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    call(*pip, "--target", target, package)
    shutil.rmtree(copy)

    # -S leaves out the editable install, which would lead back to the checkout.
    paths = {"PYTHONPATH": ":".join([str(target), *site.getsitepackages()])}
    environment = paths | {"FEDCRC_CACHE": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    command = [sys.executable, "-S", target / "bin/fedcrc", "simulate", *SMALL, f"engine={engine}"]
    call(*command, "out=out", cwd=tmp_path, env=environment)

    assert len(stored(tmp_path / "out/result.json")["runs"]) == 6
    assert (tmp_path / "out/report.html").exists()


def run_with(change, *words, cwd):
    """The command, in a Python that `change` has made look like another machine's."""
    code = f"import sys, fedcrc.cli.main as m; {change}; m.main()"
    command = [sys.executable, "-c", code, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd)


def test_saved_maps_need_no_extra_and_each_missing_one_is_named(tmp_path):
    extras = ["ray", "SimpleITK", "pydicom", "torch", "monai", "flwr_datasets"]
    bare, data = f"sys.modules.update(dict.fromkeys({extras}))", write_sites(tmp_path, {"a": 30})
    assert run_with(bare, "calibrate", *data, "out=run", cwd=tmp_path).returncode == 0
    fallback = run_with(bare, "simulate", *SMALL, cwd=tmp_path)
    assert fallback.returncode == 0 and fallback.stdout.count("inline engine") == 1
    for setting in ("engine=ray", "engine.address=127.0.0.1:1"):
        refused = run_with(bare, "simulate", setting, cwd=tmp_path)
        assert refused.returncode == 1 and '".[ray]"' in refused.stderr
    (mask := next(tmp_path.glob("a/masks/*"))).rename(mask.with_suffix(".nrrd"))
    assert '".[itk]"' in run_with(bare, "calibrate", *data, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    "words", [["site", "status"], ["coordinator", "status"], ["calibrate", "engine=deployed"]]
)
def test_deployment_off_linux_is_a_message(words, tmp_path):
    elsewhere = "import fedcrc.cli.setups; sys.platform = 'win32'; sys.modules['fcntl'] = None"
    done = run_with(elsewhere, *words, cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.startswith("A coordinator and a hospital's site")
