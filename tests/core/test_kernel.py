import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcrc import FedcrcError, score_case
from fedcrc.core.kernel import at_least, count_at_least, is_graded

THRESHOLDS = st.lists(
    st.floats(0, 1) | st.sampled_from([0.0, 1.0, 0.5, 0.1, 0.2, 1e-9]), min_size=1, max_size=30
).map(lambda values: np.array(sorted(values, reverse=True)))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "u2"])
@given(thresholds=THRESHOLDS, seed=st.integers(0, 2**16))
def test_counts_equal_one_comparison_per_threshold(dtype, thresholds, seed):
    rng = np.random.default_rng(seed)
    top = np.iinfo(dtype).max if dtype[0] == "u" else 1
    on = (thresholds * top).astype(dtype)
    near = [on + 1, on - 1] if top > 1 else [np.nextafter(on, np.array(to, dtype)) for to in (0, 1)]
    runs = np.repeat(rng.choice(on, 4), 300)  # whole blocks of one value
    values = np.concatenate([on, *near, runs, (rng.random(500) ** 4 * top).astype(dtype)])
    mask = rng.random(len(values)) < 0.3
    real = values.astype(np.float64) / top

    (hit, size), in_range = count_at_least(values, mask, thresholds)

    assert in_range
    assert size.tolist() == [*((real >= t).sum() for t in thresholds), len(values)]
    assert hit.tolist() == [*((real[mask] >= t).sum() for t in thresholds), mask.sum()]
    assert np.array_equal(at_least(values, thresholds[0]), real >= thresholds[0])


def test_score_case_gives_fnr_fpr_and_size():
    score = score_case([[0.9, 0.4], [0.6, 0.0]], [[1, 1], [0, 0]], [1, 0.6, 0.4, 0])
    assert score.fnr.tolist() == [1, 0.5, 0, 0]
    assert score.fpr.tolist() == [0, 0.5, 0.5, 1]
    assert score.size.tolist() == [0, 2, 3, 4]


def test_memory_order_and_byte_order_do_not_matter():
    rng = np.random.default_rng(0)
    values, mask, levels = rng.random((9, 8, 7)), rng.random((9, 8, 7)) < 0.4, [0.7, 0.2]
    expected = score_case(values, mask, levels).fnr
    for other, its_mask in [
        (np.asfortranarray(values), mask),
        (values[::-1], np.asfortranarray(mask[::-1])),
        (values.astype(">f8"), mask.astype(np.float32)),
    ]:
        assert np.array_equal(score_case(other, its_mask, levels).fnr, expected)


def test_values_slightly_outside_the_range_are_clipped():
    values = np.tile(np.float32([-0.039, 0.9, -0.0, 0.0, 1.000001]), 100)
    score = score_case(values, np.ones(500, bool), [1, 0.5, 1e-30, 0])
    assert score.size.tolist() == [100, 200, 200, 500]


def test_an_empty_mask_has_no_fnr():
    assert np.isnan(score_case([0.2, 0.7], [0, 0], [0.5]).fnr).all()


@pytest.mark.parametrize(
    ("values", "mask", "thresholds", "cause"),
    [
        ([0.5, np.nan], [1, 0], [0.5], "NaN"),
        ([0.5, np.inf], [1, 0], [0.5], "infinity"),
        ([-11.0, 9.0], [1, 0], [0.5], "logits"),
        ([0.5, 0.1], [1, 0, 0], [0.5], "shape"),
        ([0.5, 0.1], [1, 0], [0.1, 0.5], "descending"),
        ([0.5, 0.1], [1, 0], [np.nan], "descending"),
        ([0.5, 0.1], [2.5, 0.3], [0.5], "not labels"),
    ],
)
def test_bad_input_is_refused(values, mask, thresholds, cause):
    with pytest.raises(FedcrcError, match=cause):
        score_case(values, mask, thresholds)


@pytest.mark.parametrize(("dtype", "one", "grey"), [("f4", 1, 0.3), ("u1", 255, 254)])
def test_one_grey_voxel_makes_a_map_graded(dtype, one, grey):
    values = np.zeros(10_000, dtype)
    values[:50] = one
    assert not is_graded(values)
    values[-1] = grey
    assert is_graded(values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_tensors_are_scored_as_they_come(dtype):
    torch = pytest.importorskip("torch")
    values = torch.tensor([[0.875, 0.375], [0.625, 0.0]], requires_grad=True)
    mask = torch.tensor([[True, True], [False, False]])
    score = score_case(values.to(getattr(torch, dtype)), mask, torch.tensor([0.75, 0.25]))
    assert (score.fnr.tolist(), score.size.tolist()) == ([0.5, 0], [1, 3])
