"""A training loss that rises with the augmentation is not a plateau."""

import types

import keras
import pytest

from keras_selectaugment.training.fit.callbacks import PlateauReferences


@pytest.mark.parametrize(
    ("monitor", "amounts", "expected"),
    [("loss", [0, 0, 1, 2, 2, 2], 5), ("loss", [1] * 6, 3), ("val_loss", [0, 0, 1, 2, 2, 2], 3)],
)
def test_early_stopping_compares_only_epochs_with_no_more_augmentation(monitor, amounts, expected):
    callback = keras.callbacks.EarlyStopping(monitor, patience=1)
    callback.set_model(model := types.SimpleNamespace(stop_training=False))
    callback.on_train_begin()
    references, epoch = PlateauReferences([callback]), 0
    while not model.stop_training:
        references.end_epoch(amounts[epoch])
        callback.on_epoch_end(epoch, {monitor: [3, 2, 2.1, 2.2, 2.3, 2.4][epoch]})
        epoch += 1
    assert epoch == expected
