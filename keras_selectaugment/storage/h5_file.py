"""Keras's legacy `.h5` format. It cannot be migrated, so it holds the classifier alone."""

import os
from typing import Any

import h5py
import keras

from keras_selectaugment.backend.private import get_compile_arguments
from keras_selectaugment.storage.export import infer_served_layout
from keras_selectaugment.training.preprocessing import Preprocessing


def is_h5(path: Any) -> bool:
    """Return whether Keras takes `path` for a whole model in the legacy format."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    return name.endswith((".h5", ".hdf5")) and not name.endswith(".weights.h5")


def load_weights(model: keras.Model, path: Any, *args: Any, **kwargs: Any) -> None:
    """Load a file of the classifier alone, or of the wrapper's layers, as format 2 wrote it."""
    with h5py.File(path) as file:
        if "selection" not in (groups := file.get("model_weights", {})):
            return model.classifier.load_weights(path, *args, **kwargs)
        stored = {
            name: {key: groups[name][key][()] for key in groups[name].attrs["weight_names"]}
            for name in groups.attrs["layer_names"]
        }
    state = {key.rpartition("/")[2]: value for key, value in stored.pop("selection").items()}
    model.selection.stored_format = 2
    model.selection.load_own_variables(state)
    layers = model.classifier, *getattr(model, "normalizations", ())
    for layer, values in zip(layers, stored.values(), strict=True):
        weights = layer.trainable_weights + layer.non_trainable_weights
        for weight, value in zip(weights, values.values(), strict=True):
            weight.assign(value)


def build_plain_model(model: keras.Model, preprocessing: Preprocessing, path: Any) -> keras.Model:
    """Return a model of the classifier's own layers, compiled as `model` is."""
    classifier = model.classifier
    graph = getattr(classifier, "inputs", None)
    if not graph or preprocessing.modifies_images(infer_served_layout(model)):
        preprocessing_phrase = "the preprocessing outside the classifier"
        unsupported = preprocessing_phrase if graph else "a classifier without a graph"
        raise ValueError(
            f"{path}: the .h5 format cannot hold {unsupported}. Use a name ending in .keras."
        )
    plain = keras.Model(model.input, model.output, name=classifier.name)
    if model.compiled:
        plain.compile(**get_compile_arguments(model) | {"optimizer": model.optimizer})
    return plain
