"""One model under the default selector, through what users do with it."""

import keras
import numpy as np
import pytest
import toy
from keras import callbacks

import keras_selectaugment as ksa

HAS_TENSORBOARD = keras.backend.backend() != "torch"  # there it needs tensorboardX
X, Y = toy.generate_data(80)
VALIDATION = toy.generate_data(10, (8, 12, 3), seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A `fit` with the usual callbacks, whose base scales and whose validation has its own size."""
    keras.utils.set_random_seed(0)
    directory, watch = tmp_path_factory.mktemp("run"), {"monitor": "lead", "mode": "max"}
    used = [
        callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update(lead=-abs(epoch - 1))
        ),
        callbacks.ModelCheckpoint(str(directory / "{epoch}.keras")),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=1, **watch),
        callbacks.EarlyStopping(patience=2, restore_best_weights=True, **watch),
        callbacks.CSVLogger(directory / "logs.csv"),
    ]
    if HAS_TENSORBOARD:
        used.append(callbacks.TensorBoard(str(directory / "logs")))
    base = keras.Sequential([keras.layers.CenterCrop(8, 8), keras.layers.Rescaling(0.5)])
    model = toy.build_wrapper(
        toy.build_convnet(), "auto", "adaptive", base_augmentation=base, metrics=["accuracy"]
    )
    model.optimizer.learning_rate = 0.01
    return (
        model,
        toy.fit_model(model, X, Y, 20, 10, validation_data=VALIDATION, callbacks=used),
        directory,
    )


@pytest.mark.smoke
def test_callbacks_work_unchanged(run):
    model, logs, directory = run
    assert logs["learning_rate"] == pytest.approx([0.01, 0.01, 0.01, 0.005])
    best = keras.saving.load_model(directory / "2.keras")
    toy.assert_same(model.classifier.get_weights(), best.classifier.get_weights())
    events = b"".join(path.read_bytes() for path in directory.glob("logs/train/events*"))
    assert (b"epoch_augment_ratio" in events) == HAS_TENSORBOARD
    assert "augment_ratio" in (directory / "logs.csv").read_text()


@pytest.mark.smoke
def test_evaluate_and_predict_neither_augment_nor_update_the_selector(run):
    (model, logs, _), (x, y) = run, VALIDATION
    assert {key for key in logs if key.startswith("val_")} == {"val_loss", "val_accuracy"}
    assert model.selection.to_numpy()["run/held_out_scores"].any()
    before, outputs = toy.get_all_variables(model), toy.predict(model.classifier, x[:, :, 2:10] / 2)
    expected = [toy.compute_cross_entropy(y, outputs), np.mean(np.argmax(outputs, axis=1) == y)]
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, rel=1e-5)
    assert logs["val_loss"][1] == pytest.approx(expected[0], rel=1e-5)
    np.testing.assert_allclose(model.predict(x, verbose=0), outputs, atol=1e-5)
    toy.assert_same(before, toy.get_all_variables(model))


def test_freezing_and_compiling_again_keeps_the_policy_and_starts_a_new_schedule():
    model = ksa.SelectAugment(toy.build_convnet(), keras.layers.Identity(), seed=0)
    conv = model.get_layer("conv")
    conv.trainable, frozen = False, conv.get_weights()
    toy.fit_model(toy.compile_model(model), X, Y, 20, 8, validation_data=(X, Y))
    toy.assert_same(conv.get_weights(), frozen)
    before, seen = model.selection.to_numpy(), []
    assert before["run/training_scores"].any()

    conv.trainable = True
    watch = callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(
            (model.selection.to_numpy(), model.selection.get_progress())
        )
    )
    toy.fit_model(toy.compile_model(model), X, Y, 20, 5, validation_data=(X, Y), callbacks=[watch])
    assert (conv.get_weights()[0] != frozen[0]).any()
    state, time = seen[0]
    keys = [key for key in before if key.startswith("policy/")]
    toy.assert_same(*([values[key] for key in keys] for values in (state, before)))
    assert (time["step"], time["epoch"], time["epochs"]) == (32, 0, 5)
