"""Doubt, the cut-off for review, and the test of drift."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcrc import Site
from fedcrc.core import drift
from fedcrc.core.doubt import Review, doubt_counts
from fedcrc.core.drift import can_tell, has_drifted
from tests.helpers import blob


def doubts(*maps, within=None, **reading):
    site = Site("a", **reading)
    for i, values in enumerate(maps):
        mask = np.zeros((40, 48), bool)
        mask[i] = True
        site.add(values, mask, within=within)
    return site.part().table(site.scoring).doubts


def by_formula(f):
    return 1 - 2 * f[f >= 0.5].sum() / (f[f >= 0.002].sum() + (f >= 0.5).sum())


@given(st.integers(0, 999), st.floats(0.3, 8), st.booleans())
def test_doubt_is_one_minus_the_soft_dice_with_the_maps_own_outline(seed, blur, grey):
    values, _ = blob(np.random.default_rng(seed), blur=blur)
    stored = (255 * values).round().astype(np.uint8) if grey else values
    assert doubts(stored)[0] == pytest.approx(by_formula(stored / (255 if grey else 1)), abs=0.01)


def test_blank_small_disputed_or_cut_off_predictions_are_more_doubtful():
    values, mask = blob(np.random.default_rng(0))
    assert doubts(0.4 * values).tolist() == doubts(values, within=values < 0.5).tolist() == [1]
    large, small, blank = doubts(mask, values > 0.99, 0 * mask, values="labels")
    assert large < small < blank == 1
    agreed, disputed = doubts({"a": values, "b": values}, {"a": values, "b": np.roll(values, 5, 0)})
    assert agreed == pytest.approx(doubts(values)[0]) and disputed > 1.5 * agreed


def review(share, doubt, lacking=0):
    doubt = np.asarray(doubt, float)
    return Review.of(share, doubt_counts(doubt, np.arange(len(doubt)) < lacking))


@given(st.integers(1, 3000), st.floats(0.01, 0.5), st.integers(0, 99))
def test_the_share_is_referred_and_the_kept_cases_have_no_say_in_the_cutoff(count, share, seed):
    rng = np.random.default_rng(seed)
    doubt = rng.uniform(0.01, 0.9, count)
    referred, wanted = (made := review(share, doubt)).refers(doubt), np.ceil(share * count - 1e-9)
    assert referred.sum() <= 1.25 * wanted + 1
    if referred.sum() >= wanted:
        doubt[~referred] = rng.uniform(0, made.cutoff, count)[~referred]
        assert review(share, doubt) == made
    else:
        assert wanted < 30  # a few cases of nearly one doubt stood at the cut-off


def test_cases_of_one_doubt_do_not_all_go():
    doubt = [0.9] * 3 + [0.2] * 97
    assert review(0.1, doubt).refers(doubt).sum() == 3


@pytest.mark.parametrize(
    ("blank", "lacking", "expected"),
    [(4, 0, (4, 6)), (8, 3, (8, 2)), (8, 8, (0, 10)), (80, 78, (0, 2))],
)
def test_blank_maps_come_first_unless_they_would_use_up_the_share(blank, lacking, expected):
    doubt = [1] * blank + list(np.linspace(0.05, 0.95, 100 - blank))
    referred = review(0.1, doubt, lacking).refers(doubt)
    assert (referred[:blank].sum(), referred[blank:].sum()) == expected


LAWS = {
    "smooth": lambda rng, size: rng.beta(2, 9, size),
    "many blank": lambda rng, size: np.where(rng.random(size) < 0.6, 1, rng.random(size)),
    "few values": lambda rng, size: rng.integers(4, size=size) / 4,
}


def false_alarms(law, old, new, draws=700):
    rng = np.random.default_rng(0)
    return np.mean([has_drifted(LAWS[law](rng, old), LAWS[law](rng, new)) for _ in range(draws)])


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(("old", "new"), [(8, 40), (100, 5), (50, 50)])
def test_at_most_one_batch_in_a_hundred_raises_a_false_alarm(law, old, new):
    assert false_alarms(law, old, new) <= 0.01


def test_that_is_owed_to_the_level_of_the_test(monkeypatch):
    monkeypatch.setattr(drift, "FALSE_ALARMS", 0.1)
    assert false_alarms("smooth", 50, 50, 200) > 0.05


def test_a_shift_either_way_or_a_few_failures_are_found():
    rng = np.random.default_rng(0)
    old, new = rng.beta(2, 9, 100), rng.beta(2, 9, 2000)
    assert (
        has_drifted(old, 2 * new[:30])
        and has_drifted(old, new[:30] / 2)
        and has_drifted(old, 1.5 * new)
    )
    assert has_drifted(old, [*new[:20], *[1] * 10]) and not has_drifted([1] * 50, [1] * 50)
    assert not can_tell(100, 1) and not has_drifted(old, [1])
