"""What `SelectAugment` forwards to the classifier, so that a script written for it still works."""

import contextlib
from typing import Any

import keras

from keras_selectaugment.backend import private
from keras_selectaugment.training.arguments import has_custom_step


def _build_property(name: str) -> property:
    def get_attribute(self: "ClassifierProxy") -> Any:
        if name in ("input", "output") and isinstance(self.classifier, keras.Sequential):
            return getattr(self.classifier, name + "s")[0]  # a Sequential has only the lists
        return getattr(self.classifier, name)

    return property(get_attribute, doc=f"The classifier's `{name}`.")


class ClassifierProxy(keras.Model):
    """Answers for the classifier. `variables` also lists the selector's, as the trainers need."""

    classifier: keras.Model
    _known_compilation: object = None  # the classifier's, when the wrapper was last compiled
    # Keras derives `count_params`, `get_weights` and `set_weights` from `weights`.
    input, output, layers, weights = map(_build_property, ("input", "output", "layers", "weights"))

    def __getattr__(self, name: str) -> Any:
        """Return a public attribute that only the classifier has, such as `inputs`."""
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)  # PyTorch keeps a model's layers behind this method
        if name.startswith("_") or name == "classifier":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.classifier, name)

    @property
    def metrics(self) -> list[keras.Metric]:
        if has_custom_step(self.classifier):
            return [*self.classifier.metrics, self.epoch_logs]
        return super().metrics

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """Return a layer of the classifier, or the classifier itself if `name` is its name."""
        if name == self.classifier.name and name not in {layer.name for layer in self.layers}:
            return self.classifier
        return self.classifier.get_layer(name, index)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Print the classifier's summary."""
        self.classifier.summary(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile as `keras.Model.compile` does.

        A classifier with its own step is compiled itself, with the arguments of its `compile`.
        """
        if has_custom_step(self.classifier):
            self.classifier.compile(*args, **kwargs)
            self.adopt_compilation()
        else:
            super().compile(*args, **kwargs)
            self._known_compilation = private.get_compile_record(self.classifier)

    def adopt_compilation(self) -> None:
        """Take the classifier's optimizer, loss and metrics, if it was compiled more recently."""
        record = private.get_compile_record(self.classifier)
        if record is self._known_compilation:
            return
        self._known_compilation = record
        # A custom `compile` may call `super().compile()` first and set these afterwards.
        names = "optimizer", "jit_compile", "run_eagerly", "steps_per_execution"
        settings = {name: getattr(self.classifier, name) for name in names}
        super().compile(**private.get_compile_arguments(self.classifier) | settings)
        if has_custom_step(self.classifier):
            private.share_compiled_objects(self.classifier, self)

    def get_compile_config(self) -> dict:
        is_adopted = self.compiled and self.optimizer is getattr(self.classifier, "optimizer", None)
        is_stored_by_classifier = is_adopted and has_custom_step(self.classifier)
        return {} if is_stored_by_classifier else super().get_compile_config()

    def compile_from_config(self, config: dict) -> None:
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))
            if self.optimizer and self.built:
                self.optimizer.build(self.trainable_variables)
