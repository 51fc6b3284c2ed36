"""Batch sizes, image layouts, pixel ranges and random draws."""

import functools
from fractions import Fraction

import keras
import numpy as np
import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_selectaugment as ksa
from keras_selectaugment.selectors import Fixed


@pytest.mark.parametrize(
    ("ratio", "sample_count", "count"),
    [pytest.param(0.7, 90, 63, marks=pytest.mark.core), (0.53, 100, 53), (1 / 3, 3, 1)],
)
def test_count_is_the_exact_floor(ratio, sample_count, count):
    model = toy.build_wrapper(augmentation=keras.layers.Identity(), selector=Fixed(ratio))
    assert model.select(*toy.generate_data(sample_count)).selected.sum() == count


@functools.cache
def get_model(augmentation, ratio):
    return toy.build_wrapper(toy.build_linear(), augmentation, Fixed(ratio))


@settings(max_examples=8)
@given(
    st.sampled_from([("mixup", 0.6), ("cutmix", 0.35), ("cutout", 0.9)]),
    st.sampled_from([1, 7, 20]),
    st.integers(0, 1000),
)
def test_properties_of_a_selected_batch(setting, sample_count, seed):
    model = get_model(*setting)
    model.selection.set_progress(step=seed)
    x, y = toy.generate_data(sample_count, seed=seed)
    batch = model.select(x, y)
    assert batch.selected.sum() == int(Fraction(str(setting[1])) * sample_count)
    np.testing.assert_array_equal(batch.images[~batch.selected], x[~batch.selected])
    assert 0 <= batch.images.min() <= batch.images.max() <= 255
    if setting[0] == "cutout":
        np.testing.assert_array_equal(batch.labels, y)
    else:
        np.testing.assert_allclose(batch.labels.sum(axis=1), 1, rtol=1e-6)
        np.testing.assert_array_equal(batch.labels[~batch.selected], np.eye(3)[y[~batch.selected]])
    if setting[0] != "cutmix":  # whose box may be empty
        np.testing.assert_array_equal((batch.images != x).any(axis=(1, 2, 3)), batch.selected)


@pytest.mark.parametrize("selector", [pytest.param("paper", marks=pytest.mark.core), "adaptive"])
def test_odd_batch_a_last_batch_of_one_sample_and_then_batches_of_nan(selector):
    model, (x, y) = toy.build_wrapper(toy.build_linear(), "mixup", selector), toy.generate_data(351)
    x, before = x.astype("float32"), model.selection.get_policy()
    toy.fit_model(model, x, y, batch_size=7, epochs=9)
    assert model.selection.get_progress()["step"] == 459
    assert all(np.isfinite(value).all() for value in toy.get_all_variables(model))
    toy.assert_policy_learned(model, before)

    stream = iter([(x[:7], y[:7])] * 2 + [(x[:7] * np.nan, y[:7])] * 28)
    callbacks = [keras.callbacks.TerminateOnNaN()]
    logs = toy.fit_model(model, (batch for batch in stream), callbacks=callbacks)
    assert np.isnan(logs["loss"]).all()
    assert all(np.isfinite(value).all() for value in model.selection.to_numpy().values())


@pytest.mark.slow
def test_compiled_equals_eager():
    final_weights = []
    for eagerly in (False, True):
        keras.utils.set_random_seed(0)
        model = toy.build_wrapper(
            toy.build_linear(),
            ["mixup", "cutout"],
            "paper",
            run_eagerly=eagerly,
            jit_compile=not eagerly,
        )
        toy.fit_model(model, *toy.generate_data(16), batch_size=8)
        final_weights.append(toy.to_numpy(model.classifier.weights))
    toy.assert_same(*final_weights, tolerance=1e-4)


def test_random_numbers_differ_by_step_and_sample_and_follow_the_seed():
    x, y = toy.generate_data(1)
    x, y = x.repeat(16, axis=0), y.repeat(16)
    model = toy.build_wrapper(toy.build_linear(), "cutout")
    first = model.select(x, y).images
    assert len(np.unique(first, axis=0)) > 8
    np.testing.assert_array_equal(
        toy.build_wrapper(toy.build_linear(), "cutout").select(x, y).images, first
    )
    other_seed = ksa.SelectAugment(toy.build_linear(), "cutout", "all", seed=4)
    assert (other_seed.select(x, y).images != first).any()
    model.optimizer.learning_rate = 0.0
    assert len(set(toy.fit_model(model, x, y, batch_size=16, epochs=3)["loss"])) == 3


@pytest.mark.parametrize("shape", [(8, 12), (3, 8, 12)], ids=["grey", "channels first"])
def test_every_layout_is_augmented_as_its_channels_last_form(shape):
    x, y = toy.generate_data(8, shape)

    def last(images):
        return images[..., None] if images.ndim == 3 else np.moveaxis(images, 1, 3)

    model, reference = (
        toy.build_wrapper(toy.build_linear(item.shape[1:]), "cutout", base_augmentation="flipcrop")
        for item in (x, last(x))
    )
    images = model.select(x, y).images
    assert images.shape == x.shape and (images != x).any()
    np.testing.assert_array_equal(last(images), reference.select(last(x), y).images)
    expected = toy.compute_cross_entropy(y, model(images))
    assert toy.fit_model(model, x, y)["loss"][0] == pytest.approx(expected, rel=1e-5)


def test_five_channels_are_no_other_layout():
    x, y = toy.generate_data(8, (8, 12, 5))
    changed = toy.build_wrapper(toy.build_linear((8, 12, 5)), "cutout").select(x, y).images != x
    assert changed.any(axis=(1, 2)).all() and not changed.all(axis=(1, 2)).any()


@pytest.mark.slow
def test_pixels_on_another_scale_get_the_same_augmentation():
    x, y = toy.generate_data(8)
    expected = toy.build_wrapper(toy.build_linear(), "autoaugment").select(x, y).images
    scaled = toy.build_wrapper(toy.build_linear(), "autoaugment", value_range=(-1, 1)).select(
        x / 127.5 - 1, y
    )
    assert (expected != x).any()
    np.testing.assert_allclose((scaled.images + 1) * 127.5, expected, atol=1.01)


def test_mixing_takes_standardised_pixels_as_they_are():
    x, y = toy.generate_data(8)
    batch = toy.build_wrapper().select((x - 100.0) / 50, y)
    np.testing.assert_allclose(
        batch.images * 50 + 100, toy.build_wrapper().select(x, y).images, atol=1e-3
    )


@pytest.mark.parametrize(
    "policy", ["mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.slow)]
)
def test_half_precision_keeps_labels_and_policies_in_float32(policy):
    keras.config.set_dtype_policy(policy)
    x, y = toy.generate_data(4, (256, 256, 1))
    pooled = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.GlobalMaxPooling2D(),
        keras.layers.Dense(3),
    ]
    classifier = keras.Sequential([keras.Input(x.shape[1:]), *pooled])
    keras.config.set_dtype_policy("float32")
    model = toy.build_wrapper(classifier, "cutmix", "online_rl")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == (
        policy == "mixed_float16"
    )
    np.testing.assert_allclose(model.select(x, y).labels.sum(axis=1), 1, rtol=1e-6)
    logs = toy.fit_model(model, x, y, batch_size=4, epochs=2)
    assert np.isfinite(list(logs.values())).all()
    assert {variable.dtype for variable in model.selection.values} == {"float32"}
    assert model.selection.to_numpy()["rows_actor/updates"] == 2
