"""Training scripts in the style of keras.io. `wrap` is the one added line.

Each script returns the arrays that it is run for, which depend on every trained weight.
"""

import keras
import numpy as np
import toy
from keras import layers, ops

X, Y = toy.generate_data(24)
X = X.astype("float32")
LOSS = "sparse_categorical_crossentropy"
FIT = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}
VALIDATION = toy.generate_data(8, seed=1)
SCRIPTS = {}


def register_script(script):
    return SCRIPTS.setdefault(script.__name__, script)


def build_features(scale=1 / 255):
    image = keras.Input(toy.SHAPE, name="image")
    maps = layers.Conv2D(4, 3, activation="relu", name="conv")(layers.Rescaling(scale)(image))
    return image, layers.Dense(6, "tanh")(layers.GlobalAveragePooling2D()(maps))


def build_network(scale=1 / 255):
    image, features = build_features(scale)
    return keras.Model(image, layers.Dense(3, "softmax")(features))


@register_script
def fine_tune_in_two_stages(wrap, directory):
    model = wrap(build_network())
    for layer in model.layers[:-1]:
        layer.trainable = False
    model.compile("adam", LOSS)
    model.fit(X, Y, validation_data=VALIDATION, **FIT)
    counts = [len(model.trainable_weights), model.count_params()]
    for layer in model.layers[-3:]:
        layer.trainable = True
    model.compile(keras.optimizers.Adam(1e-4), LOSS)
    model.fit(X, Y, validation_data=VALIDATION, initial_epoch=2, **FIT | {"epochs": 4})
    return [*model.get_weights(), counts, len(model.trainable_weights)]


@register_script
def read_directory_and_scale_to_unit_range(wrap, directory):
    for index, (image, label) in enumerate(zip(X, Y, strict=True)):
        (directory / str(label)).mkdir(exist_ok=True)
        keras.utils.save_img(directory / f"{label}/{index}.png", image, scale=False)
    dataset = keras.utils.image_dataset_from_directory(
        directory, label_mode="categorical", batch_size=8, image_size=(8, 8), seed=1, verbose=False
    )
    model = wrap(build_network(scale=1.0))
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    model.fit(dataset.map(lambda x, y: (x / 255, y)).cache(), epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@register_script
def apply_resnet_preprocessing_in_a_pydataset(wrap, directory):
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            images = X[index::3].copy()
            return keras.applications.resnet50.preprocess_input(images), Y[index::3]

    model = wrap(build_network())
    model.compile("sgd", LOSS)
    model.fit(Batches(), validation_data=Batches(), epochs=2, shuffle=False, verbose=0)
    return [*model.get_weights(), model.evaluate(Batches(), verbose=0)]


@register_script
def train_a_subclassed_vision_transformer(wrap, directory):
    class VisionTransformer(keras.Model):
        def __init__(self):
            super().__init__()
            self.class_token = self.add_weight(shape=(1, 1, 8), initializer="random_normal")
            self.patches = layers.Conv2D(8, 4, 4)
            self.attention = layers.MultiHeadAttention(2, 4, dropout=0.1, seed=0)
            self.output_layer = layers.Dense(3, "softmax")

        def call(self, images):
            tokens = ops.reshape(self.patches(images / 255), (-1, 4, 8))
            query = self.class_token + ops.zeros_like(tokens[:, :1])
            return self.output_layer(self.attention(query, tokens)[:, 0])

    model = wrap(VisionTransformer())
    model.compile(keras.optimizers.AdamW(), LOSS)
    model.fit(X, Y, **FIT)
    model.save_weights(directory / "vit.weights.h5")
    served = VisionTransformer()
    served(X[:1])
    served.load_weights(directory / "vit.weights.h5")
    toy.assert_same(served.get_weights(), model.get_weights())
    return [*served.get_weights(), model.output_layer.kernel]


@register_script
def augment_inside_the_model_and_serve_the_checkpoint(wrap, directory):
    def build_model():
        flip = layers.RandomFlip("horizontal", seed=1)
        return keras.Sequential([keras.Input(toy.SHAPE), flip, build_network()])

    model = wrap(build_model())
    model.compile("adam", LOSS)
    callbacks = [
        keras.callbacks.ModelCheckpoint(directory / "best.keras", save_best_only=True),
        keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True),
    ]
    model.fit(X, Y, validation_split=1 / 3, callbacks=callbacks, **FIT)
    served = build_model()
    served.load_weights(directory / "best.keras")
    toy.assert_same(served.get_weights(), model.get_weights())
    return served.get_weights()


