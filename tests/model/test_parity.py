"""With `selector="none"`, the classifier ends as plain `fit` leaves it."""

import keras
import numpy as np
import pytest
import toy
from keras import layers, optimizers

import keras_selectaugment as ksa

CASES = {
    "nested, frozen, compiled, class weights": (
        toy.build_nested,
        "float32",
        {},
        {"class_weight": {0: 1, 1: 4, 2: 0.5}},
    ),
    "subclassed, sample weights, clipping": (
        toy.Subclassed,
        "float32",
        {"global_clipnorm": 0.1},
        {"sample_weight": np.arange(24.0)},
    ),
    "float16, accumulation": (
        toy.build_convnet,
        "mixed_float16",
        {"gradient_accumulation_steps": 2},
        {},
    ),
    "bfloat16, ema, decay": (
        toy.build_convnet,
        "mixed_bfloat16",
        {"use_ema": True, "weight_decay": 0.1},
        {},
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.smoke] * case.startswith(("sub", "float16")))
        for case in CASES
    ],
)
def test_none_gives_the_weights_and_logs_of_plain_fit(case):
    make, policy, optimizer, settings = CASES[case]
    keras.config.set_dtype_policy(policy)
    x, y = toy.generate_data(24)
    final_weights, logs = [], []
    for wrap in (lambda c: c, lambda c: ksa.SelectAugment(c, selector="none")):
        keras.utils.set_random_seed(1)
        classifier = make()
        rate = optimizers.schedules.CosineDecay(0.02, 6)
        model = toy.compile_model(
            wrap(classifier), optimizers.Adam(rate, **optimizer), weighted_metrics=["accuracy"]
        )
        logs.append(toy.fit_model(model, x, y, batch_size=8, epochs=2, **settings))
        final_weights.append(toy.to_numpy(classifier.weights))
    toy.assert_same(*final_weights, tolerance=1e-6)
    assert logs[1].pop("augment_ratio") == [0, 0]
    assert logs[0].keys() == logs[1].keys()
    toy.assert_same(*([item[key] for key in logs[0]] for item in logs), tolerance=1e-5)


def test_probes_and_select_touch_neither_moving_statistics_nor_dropout():
    final_weights = []
    for selector in ("none", "paper", "adaptive"):
        keras.utils.set_random_seed(1)
        model = toy.build_wrapper(toy.build_convnet(), layers.Identity(), selector)
        before = toy.get_all_variables(model), model.selection.get_policy()
        if selector == "paper":
            model.select(*toy.generate_data(8))
            toy.assert_same(before[0], toy.get_all_variables(model))
        validation = toy.generate_data(8, seed=1) if selector == "adaptive" else None
        toy.fit_model(
            model, *toy.generate_data(), batch_size=8, epochs=12, validation_data=validation
        )
        if selector != "none":
            toy.assert_policy_learned(model, before[1])
        if selector == "adaptive":  # compare the training weights, not the evaluation weights
            model.selection.average.swap_out(model.build_backend())
        final_weights.append(toy.to_numpy(model.classifier.variables))
    toy.assert_same(final_weights[0], final_weights[1], tolerance=1e-5)
    toy.assert_same(final_weights[0], final_weights[2], tolerance=1e-5)


@pytest.mark.parametrize("make", [toy.build_convnet, toy.build_nested])
def test_wrapper_proxies_the_classifier(make):
    classifier, (x, _) = make(), toy.generate_data(2)
    model, last = ksa.SelectAugment(classifier), classifier.layers[-1]
    assert model.get_layer(last.name) is model.get_layer(index=-1) is last
    assert model.get_layer(classifier.name) is classifier
    assert (model.input_shape, model.output_shape) == ((None, *toy.SHAPE), (None, 3))
    np.testing.assert_array_equal(keras.Model(model.input, model.output)(x), classifier(x))
    np.testing.assert_array_equal(keras.Model(model.inputs[0], model.outputs[0])(x), classifier(x))
    printed = []
    for item in (model, classifier):
        item.summary(print_fn=lambda text, **_: printed.append(text))
    assert printed[0] == printed[1] and last.name in printed[0]
    with pytest.raises(ValueError, match=f"No such layer.*{last.name}"):
        model.get_layer("nope")


def test_features_are_the_input_of_the_last_layer_called_or_a_named_output():
    x, _ = toy.generate_data(5)
    classifier = toy.Subclassed()
    hidden = ksa.SelectAugment(classifier).features(x)
    np.testing.assert_allclose(hidden, classifier.hidden(x.reshape(5, -1) / 255), atol=1e-5)
    classifier = toy.build_convnet()
    named = ksa.SelectAugment(classifier, selector=ksa.selectors.Paper(feature_layer="conv"))
    maps = classifier.get_layer("conv")(x / 128 - 1)
    np.testing.assert_allclose(named.features(x), np.mean(maps, axis=(1, 2)), atol=1e-5)


@pytest.mark.slow
def test_network_from_keras_applications():
    classifier = keras.applications.MobileNetV3Small((32, 32, 3), weights=None, classes=3)
    model = toy.build_wrapper(classifier, "cutmix", "paper", loss="sparse_categorical_crossentropy")
    logs = toy.fit_model(model, *toy.generate_data(8, (32, 32, 3)), batch_size=8)
    assert np.isfinite(list(logs.values())).all()
    assert model.features(toy.generate_data(2, (32, 32, 3))[0]).shape == (2, 1024)


@pytest.mark.slow
@pytest.mark.kerashub
def test_kerashub_task_keeps_its_preprocessing_in_training_and_export(tmp_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    import tensorflow as tf

    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(scale=0.01, offset=-1)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    task = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor)
    x, y = toy.generate_data(8)
    model = toy.build_wrapper(task, "cutmix", "paper")
    toy.fit_model(model, x, y, batch_size=8)
    expected = task.predict(x, verbose=0)
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4)
    model.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(served.serve(x.astype("float32")), expected, atol=1e-4)
