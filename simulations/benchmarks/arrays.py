"""The Python interface on arrays in memory, and the same through a Flower app."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from flwr.clientapp import ClientApp
from scipy.ndimage import distance_transform_edt

import fedcrc
from simulations.benchmarks.inputs import brain, slices
from simulations.benchmarks.timing import Row, best

Cases = list[tuple[np.ndarray, np.ndarray]]


def site_of(cases: Cases, name: str = "north") -> fedcrc.Site:
    site = fedcrc.Site(name)
    for values, mask in cases:
        site.add(values, mask, spacing=(1,) * mask.ndim)
    return site


def losses_by_hand(cases: Cases) -> None:
    """The least that the same levels take: the tumour's values and distances, and no sizes."""
    for values, mask in cases:
        np.histogram(values[mask], 140)
        np.histogram(distance_transform_edt(values < 0.002)[mask], 59)


def outline_by_hand(values: np.ndarray, threshold: float, margin: float) -> np.ndarray:
    return distance_transform_edt(values < threshold) <= margin


def shifted(cases: Cases) -> Cases:
    """Maps that miss a part of each tumour, so that the calibration needs a margin."""
    return [(np.roll(values, 14, axis=0), mask) for values, mask in cases]


def measure(labels: Path, work: Path) -> Iterator[Row]:
    inputs = {
        "brain volume": shifted([brain(labels, i, "sparse") for i in range(12)]),
        "256² image": shifted(slices(labels, 60)),
    }
    for what, cases in inputs.items():
        site = site_of(cases)  # compiles the kernels
        ours, theirs = (
            best(partial(job, cases), 2) / len(cases) for job in (site_of, losses_by_hand)
        )
        yield Row(f"`Site.add`, one {what}", ours, "NumPy and SciPy, losses alone", theirs, 2)

        calibration, values = fedcrc.calibrate([site], "local"), cases[0][0]
        own = calibration.sites["north"]
        predict = partial(calibration.predict, values, spacing=(1,) * values.ndim)
        by_hand = partial(outline_by_hand, values, own.threshold, own.margin)
        assert own.margin and np.array_equal(predict().mask, by_hand())
        job = f"`predict` with a margin, one {what}"
        yield Row(
            job,
            best(predict),
            "a threshold and SciPy",
            best(by_hand),
            20 if values.ndim == 3 else 2,
        )

    for count in (20, 200):
        sites = [fedcrc.testing.example_site(f"site-{k}", 30) for k in range(count)]
        direct = best(partial(fedcrc.calibrate, sites))
        yield Row(f"`calibrate`, {count} sites of 30 scored cases", direct)
        app, names = ClientApp(), [site.name for site in sites]
        fedcrc.flower.register(
            app, lambda _, c, sites=sites: sites[c.node_config["partition-id"]], work
        )
        through = best(
            partial(fedcrc.flower.calibrate, fedcrc.testing.InlineGrid(app, count), names)
        )
        yield Row(
            f"`flower.calibrate`, the same {count} in one process", through, "`calibrate`", direct
        )
