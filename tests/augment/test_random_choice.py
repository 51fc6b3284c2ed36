"""`RandomChoice`."""

import json

import numpy as np
import pytest
from augment.helpers import to_numpy

from keras_selectaugment.augment import (
    CutMix,
    Cutout,
    MixUp,
    RandAugment,
    RandomChoice,
    RandomErasing,
    RandomResizedCrop,
)


@pytest.mark.core
def test_each_sample_gets_one_layer_and_unaugmented_partners():
    images = np.arange(1, 601).reshape(-1, 1, 1, 1) * np.ones((4, 4, 1))
    erase = RandomErasing(1, scale=(0.2, 0.4), fill=0)
    layer = RandomChoice([erase, CutMix(num_classes=600), MixUp()], p=[2, 1, 1])
    layer = RandomChoice.from_config(json.loads(json.dumps(layer.get_config())))
    assert layer.mixes_labels and not RandomChoice([Cutout()]).mixes_labels
    result, labels = map(to_numpy, layer(images, np.arange(600)))
    erased = (result == 0).any((1, 2, 3))
    assert erased.mean() == pytest.approx(0.5, abs=0.06)
    np.testing.assert_array_equal(np.diag(labels)[erased], 1)
    means = labels @ np.arange(1, 601)
    np.testing.assert_allclose(result.mean((1, 2, 3))[~erased], means[~erased], rtol=1e-5)
    assert (result % 1).any((1, 2, 3)).mean() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(
    ("build_layer", "message"),
    [
        (lambda: RandomChoice([]), "one or more"),
        (lambda: RandomChoice([abs]), "pass SelectAugment a list"),
        (lambda: RandomChoice([Cutout()], p=[1, 1]), "for each layer"),
        (lambda: RandomChoice([Cutout(), RandomResizedCrop(8)]), "one `output_size`"),
        (lambda: RandomChoice([Cutout(value_range=(0, 1))], value_range=(0, 2)), "value_range"),
        (lambda: RandAugment(level=3, magnitude=9), "only one"),
    ],
)
def test_conflicting_arguments_raise_value_error(build_layer, message):
    with pytest.raises(ValueError, match=message):
        build_layer()
