"""Whole scripts run with the one line added, and nothing else changed."""

import functools

import keras
import numpy as np
import pytest
import toy
from user_scripts import SCRIPTS

import keras_selectaugment as ksa

MARKS = {
    "train_with_sharpness_aware_minimization": [pytest.mark.tensorflow],
    "distill_with_a_custom_compile_and_compute_loss": [pytest.mark.core],
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in SCRIPTS])
def test_script_runs_wrapped_and_matches_the_plain_run_without_augmentation(name, tmp_path_factory):
    if name == "search_with_keras_tuner":
        pytest.importorskip("keras_tuner")

    def run_script(wrap):
        keras.utils.set_random_seed(0)
        return toy.to_numpy(SCRIPTS[name](wrap, tmp_path_factory.mktemp("script")))

    expected = run_script(lambda network: network)
    unaugmented = run_script(functools.partial(ksa.SelectAugment, selector="none"))
    toy.assert_same(unaugmented, expected, tolerance=1e-6)
    augmented = run_script(ksa.SelectAugment)
    assert [array.shape for array in augmented] == [array.shape for array in expected]
    assert all(np.isfinite(array).all() for array in augmented)
