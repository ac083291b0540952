"""What Hydra's users expect works, or is refused."""

import os
from pathlib import Path

import pytest

import fedcrc as library
from fedcrc.cli.main import run
from tests.helpers import fedcrc, in_subprocess

QUICK = ["data.sizes=[30,12]", "data.truth_cases=0", "engine=inline"]
RULE = """
from dataclasses import dataclass
from fedcrc import RiskStrategy

@dataclass(frozen=True)
class Slack(RiskStrategy):
    slack: float = 0.0
    needs = ("risk",)

    def bounds(self, sites):
        return sites.risk + self.slack
"""


@pytest.fixture(autouse=True)
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "hydra_rule.py": RULE,
        "conf/strategy/mine.yaml": "_target_: hydra_rule.Slack\nslack: 0.05",
        "conf/strategy/yours.yaml": "_target_: hydra_rule.Slack\nslack: 0.01",
        "conf/experiment/paper.yaml": "# @package _global_\nalpha: 0.2\n"
        "compare: [pooled, mine, yours]",
        "conf/experiment/grid.yaml": "# @package _global_\n"
        "defaults:\n  - override /strategy: local\n"
        "hydra:\n  sweeper:\n    params:\n      alpha: 0.2,0.3",
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def runs(folder):
    return library.load(f"{folder}/result.json").runs


@pytest.mark.parametrize("where", [["--config-dir", "conf"], ["hydra.searchpath=[file://conf]"]])
def test_own_experiments_and_strategies_go_by_their_names(where):
    fedcrc("simulate", *where, "experiment=paper", *QUICK, "out=run")
    found = [(one.settings["strategy"], one.calibration.alpha) for one in runs("run")]
    assert found == [("pooled", 0.2), ("mine", 0.2), ("yours", 0.2)]


def test_an_experiment_chooses_the_engine():
    path = Path("conf/experiment/here.yaml")
    path.write_text("# @package _global_\ndefaults:\n  - override /engine: inline")
    assert "name: inline" in in_subprocess("sweep", "-cd", "conf", "experiment=here", "-c").stdout


def test_globs_paths_and_a_sweepers_grid():
    fedcrc("sweep", "-cd", "conf", "strategy=glob([m*,y*],exclude=mix*)", *QUICK, "out=a")
    assert [one.calibration.options["slack"] for one in runs("a")] == [0.05, 0.01]
    fedcrc("sweep", "strategy=pooled,hydra_rule.Slack", *QUICK, "out=b")
    assert [one.calibration.strategy for one in runs("b")] == ["pooled", "slack"]
    fedcrc("sweep", "-cd", "conf", "experiment=grid", *QUICK, "out=c")
    found = [(one.calibration.strategy, one.calibration.alpha) for one in runs("c")]
    assert found == [("local", 0.2), ("local", 0.3)]


@pytest.mark.parametrize(
    "command, words",
    [
        ("simulate", []),
        ("simulate", ["strategy=hierarchical", "partition=sites", "repeats=2"]),
        ("sweep", ["strategy=shrinkage", "strategy.n0=5,9"]),
    ],
)
def test_printed_settings_make_the_same_run(command, words, capsys):
    with pytest.raises(SystemExit):
        raise SystemExit(run([command, *words, *QUICK, "--cfg", "job"]))
    Path("saved.yaml").write_text(capsys.readouterr().out)
    fedcrc(command, *words, *QUICK, "out=a")
    fedcrc(command, "--config", "saved.yaml", "out=b")
    assert [one.calibration for one in runs("a")] == [one.calibration for one in runs("b")]


@pytest.mark.parametrize("key", ["out", "hydra.run.dir"])
def test_a_folder_is_interpolated(key):
    fedcrc(
        "simulate",
        "strategy=local",
        "alpha=0.2",
        *QUICK,
        key + "=runs/${hydra:runtime.choices.strategy}_${alpha}",
    )
    assert [path.name for path in Path("runs").iterdir()] == ["local_0.2"]


@pytest.mark.parametrize(
    "words, said",
    [
        (["hydra/sweeper=optuna"], "not supported"),
        (["hydra/launcher=joblib"], "not supported"),
        (["hydra.job.chdir=true"], "not supported"),
        (["--config", "optuna.yaml"], "n_trials is not supported"),
        (["--cfg", "hydra"], "not supported"),
        (["out=a_${alpha}"], "writes one folder"),
        (["out=a_${alpah}"], "alpah"),
        (["compare=[local,pooled]", "strategy.strict=true"], "compare is for runs"),
        (["--config-dir", "nowhere"], "is no folder"),
    ],
)
def test_the_rest_is_refused(words, said, capsys):
    Path("optuna.yaml").write_text("hydra:\n  sweeper:\n    n_trials: 20")
    fedcrc("sweep", "alpha=0.1,0.2", *QUICK, *words, status=1)
    assert said in capsys.readouterr().err and not Path("outputs").exists()


@pytest.mark.parametrize(
    "line, offered",
    [
        ("fedcrc sim", "simulate"),
        ("fedcrc simulate -cd conf strategy=mi", "strategy=mine strategy=mixture"),
        ("fedcrc calibrate alp", "alpha="),
        ("fedcrc calibrate data=dicom data.tr", "data.truth="),
        ("fedcrc sweep alpha=0.1,0.2 repe", "repeats="),
        ("fedcrc site jo", "join"),
        ("fedcrc site join max_le", "max_levels="),
        ("fedcrc calibrate data=unknown alp", ""),
        ("fedcrc report al", ""),
    ],
)
def test_completion(line, offered):
    done = in_subprocess("-sc", "query=bash", env=os.environ | {"COMP_LINE": line})
    assert (done.stdout.strip(), done.stderr, done.returncode) == (offered, "", 0)
