import io
import zipfile
from argparse import Namespace

import numpy as np
import pytest

from fedcrc.data.models.network import Network
from fedcrc.data.models.runner import predict
from fedcrc.errors import FedcrcError
from fedcrc.validation import parse

torch = pytest.importorskip("torch")


def resaved(workshop, change):
    network = workshop.network(name="changed.pt")
    torch.save(change(torch.load(network.weights)), network.weights)
    return network


def exported(workshop, module, **settings):
    path = workshop.folder / "model.pt2"
    torch.export.save(torch.export.export(module, (torch.zeros(1, 1, 8, 8, 8),)), path)
    values = {"exported": path, "preprocessing": [], "activation": "sigmoid", "window": [8, 8, 8]}
    return parse(Network, values | settings)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {"model": state, "epoch": 3},
        lambda state: {"state_dict": state},
        lambda state: {f"module.{key}": value for key, value in state.items()},
    ],
)
def test_checkpoints_as_trainers_save_them_give_the_same_map(workshop, change):
    images = (workshop.image(),)
    expected = predict(workshop.network(), images).array
    assert np.array_equal(predict(resaved(workshop, change), images).array, expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: dict(list(state.items())[1:]), "lacks convInit.conv.weight"),
        (lambda state: state | {"extra": torch.ones(1)}, "unknown keys extra"),
        (lambda state: state | {"convInit.conv.weight": torch.ones(2)}, "size mismatch"),
        (lambda state: {"model": state, "args": Namespace()}, "does not run pickled code"),
        (lambda state: torch.nn.Conv3d(1, 1, 1), "does not run pickled code"),
        (lambda state: torch.ones(3), "holds no state dict"),
    ],
)
def test_weights_that_do_not_fit_or_are_not_plain_tensors_are_refused(workshop, change, cause):
    with pytest.raises(FedcrcError, match=cause):
        predict(resaved(workshop, change), (workshop.image(),))


def test_a_truncated_checkpoint_is_named(workshop):
    network = workshop.network()
    network.weights.write_bytes(network.weights.read_bytes()[:999])
    with pytest.raises(FedcrcError, match=r"weights\.pt is not a torch checkpoint"):
        predict(network, (workshop.image(),))


def test_an_exported_model_gives_the_map_of_its_source(workshop):
    images = (workshop.image(),)
    source = predict(workshop.network(window=[8, 8, 8]), images).array
    network = exported(workshop, workshop.module(workshop.architecture()))
    np.testing.assert_allclose(predict(network, images).array, source, atol=1e-6)


@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.BatchNorm3d(1)])
def test_a_model_exported_in_training_mode_is_refused(workshop, layer):
    with pytest.raises(FedcrcError, match="training mode"):
        predict(exported(workshop, layer), (workshop.image(),))


@pytest.mark.parametrize(
    "record", ["data/sample_inputs/model.pt", "data/weights/model.pt", "use_pickle"]
)
def test_an_exported_file_with_a_pickled_object_is_refused(workshop, record):
    network = exported(workshop, torch.nn.Conv3d(1, 1, 1))
    with zipfile.ZipFile(network.exported) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    if record == "use_pickle":
        listing = "model/data/weights/model_weights_config.json"
        records[listing] = records[listing].replace(b'"use_pickle": false', b'"use_pickle": true')
    else:
        torch.save(Namespace(), pickled := io.BytesIO())
        records[f"model/{record}"] = pickled.getvalue()
    with zipfile.ZipFile(network.exported, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    with pytest.raises(FedcrcError, match="pickled"):
        predict(network, (workshop.image(),))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_with_the_way_forward(workshop):
    path = workshop.folder / "model.ts"
    torch.jit.save(torch.jit.script(torch.nn.Conv3d(1, 1, 1)), path)
    network = Network(exported=path, preprocessing=(), activation="sigmoid")
    with pytest.raises(FedcrcError, match=r"TorchScript.*torch\.export\.save"):
        predict(network, (workshop.image(),))