@register_script
def cross_validate_a_compiled_network(wrap, directory):
    def build_model():
        network = build_network()
        network.compile("rmsprop", LOSS, metrics=["accuracy"])
        return wrap(network)

    scores = []
    for fold in range(2):
        model, is_test = build_model(), np.arange(len(X)) % 3 == fold
        model.fit(X[~is_test], Y[~is_test], **FIT)
        scores.append(model.evaluate(X[is_test], Y[is_test], verbose=0))
    return scores


@register_script
def search_with_keras_tuner(wrap, directory):
    import keras_tuner

    def build_model(hp):
        keras.utils.set_random_seed(0)
        model = wrap(build_network())
        model.compile(keras.optimizers.SGD(hp.Choice("rate", [0.01, 0.1])), LOSS)
        return model

    tuner = keras_tuner.GridSearch(build_model, "val_loss", directory=directory)
    tuner.search(X, Y, validation_data=VALIDATION, **FIT)
    return tuner.get_best_models()[0].get_weights()


@register_script
def compute_grad_cam_afterwards(wrap, directory):
    model = wrap(build_network())
    model.compile("adam", LOSS)
    model.fit(X, Y, **FIT)
    explainer = keras.Model(model.inputs, [model.get_layer("conv").output, model.output])
    return explainer([X[:2]])


@register_script
def add_a_tabular_input(wrap, directory):
    (image, features), age = build_features(), keras.Input((1,), name="age")
    output = layers.Dense(3, "softmax")(layers.concatenate([age, features]))
    model = wrap(keras.Model([age, image], output))
    model.compile("adam", LOSS)
    x = [np.linspace(0, 1, len(X))[:, None], X]
    model.fit(x, Y, validation_split=1 / 3, **FIT)
    model.save(directory / "model.keras")
    return [keras.saving.load_model(directory / "model.keras").predict(x, verbose=0)]


@register_script
def train_a_class_head_and_a_regression_head(wrap, directory):
    image, features = build_features()
    heads = [layers.Dense(3, "softmax", name="species"), layers.Dense(1, name="mass")]
    model = wrap(keras.Model(image, [head(features) for head in heads]))
    model.compile(
        "adam",
        loss={"species": LOSS, "mass": "huber"},
        loss_weights={"species": 1.0, "mass": 0.2},
        metrics={"species": "accuracy", "mass": "mae"},
    )
    logs = model.fit(X, {"species": Y, "mass": X.mean((1, 2, 3)) / 50}, **FIT).history
    return [*model.get_weights(), logs["mass_loss"], logs["species_accuracy"]]


@register_script
def distill_with_a_custom_compile_and_compute_loss(wrap, directory):
    class Distiller(keras.Model):
        def __init__(self, student, teacher):
            super().__init__()
            self.student, self.teacher = student, teacher
            teacher.trainable = False

        def compile(self, optimizer, metrics, student_loss, alpha):
            super().compile(optimizer=optimizer, metrics=metrics)
            self.student_loss, self.alpha = student_loss, alpha

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
            divergence = keras.losses.KLDivergence()(self.teacher(x, training=False), y_pred)
            return self.alpha * self.student_loss(y, y_pred) + (1 - self.alpha) * divergence

        def call(self, x):
            return self.student(x)

    model = wrap(Distiller(build_network(), build_network()))
    model.compile("adam", ["accuracy"], keras.losses.get("SparseCategoricalCrossentropy"), 0.3)
    logs = model.fit(X, Y, validation_data=VALIDATION, **FIT).history
    return [*model.student.get_weights(), logs["loss"], logs["val_loss"], logs["accuracy"]]


@register_script
def train_with_sharpness_aware_minimization(wrap, directory):
    import tensorflow as tf

    class SharpnessAware(keras.Model):
        def __init__(self, network):
            super().__init__()
            self.network, self.tracker = network, keras.metrics.Mean(name="sharp_loss")

        def call(self, x):
            return self.network(x)

        def compute_gradients(self, x, y):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x, training=True))
            return loss, tape.gradient(loss, self.trainable_weights)

        def train_step(self, data):
            x, y = data
            _, ascent = self.compute_gradients(x, y)
            for weight, gradient in zip(self.trainable_weights, ascent, strict=True):
                weight.assign_add(0.05 * gradient)
            loss, gradients = self.compute_gradients(x, y)
            for weight, gradient in zip(self.trainable_weights, ascent, strict=True):
                weight.assign_sub(0.05 * gradient)
            self.optimizer.apply(gradients, self.trainable_weights)
            self.tracker.update_state(loss)
            return {"loss": self.tracker.result()}

    model = wrap(SharpnessAware(build_network()))
    model.compile("sgd", LOSS)
    logs = model.fit(X, Y, **FIT).history
    return [*model.get_weights(), logs["loss"]]
