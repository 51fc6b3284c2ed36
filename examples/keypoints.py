"""Locate two eyes. They move with the image, and a flip swaps the left one with the right one."""

import keras
import numpy as np
from keras import layers

import keras_selectaugment as ksa

SIZE = 32


def main():
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    points = generator.uniform(8, SIZE - 8, (160, 1, 2)) + np.array([[-4, 0], [4, 0]])
    centers = np.stack(np.meshgrid(np.arange(SIZE), np.arange(SIZE)), axis=-1) + 0.5
    distances = np.linalg.norm(centers - points[:, :, None, None], axis=-1).min(axis=1)
    images = (150 * (distances < 2) + generator.uniform(0, 100, distances.shape))[..., None]
    network = keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 1)),
            layers.Rescaling(1 / 128, -0.4),
            layers.Conv2D(8, 3, 2, activation="relu"),
            layers.Flatten(),
            layers.Dense(4),
            layers.Reshape((2, 2)),
        ]
    )
    model = ksa.SelectAugment(network, task=ksa.tasks.Keypoints([(0, 1)], is_relative=True))
    model.compile("adam", "mae")
    model.fit(images, points / SIZE, epochs=30, validation_split=0.4, verbose=0)
    print(model.report())
    model.report().plot().savefig("keypoints.png")


if __name__ == "__main__":
    main()
