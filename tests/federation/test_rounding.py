"""What an exact mean gives away, and a rounded one does not."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcrc.core.levels import Grid, Scoring
from fedcrc.data.building import score_sites
from fedcrc.data.finding import find_site
from fedcrc.data.settings import Files
from fedcrc.federation import answering
from fedcrc.federation.requests import Scope, Summarise
from fedcrc.federation.rounding import STEP, rounded
from fedcrc.flower.exchange import is_sound
from tests.helpers import write_sites


def sizes_read_off(curve, count):
    """Where one patient alone moves, the sum moves by a whole number over their tumour's size."""
    steps = np.abs(np.diff(curve)) * count
    fractions = ((step, Fraction(step).limit_denominator(200_000)) for step in steps if step)
    return {near.denominator for step, near in fractions if abs(step - near) < 1e-14}


def leaked(data, summary, levels):
    """The true sizes that a coordinator reads off the reply of a site of five patients."""
    scoring = Scoring(grid=Grid(size=levels))
    site = find_site(data, "a")
    site.cases = dict(list(site.cases.items())[:5])
    table = score_sites([site], [scoring])["a"][scoring]
    request = Summarise(Scope(scoring), (summary,))
    reply = answering.answer(request, "a", lambda _: table)
    assert is_sound(request, reply)
    return set(table.counts[:, 0, 0, -1].tolist()) & sizes_read_off(reply.arrays[summary][0], 5)


def without_rounding(monkeypatch):
    monkeypatch.setattr(answering, "rounded", lambda means, count: dict(means))


@pytest.mark.parametrize("summary", ["risk", "stretch"])
def test_a_fine_grid_gives_tumours_sizes_away_only_without_the_rounding(
    tmp_path, monkeypatch, summary
):
    write_sites(tmp_path, {"a": 5}, shape=(90, 100))
    assert not leaked(Files(root=tmp_path), summary, 10_000)
    without_rounding(monkeypatch)
    assert len(leaked(Files(root=tmp_path), summary, 10_000)) >= 4


def test_so_does_the_default_reply_of_real_patients(shared, monkeypatch):
    data = Files(root=shared / "polyps/kvasir", model="su")
    assert not leaked(data, "risk", 200)
    without_rounding(monkeypatch)
    assert leaked(data, "risk", 200)


@given(st.integers(1, 60), st.integers(0, 1000), st.sampled_from([0.01, 1, 30]))
def test_rounding_is_toward_safety_small_and_keeps_curves_sound(count, seed, power):
    losses = -np.sort(-(np.random.default_rng(seed).random((count, 1, 40)) ** power))
    exact = {"risk": losses.mean(axis=0), "square": (losses**2).mean(axis=0)}
    exact["stretch"] = (1 / (losses + 1e-4)).mean(axis=0)
    sent = rounded(exact, count)
    risk, square = sent["risk"], sent["square"]
    assert np.all((risk >= exact["risk"] - 1e-9) & (risk < exact["risk"] + STEP / count))
    for sums in (risk * count / STEP, square * count / STEP):
        assert np.allclose(sums, sums.round(), atol=1e-6) and np.all(np.diff(sums) <= 0)
    variance = np.minimum(exact["square"] - exact["risk"] ** 2, risk - risk**2)
    assert np.all((square - risk**2 >= variance - 1e-9) & (square <= risk))
    assert np.all(np.diff(sent["stretch"]) >= 0)
    assert np.allclose(sent["stretch"], exact["stretch"], rtol=0.01, atol=STEP)


def test_a_sum_that_is_on_a_step_stays_there():
    assert rounded({"risk": np.array([0.07, 0.0, 1.0])}, 100)["risk"].tolist() == [0.07, 0, 1]
