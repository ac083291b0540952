"""Models through the `fedcrc` command, on synthetic images."""

import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import yaml

from fedcrc.cli import commands
from fedcrc.data.models.network import Network
from fedcrc.data.models.runner import predict
from fedcrc.errors import FedcrcError
from fedcrc.validation import parse

torch = pytest.importorskip("torch")

AFFINE = np.array([[0, -1.5, 0, 7], [1, 0, 0, -3], [0, 0, 2, 5], [0, 0, 0, 1]])
NETWORK = {
    "architecture": {
        "_target_": "torch.nn.Conv3d",
        "in_channels": 1,
        "out_channels": 1,
        "kernel_size": 1,
    },
    "preprocessing": [{"_target_": "Orientation", "axcodes": "RAS"}],
    "window": [8, 8, 8],
    "activation": "sigmoid",
}


class Study:
    """Two sites with noisy images of a bright box, and a model that looks for brightness."""

    def __init__(self, workshop):
        self.workshop, self.folder, self.runs = workshop, workshop.folder, 0
        self.root, self.config = self.folder / "sites", self.folder / "network.yaml"
        rng = np.random.default_rng(0)
        mask = np.pad(np.ones((5, 4, 3), np.uint8), ((1, 6), (4, 2), (2, 4)))
        for site in ("north", "south"):
            for case in range(12):
                image = (mask + rng.normal(-0.5, 0.25, mask.shape)).astype(np.float32)
                for kind, array in (("masks", mask), ("images", image)):
                    workshop.image(
                        f"sites/{site}/{kind}/c{case}.nii.gz", array=array, affine=AFFINE
                    )
        self.values = NETWORK | {"weights": str(self.folder / "weights.pt")}
        self.config.write_text(yaml.safe_dump({"data": {"networks": {"net": self.values}}}))
        self.set_weight(4)

    def set_weight(self, weight):
        state = {"weight": torch.full((1, 1, 1, 1, 1), float(weight)), "bias": torch.zeros(1)}
        torch.save(state, self.folder / "weights.pt")

    def map_of(self, image):
        return predict(parse(Network, self.values), (image,)).array[..., 0]

    def save_maps(self, model):
        for image in self.root.glob("*/images/*"):
            name = image.parents[1] / model / image.name
            self.workshop.image(name, array=self.map_of(image), affine=AFFINE)

    def words(self, *more, network=True):
        self.runs += 1
        self.out = self.folder / f"out{self.runs}"
        return [*(["--config", str(self.config)] if network else []), f"out={self.out}", *more]

    def calibrate(self, *more, network=True):
        data = ("data=folders", f"data.root={self.root}")
        more = more if any(m.startswith("strategy=") for m in more) else ("strategy=local", *more)
        commands.calibrate(self.words(*data, "alpha=0.3", *more, network=network))
        return self.thresholds()

    def thresholds(self):
        self.calibration = self.out / "calibration.json"
        sites = json.loads(self.calibration.read_text())["sites"]
        assert {site["status"] for site in sites.values()} == {"calibrated"}
        return {name: site["threshold"] for name, site in sites.items()}

    def apply(self, source="north/images"):
        where = (f"calibration={self.calibration}", "site=north", f"input={self.root / source}")
        commands.apply(self.words(*where))


@pytest.fixture
def study(workshop):
    return Study(workshop)


def test_apply_goes_from_images_to_masks_with_their_geometry(study):
    threshold = study.calibrate()["north"]
    study.apply()
    for image in (study.root / "north/images").iterdir():
        written = nibabel.load(study.out / image.name)
        assert np.array_equal(written.affine, AFFINE)
        assert np.array_equal(written.dataobj, study.map_of(image) >= threshold)
        assert 20 < np.count_nonzero(written.dataobj) < 70


def test_saved_maps_of_the_same_model_give_the_same_calibration(study):
    study.save_maps("saved")
    assert study.calibrate("data.model=net") == study.calibrate("data.model=saved", network=False)


