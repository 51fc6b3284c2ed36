"""`validation_split` and `class_weight` give the arrays that Keras would compute."""

import keras
import numpy as np
import pytest
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils

from keras_selectaugment.training.fit import inputs

LABELS = np.arange(10) % 3


def split_arrays(x, y, fraction):
    fit_kwargs = {"x": x, "y": y, "sample_weight": None, "validation_data": None}
    result = inputs.apply_validation_split(fit_kwargs | {"validation_split": fraction})
    return (result["x"], result["y"], result["sample_weight"]), result["validation_data"]


@pytest.mark.parametrize("fraction", [0.01, 0.2, 1 / 3, 0.7, 0.85])
def test_validation_split_equals_that_of_keras(fraction):
    x = {"image": np.arange(20).reshape(10, 2), "tensor": keras.ops.arange(10)}
    expected = array_slicing.train_validation_split((x, LABELS, None), fraction)
    actual = split_arrays(x, LABELS, fraction)
    keras.tree.map_structure(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("fraction", [-0.1, 0.95, 1, 20])
def test_validation_split_that_leaves_no_samples_raises(fraction):
    with pytest.raises(ValueError, match=f"10 samples .* validation_split={fraction}"):
        split_arrays(LABELS, LABELS, fraction)


@pytest.mark.parametrize("y", [LABELS, LABELS[:, None] + 0.1, np.eye(3)[LABELS], LABELS > 0])
def test_class_weights_equal_those_of_keras(y):
    class_weight = {0: 2, 2.0: 0.5}
    expected = data_adapter_utils.class_weight_to_sample_weights(y, class_weight)
    actual = inputs._compute_sample_weights(y, class_weight)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("class_weight", [[1, 2, 3], {"cat": 2}])
def test_class_weight_without_class_indices_raises(class_weight):
    with pytest.raises(ValueError, match="must map class indices"):
        inputs._compute_sample_weights(LABELS, class_weight)
