"""Every kind of input that `fit` takes, and what it must refuse."""

import keras
import numpy as np
import pytest
import toy

import keras_selectaugment as ksa

X, Y = toy.generate_data(40)
# `linear` at four epochs of four batches of ten samples: floor(10 * step / 16) samples a step.
LINEAR_RATIOS = (np.floor(np.arange(16) * 10 / 16) / 10).reshape(4, 4).mean(axis=1)


def batches(x=X, y=Y, epochs=1):
    for _ in range(epochs):
        yield from ((x[i : i + 10], y[i : i + 10]) for i in range(0, 40, 10))


def dataset(x=X, y=Y):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(10)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return list(batches())[index]


def build_single_use_dataset():
    """Looking at its first batch would use it up, and it knows neither its length nor shapes."""
    tf = pytest.importorskip("tensorflow")
    source = batches(epochs=4)
    spec = tf.TensorSpec((None, None, None, 3), "uint8"), tf.TensorSpec((None,), "int32")
    return tf.data.Dataset.from_generator(lambda: source, output_signature=spec)


INPUTS = {
    "dataset": lambda: {"x": dataset()},
    "infinite": lambda: {"x": dataset().repeat(), "steps_per_epoch": 4},
    "pydataset": lambda: {"x": Batches()},
    "generator": lambda: {"x": batches(epochs=4), "steps_per_epoch": 4},
    "split": lambda: {
        "x": np.concatenate([X, X]),
        "y": np.tile(Y, 2),
        "batch_size": 10,
        "validation_split": 0.5,
    },
}


@pytest.fixture(scope="module")
def trainer():
    """Train one model from the same start on whatever input is given."""
    model = toy.build_wrapper(selector="linear", optimizer=keras.optimizers.SGD(0.05))
    start = model.get_weights()

    def train(**settings):
        model.set_weights(start)
        model.selection.set_progress(step=0)
        ratios = toy.fit_model(model, **{"epochs": 4, **settings})["augment_ratio"]
        return ratios, model.classifier.get_weights()

    return train, train(x=X, y=Y, batch_size=10), start


@pytest.mark.smoke
@pytest.mark.parametrize("kind", INPUTS)
def test_every_input_trains_as_arrays_do(kind, trainer):
    train, (array_ratios, array_weights), _ = trainer
    ratios, weights = train(**INPUTS[kind]())
    toy.assert_same([ratios, array_ratios], [LINEAR_RATIOS, LINEAR_RATIOS], tolerance=1e-6)
    toy.assert_same(weights, array_weights, tolerance=1e-5)


@pytest.mark.core
@pytest.mark.tensorflow
def test_first_batch_of_a_stream_is_not_consumed(trainer):
    train, (_, expected), _ = trainer
    toy.assert_same(
        train(x=build_single_use_dataset(), steps_per_epoch=4)[1], expected, tolerance=1e-5
    )


@pytest.mark.core
def test_unknown_length_is_counted_in_the_first_epoch(trainer):
    ratios, _ = trainer[0](x=dataset().filter(lambda x, y: True))
    np.testing.assert_allclose(ratios, [0.1, *LINEAR_RATIOS[1:]], atol=1e-6)


def test_initial_epoch_continues_the_schedule_and_a_second_fit_restarts_it(trainer):
    np.testing.assert_allclose(
        trainer[0](x=dataset(), initial_epoch=2)[0], LINEAR_RATIOS[2:], atol=1e-6
    )
    np.testing.assert_allclose(trainer[0](x=dataset(), epochs=1)[0], [0.35], atol=1e-6)


@pytest.mark.core
def test_steps_per_execution(trainer):
    _, (_, expected), start = trainer
    model = toy.build_wrapper(
        selector="linear", optimizer=keras.optimizers.SGD(0.05), steps_per_execution=3
    )
    model.set_weights(start)
    np.testing.assert_allclose(
        toy.fit_model(model, dataset(), epochs=4)["augment_ratio"], LINEAR_RATIOS, atol=1e-6
    )
    toy.assert_same(model.classifier.get_weights(), expected, tolerance=1e-5)


def test_train_on_batch():
    assert toy.build_wrapper().train_on_batch(X, Y, return_dict=True)["augment_ratio"] == 1


@pytest.mark.core
def test_stream_of_unknown_rank_trains_as_arrays_do(trainer):
    tf = pytest.importorskip("tensorflow")

    def drop_shapes(x, y):
        return tuple(tf.numpy_function(np.copy, [item], item.dtype) for item in (x, y))

    train, (_, expected), _ = trainer
    toy.assert_same(train(x=dataset().map(drop_shapes))[1], expected, tolerance=1e-5)


def build_any_size_network():
    stack = [keras.layers.Rescaling(1 / 128, -1), keras.layers.GlobalAveragePooling2D()]
    return keras.Sequential([keras.Input((None, None, 3)), *stack, keras.layers.Dense(3)])


