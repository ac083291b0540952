import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedcrc.core.case import Inputs
from fedcrc.core.table import CaseTable, Profile, Split, defined


def table(hits, sizes, patients):
    counts = np.stack([hits, sizes], axis=1)[:, :, None].astype(np.int32)
    digests = np.arange(len(patients)).astype(str)
    return CaseTable(
        counts, np.array(patients), digests, digests, *np.ones((2, len(digests))), Profile(Inputs())
    )


# The third case has no tumour.
FOUR = table(
    [[5, 10], [10, 10], [0, 0], [1, 10]], [[5, 110], [20, 110], [11, 110], [1, 110]], [7, 7, 3, 9]
)


def test_a_patient_counts_once_with_the_mean_of_their_cases():
    assert defined(FOUR.measure("loss"))[:, 0, 0].tolist() == [0.25, 0.9]
    assert defined(FOUR.measure("stretch"))[:, 0, 0].tolist() == [1.25, 0.1]


def test_empty_masks_count_for_fpr_and_only_on_request_for_fnr():
    assert FOUR.measure("fpr")[:, 0, 0].tolist() == [0.1, 0.05, 0]
    assert FOUR.measure("loss", "zero")[:, 0, 0].tolist() == [0, 0.25, 0.9]


def test_dice_and_iou():
    np.testing.assert_allclose(defined(FOUR.measure("dice"))[:, 0, 0], [2 / 3, 2 / 11])
    np.testing.assert_allclose(defined(FOUR.measure("iou"))[:, 0, 0], [0.5, 0.1])


@given(st.lists(st.integers(0, 25), min_size=1, max_size=60), st.integers(0, 100))
def test_a_split_gives_half_the_patients_at_least_three_and_never_divides_one(patients, seed):
    whole = table([[1, 2]] * len(patients), [[1, 9]] * len(patients), patients)
    first, second = (whole.part(Split(seed, 0.5), "north", held_out) for held_out in (False, True))
    count = len(set(patients))
    assert len(set(first.patients)) == min(max(count // 2, 3), count)
    assert not set(first.patients) & set(second.patients)
    assert sorted([*first.digests, *second.digests]) == sorted(whole.digests)
