import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_selectaugment.augment.policies.tables import OPERATIONS, check_policy, load_policy
from keras_selectaugment.search import ablations, space

choices_strategy = st.tuples(*(st.integers(0, int(size) - 1) for size in space.CHOICE_SIZES))


def get_field_values(policy, index):
    return [operation[index] for sub_policy in policy for operation in sub_policy]


def test_search_space_matches_the_paper():
    assert space.CHOICE_SIZES.tolist() == 10 * [16, 11, 10]
    assert space.decode_policy([4, 7, 2, 13, 10, 9]) == [(("rotate", 0.7, 2), ("invert", 1.0, 9))]


@given(choices_strategy)
def test_choices_decode_to_a_valid_policy_and_round_trip_through_params(choices):
    policy = space.decode_policy(choices)
    assert len(policy) == 5
    assert check_policy(policy) == policy
    assert space.encode_params(space.decode_params(choices)) == list(choices)


def test_random_policy_covers_the_space_and_is_seeded():
    policy = ablations.random_policy(200, seed=1)
    assert set(get_field_values(policy, 0)) == set(OPERATIONS)
    assert sorted(set(get_field_values(policy, 1))) == pytest.approx(np.linspace(0, 1, 11))
    assert set(get_field_values(policy, 2)) == set(range(10))
    assert policy == ablations.random_policy(200, seed=1) != ablations.random_policy(200, seed=2)


def test_randomize_keeps_only_the_operations():
    published = load_policy("cifar10")
    randomized = ablations.randomize(published)
    assert get_field_values(randomized, 0) == get_field_values(published, 0)
    for index in (1, 2):
        assert (
            np.mean(
                np.equal(get_field_values(randomized, index), get_field_values(published, index))
            )
            < 0.3
        )


@given(st.integers(1, 24), st.integers(0, 1000))
def test_subsets_are_nested(count, seed):
    policy = ablations.random_policy(25)
    small, large = (set(ablations.subset(policy, n, seed)) for n in (count, count + 1))
    assert len(small) == count
    assert small < large <= set(policy)


@pytest.mark.parametrize("count", [0, 26])
def test_subset_count_out_of_range_raises_value_error(count):
    with pytest.raises(ValueError, match="1 to 25"):
        ablations.subset(load_policy("cifar10"), count)
