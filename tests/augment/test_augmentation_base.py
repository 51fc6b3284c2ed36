"""Behavior that `Augmentation` gives every layer."""

import functools
import json

import keras
import numpy as np
import pytest
from augment.helpers import HAS_XLA, INVERT, build_noise, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_selectaugment import augment
from keras_selectaugment.augment import (
    AutoAugment,
    CutMix,
    Cutout,
    FlipCrop,
    MixUp,
    RandAugment,
    TrivialAugment,
)
from keras_selectaugment.backend import kernels

LAYERS = [MixUp, CutMix, Cutout, FlipCrop, AutoAugment, RandAugment, TrivialAugment]
LAYERS += [augment.RandomErasing, augment.RandomResizedCrop]


@functools.cache
def compile_transform(layer_class):
    layer = layer_class()
    return kernels.jit(lambda *args: layer.transform(*map(ops.convert_to_tensor, args), (0, 255)))


@pytest.mark.parametrize("layer_class", LAYERS)
@given(selected=st.lists(st.booleans(), min_size=9, max_size=9), seed=st.integers(0, 2**31 - 1))
def test_unselected_samples_are_unchanged_and_selection_does_not_affect_sampling(
    layer_class, selected, seed
):
    images, selected = build_noise(9, 12, 20, 3) * 0.987, np.array(selected)
    seed = np.array([seed, 1], "int32")
    partial, full = (
        to_numpy(compile_transform(layer_class)(images, seed, m))
        for m in (selected, np.ones(9, bool))
    )
    assert (full.images != images).any()
    np.testing.assert_array_equal(partial.images[~selected], images[~selected])
    np.testing.assert_array_equal(partial.shares[~selected, 0], 1)
    for actual, expected in zip(partial[:3], full[:3], strict=True):
        np.testing.assert_array_equal(actual[selected], expected[selected])
    np.testing.assert_array_equal(partial.sources[:, 0], np.arange(9))
    assert (partial.sources[:, 1:] != partial.sources[:, :1]).all()
    np.testing.assert_allclose(partial.shares.sum(1), 1, atol=1e-6)
    assert partial.images.min() >= 0 and partial.images.max() <= 255


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("layer_class", "checksum"),
    [
        (CutMix, 112178054),
        (Cutout, 118095154),
        (FlipCrop, 91176469),
        (RandAugment, 112684146),
    ],
)
def test_seed_gives_same_images_on_every_backend_and_release(layer_class, checksum):
    images = (np.arange(16 * 20 * 24 * 3) ** 2 % 211).reshape(16, 20, 24, 3).astype("uint8")
    result = to_numpy(layer_class(seed=7)(images)).astype(int).ravel()
    assert int(result @ (np.arange(result.size) % 97)) == checksum


@pytest.mark.parametrize("layer_class", [MixUp, Cutout])
def test_successive_calls_and_different_seeds_give_different_images(layer_class):
    images, layer = build_noise(8, 8, 8, 3), layer_class(seed=1)
    first = to_numpy(layer(images))
    np.testing.assert_array_equal(first, layer_class(seed=1)(images))
    assert (first != to_numpy(layer(images))).any()
    assert (first != to_numpy(layer_class(seed=2)(images))).any()


def test_pipeline_equals_nested_calls():
    data = {"images": build_noise(4, 8, 8, 3), "labels": np.arange(4)}
    expected = to_numpy(MixUp(num_classes=4, seed=1)(Cutout(seed=0)(data)))
    result = to_numpy(keras.layers.Pipeline([Cutout(seed=0), MixUp(num_classes=4, seed=1)])(data))
    np.testing.assert_array_equal(result["images"], expected["images"])
    np.testing.assert_array_equal(result["labels"], expected["labels"])
    assert (result["labels"] > 0).sum() == 8


