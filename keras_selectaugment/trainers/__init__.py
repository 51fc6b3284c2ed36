"""How each backend runs the step. `Trainer` and `StepContext` are those of the active backend."""

import keras

if keras.backend.backend() == "tensorflow":
    from keras_selectaugment.trainers.tensorflow_trainer import StepContext, Trainer
elif keras.backend.backend() == "jax":
    from keras_selectaugment.trainers.jax_trainer import StepContext, Trainer  # type: ignore[assignment]
elif keras.backend.backend() == "torch":
    from keras_selectaugment.trainers.torch_trainer import StepContext, Trainer  # type: ignore[assignment]
else:
    raise ImportError(
        f"keras-selectaugment does not run on the {keras.backend.backend()!r} backend. "
        "Set KERAS_BACKEND to 'tensorflow', 'jax' or 'torch' before you import Keras."
    )

__all__ = ["StepContext", "Trainer"]
