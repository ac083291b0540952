"""From images, beside MONAI's own inference loop on the same synthetic cases.

Each is a whole process, start-up included, with every core at its disposal and a barely
trained SegResNet of the BraTS bundle's size. MONAI's loop only reads and predicts; fedcrc also
reads the masks, scores the maps and calibrates.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch
import yaml
from monai.data import DataLoader, Dataset
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import SegResNet
from monai.transforms import Compose, LoadImage, NormalizeIntensity

from simulations.benchmarks.timing import Row, best, cold, python

ARCHITECTURE = {"init_filters": 16, "in_channels": 4, "out_channels": 3}
MODALITIES = ["t1ce", "t1", "t2", "flair"]
SHAPE, WINDOW, CASES = (112, 112, 64), (64, 64, 64), 12


def barely_trained() -> SegResNet:
    """fedcrc refuses maps that are no better than chance, so teach it that tumour is bright."""
    network = SegResNet(**ARCHITECTURE)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(20):
        target = (torch.rand(1, 1, 2, 2, 2) < 0.3).float().kron(torch.ones(8, 8, 8))
        outputs = network(torch.randn(1, 4, 16, 16, 16) + target - 0.3)
        optimiser.zero_grad()
        torch.binary_cross_entropy_with_logits(outputs, target.expand_as(outputs)).mean().backward()
        optimiser.step()
    return network


def prepare(workdir: Path) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (workdir / "site" / folder).mkdir(parents=True, exist_ok=True)
    mask = np.pad(np.ones(np.subtract(SHAPE, 40), np.uint8), 20)
    for case in range(CASES):
        arrays = {f"masks/case{case}": mask} | {
            f"images/case{case}_{name}": rng.integers(1, 500, SHAPE, np.int16) + 99 * mask
            for name in MODALITIES
        }
        for name, array in arrays.items():
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), workdir / "site" / f"{name}.nii.gz")
    torch.save(barely_trained().state_dict(), workdir / "weights.pt")
    network = {
        "architecture": {"_target_": "SegResNet", **ARCHITECTURE},
        "weights": str(workdir / "weights.pt"),
        "preprocessing": [
            {"_target_": "NormalizeIntensity", "nonzero": True, "channel_wise": True}
        ],
        "window": list(WINDOW),
        "activation": "sigmoid",
        "modalities": MODALITIES,
    }
    config = {"data": {"channels": [1], "networks": {"segresnet": network}}}
    (workdir / "network.yaml").write_text(yaml.safe_dump(config))


def monai_loop(workdir: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = SegResNet(**ARCHITECTURE).to(device).eval()
    network.load_state_dict(torch.load(workdir / "weights.pt"))
    files = [
        [workdir / "site" / "images" / f"case{case}_{name}.nii.gz" for name in MODALITIES]
        for case in range(CASES)
    ]
    steps = Compose(
        [LoadImage(), NormalizeIntensity(nonzero=True, channel_wise=True)], map_items=False
    )
    inferer = SlidingWindowInferer(WINDOW)
    with torch.no_grad():
        for batch in DataLoader(Dataset(files, steps), num_workers=1):
            inferer(batch.to(device), network).sigmoid().cpu()


def measure(labels: Path, work: Path) -> Iterator[Row]:
    prepare(work)
    outs = (f"out={work}/out{i}" for i in itertools.count())
    words = [
        "calibrate",
        "--config",
        work / "network.yaml",
        "data=folders",
        f"data.root={work}/site",
    ]
    ours = best(lambda: cold(*words, next(outs)), 2)
    theirs = best(lambda: python("-m", __name__, work), 2)
    job = f"`calibrate` from {CASES} four-channel volumes, SegResNet"
    yield Row(job, ours, "MONAI's inference loop alone", theirs, 1 / 1.1)


if __name__ == "__main__":
    monai_loop(Path(sys.argv[1]))
