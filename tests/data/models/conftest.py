"""Small models with seeded, untrained weights, and synthetic images for them."""

import json

import numpy as np
import pytest

from fedcrc.data.models.network import Network
from fedcrc.validation import parse

NORMALISE = {"_target_": "NormalizeIntensityd", "keys": "image", "channel_wise": True}
SIGMOID = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}


class Workshop:
    """Writes models and images into one folder."""

    def __init__(self, folder):
        self.folder = folder
        self.torch = pytest.importorskip("torch")
        self.monai = pytest.importorskip("monai")

    def architecture(self, **changes):
        return {
            "_target_": "SegResNet",
            "init_filters": 8,
            "blocks_down": [1, 1],
            "blocks_up": [1],
            "in_channels": 1,
            "out_channels": 1,
            "dropout_prob": 0.2,
            **changes,
        }

    def module(self, architecture, seed=0):
        self.torch.manual_seed(seed)
        return self.monai.bundle.ConfigParser({"n": architecture}).get_parsed_content("n").eval()

    def settings(self, architecture=None, seed=0, name="weights.pt", **changes):
        architecture = architecture or self.architecture()
        self.torch.save(self.module(architecture, seed).state_dict(), self.folder / name)
        return {
            "architecture": architecture,
            "weights": str(self.folder / name),
            "preprocessing": [],
            "activation": "sigmoid",
            **changes,
        }

    def network(self, architecture=None, **changes):
        return parse(Network, self.settings(architecture, **changes))

    def bundle(
        self,
        name="bundle",
        architecture=None,
        steps=(NORMALISE,),
        after=(SIGMOID,),
        channels=("image",),
        window=(16, 16, 16),
        reading=None,
        **entries,
    ):
        architecture = architecture or self.architecture(in_channels=len(channels))
        folder = self.folder / name
        (folder / "configs").mkdir(parents=True)
        (folder / "models").mkdir()
        self.torch.save(self.module(architecture).state_dict(), folder / "models" / "model.pt")
        load = {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}
        config = {
            "bundle_root": ".",
            "dataset_dir": "/nowhere",
            "datalist": "$open(@dataset_dir)",
            "device": "$torch.device('cpu')",
            "checkpoint": "$@bundle_root + '/models/model.pt'",
            "network_def": architecture,
            "network": "$@network_def.to(@device)",
            "preprocessing": {
                "_target_": "Compose",
                "transforms": [load | (reading or {}), *steps],
            },
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": window, "overlap": 0.5},
            "postprocessing": {"_target_": "Compose", "transforms": after},
            **entries,
        }
        image = {"num_channels": len(channels), "channel_def": dict(enumerate(channels))}
        metadata = {"network_data_format": {"inputs": {"image": image}}}
        (folder / "configs" / "inference.json").write_text(json.dumps(config))
        (folder / "configs" / "metadata.json").write_text(json.dumps(metadata))
        return folder

    def image(self, name="image.nii.gz", shape=(20, 18, 14), affine=None, seed=0, array=None):
        import nibabel

        if array is None:
            array = np.random.default_rng(seed).uniform(1, 2, shape).astype(np.float32)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
        return path

    def by_monai(self, bundle, images):
        """What MONAI alone makes of a bundle, from reading to inverting: channels last."""
        parser = self.monai.bundle.ConfigParser()
        parser.read_config(bundle / "configs" / "inference.json")
        module, before = parser.get_parsed_content("network"), parser.preprocessing
        module.load_state_dict(self.torch.load(bundle / "models" / "model.pt"))
        data = before({"image": list(images) if len(images) > 1 else images[0]})
        with self.torch.no_grad():
            data["pred"] = parser.inferer(data["image"][None], module.eval())[0]
        data = parser.postprocessing.transforms[0](data)
        # MONAI 1.6 would undo the normalisation too, turning probabilities into intensities.
        spatial = [t for t in before.transforms if "Normalize" not in type(t).__name__]
        done = data["image"].applied_operations
        data["image"].applied_operations = [o for o in done if "Normalize" not in o["class"]]
        if not data["image"].applied_operations:
            return np.moveaxis(data["pred"].numpy(), 0, -1)
        spatial = self.monai.transforms.Compose(spatial)
        undo = self.monai.transforms.Invertd("pred", spatial, "image", nearest_interp=False)
        return np.moveaxis(undo(data)["pred"].numpy(), 0, -1)


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)
