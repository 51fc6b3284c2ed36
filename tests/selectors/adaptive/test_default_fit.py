"""The default through `fit`: what it finds, what it reports, and which samples it holds out."""

import keras
import numpy as np
import pytest
import toy
from keras import layers

import keras_selectaugment as ksa
from keras_selectaugment.augment import Tuned
from keras_selectaugment.augment.tuned.sampling import NAMES
from keras_selectaugment.selectors.adaptive.config import Config

SHAPE = (8, 8, 1)


def generate_planted(count, seed):
    """Eight classes in noise. 0 and 1 are mirror images, and 2 and 3 differ in brightness alone."""
    halves = np.random.default_rng(0).choice([-50, 50], (8, 8, 4, 1))
    patterns = 128 + np.concatenate([halves, halves[:, :, ::-1]], axis=2)
    patterns[0, :, 4:] = 256 - patterns[0, :, 4:]
    patterns[1], patterns[2], patterns[3] = patterns[0, :, ::-1], patterns[2] + 50, patterns[2] - 50
    y = np.arange(count) % 8
    noise = np.random.default_rng(seed).normal(0, 80, (count, *SHAPE))
    return (patterns[y] + noise).clip(0, 255).astype("uint8"), y


@pytest.fixture(scope="module")
def tuned_run():
    keras.utils.set_random_seed(0)
    model = toy.compile_model(ksa.SelectAugment(toy.build_linear(SHAPE, 8), seed=0))
    settings = {"batch_size": 32, "epochs": 120, "validation_freq": 3}
    logs = toy.fit_model(
        model, *generate_planted(128, 1), validation_data=generate_planted(256, 2), **settings
    )
    return model, logs


@pytest.mark.core
def test_mirror_excludes_only_classes_that_are_mirror_images(tuned_run):
    model, logs = tuned_run
    operations = model.report().operations
    assert operations["mirror"].in_use and operations["mirror"].spared == ("0", "1")
    assert operations["mirror"].worst_class in "01"
    assert operations["upside_down"].reason == "harmful"
    assert operations["color"].reason == "changes no pixel"
    low, high = operations["upside_down"].harm_interval
    assert Config().max_flip_harm < low < operations["upside_down"].harm < high
    assert operations["translate_x"].strength < operations["posterize"].strength
    assert logs["overfit_gap"][-1] > 0.3
    x, y = generate_planted(800, 3)
    is_correct = model.predict(x, batch_size=800, verbose=0).argmax(axis=1) == y
    assert is_correct[y < 2].mean() > 0.9 and is_correct[(y == 2) | (y == 3)].mean() > 0.9


def test_report_renders_as_text_table_and_figure(tuned_run):
    report = tuned_run[0].report(class_names=["<b>left", "right", *"cdefgh"])
    (line,) = (line for line in str(report).splitlines() if line.startswith("mirror "))
    assert "35%" in line and line.endswith("not applied to <b>left, right")
    assert f"Rotation: up to {135 * report.operations['rotate'].strength:.0f} degrees" in str(
        report
    )
    assert "&lt;b&gt;left, right" in report._repr_html_() and "<b>" not in report._repr_html_()
    titles = {axes.get_title() for axes in report.plot().axes} - {"", "as given"}
    assert titles == {each.describe_effect() for each in report.operations.values() if each.in_use}


def test_tuned_layer_and_frozen_policy_keep_the_settings(tuned_run, tmp_path):
    model = tuned_run[0]
    model.tuned().save(tmp_path / "tuned.json")
    settings = Tuned.load(tmp_path / "tuned.json").settings
    assert settings["mirror"]["spared"] == [0, 1] and "upside_down" not in settings
    before, during = model.report().history[-2:, 2 + len(NAMES) + NAMES.index("mixup")]
    assert settings["mixup"]["rate"] == before > during == 0  # the cool-down
    assert settings["erase"]["strength"] == model.report().operations["erase"].strength

    model.save_policy(tmp_path / "policy.npz")
    other = ksa.SelectAugment(toy.build_linear((6, 6, 3), 5))
    other.load_policy(tmp_path / "policy.npz", freeze=True)
    assert other.tuned().settings == settings


