import numpy as np
import pytest
from scipy.special import softmax

from keras_selectaugment.analysis.linear import fit_linear_classifier


@pytest.mark.parametrize("classes", [[0, 1], [1, 2, 4]])
def test_separable_classes_are_separated_and_absent_classes_get_no_probability(classes):
    labels = np.array(classes * 20)
    features = 200.0 * np.eye(5)[labels] + 1000
    kernel, bias = fit_linear_classifier(features, labels, 5)
    probabilities = softmax(features @ kernel + bias, axis=1)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), labels)
    assert np.delete(probabilities, classes, axis=1).max() < 1e-6


@pytest.mark.parametrize("l2_penalty", [10.0, 1000.0])
def test_solution_is_a_stationary_point_of_the_penalized_loss(l2_penalty):
    features, labels = np.random.default_rng(0).normal(size=(60, 512)), np.arange(60) % 3
    kernel, bias = fit_linear_classifier(features, labels, 3, l2_penalty)
    gradient = features.T @ (softmax(features @ kernel + bias, axis=1) - np.eye(3)[labels])
    np.testing.assert_allclose(-gradient, l2_penalty * features.var() * kernel, atol=0.05)
