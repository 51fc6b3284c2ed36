"""Segment synthetic shapes with a small network, and print what the default selector chose."""

import keras
import numpy as np
from keras import layers

import keras_selectaugment as ksa

SIZE = 24


def generate_scenes(count, generator):
    """Return noisy images of a disc over a horizon, and masks: 0 sky, 1 ground, 2 disc."""
    rows, columns = np.mgrid[:SIZE, :SIZE]
    horizon, center_y, center_x = generator.uniform(6, SIZE - 6, (3, count, 1, 1))
    masks = np.where(np.hypot(rows - center_y, columns - center_x) < 4, 2, rows > horizon)
    colors = generator.uniform(40, 215, (count, 3, 3))
    images = colors[np.arange(count)[:, None, None], masks]
    return np.clip(generator.normal(images, 15), 0, 255).astype("uint8"), masks.astype("uint8")


def build_network():
    images = keras.Input((SIZE, SIZE, 3))
    fine = layers.Conv2D(16, 3, padding="same", activation="relu")(images / 64 - 2)
    coarse = layers.Conv2D(32, 3, 2, "same", activation="relu")(fine)
    coarse = layers.Conv2D(16, 5, padding="same", dilation_rate=2, activation="relu")(coarse)
    merged = fine + layers.UpSampling2D()(coarse)
    return keras.Model(images, layers.Conv2D(3, 3, padding="same", activation="softmax")(merged))


def main():
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    (images, masks), validation = generate_scenes(128, generator), generate_scenes(96, generator)
    model = ksa.SelectAugment(build_network())
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(images, masks, batch_size=16, epochs=30, validation_data=validation, verbose=0)
    print(model.report(["sky", "ground", "disc"]))


if __name__ == "__main__":
    main()
