"""The BraTS setting, on a real case, with an untrained bundle of the published architecture."""

from pathlib import Path

import numpy as np
import yaml

from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from fedcrc.validation import parse

CONFIG = Path(__file__).parents[3] / "conf" / "data" / "brats_bundle.yaml"


def test_the_shipped_config_runs_a_brats_bundle_as_monai_does(workshop, shared):
    import nibabel

    subject = "Brats18_CBICA_AMH_1"
    (folder := workshop.folder / "data" / subject).mkdir(parents=True)
    labels = np.asarray(nibabel.load(shared / "brats/case" / f"{subject}_seg.nii.gz").dataobj)
    around = tuple(slice(max(c - 36, 0), c + 36) for c in np.argwhere(labels).mean(0).astype(int))
    for path in (shared / "brats/case").iterdir():
        nibabel.save(nibabel.load(path).slicer[around], folder / path.name)
    normalise = {"_target_": "NormalizeIntensityd", "keys": "image", "nonzero": True}
    bundle = workshop.bundle(
        architecture=workshop.architecture(
            init_filters=16,
            blocks_down=[1, 2, 2, 4],
            blocks_up=[1, 1, 1],
            in_channels=4,
            out_channels=3,
        ),
        steps=[normalise | {"channel_wise": True}],
        channels=("T1c", "T1", "T2", "FLAIR"),
        window=(80, 80, 80),
        reading={"ensure_channel_first": False, "image_only": False},
    )
    config = yaml.safe_load(CONFIG.read_text())
    del config["defaults"]
    config["networks"]["brats"]["bundle"] = str(bundle)
    data = parse(Files, config | {"kind": "brats", "root": str(folder.parent)})

    (site,) = find_sites(data)
    voxels = next(iter(site.cases.values())).load()

    images = [folder / f"{subject}_{name}.nii.gz" for name in ("t1ce", "t1", "t2", "flair")]
    assert np.array_equal(voxels.mask, labels[around] > 0)
    np.testing.assert_allclose(voxels.maps[0], workshop.by_monai(bundle, images)[..., 1], atol=1e-5)
