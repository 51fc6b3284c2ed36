"""Estimates of overfitting and harm, on simulated scores whose true values are known."""

import numpy as np
import pytest

from keras_selectaugment.selectors.adaptive import estimates
from keras_selectaugment.selectors.adaptive.config import Config
from keras_selectaugment.selectors.adaptive.state import UNMEASURED, AdaptiveState
from keras_selectaugment.tasks.base import ClassScores

CONFIG = Config()


def build_scores(value, classes, chance=0.1, is_correct=None):
    value, classes = (array[:, None] for array in np.broadcast_arrays(value, classes))
    is_correct = value if is_correct is None else np.full(value.shape, is_correct)
    return ClassScores(
        classes, np.ones(value.shape), value, np.full(value.shape, chance), is_correct
    )


def estimate_overfitting(training, held_out, state=None):
    state = state or AdaptiveState.build_empty(1)
    overfitting = estimates.update_overfitting(state.overfitting, training, held_out, CONFIG)
    return state._replace(overfitting=overfitting)


def measure(clean, augmented, classes, is_flip=True, state=None, heads=(0,), is_changed=True):
    count, generator = len(classes), np.random.default_rng(0)
    state = estimate_overfitting(*[build_scores(clean, classes)] * 2, state)
    measurements = estimates.add_measurements(
        state.harm.measurements,
        np.zeros(count, int),
        np.arange(count),
        np.ones(count),
        build_scores(clean, classes),
        build_scores(augmented, classes),
        np.full(count, is_changed),
        estimates.compute_balancing_weights(state.overfitting, build_scores(clean, classes)),
        estimates.compute_confidence_above_chance(state.overfitting)[0],
        generator,
    )
    state = state._replace(harm=state.harm._replace(measurements=measurements))
    return estimates.update_harm(state, np.array([is_flip]), np.array(heads), CONFIG)


def simulate_confidences(generator, count, logit_drop=0.0):
    """Confidences that are mostly near 0 or 1, like those of a trained network."""
    logits = generator.normal(1.5, 3, count) + generator.normal(0, 1.2, (2, count))
    return 1 / (1 + np.exp(-logits + [[0], [logit_drop]]))


@pytest.mark.parametrize(
    ("training", "held_out", "expected"), [(0.5, 0.6, 0), (0.9, 0.6, 0.75), (1, 1, 1)]
)
def test_overfitting_is_fraction_of_held_out_error_that_training_lacks(
    training, held_out, expected
):
    classes = np.arange(40) % 10
    state = estimate_overfitting(build_scores(training, classes), build_scores(held_out, classes))
    assert state.overfitting.value == pytest.approx(expected)


def test_overfitting_is_visible_when_every_probability_is_low():
    classes = np.arange(40) % 10
    training, held_out = (
        build_scores(0.25, classes, 0.1, 0.87),
        build_scores(0.16, classes, 0.1, 0.35),
    )
    assert estimate_overfitting(training, held_out).overfitting.value == pytest.approx(0.48)


def test_rare_hard_class_that_is_common_in_validation_is_not_overfitting():
    training, held_out = (np.arange(2000) % 20 == 0).astype(int), np.arange(2000) % 2
    scores = (
        build_scores(np.where(classes, 0.2, 0.8), classes) for classes in (training, held_out)
    )
    assert estimate_overfitting(*scores).overfitting.value < 0.03


def test_last_held_out_scores_stand_once_all_samples_are_trained_on():
    classes = np.arange(40) % 10
    state = estimate_overfitting(build_scores(0.6, classes), build_scores(0.6, classes))
    for _ in range(12):
        state = estimate_overfitting(build_scores(0.9, classes), None, state)
    assert state.overfitting.value == pytest.approx(0.75, abs=1e-3)


@pytest.mark.parametrize(("count", "logit_drop"), [(30, 0), (30, 1.5), (100, 0), (100, 1.5)])
def test_interval_covers_true_harm_about_nine_times_in_ten(count, logit_drop):
    generator = np.random.default_rng(0)
    clean, augmented = simulate_confidences(generator, 200_000, logit_drop)
    true_harm, is_covered = np.mean(clean - augmented) / np.mean(clean - 0.1), []
    for _ in range(1000):
        clean, augmented = simulate_confidences(generator, count, logit_drop)
        harm, error = estimates.estimate_harm(
            clean - augmented, np.full(count, np.mean(clean - 0.1)), np.ones(count)
        )
        is_covered.append(abs(harm - true_harm) <= estimates.Z_90 * error)
    assert 0.87 < np.mean(is_covered) < 0.96


@pytest.mark.parametrize("class_count", [2, 10, 100])
def test_harmless_operation_seldom_names_a_class(class_count):
    generator, classes = np.random.default_rng(0), np.arange(100) % class_count
    states = [measure(*simulate_confidences(generator, 100), classes) for _ in range(100)]
    assert np.mean([state.harm.worst_class[0] >= 0 for state in states]) <= 0.05


