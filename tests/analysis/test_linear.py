import numpy as np
import pytest

from keras_selectaugment.analysis.linear import assign_folds, fit_ridge, predict_out_of_fold


@pytest.mark.parametrize(("penalty", "width"), [(0.1, 20), (3.0, 200)])
def test_solution_is_a_stationary_point_of_the_penalized_loss(penalty, width):
    random = np.random.default_rng(0)
    features = random.normal(5, np.linspace(1, 3, width), (60, width))
    targets, weights = random.normal(size=(60, 2)), random.uniform(0.5, 2, 60)
    model = fit_ridge(features, targets, weights, penalty)
    gradient = features.T @ (weights[:, None] * (targets - model(features)))
    expected = penalty * width * features.var(axis=0)[:, None] * model.kernel
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def test_folds_keep_groups_whole_and_spread_each_class():
    groups = np.repeat(np.arange(42), 3)
    labels = np.where(groups < 40, groups % 2, 2)
    folds = assign_folds(labels, groups)
    assert len(set(zip(groups, folds, strict=True))) == 42
    assert np.bincount(folds[labels == 0]).tolist() == [12] * 5


def test_out_of_fold_outputs_keep_their_order_and_come_from_other_groups():
    groups = np.random.default_rng(0).integers(0, 20, 100)

    def fit(indices):
        return lambda rows: np.column_stack([rows, np.isin(groups[rows], groups[indices])])

    outputs = predict_out_of_fold(fit, np.arange(100), groups % 2, groups)
    assert outputs[:, 0].tolist() == list(range(100)) and not outputs[:, 1].any()
