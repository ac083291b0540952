import pytest
import yaml

from fedcrc.cli.help import COMMANDS
from tests.helpers import SMALL, fedcrc, in_subprocess, stored, write_sites


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("simulate alpha=10", "alpha=10 is not valid: it should be greater than 0 and less than 1"),
        ("simulate alpha=0", "greater than 0"),
        ("simulate alpha=nan", "alpha=nan is not valid"),
        ("simulate alpha=10%", "alpha=10% is not valid"),
        ("simulate alpha=0,1", "decimals with a point"),
        ("simulate alpha 0.1", "KEY=VALUE"),
        ("simulate alhpa=0.1", "Did you mean alpha?"),
        ("simulate +alhpa=0.1", "alhpa is not a known setting"),
        ("simulate strategy=shrinkage strategy.n0=-1", "strategy.n0=-1 is not valid"),
        ("simulate strategy.n0=9", "a setting of strategy=conservative or strategy=shrinkage"),
        ("simulate strategy=hierarchal", "Did you mean hierarchical?"),
        ("simulate grid.size=1000000", "less than or equal to 10000"),
        ("simulate data.sites=1000000", "less than or equal to 10000"),
        ("simulate engine=deployed", "hold no cases out"),
        ("simulate review=10", "less than 1"),
        ("simulate strategy=ltt_ensemble strategy.shares=[0.1,0.1,0.1,0.1,0.1]", "add up to delta"),
        ("simulate strategy=ltt_ensemble strategy.blends=[[0.5,0.7]]", "must add up to 1"),
        ("simulate --frobnicate", "Unrecognized arguments"),
        ("simulat", "Did you mean simulate?"),
        ("calibrate data=folders", "data.root is required"),
        ("calibrate data.root=x", "a setting of data="),
        ("calibrate data=folders data.root=missing", "does not exist"),
        ("calibrate strategy._target_=os.system", "not a subclass of fedcrc.RiskStrategy"),
        ("calibrate --config missing.yaml", "missing.yaml cannot be read"),
        ("calibrate --config a.yaml --config b.yaml", "takes one file"),
        ("simulate strategy=ltt_ensemble strategy.quorums=[0.5]", "need strategy.family"),
        ("calibrate engine=deployed min_cases=9", "each hospital sets its own"),
        ("apply input=x", "calibration is required"),
        ("apply calibration=missing.json input=x", "missing.json does not exist"),
        ("sweep alpha=0.1,7", "In the combination strategy=pooled alpha=7"),
        ("sweep strategy=shrinkage,local strategy.n0=9,19", "strategy=local strategy.n0=9"),
        ("sweep seed=range(100000)", "limited to 20,000 configurations"),
        ("sweep experiment=paper_grd", "Did you mean paper_grid?"),
    ],
)
def test_a_bad_setting_gets_one_line_and_nothing_is_written(
    words, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    fedcrc(*words.split(), status=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_teaches_by_example(command, capsys):
    fedcrc(command, "--help")
    assert f"  fedcrc {command}" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    done = in_subprocess("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "fedcrc simulate" in done.stdout and "fedcrc.cli.help" in done.stderr
    assert not [name for name in ("numpy", "flwr", "hydra") if name in done.stderr]


def test_paths_and_names_need_no_quoting(tmp_path):
    root, out = tmp_path / "Größe (2), [final] ${x}", tmp_path / "my results=1"
    fedcrc("calibrate", *write_sites(root, {"1e3": 30}), f"out={out}")
    fedcrc("apply", f"calibration={out}", "site=1e3", f"input={root}/1e3/unet", f"out={out}/m")
    assert len(list(out.glob("m/*.npy"))) == 30


def test_earlier_results_are_never_overwritten(tmp_path, capsys):
    fedcrc("calibrate", *SMALL, f"out={tmp_path}")
    before = (tmp_path / "calibration.json").read_bytes()
    for command in ("calibrate", "simulate", "sweep"):
        fedcrc(command, *SMALL, "alpha=0.3", f"out={tmp_path}", status=1)
        assert "already holds" in capsys.readouterr().err
    assert (tmp_path / "calibration.json").read_bytes() == before


CLEAN = "alpha: 0.2\nstrategy:\n  name: shrinkage\n  n0: 9\nsets: threshold\n"


def settings(capsys, *words):
    with pytest.raises(SystemExit):
        fedcrc("calibrate", *words, "--cfg")
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"---\n# mine\nstrategy.n0: 9\nstrategy: shrinkage\n\nalpha: 2e-1\nsets: 'threshold'  \n",
    ],
)
def test_a_file_of_settings_equals_the_command_line(content, tmp_path, capsys):
    (tmp_path / "my.yaml").write_bytes(content)
    typed = settings(capsys, "alpha=0.2", "strategy=shrinkage", "strategy.n0=9", "sets=threshold")
    assert settings(capsys, "--config", tmp_path / "my.yaml") == typed


def test_the_command_line_wins_over_the_file(tmp_path, capsys):
    (tmp_path / "my.yaml").write_text(CLEAN)
    both = settings(capsys, "--config", tmp_path / "my.yaml", "alpha=0.3", "strategy=local")
    assert both == settings(capsys, "alpha=0.3", "strategy=local", "sets=threshold")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("alpha: 0.1\nalpha: 0.2\n", "duplicate key"),
        ("strategy:\n\tname: local\n", "indented with spaces"),
        ("alpha: 0.1\n---\nalpha: 0.2\n", "holds 2 configurations"),
        ("alpha=0.2\n", "key: value"),
        ("alpha: 0,2\n", "alpha=0,2 is not valid"),
        ("alhpa: 0.2\n", "alhpa is not a known setting"),
        ("seed: 010\n", "would read 010 as another number"),
        (BOMB, "too many"),
        ("a: " + "[" * 5000, "not valid YAML"),
    ],
)
def test_a_faulty_file_of_settings_is_refused_with_the_cause(content, message, tmp_path, capsys):
    (tmp_path / "my.yaml").write_text(content)
    fedcrc("calibrate", "--config", tmp_path / "my.yaml", f"out={tmp_path}/out", status=1)
    assert message in capsys.readouterr().err


def test_the_resolved_settings_reproduce_the_run(tmp_path):
    data = write_sites(tmp_path / "in", {"a": 20, "b": 12})
    fedcrc(
        "calibrate",
        *data,
        "strategy=shrinkage",
        "strategy.n0=7",
        "grid=uniform",
        "alpha=0.2",
        f"out={tmp_path}/1",
    )
    fedcrc("calibrate", "--config", tmp_path / "1/resolved.yaml", f"out={tmp_path}/2")
    assert stored(tmp_path / "1/result.json") == stored(tmp_path / "2/result.json")