def test_tuned_layer_keeps_an_extra_function():
    tuned = Tuned(never=NAMES, always=["function"], extra=[lambda images: 255 - images])
    layer = ksa.SelectAugment(toy.build_linear(), tuned).tuned()
    images = keras.ops.convert_to_numpy(layer(np.zeros((64, *toy.SHAPE), "uint8")))
    assert set(images.ravel()) == {0, 255}


def test_select_is_not_left_in_the_cooldown(tuned_run):
    selection = tuned_run[0].select(*generate_planted(128, 1))
    assert (selection.labels.max(axis=1) < 1).any()


@pytest.fixture(scope="module")
def counter():
    """Each sample is one bright pixel, so its weights move only if it is trained on."""
    x = np.eye(64, dtype="uint8").reshape(64, *SHAPE) * 255
    stack = [keras.Input(SHAPE), layers.Flatten(), layers.Dense(2, None, False, "zeros")]
    model = toy.build_wrapper(
        keras.Sequential(stack), layers.Identity(), "adaptive", optimizer=keras.optimizers.SGD(2e-4)
    )
    start = [variable.numpy() for variable in model.variables]

    def find_trained_samples(data, callbacks=(), **settings):
        for variable, value in zip(model.variables, start, strict=True):
            variable.assign(value)
        seen = [model.classifier.get_weights()[0]]
        recorder = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(model.classifier.get_weights()[0])
        )
        toy.fit_model(model, *data, callbacks=[recorder, *callbacks], **settings)
        return np.diff(seen, axis=0).any(axis=2)

    return model, find_trained_samples, x, np.arange(64) % 2


@pytest.mark.parametrize("stream", [False, True])
def test_without_validation_samples_are_held_out_and_then_trained_on(counter, stream, caplog):
    tf = pytest.importorskip("tensorflow")
    model, find_trained_samples, x, y = counter
    data = [tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64).batch(32)] if stream else (x, y)
    with caplog.at_level("INFO", "keras_selectaugment"):
        trained = find_trained_samples(data, epochs=20)
    assert "held out" in caplog.text
    assert trained[0].all() and trained[15:].all()
    assert (trained[1:-1] <= trained[2:]).all() and 2 <= (~trained[1]).sum() <= 12
    assert not trained[6].all()
    assert model.report().overfitting > 0.2


def test_one_epoch_trains_on_every_sample_and_announces_the_prior(counter, caplog):
    model, find_trained_samples, x, y = counter
    with caplog.at_level("INFO", "keras_selectaugment"):
        assert find_trained_samples((x, y), epochs=1).all()
    assert "mild fixed recipe" in caplog.text and "not enough evidence" in str(model.report())


@pytest.mark.parametrize("epochs", [2, 3, 9])
def test_short_fit_trains_on_every_sample_in_its_last_epoch(counter, epochs):
    _, find_trained_samples, x, y = counter
    trained = find_trained_samples((x, y), epochs=epochs)
    assert trained[-1].all() and not trained[0].all()


def test_early_stopping_neither_loses_samples_nor_disables_the_probes(counter):
    model, find_trained_samples, x, y = counter
    stop = keras.callbacks.EarlyStopping("loss", patience=1)
    trained = find_trained_samples((x, y), epochs=9, callbacks=[stop])
    assert trained[0].all() and len(trained) == 9 and model.report().overfitting > 0.1


