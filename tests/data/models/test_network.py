import json
import pickle
import shutil
import subprocess
import sys

import pytest

from fedcrc.data.models.network import Network
from fedcrc.errors import FedcrcError
from fedcrc.validation import parse

OWN = {"architecture": {"_target_": "UNet"}, "weights": "w.pt", "preprocessing": []}


def fingerprint(**values):
    return parse(Network, values).fingerprint()


def edit(bundle, **entries):
    path = bundle / "configs" / "inference.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries, indent=3))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "exactly one of"),
        ({"bundle": "b", "exported": "m.pt2"}, "bundle and exported"),
        ({"bundle": "b", "window": [8, 8]}, "window cannot go with bundle"),
        ({"architecture": {"_target_": "UNet"}}, "needs weights"),
        (OWN, "activation=sigmoid, softmax"),
        ({"exported": "m.pt2", "activation": "none"}, r"preprocessing=\[\]"),
        (OWN | {"activation": "none", "overlap": 0.5}, "needs a window"),
        ({"bundle": "b", "modalities": ["t1", "t1"]}, "twice"),
        ({"bundle": "b", "modalities": ["a"], "channel_names": ["a", "b"]}, "one name per"),
        ({"bundle": "b", "wieghts": "w.pt"}, "not a known setting"),
    ],
)
def test_incomplete_or_contradictory_settings_are_refused(values, cause):
    with pytest.raises(FedcrcError, match=cause):
        parse(Network, values)


def test_nnunet_suffixes_survive_being_read_as_numbers():
    assert parse(Network, {"bundle": "b", "modalities": [0, 1]}).modalities == ("0000", "0001")


def test_a_network_can_be_hashed_and_sent_to_a_worker():
    network = parse(Network, OWN | {"activation": "sigmoid"})
    assert {pickle.loads(pickle.dumps(network))} == {network}


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"activation": "none"},
        {"window": [8, 8, 8]},
        {"preprocessing": [{"_target_": "NormalizeIntensity"}]},
        {"modalities": ["t2", "t1"]},
    ],
)
def test_whatever_changes_the_output_changes_the_fingerprint(workshop, change):
    before = workshop.network(modalities=["t1", "t2"]).fingerprint()
    assert workshop.network(**{"modalities": ["t1", "t2"], **change}).fingerprint() != before


def test_paths_devices_and_suffix_spellings_leave_the_fingerprint_alone(workshop, tmp_path):
    here = workshop.settings(modalities=["t1ce", "flair"])
    there = here | {
        "weights": shutil.copy(here["weights"], tmp_path / "copy.pth"),
        "device": "cuda:1",
        "cases_at_once": 3,
        "modalities": [0, 1],
        "channel_names": ["T1c", "T2-FLAIR"],
    }
    assert fingerprint(**here) == fingerprint(**there)


def test_a_bundle_keeps_its_fingerprint_when_a_site_moves_it_and_sets_its_folders(workshop):
    here = workshop.bundle()
    there = shutil.copytree(here, workshop.folder / "elsewhere")
    edit(there, dataset_dir="/data/ours", bundle_root="/opt/b", device="cuda:1")
    (there / "configs" / "datalist.json").write_text("[]")
    assert fingerprint(bundle=str(here)) == fingerprint(bundle=str(there))


def test_a_bundles_fingerprint_follows_references_scripts_and_named_files(workshop):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": "@size"}
    bundle = workshop.bundle(inferer=inferer, size="$[@side] * 3", side=16)
    seen = [fingerprint(bundle=str(bundle))]
    for change in (
        lambda: edit(bundle, side=8),
        lambda: (bundle / "helper.py").write_text("MEAN = 'mean.txt'"),
        lambda: (bundle / "mean.txt").write_text("1"),
        lambda: (bundle / "mean.txt").write_text("2"),
        lambda: (bundle / "models" / "model.pt").write_text("other weights"),
    ):
        change()
        seen.append(fingerprint(bundle=str(bundle)))
    assert len(set(seen)) == len(seen)


def test_missing_files_are_named(workshop):
    with pytest.raises(FedcrcError, match=r"weights are not at .*w\.pt"):
        fingerprint(**OWN, activation="none")
    with pytest.raises(FedcrcError, match=r"no configs/inference\.json"):
        fingerprint(bundle=str(workshop.folder))
    with pytest.raises(FedcrcError, match="is not a folder"):
        fingerprint(bundle="mistyped_folder")


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_fingerprint_needs_no_torch(workshop):
    code = (
        "import sys, fedcrc.data.case\n"
        "from fedcrc.data.models.network import Network\n"
        "print(Network(bundle=sys.argv[1]).fingerprint(), 'torch' in sys.modules)"
    )
    bundle = workshop.bundle()
    assert python(code, bundle).split() == [fingerprint(bundle=str(bundle)), "False"]


def test_without_the_extra_the_message_gives_the_install_command(workshop):
    code = (
        "import sys, pathlib\n"
        "sys.modules['monai'] = None\n"  # how Python marks a module that cannot be imported
        "from fedcrc.data.predictions import Inputs, Source, predicted\n"
        "from fedcrc.data.models.network import Network\n"
        "source = Source((pathlib.Path(sys.argv[2]),), Network(bundle=sys.argv[1]))\n"
        "try: predicted((source,), Inputs(), False, {})\n"
        "except ValueError as error: print(error)"
    )
    assert 'pip install ".[models]"' in python(code, workshop.bundle(), workshop.image())