def test_non_mixing_layer_returns_other_entries_unchanged():
    data = {
        "images": build_noise(2, 8, 8, 3),
        "labels": np.array(["cat", "dog"]),
        "id": np.arange(2),
    }
    result = Cutout()(data)
    assert result["labels"] is data["labels"] and result["id"] is data["id"]
    assert (to_numpy(result["images"]) != data["images"]).any()


@pytest.mark.core
def test_images_and_labels_are_accepted_as_tuple():
    tf = pytest.importorskip("tensorflow")
    pair = build_noise(3, 4, 4, 3), np.eye(3)
    expected = to_numpy(MixUp(seed=0)({"images": pair[0], "labels": pair[1]}))
    (mapped,) = tf.data.Dataset.from_tensors(pair).map(MixUp(seed=0))
    for images, labels in (MixUp(seed=0)(*pair), MixUp(seed=0)(pair), mapped):
        np.testing.assert_array_equal(images, expected["images"])
        np.testing.assert_array_equal(labels, expected["labels"])


def test_half_precision_rounds_only_the_result():
    images = build_noise(16, 8, 8, 3)
    result = TrivialAugment(seed=0, dtype="mixed_bfloat16")(images)
    assert keras.backend.standardize_dtype(result.dtype) == "bfloat16"
    np.testing.assert_array_equal(ops.cast(result, "float32"), TrivialAugment(seed=0)(images))


@pytest.mark.parametrize("layer_class", LAYERS)
def test_inference_is_identity(layer_class):
    data = {"images": build_noise(4, 8, 8, 3) * 0.9, "labels": np.eye(4)}
    result = to_numpy(layer_class()(data, training=False))
    np.testing.assert_array_equal(result["images"], data["images"])
    np.testing.assert_array_equal(result["labels"], data["labels"])


@pytest.mark.core
def test_layer_in_saved_model_augments_only_in_training(tmp_path):
    augment.save_policy(INVERT, tmp_path / "policy.json")
    model = keras.Sequential([keras.Input((4, 4, 3)), AutoAugment(tmp_path / "policy.json")])
    model.save(tmp_path / "model.keras")
    (tmp_path / "policy.json").unlink()
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(loss="mae", jit_compile=HAS_XLA)
    images = build_noise(5, 4, 4, 3)
    history = model.fit(images, 255 - images, batch_size=3, verbose=0).history
    assert history["loss"] == [0]
    np.testing.assert_array_equal(model.predict(images, verbose=0), images)


@pytest.mark.core
def test_training_defaults_to_false_only_in_models_with_weights(tmp_path):
    tf = pytest.importorskip("tensorflow")
    images = build_noise(4, 8, 8, 3)
    assert (to_numpy(keras.Sequential([Cutout(), FlipCrop()])(images)) != images).any()
    model = keras.Sequential([keras.Input((8, 8, 3)), Cutout(), keras.layers.Dense(2)])
    clean = to_numpy(model.layers[-1](images))
    assert (to_numpy(model(images, training=True)) != clean).any()
    np.testing.assert_array_equal(model(images), clean)
    model.export(str(tmp_path), verbose=False)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(images), clean, atol=1e-3)


def test_empty_batch_is_accepted():
    assert TrivialAugment()(build_noise(0, 8, 8, 3)).shape == (0, 8, 8, 3)


def test_positional_training_argument_raises_type_error():
    with pytest.raises(TypeError, match="training="):
        Cutout()(build_noise(2, 8, 8, 3), False)


def test_each_compiled_step_uses_new_seed():
    model = keras.Sequential([keras.Input((8, 8, 3)), Cutout()])
    model.compile(loss="mae", jit_compile=HAS_XLA)
    images = build_noise(4, 8, 8, 3)
    assert (
        len(set(model.fit(images, images, epochs=3, shuffle=False, verbose=0).history["loss"])) == 3
    )