@pytest.mark.core
def test_batches_of_several_sizes_are_each_augmented_and_trained_on():
    model = toy.build_wrapper(
        build_any_size_network(), "cutout", optimizer=keras.optimizers.SGD(0.0)
    )
    sizes = [(X[:10, :height, :width], Y[:10]) for height, width in [(8, 8), (5, 6), (8, 8)]]
    expected = []
    for step, (x, y) in enumerate(sizes):
        model.selection.set_progress(step=step)
        expected.append(toy.compute_cross_entropy(y, model(model.select(x, y).images)))
    model.selection.set_progress(step=0)
    loss = toy.fit_model(model, (batch for batch in sizes))["loss"]
    assert loss[0] == pytest.approx(np.mean(expected), rel=1e-5)


class ReadsEntry(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = toy.build_linear()

    def call(self, x):
        return self.inner(x["image"])


def build_named_input_network():
    image = keras.Input(toy.SHAPE, name="image")
    return keras.Model({"image": image}, toy.build_linear()(image))


@pytest.mark.parametrize(
    ("make", "others"),
    [
        pytest.param(ReadsEntry, {}, marks=pytest.mark.core),
        (build_named_input_network, {"id": np.arange(40)}),
    ],
)
def test_images_may_be_an_entry_of_a_dict(make, others, tmp_path):
    tf = pytest.importorskip("tensorflow")
    classifier, x = make(), {"image": X, **others}
    model = toy.build_wrapper(classifier, "cutout", optimizer=keras.optimizers.SGD(0.0))
    images, outputs = model.select(x, Y).images, classifier({"image": X})
    assert (images != X).any()
    logs = toy.fit_model(model, x, Y, batch_size=40, validation_data=(x, Y))
    losses = [
        toy.compute_cross_entropy(Y, item) for item in (classifier({"image": images}), outputs)
    ]
    assert [*logs["loss"], *logs["val_loss"]] == pytest.approx(losses, rel=1e-5)
    assert model.features(x).shape == (40, 192)
    model.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved")).signatures["serving_default"]
    (result,) = served(image=X.astype("float32")).values()
    np.testing.assert_allclose(result, outputs, atol=1e-5)


# On JAX, Keras itself refuses a stream whose labels have the wrong shape.
INVALID_INPUTS = {
    "too high": (X, Y + 1, "3 is out of range.*0 to 2"),
    "negative": (X, Y - 1, "-1 is out of range"),
    "fraction": (X, Y / 2, "0.5 is out of range"),
    "text": (X, np.array(["cat", "dog", "eel"])[Y], "labels are text"),
    "masks": (X, X[..., 0] % 3, r"target of shape|target shape"),
    "boxes": (X, np.ones((40, 4)), r"4 columns.*3 outputs|target shape \(10, 4\)"),
    "dictionary": (
        X,
        {"boxes": np.ones((40, 4)), "classes": Y},
        "variable number of boxes|structure|path",
    ),
    "one-hot for a sparse loss": (
        X,
        np.eye(3)[Y],
        r"Use categorical_crossentropy|target shape \(10, 3\)",
    ),
    "second input": ({"a": X, "b": X}, Y, "Exactly one input|expects 1 |structure"),
    "pixels": (X * 16.0, Y, "value_range"),
}


@pytest.mark.parametrize(
    "stream", [False, pytest.param(True, marks=pytest.mark.core)], ids=["arrays", "stream"]
)
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_bad_input_is_named_before_training(case, stream):
    x, y, message = INVALID_INPUTS[case]
    model = toy.build_wrapper(toy.build_linear(), "cutout")
    before = model.classifier.get_weights()
    with pytest.raises(ValueError, match=message):
        toy.fit_model(model, *([dataset(x, y)] if stream else [x, y]))
    toy.assert_same(model.classifier.get_weights(), before)


def test_bad_arguments_name_the_choices():
    with pytest.raises(ValueError, match=r"'mixpu'.*mixup, cutmix"):
        ksa.SelectAugment(toy.build_linear(), "mixpu")
    with pytest.raises(ValueError, match=r"'best'.*adaptive, paper"):
        ksa.SelectAugment(toy.build_linear(), selector="best")
    with pytest.raises(ValueError, match="0 to 1"):
        ksa.selectors.Fixed(80)
    with pytest.raises(ValueError, match="needs labels"):
        toy.fit_model(toy.build_wrapper(), X)
    with pytest.raises(ValueError, match="no images"):
        toy.fit_model(toy.build_wrapper(), X[:0], Y[:0])
    with pytest.raises(ValueError, match=r"feature_layer='nope'.*conv"):
        toy.fit_model(
            toy.build_wrapper(
                toy.build_convnet(), selector=ksa.selectors.Paper(feature_layer="nope")
            ),
            X,
            Y,
        )
    with pytest.raises(ValueError, match="Unknown augmentation <class"):
        ksa.SelectAugment(toy.build_linear(), ksa.augment.MixUp)
    with pytest.warns(UserWarning, match="from_logits"):
        toy.build_wrapper(loss="sparse_categorical_crossentropy").select(X, Y)
