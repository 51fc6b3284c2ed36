from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_selectaugment.data import DecodeConfig, Split
from keras_selectaugment.data.splits import Batches, hold_out


def build_indexed_split(labels):
    indices = np.arange(len(labels))
    images = indices.astype("uint8").reshape(-1, 1, 1, 1)
    return Split(
        images, np.array(labels), DecodeConfig((1, 1, 1)), indices, indices, groups=indices
    )


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.floats(0, 1), st.integers(0, 99))
def test_a_sample_has_every_class_in_proportion(counts, fraction, seed):
    count = max(len(counts), round(fraction * sum(counts)))
    sample = build_indexed_split(np.repeat(np.arange(len(counts)), counts)).sample(count, seed)
    assert len(np.unique(sample.items)) == count
    taken = np.bincount(sample.labels, minlength=len(counts))
    assert taken.min() >= 1
    assert np.abs(taken - np.array(counts) * count / sum(counts)).max() <= len(counts)


@given(st.integers(20, 90), st.integers(1, 100), st.integers(0, 99))
def test_batches_depend_on_the_seed_and_the_epoch_alone(count, size, seed):
    def list_samples(batches):
        return [index for i in range(len(batches)) for index in batches[i][0].ravel().tolist()]

    def list_epoch(seed, *epochs):
        batches = Batches(build_indexed_split([0] * count), size, len, seed)
        for epoch in epochs:
            batches.shuffler.set_epoch(epoch)
        return list_samples(batches)

    assert list_epoch(seed, 3) == list_epoch(seed, 1, 2, 3)
    assert list_epoch(seed + 1, 3) != list_epoch(seed, 3) != list_epoch(seed, 2)
    assert len(set(list_epoch(seed, 3))) == count - count % min(size, count)
    assert list_samples(Batches(build_indexed_split([0] * count), size, len)) == list(range(count))


@given(st.lists(st.integers(1, 4), min_size=12, max_size=40), st.integers(0, 8), st.integers(0, 99))
def test_exact_duplicates_stay_in_one_split(sizes, count, seed):
    digests = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    split = replace(build_indexed_split(digests % 3), digests=digests, groups=digests)
    rest, held_out = hold_out(split, count, seed)
    assert sorted([*rest.names, *held_out.names]) == list(range(len(digests)))
    assert count <= len(held_out) < count + 4
    assert not set(rest.digests) & set(held_out.digests)
    assert set(rest.labels) == {0, 1, 2}


@given(st.lists(st.integers(1, 30), min_size=12, max_size=60), st.booleans(), st.integers(0, 99))
def test_groups_stay_in_one_split_and_every_class_stays_in_training(sizes, is_mixed, seed):
    generator = np.random.default_rng(seed)
    groups = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
    labels = generator.integers(0, 3, len(groups)) if is_mixed else groups % 3
    split = replace(build_indexed_split(labels), groups=groups)
    rest, held_out = hold_out(split, len(groups) // 10, seed)
    assert sorted([*rest.names, *held_out.names]) == list(range(len(groups)))
    assert 0 < len(held_out) <= len(groups) / 3 + max(sizes)
    assert not set(rest.groups) & set(held_out.groups)
    assert set(rest.labels) == set(labels)


@pytest.mark.parametrize(("group_count", "expected"), [(12, 10), (60, 20), (3000, 1000)])
def test_held_out_groups_are_stratified(group_count, expected):
    groups = np.repeat(np.arange(group_count), 10)
    split = replace(build_indexed_split(groups % 3), groups=groups)
    _, held_out = hold_out(split, len(groups) // 10, seed=0)
    np.testing.assert_allclose(np.bincount(held_out.labels, minlength=3), expected, rtol=0.05)
