"""Models with equal arguments share their compiled stages, and nothing else."""

import gc
import weakref

import keras
import pytest
import toy

import keras_selectaugment as ksa

pytestmark = pytest.mark.tensorflow
X, Y = toy.generate_data(8)


def test_equal_arguments_share_a_pool_and_the_network_is_freed():
    def train_and_get_pool(augmentation):
        model = toy.build_wrapper(augmentation=augmentation)
        toy.fit_model(model, X, Y)
        return model._session.step.pool, weakref.ref(model.classifier)

    pool, network = train_and_get_pool(ksa.augment.MixUp(0.3))
    assert train_and_get_pool(ksa.augment.MixUp(0.3))[0] is pool
    assert train_and_get_pool(ksa.augment.MixUp(0.4))[0] is not pool
    keras.backend.clear_session()
    gc.collect()
    assert network() is None
