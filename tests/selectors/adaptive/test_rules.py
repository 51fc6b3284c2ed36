"""From estimates to settings, and from settings to each sample's operations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_selectaugment.augment.tuned.sampling import CLASS_BUCKETS, FLIPS, NAMES, TUNABLE
from keras_selectaugment.selectors.adaptive.config import Config
from keras_selectaugment.selectors.adaptive.monitor import AdaptiveMonitor
from keras_selectaugment.selectors.adaptive.rules import build_rule
from keras_selectaugment.selectors.adaptive.selector import SettingsSampler, find_held_out
from keras_selectaugment.selectors.adaptive.state import AdaptiveState
from keras_selectaugment.selectors.protocol import (
    ActionSpace,
    Choice,
    Observation,
    TrainingProgress,
)

MIRROR, SHIFT, ROTATE = map(NAMES.index, ("mirror", "shift", "rotate"))


def build_tuned_rule(never=(), always=()):
    return build_rule(ActionSpace(NAMES, True, frozenset(never), frozenset(always)), Config())


def build_state(rule, overfitting, harm, standard_error=0.0, **fields):
    """`fields` are named as in the stored state."""
    ones, values = np.ones(len(rule.names)), AdaptiveState.build_empty(len(rule.names)).to_dict()
    fields |= {"overfitting": overfitting, "harm": ones * harm}
    fields |= {"standard_error": ones * standard_error}
    values = {key: fields.get(key.partition("/")[2], value) for key, value in values.items()}
    return rule.apply_estimates(AdaptiveState.from_dict(values))


def compute_settings(*args, **kwargs):
    return build_state(*args, **kwargs).settings


def sample_choice(rule, state, classes):
    values = {key: ops.array(value, "float32") for key, value in state.to_dict().items()}
    seed, classes = ops.arange(2, dtype="int32"), ops.convert_to_tensor(np.int32(classes)[:, None])
    choice, _ = SettingsSampler(rule).act(Observation(values, seed, None, classes, None), Choice())
    return Choice(*(None if field is None else np.array(field) for field in choice))


def get_names_in_use(state):
    return {name for name, rate in zip(NAMES, state.rate, strict=True) if rate > 0}


def test_prior_is_mild_and_has_no_flips_or_mixing():
    state = build_tuned_rule().apply_prior(AdaptiveState.build_empty(len(NAMES))).settings
    assert get_names_in_use(state) == {*TUNABLE, "zoom", "shift"}
    assert state.strength[ROTATE] == 0.1 and state.rate.sum() == pytest.approx(2)


def test_without_overfitting_only_flips_are_used():
    assert get_names_in_use(compute_settings(build_tuned_rule(), 0.0, 0.0)) == set(FLIPS)


@pytest.mark.parametrize(
    ("harm", "standard_error", "was_used", "is_used"),
    [
        (0.02, 0.05, False, True),
        (0.02, 0.2, False, False),
        (0.15, 0.01, False, False),
        (0.15, 0.2, True, True),
        (0.15, 0.01, True, False),
    ],
)
def test_flip_changes_only_on_evidence(harm, standard_error, was_used, is_used):
    strength = np.full(len(NAMES), float(was_used))
    state = compute_settings(build_tuned_rule(), 0.5, harm, standard_error, strength=strength)
    assert (state.rate[MIRROR] > 0) == is_used


def test_shift_is_weakened_by_evidence_and_not_by_noise():
    noisy, certain = (compute_settings(build_tuned_rule(), 0.5, 0.9, error) for error in (1, 0.05))
    assert noisy.strength[SHIFT] > 0.5 and certain.strength[SHIFT] < 0.02


@given(st.floats(0, 3), st.floats(0, 3), st.floats(0, 1), st.floats(0, 2))
def test_harm_weakens_and_overfitting_strengthens(first, second, overfitting, standard_error):
    rule, (low, high) = build_tuned_rule(), sorted([first, second])
    state = compute_settings(rule, overfitting, low, standard_error)
    assert ((state.strength >= 0) & (state.strength <= 1) & (state.rate <= 1)).all()
    for weaker in (
        compute_settings(rule, *each, standard_error)
        for each in ((overfitting, high), (overfitting / 2, low))
    ):
        assert (weaker.strength <= state.strength + 1e-9).all()


@pytest.mark.parametrize(("harm", "expected"), [(0.0, 1.0), (0.5, 0.25), (1.2, 0.0)])
def test_shift_is_strong_only_where_it_does_little_harm(harm, expected):
    assert compute_settings(build_tuned_rule(), 0.9, harm).strength[SHIFT] == pytest.approx(
        expected
    )


def test_mixing_grows_with_the_epochs():
    states = [
        compute_settings(build_tuned_rule(), 0.8, 0.5, held_out_error=0.5, epoch_count=count)
        for count in (5, 50, 1000)
    ]
    short, medium, long = (state.rate[-2:].sum() for state in states)
    assert short < 0.05 < medium < long == 1


def test_allowed_harm_doubles_in_a_long_run():
    short, medium, long, longest = (
        compute_settings(build_tuned_rule(), 0.4, 1.0, epoch_count=count).strength[ROTATE]
        for count in (5, 100, 200, 5000)
    )
    assert short == medium == pytest.approx(0.2) and long == longest == pytest.approx(0.4)


@pytest.mark.parametrize(("epochs", "expected"), [(1, 0), (50, 7), (1000, 20)])
def test_cooldown_is_a_limited_fraction_of_the_epochs(epochs, expected):
    monitor = AdaptiveMonitor(build_tuned_rule(), None, False, 1.0)
    values, cooling_count = AdaptiveState.build_empty(len(NAMES)).to_dict(), 0
    for epoch in range(epochs):  # of unknown length, so that each is judged at its middle
        values = monitor.begin_epoch(values, TrainingProgress(0, epoch, epoch, epochs, 0, 0, 0))
        cooling_count += AdaptiveState.from_dict(values).schedule.is_cooling
    assert cooling_count == expected


def test_excluded_class_gets_every_other_operation_and_always_the_shift():
    rule, excluded = (
        build_tuned_rule(),
        AdaptiveState.build_empty(len(NAMES)).settings.excluded_classes,
    )
    excluded[[MIRROR, SHIFT], 0] = 1030
    state = build_state(rule, 0.9, 0.0, excluded_classes=excluded)
    classes = np.resize([6, 1030], 400)  # equal modulo 1,024
    is_applied = sample_choice(rule, state, classes).operation > 0
    assert is_applied[classes == 6, MIRROR].mean() == pytest.approx(0.35, abs=0.1)
    assert not is_applied[classes == 1030, MIRROR].any() and is_applied[:, SHIFT].all()


def test_never_and_always_override_the_estimates():
    rule = build_tuned_rule(never=["color"], always=["mirror", "rotate"])
    state = compute_settings(rule, 0.5, 2.0)
    assert "color" not in get_names_in_use(state)
    assert (state.strength[ROTATE], state.rate[MIRROR]) == (1, 0.5)


def test_cooldown_keeps_only_shift_and_flips_and_the_log_omits_the_shift():
    rule = build_tuned_rule(never=FLIPS[1:])
    choice = sample_choice(rule, build_state(rule, 0.9, 0.0, is_cooling=1), np.zeros(200))
    assert set(np.flatnonzero(choice.operation.any(axis=0))) == {SHIFT, MIRROR}
    np.testing.assert_array_equal(choice.logged, choice.operation[:, MIRROR] > 0)


def test_reported_rate_accounts_for_the_limit_of_three_operations():
    rule = build_tuned_rule()
    state = build_state(rule, 1.0, 0.0)
    counts = (sample_choice(rule, state, np.zeros(4000)).operation[:, : len(TUNABLE)] > 0).sum(1)
    reported = rule.compute_applied_rates(state)[: len(TUNABLE)].sum()
    assert reported == pytest.approx(np.minimum(counts, 3).mean(), rel=0.03) and counts.max() > 3


def test_pool_prefers_members_with_less_harm():
    rule = build_rule(ActionSpace(("mild", "harsh")), Config())
    choice = sample_choice(rule, build_state(rule, 0.8, np.array([0.1, 1.0])), np.zeros(1000))
    mild_count, harsh_count = np.bincount(choice.operation[choice.selected])
    assert mild_count > 700 and 10 < harsh_count < 70


def test_hold_out_ignores_order_shrinks_monotonically_and_leaves_every_class_a_sample():
    images = np.random.default_rng(0).integers(0, 256, (1000, 8, 8, 1)).astype("float32")

    def compute_mask(fraction, order=slice(None), classes=np.zeros((1000, 1), "int32")):  # noqa: B008
        state = {"run/hold_out_fraction": fraction, "run/trained_classes": ops.zeros(CLASS_BUCKETS)}
        return np.array(find_held_out(state, *map(ops.array, (images[order], classes)))[0]) >= 0

    mask = compute_mask(0.1)
    assert 70 < mask.sum() < 130
    np.testing.assert_array_equal(compute_mask(0.1, slice(None, None, -1))[::-1], mask)
    assert (compute_mask(0.05) <= mask).all() and not compute_mask(0.0).any()
    assert not compute_mask(0.1, classes=np.arange(1000, dtype="int32")[:, None]).any()


def test_few_held_out_samples_limit_the_strength():
    rule = build_tuned_rule()
    few, many = (rule.apply_estimates(build_state(rule, 1.0, 0.0), count) for count in (13, 100))
    assert few.settings.strength[ROTATE] < 0.25 and many.settings.strength[ROTATE] == 1


@pytest.mark.parametrize(
    ("harm", "standard_error", "is_used"), [(0, 0.05, True), (0, 2, False), (1, 0.05, False)]
)
def test_targets_that_may_move_get_an_operation_only_on_evidence(harm, standard_error, is_used):
    rule = build_rule(ActionSpace(NAMES, True, needs_evidence=True), Config())
    empty = AdaptiveState.build_empty(len(NAMES))
    assert not rule.apply_prior(empty).settings.rate.any()
    assert not sample_choice(rule, build_tuned_rule().apply_prior(empty), [0] * 8).selected.any()
    rate = compute_settings(rule, 0.5, harm, standard_error).rate
    assert (rate[SHIFT] > 0) == (rate[ROTATE] > 0) == is_used