def test_ray_agrees_with_the_inline_engine(study, monkeypatch):
    expected = study.calibrate()
    monkeypatch.setenv("FEDCRC_CACHE", str(study.folder / "empty-cache"))
    words = study.words("data=folders", f"data.root={study.root}", "strategy=local", "alpha=0.3")
    subprocess.run([sys.executable, "-m", "fedcrc", "calibrate", *words, "engine=ray"], check=True)
    assert study.thresholds() == expected


def test_an_ensemble_may_mix_a_network_and_saved_maps(study):
    study.set_weight(1)
    study.save_maps("other")
    study.set_weight(4)
    study.save_maps("saved")
    options = ("strategy=ltt_ensemble", "alpha=0.6")
    mixed = study.calibrate(*options, "data.models=[net,other]")
    assert mixed == study.calibrate(*options, "data.models=[saved,other]", network=False)


def test_new_weights_redo_the_cases_and_no_longer_fit_the_calibration(study):
    before = study.calibrate()
    study.set_weight(8)
    with pytest.raises(FedcrcError, match="not the model that was calibrated"):
        study.apply()
    assert all(after > before[site] for site, after in study.calibrate().items())
    study.set_weight(4)
    assert study.calibrate() == before


def test_a_site_with_another_fingerprint_needs_own_models(study):
    study.calibrate()
    study.set_weight(8)
    words = (f"calibration={study.calibration}", "data=folders", f"data.root={study.root}")
    with pytest.raises(FedcrcError, match=r"fingerprints.*own_models=True"):
        commands.evaluate(study.words(*words))
    commands.evaluate(study.words(*words, "data.own_models=true"))
    assert (study.out / "result.json").is_file()


def test_the_brats_config_takes_a_bundles_folder_on_the_command_line(study):
    names = ("t1ce", "t1", "t2", "flair")
    labels = np.pad(np.resize(np.uint8([1, 2, 4]), (4, 4, 4)), 2)
    rng = np.random.default_rng(0)
    rows = ["Partition_ID,Subject_ID"]
    for index in range(13):
        subject = f"FeTS2022_{index:05}"
        rows.append(f"{1 + index // 6},{subject}")
        study.workshop.image(f"fets/{subject}/{subject}_seg.nii.gz", array=labels)
        for name in names:
            image = rng.normal(labels > 0, 0.3).astype(np.float32)
            study.workshop.image(f"fets/{subject}/{subject}_{name}.nii.gz", array=image)
    (study.folder / "fets/partitioning_1.csv").write_text("\n".join(rows))
    architecture = NETWORK["architecture"] | {"in_channels": 4, "out_channels": 3}
    bundle = study.workshop.bundle("b", architecture, channels=("T1c", "T1", "T2", "FLAIR"))
    state = {"weight": torch.full((3, 4, 1, 1, 1), 0.2), "bias": torch.zeros(3)}
    torch.save(state, bundle / "models" / "model.pt")
    words = ["data=brats_bundle", f"data.root={study.folder / 'fets'}", "strategy=pooled"]
    words.append(f"data.networks.brats.bundle={bundle}")

    commands.calibrate(study.words(*words, network=False))
    assert set(study.thresholds()) == {"1", "2"}  # the third has too few subjects
    where = [f"calibration={study.calibration}", "site=1", f"input={study.folder / 'fets'}"]
    keys = [f"bundle={bundle}", "modalities=[t1ce,t1,t2,flair]"]
    commands.apply(study.words(*where, *(f"+data.networks.brats.{k}" for k in keys), network=False))
    assert len(list(study.out.glob("*.nii.gz"))) == 13
    swapped = "data.networks.brats.modalities=[t1,t1ce,t2,flair]"
    with pytest.raises(FedcrcError, match=r"order \[t1ce,t1,t2,flair\]"):
        commands.calibrate(study.words(*words, swapped, network=False))
