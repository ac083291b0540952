import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedcrc.core.case import Inputs
from fedcrc.core.table import CaseTable, Profile
from fedcrc.federation.differencing import Release, singled_out


def release(ill, well=(), saved="once", cases_each=1):
    people = np.repeat([*ill, *well], cases_each).astype(int)
    counts = np.zeros((len(people), 2, 1, 3), np.int32)
    counts[:, 0, 0, -1] = np.where(np.isin(people, list(ill)), 10 + people, 0)
    counts[:, 1, 0, -1] = 10_000
    digests = np.array([f"{saved} {p} {i % cases_each}" for i, p in enumerate(people)])
    return Release.of(
        CaseTable(counts, people, digests, digests, *np.ones((2, len(digests))), Profile(Inputs()))
    )


def test_the_same_patients_or_enough_new_ones_may_be_sent():
    earlier = [release(range(10))]
    for ill in (range(10), range(15), range(5), range(5, 15), range(20, 25)):
        assert not singled_out(release(ill), earlier, 5)
    assert not singled_out(release(range(10), saved="by a new model"), earlier, 5)


def test_every_earlier_release_counts_and_not_only_the_last():
    assert singled_out(release(range(11)), [release(range(10)), release(range(20))], 5) == 1


def test_swapped_patients_count_once():
    assert singled_out(release(range(3, 13)), [release(range(10))], 5) == 3


def test_patients_without_tumour_do_not_hide_one_with_it_nor_the_reverse():
    earlier = [release(range(10))]
    assert singled_out(release(range(11), well=range(50, 60)), earlier, 5) == 1
    assert singled_out(release(range(10), well=[50]), earlier, 5) == 1


def test_patients_are_counted_and_not_their_cases():
    assert singled_out(release(range(11), cases_each=6), [release(range(10), cases_each=6)], 5) == 1


def test_saving_the_predictions_anew_does_not_hide_one_more_patient():
    assert singled_out(release(range(11), saved="again"), [release(range(10))], 5) == 1


def test_merging_two_releases_and_one_more_patient_is_refused():
    earlier = [release(range(10)), release(range(10, 20))]
    assert not singled_out(release(range(20)), earlier, 5)
    assert singled_out(release(range(21)), earlier, 5) == 1


@given(st.lists(st.sets(st.integers(0, 5), min_size=2), min_size=2, max_size=12))
def test_no_combination_of_what_was_sent_yields_one_patient(offers):
    sent = []
    for ill in offers:
        if not singled_out(release(sorted(ill)), [release(sorted(s)) for s in sent], 2):
            sent.append(ill)
    rows = np.array([[patient in ill for patient in range(6)] for ill in sent], float)
    rank = np.linalg.matrix_rank
    assert all(rank(np.vstack([rows, alone])) > rank(rows) for alone in np.eye(6))
