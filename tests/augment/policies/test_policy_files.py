"""Policies as JSON."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_selectaugment.augment import OPERATIONS, load_policy, save_policy
from keras_selectaugment.augment.policies.tables import build_policy_table

FIXTURE = Path(__file__).parents[2] / "fixtures/policies/policy_v1.json"
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.floats(0, 1), st.integers(0, 9))


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("cifar10", (("invert", 0.1, 7), ("contrast", 0.2, 6))),
        ("svhn", (("shear_x", 0.9, 4), ("invert", 0.2, 3))),
        ("imagenet", (("posterize", 0.4, 8), ("rotate", 0.6, 9))),
    ],
)
def test_published_policies(name, first):
    policy = load_policy(name)
    assert len(policy) == 25 and policy[0] == first


def test_version_1_file_loads():
    expected = [[[13, 0.1, 7], [6, 0.2, 6]], [[0, 1, 0], [15, 0, 9]]]
    np.testing.assert_array_equal(build_policy_table(load_policy(FIXTURE)), np.float32(expected))


@given(policy=st.lists(st.tuples(STEPS, STEPS), min_size=1, max_size=5))
def test_round_trip(tmp_path_factory, policy):
    path = tmp_path_factory.mktemp("policy") / "policy.json"
    save_policy(policy, path)
    assert load_policy(path) == policy
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_load_identically(tmp_path, encoding):
    (tmp_path / "p.json").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert load_policy(tmp_path / "p.json") == load_policy(FIXTURE)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (["blur", 0.5, 1], "blur.*unknown operation.*shear_x"),
        (["rotate", 1.5, 1], "1.5.*probability"),
        (["rotate", "0.5", 1], "probability"),
        (["rotate", float("nan"), 1], "probability"),
        (["rotate", 0.5, 10], "10.*level"),
        (["rotate", 0.5, 0.3], "level"),
        (["rotate", 0.5, None], "level"),
        (["rotate", 0.5], "expected"),
    ],
)
def test_invalid_entry_error_gives_its_location(tmp_path, step, cause):
    content = json.loads(FIXTURE.read_text())
    content["sub_policies"][1][0] = step
    (tmp_path / "p.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"p.json: sub-policy 2, operation 1 .*{cause}"):
        load_policy(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2, "sub_policies": []}', "reads version 1"),
        ('{"version": 1}', "sub_policies"),
        ('{"version": 1, "sub_policies": []}', "one or more"),
        ('{"version": 1, "sub_policies": [[["invert", 1, 0]]]}', "sub-policy 1 .*two"),
        ('{"version": 1,\n,}', "not valid JSON.*line 2"),
    ],
)
def test_invalid_file_error_gives_its_cause(tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        load_policy(tmp_path / "p.json")


def test_saving_invalid_policy_keeps_existing_file(tmp_path):
    save_policy(load_policy("svhn"), tmp_path / "p.json")
    with pytest.raises(ValueError, match="probability"):
        save_policy([[("invert", 2, 0), ("invert", 0, 0)]], tmp_path / "p.json")
    assert load_policy(tmp_path / "p.json") == load_policy("svhn")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "range": "cifar", "sub_policies": []}', "'range'.*Expected 'ranges'"),
        ('{"version": 1, "ranges": "cifar", "ranges": "wide"}', "'ranges' occurs twice"),
        ('{"version": 1, "ranges": "CIFAR", "sub_policies": []}', "`ranges`.*cifar.*'CIFAR'"),
        ('{"sub_policies": []}', "'version' is missing"),
        ("[" * 500 + "]" * 500, "sub-policy 1"),
        ("[" * 1_000_000, "nested too deeply"),
        (json.dumps([[["rotate", 0.5, 1]] * 10_000]), "expected two"),
    ],
    ids=["misspelt", "duplicate", "value", "missing", "nested", "very nested", "long"],
)
def test_hand_edited_file_gives_short_error_that_names_the_key(tmp_path, text, cause):
    path = tmp_path / "p.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"p.json: .*{cause}") as error:
        load_policy(path)
    assert len(str(error.value)) < len(str(path)) + 300
