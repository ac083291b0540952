"""Each loss against NumPy and SciPy, on outlines that are drawn one level at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import fedcrc
from fedcrc import FedcrcError, Grid, Loss, Site
from fedcrc.core.case import Voxels
from fedcrc.core.lesions import connected_parts
from fedcrc.core.levels import Trajectory, build_levels
from fedcrc.core.loss import LOSSES, loss_of
from fedcrc.core.sets import outline
from tests.helpers import plain_losses

shapes = st.lists(st.integers(2, 12), min_size=2, max_size=3).map(tuple)


def table_of(site):
    return site.part().table(site.scoring)


@given(shapes, st.floats(0.02, 0.7), st.integers(0, 999))
def test_connected_parts_are_scipys_with_diagonal_neighbours(shape, density, seed):
    mask = np.random.default_rng(seed).random(shape) < density
    where, part = connected_parts(mask)
    assert np.array_equal(part + 1, ndimage.label(mask, np.ones((3,) * len(shape)))[0].flat[where])


@given(
    shape=st.sampled_from([(24, 30), (10, 12, 14)]),
    models=st.sampled_from([1, 2]),
    order=st.sampled_from("CF"),
    sets=st.sampled_from(["margin", "threshold"]),
    confined=st.booleans(),
    cover=st.sampled_from([0.1, 0.5, 0.7, 1]),
    min_voxels=st.sampled_from([1, 3, 5, 1000]),
    limit=st.sampled_from([0, 0.2, 0.5]),
    seed=st.integers(0, 999),
)
def test_each_loss_is_its_definition(
    shape, models, order, sets, confined, seed, cover, min_voxels, limit
):
    rng, rules = np.random.default_rng(seed), (cover, min_voxels, limit)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 0.7)
    mask = field > np.quantile(field, 0.9)
    noisy = (field + 0.3 * rng.normal(size=shape) for _ in range(models))
    maps = [np.asarray((own - 0.5).clip(0, 1), np.float32, order=order) for own in noisy]
    within = rng.random(shape) < 0.8 if confined else None
    spacing = (1.0, 1.5, 2.0)[: len(shape)]
    site = Site("a", sets=sets, grid=Grid(size=14))
    site.add(dict(zip("ab", maps, strict=False)), mask, spacing, within=within)

    table, unit = table_of(site), "mm" if sets == "margin" else None
    measured = {name: table.measure("loss", loss=Loss(name, *rules))[0] for name in LOSSES}
    levels, voxels = (
        build_levels(site.scoring.sets, site.scoring.grid, unit),
        Voxels(tuple(maps), None, spacing, within=within),
    )
    for t, trajectory in enumerate(site.scoring.trajectories):
        for i, level in enumerate(zip(levels.thresholds[:-1], levels.margins, strict=False)):
            drawn = outline(voxels, trajectory, *level, unit)
            found = {name: own[t, i] for name, own in measured.items()}
            assert found == pytest.approx(plain_losses(mask, drawn, *rules))
            assert table.counts[0, 1, t, i] == drawn.sum()
    assert all(np.all(np.diff(own) <= 0) and not own[:, -1].any() for own in measured.values())


def test_an_outline_neither_leaves_the_body_nor_grows_from_outside_it():
    values, body = np.zeros((1, 30)), np.arange(30)[None] < 20
    values[0, [2, 21]] = 1
    drawn = outline(Voxels((values,), None, (1, 1), within=body), Trajectory(), 0.5, 4, "mm")
    assert np.flatnonzero(drawn).tolist() == list(range(7))
    values[0, 18] = 1
    drawn = outline(Voxels((values,), None, (1, 1), within=body), Trajectory(), 0.5, 4, "mm")
    assert np.flatnonzero(drawn).tolist() == [*range(7), *range(14, 20)]


def row(found, parts=(10,)):
    """A map that finds the first `found` voxels of these parts, and their mask."""
    mask = np.concatenate([[False, *[True] * size] for size in parts] + [[False] * 30])
    values = 0.9 * (mask & (mask.cumsum() <= found))
    return np.stack([values, 0 * values]), np.stack([mask, 0 * mask])


def test_a_patient_is_judged_by_the_mean_of_their_cases_and_is_not_over_at_the_limit():
    site = Site("a")
    for patient, found in (("p", 10), ("p", 6), ("q", 9), ("q", 5)):
        site.add(*row(found), patient=patient)
    assert table_of(site).measure("patients")[:, 0, 70].tolist() == [0, 1]


def test_specks_are_counted_and_are_no_lesions_but_a_mask_is_never_without_one():
    site = Site("a")
    site.add(*row(20, (20, 5, 4, 1)))
    site.add(*row(0, (3, 2)))
    table = table_of(site)
    assert table.measure("lesions")[:, 0, 70].tolist() == [0.5, 1]
    assert table.measure("specks")[:, 0, 0].tolist() == [2, 1]
    assert table.measure("lesions", loss=Loss(min_voxels=1))[0, 0, 70] == 0.75


@pytest.mark.parametrize(
    ("loss", "alpha", "structure", "words"),
    [
        ("patients", 0.1, "", "at most 1 patient in 10 has more than 20% missed"),
        ("patients", 0.15, "gtv", "at most 15% of patients have more than 20% of the gtv missed"),
        ("voxels", 0.05, "left_kidney", "at most 5% of the left kidney is missed"),
        ("lesions", 0.2, "", "at most 20% of a patient's lesions are missed (under 50% covered)"),
    ],
)
def test_the_promise_is_worded_from_the_loss(loss, alpha, structure, words):
    assert Loss(loss).controlled(alpha, structure) == words


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda case: case.found / case.total, "rises"),
        (lambda case: case.total - case.found, "runs from"),
        (lambda case: np.full(len(case.found), 0.5), "for the whole image"),
        (lambda case: case.found * np.nan, "runs from nan"),
        (lambda case: 0.0, "shape"),
        (lambda case: case.colour, "failed: AttributeError"),
    ],
)
def test_an_own_loss_that_no_guarantee_covers_is_refused(function, fault):
    with pytest.raises(FedcrcError, match=fault):
        fedcrc.testing.check_loss(function)


def test_an_own_loss_can_rebuild_a_built_in_one():
    def by_lesion(case):
        return (2 * case.lesions_found < case.lesion_sizes[:, None]).mean(axis=0)

    site = Site("a")
    for found in (3, 22, 27):
        site.add(*row(found, (20, 5, 4, 7)))
    own = table_of(site).measure("loss", loss=loss_of(by_lesion))
    assert np.array_equal(own, table_of(site).measure("lesions"))
