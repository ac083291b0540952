"""A setting that would have no effect is an error that names it."""

from pathlib import Path

import pytest

import fedcrc
from fedcrc import FedcrcError
from fedcrc.testing import example_site
from tests import helpers

DATA = ["data=folders", "data.root=data"]


@pytest.fixture(autouse=True)
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helpers.write_sites(Path("data"), {"north": 6})


@pytest.mark.parametrize(
    ("command", "base", "setting"),
    [
        ("calibrate", ["structures.gtv.alpha=0.2"], "alpha=0.05"),
        ("calibrate", ["structures.gtv.alpha=0.2"], "alpha=0.1"),
        ("check", ["structures.gtv.loss=patients"], "loss=lesions"),
        ("check", ["structures.gtv.labels=[1]"], "data.labels=[2]"),
        ("check", [], "+data.truth=final"),
        ("check", [], "+data.encoding=cp1252"),
        ("check", [], "+data.union=true"),
        ("check", [], "data.prediction_labels=[GTV_AI]"),
        ("check", [], "data.patients=names"),
        ("calibrate", [], "trial=true"),
        ("calibrate", [], "engine.gpus=1"),
        ("simulate", ["engine=inline", "strategy=local"], "dial=[0.5]"),
        ("simulate", ["engine=inline", "strategy=local", "partition=sites"], "partition.sites=3"),
    ],
)
def test_a_command_refuses_a_setting_without_effect(capsys, command, base, setting):
    helpers.fedcrc(command, *DATA, *base, setting, status=1)
    assert setting.lstrip("+").partition("=")[0] in "".join(capsys.readouterr())
    helpers.fedcrc(command, *DATA, *base)


def test_alpha_is_accepted_while_one_structure_uses_it():
    site = fedcrc.Site("north", structures=["left", "right"])
    for values, mask in fedcrc.testing.example_cases(5):
        site.add({"left": values, "right": values[::-1]}, {"left": mask, "right": mask[::-1]})
    calibration = fedcrc.calibrate(
        [site], alpha=0.3, structures={"left": {"alpha": 0.2}, "right": {}}
    )
    assert [one.alpha for one in calibration.structures.values()] == [0.2, 0.3]
    with pytest.raises(FedcrcError, match="alpha"):
        fedcrc.calibrate([site], alpha=0.1, structures={"left": {"alpha": 0.2}})


def test_apply_refuses_settings_for_other_inputs():
    calibration = fedcrc.calibrate("data", "local", 0.3)
    for key, value in {"saved_maps": True, "prediction": "auto"}.items():
        with pytest.raises(FedcrcError, match=key):
            fedcrc.apply(calibration, "data/north/unet", "masks", **{key: value})
    assert not Path("masks").exists()


def test_settings_take_the_sets_of_their_sites():
    site = fedcrc.Site("north", sets="threshold")
    for values, mask in fedcrc.testing.example_cases(10):
        site.add(values, mask)
    result = fedcrc.simulate(configurations=[fedcrc.Settings([site], "local")])
    assert result.runs[0].calibration.sets.name == "threshold"


def test_configurations_exclude_other_arguments():
    configuration = fedcrc.Settings([example_site("north", 10)], "local")
    with pytest.raises(FedcrcError, match="configurations"):
        fedcrc.simulate(alpha=0.2, configurations=[configuration])


def test_a_file_name_in_a_message_is_not_rewritten_as_a_setting():
    with pytest.raises(FedcrcError, match=r"data\.json"):
        fedcrc.load("data.json")