def test_repeated_measurements_of_one_image_are_not_new_evidence():
    arguments = *simulate_confidences(np.random.default_rng(0), 20), np.arange(20) % 2
    once = measure(*arguments)
    twice = measure(*arguments, state=once)
    assert (
        twice.harm.standard_error == pytest.approx(once.harm.standard_error)
        and once.harm.standard_error > 0.02
    )


def test_operation_that_changes_no_pixel_has_exactly_zero_harm():
    state = measure(0.8, 0.79, np.arange(20) % 2, is_changed=False)
    assert (state.harm.value[0], state.harm.standard_error[0], state.harm.is_applicable[0]) == (
        0,
        0,
        0,
    )


def test_classifier_at_chance_gives_no_estimate():
    clean = 0.1 + np.resize([-0.05, 0.05], 100)
    assert measure(clean, 0.1, np.arange(100) % 10).harm.standard_error[0] > 10


@pytest.mark.parametrize("is_flip", [True, False])
@pytest.mark.parametrize("first_class", [0, 5000])
def test_only_classes_that_are_harmed_more_are_excluded(is_flip, first_class):
    classes = np.arange(400) % 20
    clean, _ = simulate_confidences(np.random.default_rng(0), 400)
    state = measure(clean, np.where(classes < 2, 0.05, clean), classes + first_class, is_flip)
    assert state.settings.get_excluded_classes(0) == [first_class, first_class + 1]
    assert state.harm.worst_class[0] in (first_class, first_class + 1)
    assert (state.harm.value[0] == 0) == is_flip  # a flip is judged on the other classes


def test_flip_that_corrupts_most_classes_is_harmful():
    classes = np.arange(200) % 10
    assert measure(0.9, np.where(classes < 7, 0.1, 0.9), classes).harm.value[0] > 0.6


@pytest.mark.parametrize("class_count", [2, 3])
def test_flip_that_moves_predictions_to_the_other_classes_excludes_none(class_count):
    classes = np.arange(200) % class_count
    state = measure(0.7, np.where(classes == 0, 0.0, 0.9), classes)
    assert state.harm.value[0] > 0.15 and not state.settings.get_excluded_classes(0)


def test_predicting_the_most_common_class_is_not_above_chance():
    classes = (np.arange(2000) % 20 == 0).astype(int)
    scores = build_scores(np.where(classes, 0.05, 0.95), classes, chance=0.5)
    assert (
        estimates.compute_confidence_above_chance(estimate_overfitting(scores, scores).overfitting)[
            0
        ]
        < 0.02
    )


def test_harm_is_that_of_the_worst_head():
    classes = np.arange(200) % 4
    state = measure(0.9, np.where(classes == 3, 0.5, 0.9), classes, heads=(0, 0, 0, 1))
    assert state.harm.value[0] == pytest.approx(0.5)


def test_flip_that_corrupts_every_class_of_one_head_is_harmful_and_excludes_none():
    classes = np.arange(400) % 8
    state = measure(0.9, np.where(classes > 5, 0.1, 0.9), classes, heads=(0,) * 6 + (1, 1))
    assert state.harm.value[0] > 0.9 and not state.settings.get_excluded_classes(0)


def test_unmeasured_operation_borrows_from_its_family_only():
    state = AdaptiveState.build_empty(5).harm._replace(
        standard_error=np.array([0.05, 0.05, 0.05, UNMEASURED, UNMEASURED])
    )
    harm = estimates.compute_pooled_harm(state, np.array([0, 0, 0, 0, 1]), CONFIG)
    assert harm[0] < 0.05 and harm[3] < 0.5 and harm[4] == pytest.approx(CONFIG.prior_harm)


@pytest.mark.parametrize(
    ("group_size", "training_error", "error"), [(20, 0.25, 0.35), (20, 0.05, 0.3), (50, 0.3, 0.6)]
)
def test_overfitting_interval_covers_the_true_value(group_size, training_error, error):
    generator, empty = np.random.default_rng(0), AdaptiveState.build_empty(1)
    assert estimates.compute_overfitting_interval(empty, CONFIG) is None
    empty.harm.measurements.serial[0, :100] = 1  # 100 distinct held-out samples

    def sample_scores(mean_error):  # mostly near 0 or 1, as a network's confidence is
        return build_scores(generator.beta(1 - mean_error, mean_error, group_size), 0)

    intervals = []
    for _ in range(200):
        state = empty
        for _ in range(5):
            state = estimate_overfitting(sample_scores(training_error), sample_scores(error), state)
        intervals.append(estimates.compute_overfitting_interval(state, CONFIG))
    lower, upper = np.transpose(intervals)
    expected = 1 - training_error / error
    assert np.mean((lower <= expected) & (expected <= upper)) >= 0.9
    assert np.mean(upper - lower) < 3 / group_size**0.5
