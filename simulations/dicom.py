"""python -m simulations.dicom DATA: real structure sets, as fedcrc and as Plastimatch fill them."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydicom import dcmread

from analysis.tables import put_table
from fedcrc.data import formats
from fedcrc.data.geometry import LPS_TO_RAS
from fedcrc.data.masks import mask_of


def real_cases(folder: Path, work: Path) -> Iterator[tuple[str, Path, Path]]:
    """Each structure set, with an image on its grid."""
    for case in sorted(folder.glob("rtstruct/pat_*")):
        _plastimatch("--input", case, "--output-img", image := work / f"{case.name}.nrrd")
        yield case.name, next(case.glob("*RS*")), image
    # This one comes without its series, so it gets a made-up grid, with slices at its contours.
    grid = sitk.Image(512, 512, 98, sitk.sitkUInt8)
    grid.SetSpacing((1.074219, 1.074219, 3))
    grid.SetOrigin((-275, -524, -122.44))
    sitk.WriteImage(grid, image := work / "breast.nrrd")
    yield "breast", folder / "rtstruct/ten_structures.dcm", image


def _plastimatch(*words: object) -> None:
    command = [Path(sys.executable).with_name("plastimatch"), "convert", *words]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def differences(case: str, path: Path, image: Path, work: Path) -> Iterator[dict[str, Any]]:
    """For each structure: the voxels that differ, and how far from a contour their centres lie."""
    _plastimatch(
        "--input", path, "--fixed", image, "--xor-contours", "--output-prefix", work / case
    )
    grid, data = formats.read(image).volume, dcmread(path, force=True)
    stored, to_voxels = formats.read(path, grid=grid), np.linalg.inv(LPS_TO_RAS @ grid.affine)
    for region, drawn in zip(data.StructureSetROISequence, data.ROIContourSequence, strict=True):
        if not drawn.get("ContourSequence"):
            continue
        ours = mask_of(stored, (region.ROIName,))[0].array
        theirs = formats.read(work / case / f"{region.ROIName}.mha").volume.array > 0
        points = (
            np.reshape(one.ContourData, (-1, 3)).astype(float) for one in drawn.ContourSequence
        )
        contours = [own @ to_voxels[:3, :3].T + to_voxels[:3, 3] for own in points]
        apart = [_distance(voxel, contours) for voxel in np.argwhere(ours != theirs)]
        counts = {
            "voxels": int(ours.sum()),
            "more": int(np.sum(ours > theirs)),
            "fewer": int(np.sum(ours < theirs)),
        }
        yield {
            "case": case,
            "structure": region.ROIName,
            **counts,
            "farthest": max(apart, default=0),
        }


def _distance(voxel: np.ndarray, contours: list[np.ndarray]) -> float:
    own = [points[:, :2] for points in contours if round(points[0, 2]) == voxel[2]]
    starts = np.concatenate(own)
    edges = np.concatenate([np.roll(points, -1, axis=0) for points in own]) - starts
    along = ((voxel[:2] - starts) * edges).sum(axis=1) / np.maximum((edges**2).sum(axis=1), 1e-12)
    nearest = starts + np.clip(along, 0, 1)[:, None] * edges
    return float(np.linalg.norm(nearest - voxel[:2], axis=1).min())


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    with tempfile.TemporaryDirectory() as work:
        cases = real_cases(parser.parse_args().data / "dicom", Path(work))
        rows = [row for case in cases for row in differences(*case, Path(work))]
    header = [
        "Case",
        "Structure",
        "Voxels",
        "Only ours",
        "Only Plastimatch's",
        "Farthest from a contour",
    ]
    lines = (
        [
            r["case"],
            r["structure"],
            *(f"{r[k]:,}" for k in ("voxels", "more", "fewer")),
            f"{r['farthest']:.5f} voxels" if r["more"] + r["fewer"] else "",
        ]
        for r in rows
    )
    put_table("docs/results/dicom.md", "plastimatch", header, lines)


if __name__ == "__main__":
    main()
