"""From images and weights alone to a calibration, on real MRI with synthetic scanner shifts.

    python simulations/hippocampus.py FOLDER

FOLDER holds images/ and labels/ (or imagesTr/ and labelsTr/) of task 4 of the Medical
Segmentation Decathlon (Vanderbilt University Medical Center, CC BY-SA 4.0). The study trains a
small SegResNet, deals the other volumes to simulated sites, and runs fedcrc on Ray twice: from
the images, and from maps that MONAI alone computed. It fails unless the two agree.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
import yaml
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import SegResNet
from monai.transforms import LoadImage, NormalizeIntensity, SpatialPad
from numpy.typing import NDArray
from scipy import ndimage

ARCHITECTURE = {"init_filters": 8, "blocks_down": [1, 1, 2], "blocks_up": [1, 1], "out_channels": 1}
WINDOW = (32, 32, 32)
TRAINING_CASES = 60
# Each site's synthetic scanner shift, and its share of the other volumes.
SITES = {"unshifted": 0.3, "noise": 0.25, "thick-slices": 0.2, "bias-field": 0.15, "contrast": 0.1}

Pair = tuple[Path, Path]


def pairs_in(folder: Path) -> list[Pair]:
    images = {p.name: p for p in folder.glob("images*/[!.]*.nii*")}
    labels = {p.name: p for p in folder.glob("labels*/[!.]*.nii*")}
    pairs = [(images[name], labels[name]) for name in sorted(images.keys() & labels.keys())]
    return [pair for pair in pairs if nibabel.load(pair[0]).shape == nibabel.load(pair[1]).shape]


def read(path: Path) -> torch.Tensor:
    return LoadImage(ensure_channel_first=True)(path).as_tensor()


def train(
    pairs: list[Pair], steps: int, rng: np.random.Generator, parts: bool = False
) -> SegResNet:
    """From random patches: a sigmoid output for the whole hippocampus, or a softmax for `parts`."""
    normalise, pad = NormalizeIntensity(), SpatialPad(WINDOW)
    cases = [
        pad(
            torch.cat([normalise(read(image)).as_tensor(), read(label).clamp(max=1 + parts)])
        ).as_tensor()
        for image, label in pairs
    ]
    network = SegResNet(**ARCHITECTURE | ({"out_channels": 3} if parts else {}))
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    loss = DiceCELoss(softmax=True, to_onehot_y=True) if parts else DiceCELoss(sigmoid=True)
    for _ in range(steps):
        patches = []
        for index in rng.integers(len(cases), size=2):
            start = rng.integers(np.subtract(cases[index].shape[1:], WINDOW) + 1)
            patches.append(cases[index][:, *map(slice, start, start + WINDOW, strict=False)])
        batch = torch.stack(patches)
        optimiser.zero_grad()
        loss(network(batch[:, :1]), batch[:, 1:]).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def shifted(image: NDArray[Any], shift: str, rng: np.random.Generator) -> NDArray[Any]:
    """A synthetic stand-in for another scanner. None is modelled on a real one."""
    if shift == "noise":
        return image + rng.normal(0, 0.6 * image.std(), image.shape)
    if shift == "thick-slices":
        return ndimage.uniform_filter1d(image, 5, axis=2)
    if shift == "bias-field":
        axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape), indexing="ij")
        return image * np.exp(np.tensordot(rng.normal(0, 0.3, 3), axes, 1))
    if shift == "contrast":
        return (image.clip(0) / image.max()) ** 2.5
    return image


def deal(pairs: list[Pair], root: Path, network: SegResNet, rng: np.random.Generator) -> None:
    """Write ROOT/images/<site> with images, and ROOT/maps/<site> with MONAI's own maps of them."""
    ends = np.rint(np.cumsum(list(SITES.values())) * len(pairs)).astype(int)
    for shift, start, end in zip(SITES, [0, *ends], ends, strict=False):
        site = f"synthetic-{shift}"
        for source, label in pairs[start:end]:
            original = nibabel.load(source)
            image = root / "images" / site / "images" / source.name
            save(shifted(original.get_fdata(), shift, rng), original.affine, image)
            with torch.no_grad():
                batch = NormalizeIntensity()(read(image)).as_tensor()[None]
                found = sliding_window_inference(batch, WINDOW, 1, network)[0].sigmoid()[0]
            save(found.numpy(), original.affine, root / "maps" / site / "segresnet" / source.name)
            for form in ("images", "maps"):
                (masks := root / form / site / "masks").mkdir(exist_ok=True)
                shutil.copyfile(label, masks / label.name)