def test_single_use_validation_stream_is_measured_and_never_trained_on(counter, caplog):
    model, find_trained_samples, x, y = counter
    served = []

    def yield_batches():
        for index in range(100):
            served.append(index)
            yield x[32:], y[32:]

    plain = toy.compile_model(toy.build_linear(SHAPE, 2))
    settings = {"epochs": 30, "validation_steps": 1}
    toy.fit_model(plain, x[:32], y[:32], validation_data=yield_batches(), **settings)
    expected, served[:] = len(served), []
    with caplog.at_level("INFO", "keras_selectaugment"):
        trained = find_trained_samples(
            (x[:32], y[:32]), validation_data=yield_batches(), **settings
        )
    assert "measured on the validation data" in caplog.text
    assert trained[:, :32].all() and not trained[:, 32:].any()
    assert len(served) <= expected + 2  # Keras reads ahead
    assert model.report().overfitting > 0.2


def test_a_classifier_that_arrives_overfitted_is_augmented_at_once():
    x, y = generate_planted(32, 1)
    classifier = toy.compile_model(toy.build_linear(SHAPE, 8))
    toy.fit_model(classifier, x, y, epochs=60)
    model = toy.build_wrapper(classifier, "cutout", "adaptive", optimizer=keras.optimizers.SGD(0.0))
    logs = toy.fit_model(
        model, x, y, batch_size=4, epochs=20, validation_data=generate_planted(64, 2)
    )
    assert np.mean(logs["augment_ratio"][2:16]) > 0.3
    assert logs["augment_ratio"][-2:] == [0, 0]  # the cool-down


def test_auto_does_not_mix_under_a_batch_statistic_loss():
    def compute_max_loss(labels, outputs):
        return keras.ops.max(keras.losses.sparse_categorical_crossentropy(labels, outputs, True))

    x, y = toy.generate_data(8)
    batch = toy.build_wrapper(None, "auto", "adaptive", loss=compute_max_loss).select(x, y)
    np.testing.assert_array_equal(batch.labels, y)


def test_auto_is_autoaugment_under_any_other_selector():
    (layer,) = ksa.SelectAugment(toy.build_linear(), selector="paper").get_config()["augmentation"]
    assert layer["class_name"] == "AutoAugment"
    with pytest.raises(ValueError, match="Only the default selector"):
        ksa.SelectAugment(toy.build_linear(), selector="all").report()
    with pytest.raises(ValueError, match='augmentation="auto"'):
        ksa.SelectAugment(toy.build_linear(), "mixup").tuned()


@pytest.mark.parametrize(
    ("base", "covered"),
    [
        (lambda: "flipcrop", {"shift", "mirror"}),
        (lambda: ksa.augment.FlipCrop(flip=False), {"shift"}),
        (lambda: ksa.augment.RandomResizedCrop(flip=True), {"shift", "zoom", "mirror"}),
        (
            lambda: keras.Sequential([layers.RandomFlip("vertical"), layers.RandomRotation(0.1)]),
            {"upside_down", "rotate"},
        ),
    ],
)
def test_what_the_base_does_is_not_done_twice(base, covered):
    model = ksa.SelectAugment(toy.build_linear(), Tuned(always=NAMES), base_augmentation=base())
    operations = model.report().operations
    assert {name for name in NAMES if operations[name].reason == "the base does it"} == covered
    assert operations["transpose"].in_use and not covered & model.tuned().settings.keys()


def test_what_the_network_does_is_not_done_twice():
    own = keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)])
    model = ksa.SelectAugment(keras.Sequential([keras.Input(toy.SHAPE), own, toy.build_linear()]))
    reasons = {name: operation.reason for name, operation in model.report().operations.items()}
    assert {name for name in NAMES if reasons[name] == "the network does it"} == {
        "mirror",
        "rotate",
    }
    assert "rotate" not in model.tuned().settings and "zoom" in model.tuned().settings


@pytest.fixture(scope="module")
def restart():
    """Returns one compiled model, reset to its initial variables."""
    keras.utils.set_random_seed(0)
    model = toy.compile_model(ksa.SelectAugment(toy.build_linear(SHAPE, 8), seed=0))
    model.optimizer.build(model.trainable_variables)
    variables = [*model.variables, *model.optimizer.variables]
    initial = [variable.numpy() for variable in variables]

    def reset_model():
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        return model

    return reset_model


