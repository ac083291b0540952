"""A synthetic 512 x 512 x 200 CT with ten structures, to and from a structure set."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rt_utils import RTStructBuilder

from fedcrc.data import formats
from fedcrc.data.dicom import headers
from fedcrc.data.dicom.export import series_at
from fedcrc.data.dicom.writing import Outlined, write
from fedcrc.data.masks import mask_of
from simulations.benchmarks.timing import Row, best
from simulations.synthetic_series import lps, write_series

SHAPE = (512, 512, 200)
# Centres and radii in voxels: a body, two lungs with a hole each, and smaller organs.
ORGANS = {
    "body": ((256, 256, 100), (220, 150, 300)),
    "left lung": ((350, 250, 130), (65, 95, 55)),
    "right lung": ((160, 250, 130), (70, 95, 55)),
    "heart": ((265, 220, 105), (55, 50, 22)),
    "liver": ((180, 250, 55), (85, 80, 32)),
    "spleen": ((370, 290, 55), (30, 45, 20)),
    "cord": ((256, 340, 100), (6, 6, 300)),
    "oesophagus": ((250, 300, 130), (9, 7, 60)),
    "gtv": ((150, 270, 140), (18, 15, 8)),
    "ptv": ((150, 270, 140), (28, 25, 12)),
}


def organs() -> dict[str, np.ndarray]:
    def ellipsoid(centre: tuple[int, ...], radii: np.ndarray) -> np.ndarray:
        axes = np.ogrid[tuple(map(slice, SHAPE))]
        x, y, z = (
            ((a - c) / r).astype("f4") ** 2 for a, c, r in zip(axes, centre, radii, strict=True)
        )
        return np.asfortranarray(x + y <= 1 - z)

    masks = {name: ellipsoid(centre, np.array(radii)) for name, (centre, radii) in ORGANS.items()}
    for lung in ("left lung", "right lung"):
        masks[lung] &= ~ellipsoid(ORGANS[lung][0], np.array(ORGANS[lung][1]) / 5)
    return masks


def measure(_: Path, work: Path) -> Iterator[Row]:
    write_series(folder := work / "CT", lps(spacing=(0.977, 0.977, 2)), SHAPE)
    masks, outs = organs(), (work / f"{i}.dcm" for i in itertools.count())
    rows_first = {name: np.ascontiguousarray(mask.swapaxes(0, 1)) for name, mask in masks.items()}

    def series() -> object:
        headers._header.cache_clear()  # so that every try reads the slices' headers
        return series_at(folder)

    def ours_out(path: Path) -> None:
        outlines = [Outlined.of(name, "", False, mask) for name, mask in masks.items()]
        write("rtstruct", series(), outlines, path)

    def theirs_out(path: Path) -> None:
        made = RTStructBuilder.create_new(str(folder))
        for name, mask in rows_first.items():
            made.add_roi(mask, name=name)
        made.save(str(path))

    def ours_in(path: Path) -> list[np.ndarray]:
        stored = formats.read(path, [series()])
        return [mask_of(stored, (name,))[0].array for name in masks]

    def theirs_in(path: Path) -> list[np.ndarray]:
        read = RTStructBuilder.create_from(str(folder), str(path))
        return [read.get_roi_mask_by_name(name) for name in masks]

    ours, theirs = (best(lambda w=w: w(next(outs)), 3) for w in (ours_out, theirs_out))
    yield Row("Writing", ours, "rt-utils", theirs, 2)
    for writer, whose in ((theirs_out, "rt-utils's"), (ours_out, "fedcrc's")):
        writer(path := next(outs))
        assert all(map(np.array_equal, ours_in(path), masks.values(), strict=False))
        ours, theirs = (best(lambda r=r, p=path: r(p), 3) for r in (ours_in, theirs_in))
        yield Row(f"Reading {whose} file", ours, "rt-utils", theirs, 2)
