import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt

from fedcrc.core.case import Voxels
from fedcrc.core.distance import squared_distances
from fedcrc.core.levels import FLOOR, Grid, Scoring, Sets, Trajectory, build_levels
from fedcrc.core.sets import outline, score
from tests.helpers import blob

BLENDS = tuple((w / 4, 1 - w / 4) for w in range(5))
TRAJECTORIES = (
    Trajectory.alone(1, 2),
    Trajectory(((0.25, 0.75),)),
    Trajectory(BLENDS, (0.2,) * 5, 0.6),
    Trajectory(BLENDS, (0.1, 0.25, 0.3, 0.25, 0.1), 0.2),
)


@given(
    shape=st.lists(st.integers(1, 14), min_size=2, max_size=3),
    density=st.sampled_from([0, 0.01, 0.2, 0.9]),
    reach=st.sampled_from([0.4, 2.5, 7, math.inf]),
    seed=st.integers(0, 2**16),
)
def test_distances_within_reach_are_scipys(shape, density, reach, seed):
    rng = np.random.default_rng(seed)
    seeds, spacing = rng.random(shape) < density, tuple(rng.uniform(0.3, 3, len(shape)))
    seeds.flat[rng.integers(seeds.size)] = True
    expected = distance_transform_edt(~seeds, spacing)

    box, squares = squared_distances(seeds, spacing, reach)

    found = np.full(shape, np.inf)
    found[box] = np.sqrt(squares)
    near = expected <= reach
    np.testing.assert_allclose(found[near], expected[near], rtol=2e-7)
    assert np.all(found[~near] > reach)


@pytest.mark.parametrize("density", [1e-4, 3e-3, 0.05])
@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (4.0, 0.4, 1.1), (0.3, 2.0, 0.5)])
def test_distances_are_exact_among_scattered_seeds(density, spacing):
    seeds = np.random.default_rng(0).random((30, 70, 60)) < density
    expected = distance_transform_edt(~seeds, spacing)
    np.testing.assert_allclose(np.sqrt(squared_distances(seeds, spacing)[1]), expected, rtol=2e-7)


def plain_set(maps, trajectory, threshold, margin, steps):
    votes = sum(
        round(100 * vote)
        * (sum(w * m.astype(float) for w, m in zip(blend, maps, strict=True)) >= threshold)
        for vote, blend in zip(trajectory.votes, trajectory.members, strict=True)
    )
    chosen = votes > round(100 * trajectory.quorum)
    return distance_transform_edt(~chosen, steps) <= margin * (1 + 1e-9) if margin else chosen


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("sets", ["margin", "threshold"])
@pytest.mark.parametrize(("shape", "spacing"), [((30, 41), None), ((14, 18, 22), (3.0, 1.0, 0.5))])
def test_counts_and_masks_are_those_of_the_definition(order, sets, shape, spacing):
    rng = np.random.default_rng(1)
    (first, mask), (second, _) = blob(rng, shape), blob(rng, shape)
    maps = (np.asarray(first, order=order), second)
    scoring = Scoring(Sets(sets), Grid("logit", 24), TRAJECTORIES)
    unit = None if sets == "threshold" else "mm" if spacing else "diagonal"
    levels = build_levels(scoring.sets, scoring.grid, unit)

    hit, size = score(Voxels(maps, mask, spacing), scoring).counts

    for t, trajectory in enumerate(TRAJECTORIES):
        for i, level in enumerate(zip(levels.thresholds[:-1], levels.margins, strict=False)):
            expected = plain_set(maps, trajectory, *level, spacing or 1 / math.hypot(*shape))
            assert (hit[t, i], size[t, i]) == ((expected & mask).sum(), expected.sum())
            assert np.array_equal(
                outline(Voxels(maps, None, spacing), trajectory, *level, unit), expected
            )
    assert np.all(hit[:, -1] == mask.sum()) and np.all(size[:, -1] == mask.size)


def test_an_empty_set_stays_empty_until_the_whole_image():
    _, mask = blob(np.random.default_rng(0))
    _, size = score(Voxels((np.full(mask.shape, FLOOR / 2),), mask), Scoring()).counts
    assert size[0].tolist() == [0] * 199 + [mask.size]


def test_a_voxel_exactly_at_the_margin_is_inside():
    values = np.zeros((1, 20))
    values[0, 0] = 1
    spacing = (1.0, float(np.float32(0.1)) * 5)  # a little over 0.5, as a header stores it
    assert outline(Voxels((values,), None, spacing), Trajectory(), 0.5, 5.0, "mm").sum() == 11


def test_a_blend_of_equal_values_reaches_that_value():
    maps = [np.full((2, 2), 0.7)] * 3
    assert outline(Voxels(maps), Trajectory(((1 / 3,) * 3,)), 0.7, 0, None).all()


@given(
    st.sampled_from(["margin", "threshold"]),
    st.sampled_from(["logit", "uniform"]),
    st.integers(3, 600),
)
def test_levels_are_distinct_nested_and_end_with_the_whole_image(sets, grid, size):
    levels = build_levels(Sets(sets), Grid(grid, size), "mm")
    assert len(levels.thresholds) == len(levels.margins) == size
    assert levels.thresholds[-1] == 0 and np.all(levels.thresholds[:-1] > 0)
    assert np.all((np.diff(levels.thresholds) < 0) | (np.diff(levels.margins) > 0))
    assert np.all(np.diff(levels.thresholds) <= 0) and np.all(np.diff(levels.margins[:-1]) >= 0)
