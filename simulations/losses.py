"""What each loss costs in size on held-out cases, and how many cases it takes.

python -m simulations.losses POLYPS PICAI HIPPOCAMPUS
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet
from monai.transforms import NormalizeIntensity

from analysis.tables import STUDIES
from fedcrc import Files, Settings, Site, choose_levels
from fedcrc.core.levels import Floats, Scoring
from fedcrc.core.loss import LOSSES
from fedcrc.core.table import CaseTable, defined
from fedcrc.data.building import score_sites
from fedcrc.strategies.choice import first_level
from simulations import hippocampus
from simulations.draws import save
from simulations.runs import given_paths

DRAWS, STEPS = 300, 1000
COUNTS = (10, 15, 20, 25, 30, 40, 50, 60, 80, 100, 150, 200, 300, 500, 1000)
NEARLY_ALWAYS, NEAR = 0.9, 1.25


def of_files(files: Files) -> CaseTable:
    (own,) = score_sites(Settings(files).find(False)[""], [Scoring()]).values()
    return own[Scoring()]


def two_parts(folder: Path) -> tuple[Callable[[Floats], torch.Tensor], list[hippocampus.Pair]]:
    """A small SegResNet with a softmax, whose weights are kept; and the volumes it has not seen."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng, pairs = np.random.default_rng(0), hippocampus.pairs_in(folder)
    pairs, kept = [pairs[i] for i in rng.permutation(len(pairs))], STUDIES / "two_parts.pt"
    if not kept.exists():
        trained = hippocampus.train(pairs[: hippocampus.TRAINING_CASES], STEPS, rng, parts=True)
        kept.parent.mkdir(parents=True, exist_ok=True)
        torch.save(trained.state_dict(), kept)
    network = SegResNet(**hippocampus.ARCHITECTURE | {"out_channels": 3}).eval()
    network.load_state_dict(torch.load(kept))

    @torch.no_grad()
    def predict(image: Floats) -> torch.Tensor:
        batch = NormalizeIntensity()(image[None].astype(np.float32)).as_tensor()[None]
        return sliding_window_inference(batch, hippocampus.WINDOW, 1, network)[0].softmax(0)

    return predict, pairs[hippocampus.TRAINING_CASES :]


def of_hippocampus(folder: Path) -> dict[str, CaseTable]:
    predict, pairs = two_parts(folder)
    parts = {"anterior": {"labels": 1, "channels": 1}, "posterior": {"labels": 2, "channels": 2}}
    site = Site("all", structures=parts)
    for image, label in ((nibabel.load(one), nibabel.load(other)) for one, other in pairs):
        site.add(predict(image.get_fdata()), label.get_fdata(), label.header.get_zooms())
    return {name: site.part(name).table(site.scoring) for name in parts}


def level(losses: Floats, alpha: float) -> int | None:
    return choose_levels({"site": losses}, alpha=alpha)["site"]


def held_out(measures: dict[str, Floats], loss: str, alpha: float) -> dict[str, object]:
    """Means and standard errors over the splits in halves that were certified."""
    rng, count, seen = np.random.default_rng(0), len(measures[loss]), []
    for _ in range(DRAWS):
        used, rest = np.split(rng.permutation(count), [count // 2])
        if (at := level(measures[loss][used], alpha)) is not None:
            seen.append([values[rest, at].mean() for values in measures.values()])
    columns = dict(zip(measures, np.transpose(seen), strict=False))
    figures = {key: (own.mean(), own.std() / len(own) ** 0.5) for key, own in columns.items()}
    return {"n": count // 2, "certified": len(seen) / DRAWS, "figures": figures}


def cases_needed(measures: dict[str, Floats], loss: str, alpha: float) -> dict[str, object]:
    """The cases stand for their population, and are drawn from with replacement."""
    rng, losses, sizes = np.random.default_rng(1), measures[loss], measures["stretch"].mean(axis=0)
    best = int(first_level(losses.mean(axis=0), alpha))
    if best == len(sizes) - 1:
        return {"best": None, "to_certify": None, "to_be_near": None}
    certified, near = [], []
    for count in COUNTS:
        chosen = [level(rng.choice(losses, count), alpha) for _ in range(DRAWS)]
        certified += [count] * bool(np.mean([at is not None for at in chosen]) >= NEARLY_ALWAYS)
        size = np.median([sizes[-1 if at is None else at] for at in chosen])
        near += [count] * bool(size <= NEAR * sizes[best])
    least = {"to_certify": min(certified, default=None), "to_be_near": min(near, default=None)}
    return {"best": sizes[best], **least}


def study(tables: dict[tuple[str, float], CaseTable]) -> Iterator[dict[str, object]]:
    for ((name, alpha), table), loss in itertools.product(tables.items(), LOSSES):
        measures = {key: defined(table.measure(key))[:, 0] for key in (*LOSSES, "stretch")}
        about = {"data": name, "alpha": alpha, "loss": loss}
        yield about | held_out(measures, loss, alpha) | cases_needed(measures, loss, alpha)


def main() -> None:
    polyps, picai, mri = given_paths(3, __doc__)
    tables = {(n, 0.1): of_files(Files(polyps / n, model="su")) for n in ("kvasir", "colondb")}
    for site in ("RUMC", "PCNN"):
        tables[f"prostate, {site}", 0.2] = of_files(
            Files(picai / site, values="labels", labels="all")
        )
    tables |= {(f"hippocampus, {part}", 0.1): own for part, own in of_hippocampus(mri).items()}
    save("losses", list(study(tables)))


if __name__ == "__main__":
    main()
