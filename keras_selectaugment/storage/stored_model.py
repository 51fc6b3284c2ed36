"""The methods by which a `SelectAugment` goes to and from files."""

import os
from typing import Any, Self

import keras
import numpy as np

from keras_selectaugment.augment.adapters.function import get_custom_objects
from keras_selectaugment.files import write_atomically
from keras_selectaugment.storage import export, h5_file, migration, model_file
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.fit.session import FitSession
from keras_selectaugment.training.preprocessing import Preprocessing


class StoredModel(keras.Model):
    classifier: keras.Model
    selection: model_file.RunState
    _arguments: Arguments
    _preprocessing: Preprocessing
    _session: FitSession

    def save_policy(self, path: str | os.PathLike) -> None:
        """Write the selector's learned weights to `path`, in NumPy's `.npz` format."""
        name, policy = self._arguments.selector.name, dict[str, Any](self.selection.get_policy())
        if not policy:
            raise ValueError(f"The selector {name!r} learns nothing, so it has no policy.")
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, format=migration.FORMAT, selector=name, **policy)

    def load_policy(self, path: str | os.PathLike, freeze: bool = False) -> None:
        """Load a saved policy, which may have been trained with another network.

        Args:
            path: A file that `save_policy` wrote with the same selector and augmentations.
            freeze: If True, the selector stops learning.
        """
        run, selector = self.selection, self._arguments.selector.name
        try:
            with np.load(path, allow_pickle=False) as file:
                stored = dict(file)
            version, stored_selector = stored.pop("format"), str(stored.pop("selector"))
        except FileNotFoundError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is not a file that save_policy wrote.") from error
        migration.check_format(version, str(path))
        if stored_selector != selector:
            raise ValueError(
                f"{path} holds a policy of the selector {stored_selector!r}, and this model's is "
                f"{selector!r}."
            )
        stored = migration.migrate_state(stored, int(version), run.arguments, is_policy=True)
        expected_shapes = {key: value.shape for key, value in run.get_policy().items()}
        if {key: value.shape for key, value in stored.items()} != expected_shapes:
            raise ValueError(
                f"{path} was trained with other intervals or another number of augmentations."
            )
        for key, variable in run.get_variables().items():
            if key in stored:
                variable.assign(stored[key])
            elif key.endswith(("/moments", "/updates")):
                variable.assign(np.zeros(variable.shape, "float32"))
        run.set_progress(frozen=int(freeze))

    def export(
        self, filepath: str | os.PathLike, format: str = "tf_saved_model", **options: Any
    ) -> None:
        """Export the classifier and its preprocessing, with the arguments of `Model.export`.

        Args:
            filepath: The file or directory to write.
            format: "tf_saved_model", "onnx" or "litert".
            **options: Passed to `keras.Model.export`.
        """
        layout = export.infer_served_layout(self)
        layers = self.classifier, *(stage.layer for stage in self._preprocessing.get_stages(layout))
        # Only TensorFlow's declared runtime has kernels for half precision on a CPU.
        with export.compute_in_float32(*(() if format.endswith("saved_model") else layers)):
            served = export.build_serving_model(self.classifier, self._preprocessing, layout)
            self.write_export(served, os.fspath(filepath), format, **options)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save as `keras.Model.save` does. A legacy `.h5` file holds the classifier alone."""
        with self._session.use_evaluation_weights():
            if h5_file.is_h5(filepath):
                plain = h5_file.build_plain_model(self, self._preprocessing, filepath)
                return plain.save(filepath, *args, **kwargs)
            return super().save(filepath, *args, **kwargs)

    def _check_checkpoints(self, callbacks: list) -> None:
        """Raise now if a `ModelCheckpoint` would fail at the end of the first epoch."""
        for each in callbacks:
            if isinstance(each, keras.callbacks.ModelCheckpoint) and h5_file.is_h5(each.filepath):
                h5_file.build_plain_model(self, self._preprocessing, each.filepath)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with self._session.use_evaluation_weights():
            return super().save_weights(filepath, *args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if h5_file.is_h5(filepath):
            return h5_file.load_weights(self, filepath, *args, **kwargs)
        return super().load_weights(filepath, *args, **kwargs)

    def __deepcopy__(self, memo: dict) -> Self:
        """Copy through a file, as Keras does. A file names its functions, so they are passed on."""
        load, arguments = keras.Model.__reduce__(self)
        with keras.saving.custom_object_scope(get_custom_objects(self._arguments.layers)):
            return load(*arguments)

    def save_own_variables(self, store: Any) -> None:
        model_file.start_saving(store, self)

    def load_own_variables(self, store: Any) -> None:
        model_file.start_loading(store, self)

    def get_build_config(self) -> dict | None:
        if self._session.inspection:
            return {"input_shape": self._session.step.layout.input_shape}
        stored = self._arguments.stored_build_config
        return stored or super().get_build_config() or self.classifier.get_build_config()

    def get_config(self) -> dict[str, Any]:
        parts = {"classifier": self.classifier, **self._arguments.get_config()}
        parts["average_weights"] = self.selection.average_weights
        # Keras hands no build config to a model that is built.
        if self._preprocessing.may_have_stages:
            parts["build_config"] = self.get_build_config()
        return {"name": self.name, **keras.saving.serialize_keras_object(parts)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = keras.saving.deserialize_keras_object(migration.migrate_config(config))
        stored = arguments.pop("build_config", None)
        infers_value_range = arguments.pop("infers_value_range", False)
        model = cls(**arguments)
        model._arguments.infers_value_range = infers_value_range
        model._arguments.stored_build_config = stored
        return model
