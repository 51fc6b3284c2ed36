"""Inputs and conversions that the tests of `augment` share."""

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.adapters.chains import PixelSpec, build_member_chains
from keras_selectaugment.augment.adapters.function import resolve_layer
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.targets import Targets

SEED = np.array([5, 6], "int32")
HAS_XLA = keras.backend.backend() != "torch"
INVERT = [[("invert", 1, 0), ("invert", 0, 0)]]  # an AutoAugment policy


def to_numpy(structure):
    return keras.tree.map_structure(
        lambda x: None if x is None else ops.convert_to_numpy(x), structure
    )


def build_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape).astype("float32")


def build_constant_images(batch_size, height=4, width=4):
    """Return images in which sample `i` is filled with the value `i`."""
    values = np.arange(batch_size, dtype="float32").reshape(-1, 1, 1, 1)
    return values * np.ones((height, width, 1), "float32")


def build_pool(augmentation, images):
    """Return a `Pool` with one member, for batches like `images`."""
    spec = PixelSpec((0.0, 255.0), images.shape[1:], channels_first=False)
    return Pool(build_member_chains([resolve_layer(augmentation, "augmentation")], spec))


def run_pool(pool, images, masks=None, selected=None):
    selected = np.ones(len(images), bool) if selected is None else selected
    arguments = images, SEED, selected, np.zeros(len(images), "int32")
    masks = None if masks is None else ops.convert_to_tensor(masks)
    return to_numpy(pool.apply(*map(ops.convert_to_tensor, arguments), Targets(masks)))