@pytest.mark.parametrize(
    ("layer_class", "options"),
    [
        (MixUp, {"alpha": 0.2, "num_classes": 3, "keep_larger": True}),
        (CutMix, {"alpha": 0.5, "seed": 3}),
        (Cutout, {"size": 3, "value_range": (0, 1)}),
        (FlipCrop, {"padding": 1, "flip": False}),
        (AutoAugment, {"policy": "svhn"}),
        (RandAugment, {"num_ops": 3, "level": 1.5}),
        (RandAugment, {"magnitude": 9, "interpolation": "bilinear", "fill": (1, 2, 3)}),
        (TrivialAugment, {"data_format": "channels_first", "ranges": "wide", "probability": 0.5}),
        (augment.RandomErasing, {"probability": 0.1, "scale": (0.1, 0.2), "fill": "random"}),
        (augment.RandomResizedCrop, {"ratio": (1, 2), "flip": True, "crop_pct": 0.95}),
    ],
)
def test_arguments_round_trip_through_config(layer_class, options):
    text = json.dumps(keras.saving.serialize_keras_object(layer_class(**options)))
    layer = keras.saving.deserialize_keras_object(json.loads(text))
    assert type(layer) is layer_class
    assert {name: getattr(layer, name) for name in options} == options


@pytest.mark.parametrize(
    ("layer_class", "option", "value"),
    [
        (MixUp, "alpha", 0),
        (CutMix, "num_classes", 1),
        (Cutout, "size", 0.5),
        (Cutout, "value_range", (1, 0)),
        (Cutout, "value_range", 255),
        (Cutout, "data_format", "NCHW"),
        (FlipCrop, "padding", -1),
        (AutoAugment, "policy", "cifar"),
        (RandAugment, "level", 30),
        (RandAugment, "num_ops", 0),
        (RandAugment, "magnitude", 31),
        (TrivialAugment, "ranges", "narrow"),
        (TrivialAugment, "interpolation", "lanczos"),
        (Cutout, "fill", "grey"),
        (Cutout, "probability", 50),
        (augment.RandomErasing, "scale", (0.5, 0.1)),
        (augment.RandomResizedCrop, "size", (224, 224, 3)),
    ],
)
def test_invalid_argument_error_names_the_argument(layer_class, option, value):
    with pytest.raises(ValueError, match=option):
        layer_class(**{option: value})


@pytest.mark.smoke
@pytest.mark.parametrize("build_layer", [functools.partial(CutMix, num_classes=7), TrivialAugment])
def test_tf_data_map_equals_eager_call(build_layer):
    tf = pytest.importorskip("tensorflow")
    data = {"images": build_noise(7, 8, 8, 3).astype("uint8"), "labels": np.arange(7)}
    batches = tf.data.Dataset.from_tensor_slices(data).batch(4)
    mapped, eager_layer = batches.map(build_layer(seed=0)), build_layer(seed=0)
    assert mapped.element_spec["images"].shape.as_list() == [None, 8, 8, 3]
    actual, inputs = (list(x.repeat(2).as_numpy_iterator()) for x in (mapped, batches))
    assert (actual[0]["images"] != actual[2]["images"]).any()
    for result, batch in zip(actual[:3:2], inputs[:3:2], strict=True):
        expected = to_numpy(eager_layer(batch))
        eager_layer.generator.next()  # for the short batch
        np.testing.assert_array_equal(result["images"], expected["images"])
        np.testing.assert_allclose(result["labels"], expected["labels"], atol=1e-6)


def test_tf_data_accepts_images_of_varying_size():
    tf = pytest.importorskip("tensorflow")
    images = [build_noise(6, 9, 3), build_noise(10, 7, 3)]
    spec = tf.TensorSpec((None, None, 3))
    stream = tf.data.Dataset.from_generator(lambda: images, output_signature=spec)
    for result, image in zip(stream.map(AutoAugment(INVERT)), images, strict=True):
        np.testing.assert_array_equal(result, 255 - image)
