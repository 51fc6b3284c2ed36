"""Predict the position of a bar. The default selector finds that mirroring changes it."""

import keras
import numpy as np
from keras import layers

import keras_selectaugment as ksa

SIZE = 16


def main():
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    positions = generator.integers(0, SIZE, 480)
    bars = np.eye(SIZE)[positions][:, None, :, None]
    images = 200 * bars + generator.uniform(0, 55, (len(bars), SIZE, SIZE, 1))
    stack = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(1)]
    model = ksa.SelectAugment(keras.Sequential([keras.Input((SIZE, SIZE, 1)), *stack]))
    model.compile("adam", "mse")
    model.fit(images, positions / SIZE, epochs=30, validation_split=0.25, verbose=0)
    print(model.report())


if __name__ == "__main__":
    main()
