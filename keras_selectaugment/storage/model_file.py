"""The layout of `.keras` and `.weights.h5` files.

The classifier's weights and the optimizer are where Keras stores them for the classifier alone, so
`classifier.load_weights` reads the file without this package. The rest is in one extra group.
"""

import functools
from typing import Any

import keras
import numpy as np

from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.backend.private import redirect_store
from keras_selectaugment.selectors import Adaptive
from keras_selectaugment.storage import migration
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.run_variables import PROGRESS_FIELDS, RunVariables
from keras_selectaugment.training.weight_average import WeightAverage

_GROUP = "select_augment"
_AVERAGE = "weight_average_"  # the prefix of the keys of `WeightAverage.to_dict`


class RunState(RunVariables):
    """The run's variables, stored by name."""

    stored_format = migration.FORMAT  # of the file that is being loaded

    def __init__(self, arguments: Arguments, average_weights: bool | None, access: Backend) -> None:
        super().__init__(arguments)
        if average_weights not in (None, True, False):
            raise build_argument_error("average_weights", "True, False or None", average_weights)
        self.average_weights, self._access = average_weights, access
        if average_weights is None:
            average_weights = isinstance(arguments.selector, Adaptive)
        self.average = WeightAverage(access.model.classifier) if average_weights else None

    def save_own_variables(self, store: Any) -> None:
        for key, value in (self.average.to_dict(self._access) if self.average else {}).items():
            store[_AVERAGE + key] = value
        store["clock"] = self.progress
        for variable in self.values:
            store[variable.name] = variable

    def load_own_variables(self, store: Any) -> None:
        if not store.keys():  # the file of a plain network leaves the selector as it is
            return
        keys = {variable.name: key for key, variable in self.get_variables().items()}
        average = {name for name in store.keys() if name.startswith(_AVERAGE)}  # noqa: SIM118
        names, expected = set(store.keys()) - {"clock", *average}, self.to_numpy()
        stored = {keys.get(name, name): np.asarray(store[name]) for name in names}
        stored = migration.migrate_state(stored, self.stored_format, self.arguments)
        if {k: v.shape for k, v in stored.items()} != {k: v.shape for k, v in expected.items()}:
            raise ValueError(
                "These weights were saved with another selector or pool of augmentations. To take "
                "the classifier's weights alone, call `model.classifier.load_weights`."
            )
        progress = np.asarray(store["clock"]).tolist()
        self.set_progress(**dict(zip(PROGRESS_FIELDS, progress, strict=False)))
        for key, variable in self.get_variables().items():
            variable.assign(stored[key].astype(variable.dtype))
        # Keras loads attributes in alphabetical order, so the classifier is already loaded.
        if self.average:
            values = {name.removeprefix(_AVERAGE): np.asarray(store[name]) for name in average}
            self.average.load_dict(self._access, values)


def start_saving(store: Any, model: keras.Model) -> None:
    """Write the root of the file and the header, and redirect what Keras writes after them."""
    model.classifier.save_own_variables(store)
    header = store.make(_GROUP)
    header["format"] = np.array(migration.FORMAT)
    for index, variable in enumerate(_get_seed_states(model.classifier)):
        header[f"seed_{index}"] = variable
    is_shared = getattr(model.classifier, "optimizer", None) is getattr(model, "optimizer", None)
    redirect_store(store, lambda path: None if path == "classifier" else _map_path(path, is_shared))


def start_loading(store: Any, model: keras.Model) -> None:
    """Read the header, and redirect what Keras reads after it. A plain network's file has none."""
    has_root_header = "format" in store.keys()  # noqa: SIM118 (the store is not a mapping)
    header = store if has_root_header else store.get(_GROUP)
    if header.keys():
        model.selection.stored_format = int(header["format"][()])
        migration.check_format(model.selection.stored_format, "This model file")
        for index, variable in enumerate(_get_seed_states(model.classifier)):
            variable.assign(np.asarray(header[f"seed_{index}"]).astype(variable.dtype))
    is_shared = getattr(model.classifier, "optimizer", None) is getattr(model, "optimizer", None)
    if has_root_header:
        is_shared = is_shared and bool(store.get("optimizer").keys())
        redirect_store(store, functools.partial(migration.migrate_path, is_shared=is_shared))
    else:
        is_shared = is_shared or not store.get(f"{_GROUP}/classifier/optimizer").keys()
        redirect_store(store, functools.partial(_map_path, is_shared=is_shared))


def _map_path(path: str, is_shared: bool) -> str:
    """Return the place in the file of the wrapper's attribute at `path`.

    `is_shared` is False if the classifier has an optimizer other than the wrapper's.
    """
    attribute, _, inner_path = path.partition("/")
    if attribute == "classifier" and (is_shared or inner_path.partition("/")[0] != "optimizer"):
        return inner_path
    return path if attribute == "optimizer" else f"{_GROUP}/{path}"


def _get_seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """Return the states of the seed generators in `layer`, which Keras does not save."""
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]
