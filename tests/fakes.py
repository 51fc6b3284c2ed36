"""Small local data in place of downloads, and helpers for the tests of runs."""

import keras
import numpy as np
from sklearn.datasets import load_digits


def photos(sample_count):
    """Return digits with the shapes and dtypes of CIFAR-10."""
    digits = load_digits()
    x = np.kron(digits.images[:sample_count, ..., None] * 15, np.ones((4, 4, 3)))
    return x.astype("uint8"), digits.target[:sample_count, None].astype("uint8")


def cifar10(patch=setattr):
    patch(keras.datasets.cifar10, "load_data", lambda: (photos(200), photos(50)))


def save_arrays(path, offset=0):
    """Write two separable classes as an .npz. The stored run `run-v1` was trained on these."""
    x = (np.arange(60 * 64).reshape(60, 8, 8) * 37 % 101 + offset).astype("uint8")
    y = np.arange(60) % 2
    x[y == 1] += 100
    np.savez(path, x_train=x[:50], y_train=y[:50], x_test=x[50:], y_test=y[50:])
    return str(path)


def make_data(images, labels, class_count):
    """Return a `Data` whose three splits are all `images`."""
    from keras_selectaugment.data import Data, DecodeConfig, Split

    indices, config = np.arange(len(images)), DecodeConfig(images.shape[1:])
    signatures = np.zeros((len(images), 1))
    split = Split(
        images, labels.astype("int32"), config, indices, indices, signatures, indices, indices
    )
    return Data(split, split, split, [str(index) for index in range(class_count)])


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def train_run(settings, path, **kwargs):
    """Train without the audit, the export and the report, and by default without figures' logs."""
    from keras_selectaugment.runs import Run, execution, plan

    data = plan.load_run_data(settings, run := Run(path))
    settings = plan.apply_plan(settings, data)
    return execution.train_model(settings, run, data, **{"watch": False, **kwargs})


class Interrupt(keras.callbacks.Callback):
    """Interrupts in the middle of the third epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == (2, 1):
            raise KeyboardInterrupt
