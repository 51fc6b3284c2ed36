"""Images and labels in any of the usual array layouts."""

import keras
import numpy as np

from keras_selectaugment.augment.layouts import infer_axes, to_batch
from keras_selectaugment.rng import Tensor


def to_channels_last(x: Tensor, data_format: str | None = None) -> np.ndarray:
    """Return a batch of images as `(N, H, W, C)`. By default they are in Keras's data format."""
    if len(x.shape) not in (3, 4):
        raise ValueError(f"Images must have shape (N, H, W) or (N, H, W, C), not {x.shape}.")
    data_format = data_format or keras.config.image_data_format()
    return np.asarray(to_batch(x, "BHW" if len(x.shape) == 3 else infer_axes(x.shape, data_format)))


def to_single_labels(y: np.ndarray, name: str = "The labels") -> np.ndarray:
    """Return `(N,)` integers or names for labels that are `(N,)`, `(N, 1)` or one-hot."""
    y = np.asarray(y)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "buif" and np.allclose(y.sum(axis=1), 1, atol=0.01):
        y = y.argmax(axis=1)
    if y.ndim == 1 and y.dtype.kind in "SUO":
        return np.char.decode(y.astype("S")) if y.dtype.kind == "S" else y.astype(str)
    if y.ndim != 1 or not (np.isfinite(y).all() and (y == np.round(y)).all()):
        raise ValueError(
            f"{name} ({y.dtype}, shape {y.shape}) must give one class for each image: "
            "integers, names or one-hot vectors, and not fractions."
        )
    return y.astype("int64")
