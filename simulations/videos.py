"""Frames or videos as the unit of calibration, judged on videos that were held out whole.

python -m simulations.videos POLYPS VIDEOS    VIDEOS is a CSV of ColonDB's `case,video`
"""

import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcrc import choose_levels
from fedcrc.core.levels import Scoring
from fedcrc.core.table import CaseTable, Split
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_sites
from fedcrc.data.settings import Files
from simulations.draws import means, save
from simulations.runs import given_paths

ALPHA, DRAWS, SHARE = 0.1, 500, 2 / 3


def tables_with_videos(polyps: Path, videos: Path) -> dict[str, CaseTable]:
    """Through a manifest whose patient column holds ColonDB's videos."""
    with videos.open(newline="") as file:
        video = {row["case"]: row["video"] for row in csv.DictReader(file)}
    with tempfile.TemporaryDirectory() as folder:
        with (manifest := Path(folder, "cases.csv")).open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["site", "case", "patient", "mask", "prediction"])
            for mask in sorted(polyps.glob("*/masks/*.png")):
                site = mask.parents[1]
                patient = video[mask.stem] if site.name == "colondb" else mask.stem
                writer.writerow([site.name, mask.stem, patient, mask, site / "su" / mask.name])
        tables = score_sites(find_sites(Files(manifest=manifest)), [Scoring()])
        return {name: own[Scoring()] for name, own in tables.items()}


def study(tables: dict[str, CaseTable]) -> list[dict[str, object]]:
    videos = tables["colondb"]
    frames = replace(videos, patients=np.arange(len(videos.patients)))
    others = {name: t.measure("loss")[:, 0] for name, t in tables.items() if name != "colondb"}
    outcomes: dict[tuple[str, str], list[tuple[float, ...]]] = {}
    for seed in range(DRAWS):
        by_video, by_frame = (
            [table.part(Split(seed, SHARE), "colondb", held_out) for held_out in (False, True)]
            for table in (videos, frames)
        )
        as_frames = replace(by_video[0], patients=np.arange(len(by_video[0].patients)))
        for unit, (seen, held_out) in {
            "frames, judged on other frames of the same videos": by_frame,
            "frames, judged on held-out videos": (as_frames, by_video[1]),
            "videos, judged on held-out videos": by_video,
        }.items():
            losses = {"colondb": seen.measure("loss")[:, 0], **others}
            risk, stretch = (held_out.measure(m)[:, 0].mean(axis=0) for m in ("loss", "stretch"))
            for strategy in ("hierarchical", "local"):
                level = choose_levels(losses, strategy, ALPHA)["colondb"]
                at = -1 if level is None else level
                outcome = (
                    len(losses["colondb"]),
                    risk[at],
                    risk[at] > ALPHA,
                    stretch[at],
                    level is None,
                )
                outcomes.setdefault((strategy, unit), []).append(outcome)
    keys = ("n", "fnr", "over", "stretch", "uncertified")
    return [
        {
            "strategy": strategy,
            "unit": unit,
            **means([dict(zip(keys, r, strict=True)) for r in rows]),
        }
        for (strategy, unit), rows in sorted(outcomes.items(), key=lambda item: item[0][0])
    ]


if __name__ == "__main__":
    save("videos", study(tables_with_videos(*given_paths(2, __doc__))))