@pytest.mark.parametrize("validation", [generate_planted(256, 2), None], ids=["given", "held out"])
@pytest.mark.parametrize("counts_epochs", [True, False])
def test_loop_of_one_epoch_fits_is_controlled_like_one_fit(restart, validation, counts_epochs):
    data, options = generate_planted(256, 1), {"batch_size": 32, "validation_data": validation}
    model = restart()
    toy.fit_model(model, *data, epochs=12, **options)
    expected, model = model.report(), restart()
    for epoch in range(12):
        first = epoch if counts_epochs else 0
        toy.fit_model(model, *data, initial_epoch=first, epochs=first + 1, **options)
    report = model.report()
    assert report.overfitting == pytest.approx(expected.overfitting, abs=0.3)
    assert report.overfitting > 0.2 and report.operations["rotate"].in_use
    assert (np.diff(report.history[:, 0]) > 0).all() and 10 < report.history[-1, 0] < 12
    assert report.history[-1, 1] == report.overfitting


def test_validation_split_of_sorted_arrays_warns_and_holds_samples_out(restart):
    (x, y), model = generate_planted(320, 1), restart()
    order = np.argsort(y, kind="stable")
    with pytest.warns(UserWarning, match="sorted by class.* classes 6, 7,"):
        toy.fit_model(model, x[order], y[order], 32, 12, validation_split=0.2, shuffle=True)
    assert model.report().operations["rotate"].in_use
    assert model.selection.to_numpy()["run/class_counts"][1, :6].any()


def test_validation_stream_that_is_sorted_by_class_is_sampled_throughout(restart):
    tf = pytest.importorskip("tensorflow")
    (x, y), model = generate_planted(4096, 2), restart()
    order = np.argsort(y, kind="stable")
    validation = tf.data.Dataset.from_tensor_slices((x[order], y[order])).batch(32)
    options = {"validation_data": validation, "validation_freq": 100}
    toy.fit_model(model, *generate_planted(256, 1), 32, 8, **options)
    assert model.selection.to_numpy()["run/class_counts"][1, :8].all()


def test_train_on_batch_alone_applies_the_mild_prior(restart):
    logs = restart().train_on_batch(*generate_planted(32, 1), return_dict=True)
    assert 0.3 < logs["augment_ratio"] < 0.9


def test_both_splits_are_scored_on_the_same_weights_under_ema():
    keras.utils.set_random_seed(0)
    optimizer = keras.optimizers.Adam(1e-3, use_ema=True, ema_momentum=0.999)
    model = toy.build_wrapper(toy.build_linear(SHAPE, 8), "cutout", "adaptive", optimizer=optimizer)
    options = {
        "validation_data": generate_planted(512, 2),
        "callbacks": [keras.callbacks.SwapEMAWeights()],
    }
    toy.fit_model(model, *generate_planted(6400, 1), 128, 3, **options)
    assert model.report().is_measured and model.report().overfitting < 0.1


def test_color_does_no_harm_to_grey_images_and_safe_flips_are_used():
    def generate_rings(count, seed):
        """Each class is a ring, which every flip leaves as it is."""
        radius, y = np.abs(np.indices((8, 8)) - 3.5).max(axis=0), np.arange(count) % 4
        x = np.random.default_rng(seed).normal(110 + 50 * (radius == y[:, None, None] + 0.5), 50)
        return x.clip(0, 255).astype("uint8")[..., None].repeat(3, axis=-1), y + 1500

    keras.utils.set_random_seed(0)
    model = toy.compile_model(ksa.SelectAugment(toy.build_linear(outputs=2000), seed=0))
    toy.fit_model(model, *generate_rings(384, 1), 32, 10, validation_data=generate_rings(100, 2))
    operations = model.report().operations
    assert operations["color"][4:6] == (0, (0, 0)) and operations["color"].worst_class is None
    assert all(operations[name].in_use for name in ("mirror", "upside_down", "transpose"))
    assert all(int(each.worst_class or 1500) >= 1500 for each in operations.values())
