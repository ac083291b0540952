"""The notebook on a real kernel, and the Flower app under `flwr run`."""

import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import fedcrc
from tests.helpers import ROOT


def test_the_notebook_runs_and_shows_tables_and_a_picture(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert sum("<table" in page for page in pages) == 5
    assert any("this strategy needs 9 cases" in page and "Guarantee" in page for page in pages)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]


def test_the_flower_app_trains_and_each_node_keeps_a_calibration_of_the_final_weights(
    tmp_path, monkeypatch
):
    torch = pytest.importorskip("torch")
    app = ROOT / "examples/flower_app"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "timeout": 400}
    done = subprocess.run([app / "run.sh", "results"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr

    monkeypatch.syspath_prepend(app)
    from flwr.app import ArrayRecord, Context, RecordDict
    from tumour_app import client, task

    trained = torch.load(tmp_path / "results/weights.pt")
    assert not all(
        map(torch.equal, trained.values(), task.new_network().state_dict().values(), strict=False)
    )
    contexts = [Context(1, 1, {"partition-id": k}, RecordDict(), {}) for k in range(2)]
    here = fedcrc.calibrate([client.make_site(ArrayRecord(trained), one) for one in contexts])
    served = fedcrc.load(tmp_path / "results")
    assert not served.calibrated_on
    for name, site in here.sites.items():
        own = fedcrc.load(tmp_path / "results" / name)
        assert own.sites == {name: served.sites[name]} and len(own.calibrated_on[name]) == 60
        assert own.sites[name].threshold == site.threshold and site.stretch < 1.5
