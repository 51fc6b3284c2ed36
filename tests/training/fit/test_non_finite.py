"""A batch with non-finite pixels or loss, midway through a stream, is named and never saved."""

import keras
import numpy as np
import pytest
import toy

X, Y = toy.generate_data(8)


def generate_batches(corrupted):
    for step in range(12):
        x, weights = X.astype("float32"), np.ones(8, "float32")
        if step == 6:
            {"pixels": x, "loss": weights}[corrupted].flat[5] = np.nan
        yield x, Y, weights


@pytest.mark.parametrize(
    ("corrupted", "save_freq"),
    [pytest.param("pixels", 1, marks=pytest.mark.smoke), ("loss", "epoch")],
)
def test_fit_stops_at_the_batch_and_the_checkpoint_stays_finite(corrupted, save_freq, tmp_path):
    model, path = toy.build_wrapper(), tmp_path / "last.weights.h5"
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=save_freq)
    with pytest.raises(ValueError, match=rf"{corrupted} \w+ NaN or infinite in batch 3 of epoch 2"):
        toy.fit_model(
            model, generate_batches(corrupted), epochs=3, steps_per_epoch=4, callbacks=[checkpoint]
        )
    restored = toy.build_wrapper()
    restored.load_weights(path)
    assert restored.selection.get_progress()["step"] == (6 if save_freq == 1 else 4)
    assert all(np.isfinite(weight).all() for weight in restored.get_weights())


def test_overflow_that_loss_scaling_skips_does_not_stop_fit():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
    model = toy.build_wrapper(optimizer=optimizer)
    logs = toy.fit_model(model, generate_batches("loss"), epochs=3, steps_per_epoch=4)
    assert np.isfinite(logs["loss"]).tolist() == [True, False, True]
