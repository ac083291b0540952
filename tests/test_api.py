"""Every exported name is documented, and its example runs."""

import doctest
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedcrc
from analysis import reference
from fedcrc.errors import in_python
from fedcrc.strategies.registry import NAMES, build_strategy

EXPORTED = dict(reference.exported())


@pytest.mark.parametrize("name", EXPORTED)
def test_the_docstring_names_every_argument_and_its_errors(name):
    value = EXPORTED[name]
    text = inspect.getdoc(value)
    assert "\nRaises:\n" in text and "\nExample:\n" in text
    if name.rpartition(".")[2] not in reference._RETURNED:
        explained = text.partition("\nRaises:\n")[0]
        arguments = inspect.signature(value).parameters.keys() - {"kind", "own_models"}
        assert [argument for argument in arguments if argument not in explained] == []


@pytest.mark.parametrize("name", EXPORTED)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"fedcrc": fedcrc, "np": np, "Path": Path}
    test = doctest.DocTestParser().get_doctest(EXPORTED[name].__doc__, names, name, None, None)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted and not outcome.failed


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page()


def test_dir_shows_the_api_and_every_strategy():
    kinds = {type(build_strategy(name, {})) for name in NAMES}
    assert kinds <= {getattr(fedcrc, name) for name in dir(fedcrc)}
    assert not {"os", "lazy_loader", "cli", "workflows"} & set(dir(fedcrc))


@pytest.mark.parametrize(
    ("typed", "called"),
    [
        ("add data.labels=all.", 'add labels="all".'),
        ("as 'data.labels=[...]'; or", "as labels=[...]; or"),
        ("add 'data.reviewed=[007,c 2,3]'.", 'add reviewed=["007", "c 2", 3].'),
        ("add data.slices=true", "add slices=True"),
        ("Check data.labels or data.region.", "Check labels or region."),
        ("add 'data.columns.patient=Pat ID'. If", 'add columns={"patient": "Pat ID"}. If'),
        ("add data.model_version='v 1'.", 'add model_version="v 1".'),
        ("add data.model_version=1.10.", 'add model_version="1.10".'),
        ("or add sets.unit=diagonal.", 'or add sets=Sets(unit="diagonal").'),
        ("(engine.timeout is 5 s)", "(timeout is 5 s)"),
        ("use strategy=ltt_ensemble.", 'use strategy="ltt_ensemble".'),
        ("strategy.delta=0.5 is", "delta=0.5 is"),
        ("use data=manifest.", 'use kind="manifest".'),
        ("/home/data.labels=1/site=a holds", "/home/data.labels=1/site=a holds"),
    ],
)
def test_a_setting_in_a_message_becomes_an_argument(typed, called):
    assert in_python(typed) == called


HOST = """
import logging, os, signal, sys
import matplotlib, psutil, ray, torch
from flwr.supercore.task_identity import TaskIdentity

def state():
    return (
        dict(os.environ), dict(matplotlib.rcParams), torch.get_num_threads(), sys.path[:],
        torch.backends.cudnn.deterministic, TaskIdentity.run_id, TaskIdentity.node_id,
        signal.getsignal(signal.SIGTERM), logging.getLogger("flwr").disabled, ray.is_initialized(),
        psutil.Process().num_fds(), psutil.Process().children(recursive=True),
    )

TaskIdentity.run_id, TaskIdentity.node_id = 77, 88
matplotlib.rcParams["font.size"] = 23
matplotlib.use("agg")
torch.set_num_threads(3)
environment = dict(os.environ)
import fedcrc
fedcrc.testing.write_examples("DATA", {"north": 12})
os.rename("DATA/north/unet", "DATA/north/images")
torch.save({"weight": torch.full((1,) * 5, 8.0), "bias": torch.tensor([-4.0])}, "weights.pt")
layer = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 1, "kernel_size": 1}
net = {"architecture": layer, "weights": "weights.pt", "activation": "sigmoid", "preprocessing": []}
fedcrc.testing.check_strategy("local")
assert dict(os.environ) == environment
import monai  # which sets variables of its own
before = state()
made = fedcrc.calibrate("DATA", "local", 0.3, networks={"net": net}, out="run")
fedcrc.overlay(made, "DATA", "worst", count=1, networks={"net": net})
for _ in range(2):
    fedcrc.simulate(sizes=[30, 20], truth_cases=0, engine="ray")
changed = [i for i, (a, b) in enumerate(zip(before, state())) if a != b]
assert changed in ([], [10]), changed  # matplotlib opens its fonts, once
before = state()
fedcrc.simulate(sizes=[30, 20], truth_cases=0, engine="ray")
assert state() == before
"""


def test_the_library_changes_nothing_in_its_hosts_process(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-c", HOST]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