def save(array: NDArray[Any], affine: NDArray[Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.astype(np.float32), affine), path)


def write_config(weights: Path, path: Path) -> None:
    network = {
        "architecture": {"_target_": "SegResNet", **ARCHITECTURE},
        "weights": str(weights),
        "preprocessing": [{"_target_": "NormalizeIntensity"}],
        "window": list(WINDOW),
        "activation": "sigmoid",
        "device": "cpu",  # where the maps that it is compared with are computed
    }
    path.write_text(yaml.safe_dump({"data": {"networks": {"segresnet": network}}}))


def run_fedcrc(out: Path, form: str, cache: str, *extra: str) -> dict[str, Any]:
    """The simulation's result and the calibration, less the fingerprints that maps lack."""
    found = {}
    for command, file in (("simulate", "result.json"), ("calibrate", "calibration.json")):
        folder = out / f"{command}-from-{form}"
        settings = [
            "data=folders",
            "data.labels=all",
            f"data.root={out / 'sites' / form}",
            f"out={folder}",
        ]
        subprocess.run(
            [sys.executable, "-m", "fedcrc", command, *extra, *settings, "engine=ray"],
            env=os.environ | {"FEDCRC_CACHE": cache},
            stdout=None if form == "images" else subprocess.DEVNULL,
            check=True,
        )
        found[command] = without_fingerprints(json.loads((folder / file).read_text()))
    return found


def without_fingerprints(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: without_fingerprints(v) for k, v in value.items() if k != "fingerprints"}
    return [without_fingerprints(v) for v in value] if isinstance(value, list) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=Path("outputs/hippocampus"))
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()
    out = options.out.absolute()
    if out.exists():
        sys.exit(f"{out} exists. Remove it, or choose another with --out.")
    if len(pairs := pairs_in(options.folder)) < 2 * TRAINING_CASES:
        sys.exit(f"{options.folder} has {len(pairs)} pairs in images/ and labels/: too few.")
    out.mkdir(parents=True)

    torch.set_num_threads(1)  # as fedcrc does, so that the maps can agree to the last bit
    torch.manual_seed(options.seed)
    rng = np.random.default_rng(options.seed)
    pairs = [pairs[index] for index in rng.permutation(len(pairs))]
    start = time.perf_counter()
    network = train(pairs[:TRAINING_CASES], options.steps, rng)
    print(f"Trained on {TRAINING_CASES} volumes in {time.perf_counter() - start:.0f} s", flush=True)
    torch.save(network.state_dict(), out / "weights.pt")
    write_config(out / "weights.pt", out / "network.yaml")
    deal(pairs[TRAINING_CASES:], out / "sites", network, rng)

    with tempfile.TemporaryDirectory() as cache:
        from_images = run_fedcrc(out, "images", cache, "--config", str(out / "network.yaml"))
        from_maps = run_fedcrc(out, "maps", cache)
    if differing := [
        command for command in from_maps if from_maps[command] != from_images[command]
    ]:
        sys.exit(f"Images and saved maps differ in {' and '.join(differing)}. See {out}.")
    if all(site["threshold"] is None for site in from_maps["calibrate"]["sites"].values()):
        sys.exit("No site was certified, so the agreement shows nothing. Raise --steps.")
    print("Images and saved maps give the same simulation and the same calibration.")


if __name__ == "__main__":
    main()
