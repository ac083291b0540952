"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp

import fedcrc as api
from fedcrc.cli.main import run
from tests import organs
from tests.dicom import write_study
from tests.helpers import ROOT, blob, fedcrc, write_sites

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def commands(page):
    found = re.findall(r"^fedcrc [a-z]+ .*[=A-Z].*", (ROOT / page).read_text(), re.M)
    return [line for line in found if "=" in line or "DIR" in line]


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "timeout": 300}
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_readmes_make_targets_run_the_demo_and_the_tests():
    planned = shell(blocks("README.md", "bash")[0].replace("make ", "make --dry-run "), ROOT)
    assert "fedcrc simulate" in planned and "pytest" in planned


def test_the_readme_goes_from_files_to_masks(tmp_path):
    write_sites(tmp_path / "DATA", {"north": 30, "south": 20}, ".png")
    write_sites(tmp_path / "new", {"north": 4}, ".png", seed=2)
    (tmp_path / "new/north/unet").rename(tmp_path / "NEW")
    shell(blocks("README.md", "bash")[1], tmp_path)
    assert len(list(tmp_path.glob("masks/*.png"))) == 4 and (tmp_path / "run/report.html").exists()


def test_the_readmes_python():
    exec(blocks("README.md", "python")[0], names := {})
    assert names["mask"].any()


@pytest.mark.parametrize("reader", ["hospital", "researcher"])
def test_a_tutorial_prints_what_it_shows(reader, tmp_path):
    page = (ROOT / f"docs/tutorial-{reader}.md").read_text()
    steps = re.findall(r"^```bash\n(.*?)^```\n(?:```text\n(.*?)^```)?", page, re.S | re.M)
    assert len(steps) > 3
    for script, shown in steps:
        printed = [line.split() for line in shell(script, tmp_path).splitlines()]
        assert not [line for line in shown.splitlines() if line.split() not in printed]


def test_the_sweep_guide(tmp_path):
    write_sites(tmp_path / "DATA", {"north": 30, "south": 12})
    shell("".join(blocks("docs/sweeps.md", "bash")), tmp_path)
    assert list(tmp_path.glob("paper/tables/*.tex"))
    assert len((tmp_path / "dial/sweep.csv").read_text().splitlines()) == 1 + 18
    (tmp_path / "mine.yaml").write_text(blocks("docs/sweeps.md", "yaml")[0])
    fedcrc("sweep", "--config", tmp_path / "mine.yaml", "engine=inline", f"out={tmp_path}/mine")
    assert len((tmp_path / "mine/sweep.csv").read_text().splitlines()) == 1 + 8


def test_the_file_of_settings(tmp_path):
    write_sites(tmp_path / "study", {"a": 30})
    text = blocks("docs/configuration.md", "yaml")[0].replace("/data/study", "study")
    (tmp_path / "mine.yaml").write_text(text)
    assert "With shrinkage" in shell("fedcrc calibrate --config mine.yaml", tmp_path)


@pytest.mark.parametrize("example", blocks("docs/python.md", "python"))
def test_the_python_guide(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example, {})


def test_the_guide_to_losses(tmp_path):
    write_sites(tmp_path / "DATA", {"north": 30})
    (tmp_path / "my_losses.py").write_text(blocks("docs/losses.md", "python")[0])
    said = shell("".join(blocks("docs/losses.md", "bash")), tmp_path)
    assert "(under 30% covered)" in said and "the missed volume of the structure" in said


def test_the_guide_to_dicom(tmp_path):
    write_study(tmp_path / "EXPORT", 30, names=("GTV", "GTV-1"))
    write_study(tmp_path / "TODAY", 2, seed=1)
    for truth in tmp_path.glob("TODAY/*/RS1"):
        truth.unlink()
    assert "Wrote 2 DICOM files" in shell("".join(blocks("docs/dicom.md", "bash")), tmp_path)


def test_the_guide_to_review(tmp_path):
    write_sites(tmp_path / "DATA", {"north": 60})
    (tmp_path / "NEW").symlink_to(tmp_path / "DATA/north/unet")
    assert "Referred to a person" in shell("".join(blocks("docs/review.md", "bash")), tmp_path)


def test_the_guide_to_differential_privacy(tmp_path):
    shell(blocks("docs/differential-privacy.md", "bash")[0], tmp_path)
    assert len((tmp_path / "epsilon/summary.csv").read_text().splitlines()) == 1 + 4
    exec(blocks("docs/differential-privacy.md", "python")[0], names := {})
    assert len(names["result"].runs) == 15


def test_the_guide_to_structures(tmp_path):
    for seed, name in enumerate(("DATA", "LATER")):
        organs.write(tmp_path / name, {"north": 30}, seed)
    (tmp_path / "organs.yaml").write_text(blocks("docs/structures.md", "yaml")[0])
    shell(blocks("docs/structures.md", "bash")[0], tmp_path)
    assert len(list(tmp_path.glob("masks/*/*"))) == 60
    exec(blocks("docs/structures.md", "python")[0], {})


def test_the_guide_to_a_strategy_of_ones_own(tmp_path):
    *rules, test = blocks("docs/own-strategy.md", "python")
    for rule in rules:
        (tmp_path / rule.split()[1]).write_text(rule)
    said = shell(blocks("docs/own-strategy.md", "bash")[0], tmp_path)
    assert "With worst_site, all 20 sites" in said
    shell(f"python -c {shlex.quote(test)}", tmp_path)


def test_the_flower_guide(tmp_path, monkeypatch):
    """The training round is left out: the example app's test has one."""
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (network := torch.nn.Conv2d(1, 1, 1, bias=False)).weight.data.fill_(2)

    def held_out_cases(context):
        rng = np.random.default_rng(context.node_id)
        return ((torch.tensor(v)[None] * 8 - 4, m) for v, m in (blob(rng) for _ in range(30)))

    names = {"fedcrc": api, "app": (app := ClientApp()), "held_out_cases": held_out_cases}
    client, server = blocks("docs/flower-app.md", "python")
    exec(client, names | {"new_network": lambda: torch.nn.Conv2d(1, 1, 1, bias=False)})
    grid = api.testing.InlineGrid(app, [{"name": "north"}, {"name": "south"}])
    exec(
        server.splitlines()[-1],
        names | {"grid": grid, "weights": ArrayRecord(network.state_dict())},
    )
    assert api.load("calibrations/north").predict(
        np.zeros((9, 9)), spacing=(0.8, 0.8)
    ).mask.shape == (9, 9)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_report_guide(tmp_path):
    fedcrc("calibrate", *write_sites(tmp_path / "ROOT", {"north": 30}), f"out={tmp_path}/DIR")
    shell("\n".join(commands("docs/report.md")), tmp_path)
    assert len(list(tmp_path.glob("worst/*.png"))) == 6 and list(tmp_path.glob("DIR/figures/*.pdf"))


@pytest.mark.parametrize("page", ["data", "models"])
def test_commands_that_need_the_readers_own_files_have_valid_settings(page, capsys):
    for command in commands(f"docs/{page}.md"):
        with pytest.raises(SystemExit):
            run([*shlex.split(command, comments=True)[1:], "--cfg"])
        assert "data:" in capsys.readouterr().out
