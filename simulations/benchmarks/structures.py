"""Several structures in one command, beside a command for each; and what losses and review add."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import nibabel
import numpy as np

from fedcrc.data.settings import REGIONS
from fedcrc.parallel import threaded
from simulations.benchmarks.inputs import map_around
from simulations.benchmarks.timing import Row, best, cold, fedcrc, forget, peak_megabytes

CASES = 24
ORGANS = 20


def write(root: Path, make: Callable[[int], tuple[np.ndarray, np.ndarray]]) -> list[str]:
    def one(index: int) -> None:
        for folder, array in zip(("model", "masks"), make(index), strict=True):
            path = root / f"site{index % 2}" / folder / f"case{index}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)

    list(threaded(one, range(CASES)))
    return ["calibrate", "data=folders", f"data.root={root}"]


def brain(labels: Path, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Real labels, and a synthetic sigmoid channel for each region."""
    files = sorted(labels.glob("*.nii.gz"))
    truth = np.ascontiguousarray(nibabel.load(files[index % len(files)]).dataobj).astype(np.uint8)
    truth[tuple(np.argwhere(truth)[0])] = 4  # so that no region is empty
    masks = (np.isin(truth, np.array(own, int)) for own, _ in REGIONS.values())
    return np.stack([map_around(mask, "dense", index) for mask in masks], axis=-1), truth


def abdomen(index: int) -> tuple[np.ndarray, np.ndarray]:
    """Synthetic organs of 15 to 50 mm in a 256 x 256 x 160 label map, and a shifted copy."""
    rng, truth = np.random.default_rng(index), np.zeros((256, 256, 160), np.uint8)
    places = list(itertools.product((50, 128, 206), (50, 128, 206), (30, 80, 130)))
    for label, place in enumerate(places[:ORGANS], 1):
        radii = rng.uniform(7.5, 25, 3)
        offsets = np.ogrid[-25:26, -25:26, -25:26]
        inside = sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True))
        truth[tuple(slice(centre - 25, centre + 26) for centre in place)][inside <= 1] = label
    return np.roll(truth, rng.integers(-3, 4, 3), (0, 1, 2)), truth


def organs(count: int) -> list[str]:
    return [f"structures.organ{label}.labels={label}" for label in range(1, count + 1)]


def measure(labels: Path, work: Path) -> Iterator[Row]:
    outs = (f"out={work}/out{i}" for i in itertools.count())

    def timed(command: Sequence[str], *runs: Sequence[str]) -> float:
        return best(lambda: [cold(*command, *own, next(outs)) for own in runs], 3)

    def applied(command: Sequence[str], root: Path) -> float:
        fedcrc(*command, "strategy=pooled", out := next(outs))
        apply = ["apply", out.replace("out=", "calibration="), f"input={root}/site0/model"]
        return best(lambda: fedcrc(*apply, "site=site0", next(outs)), 3)

    def peak(*words: str) -> float:
        forget()
        return peak_megabytes(*words, next(outs))

    brains = write(work / "brains", lambda index: brain(labels, index))
    together = timed(brains, [f"data.region=[{','.join(REGIONS)}]"])
    apart = timed(brains, *([f"data.region={name}"] for name in REGIONS))
    yield Row(f"3 BraTS regions, {CASES} cases", together, "a run for each", apart, 2)
    voxels, lesions = (
        timed(brains, ["data.region=enhancing", f"loss={loss}"]) for loss in ("voxels", "lesions")
    )
    yield Row("`loss=lesions`, enhancing tumour", lesions, "`loss=voxels`", voxels, 1 / 1.3)

    whole = [*brains, "data.region=whole_tumour"]
    plain, reviewed = (timed(whole, [f"review={share}"]) for share in (0, 0.1))
    yield Row("`review=0.1`, whole tumour", reviewed, "`review=0`", plain, 1 / 1.1)
    plain, reviewed = (applied([*whole, f"review={share}"], work / "brains") for share in (0, 0.1))
    yield Row(f"`apply` with it, {CASES // 2} maps", reviewed, "without", plain, 1 / 1.1)

    maps = [*write(work / "abdomens", abdomen), "data.values=labels"]
    together, apart = timed(maps, organs(10)), timed(maps, *([word] for word in organs(10)))
    yield Row(
        f"10 structures of one label map, {CASES} cases", together, "a run for each", apart, 3
    )
    few = peak(*maps, *organs(2))
    yield Row(
        f"Peak memory, {ORGANS} structures",
        peak(*maps, *organs(ORGANS)),
        "2 structures",
        few,
        unit="MB",
    )
