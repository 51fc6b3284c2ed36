"""What a run's task determines: its targets, loss, calibration, scores and predictions."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression

from keras_selectaugment import tasks
from keras_selectaugment.analysis import scores
from keras_selectaugment.data.splits import Encoder, Split
from keras_selectaugment.runs.settings import Settings

type Transform = tuple[Any, Any]  # a scale and an offset, for all outputs or for each


class RunTask:
    """Classification, from which the other tasks differ. `names` has one for each output."""

    scores_type: type[scores.BaseScores] = scores.Scores
    declaration: Any = None  # the `task` of `SelectAugment`
    output_name = "probabilities"  # of the exports
    activation = staticmethod(keras.activations.softmax)

    def __init__(self, settings: Settings, names: Sequence[str]) -> None:
        self.settings, self.names = settings, names

    def encode_targets(self, split: Split) -> np.ndarray:
        """Return float32 `(samples, outputs)`."""
        if split.targets is not None:
            return split.targets
        return (split.labels[:, None] == np.arange(len(self.names))).astype("float32")

    def build_encoder(self, train: Split) -> Encoder:
        """Return a function for the targets of `fit`. Keras smooths only one-hot labels."""
        return self.encode_targets if self.settings.label_smoothing else lambda split: split.labels

    def compute_target_transform(self, train: Split) -> Transform:
        """Return the transform from the outputs that `fit` trains to those that are stored."""
        return 1.0, 0.0

    def build_compile_arguments(self) -> dict[str, Any]:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        top_k = keras.metrics.SparseTopKCategoricalAccuracy
        if smoothing := self.settings.label_smoothing:
            loss = keras.losses.CategoricalCrossentropy(True, smoothing)
            top_k = keras.metrics.TopKCategoricalAccuracy
        metrics = ["accuracy", top_k(5, name="top_5_accuracy")]
        return {"loss": loss, "metrics": metrics[: 1 + (len(self.names) > 100)]}

    def compute_weights(self, split: Split) -> np.ndarray:
        if self.settings.balance_classes and split.targets is None:
            return scores.compute_balanced_weights(split.labels)
        return np.ones(len(split))

    def calibrate(self, outputs: np.ndarray, split: Split) -> Transform:
        """Return the transform under which held-out `outputs` best predict `split`."""
        return 1 / scores.fit_temperature(outputs, split.labels, self.compute_weights(split)), 0.0

    def score(self, outputs: np.ndarray, split: Split) -> scores.BaseScores:
        return scores.Scores.from_logits(outputs, split.labels)

    def get_output_unit(self, values: np.ndarray) -> Any:
        """Return the scale on which to compare activated outputs such as `values`."""
        return 1.0

    def list_predictions(self, values: np.ndarray, top_k: int | None) -> Iterator[dict[str, Any]]:
        """Yield the fields of each `Prediction` for one image's activated outputs."""
        for index in np.argsort(-values, kind="stable")[: top_k or 1]:
            yield {"class_name": self.names[index], "probability": float(values[index])}


class MultiLabelTask(RunTask):
    scores_type, declaration = scores.TagScores, tasks.Classification()
    activation = staticmethod(keras.activations.sigmoid)

    def build_encoder(self, train: Split) -> Encoder:
        return self.encode_targets

    def build_compile_arguments(self) -> dict[str, Any]:
        metric = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)
        return {"loss": keras.losses.BinaryCrossentropy(from_logits=True), "metrics": [metric]}

    def calibrate(self, outputs: np.ndarray, split: Split) -> Transform:
        """Platt scaling, pooled over the tags. Two added samples ensure that both values occur."""
        mean, std = outputs.mean(), outputs.std() + 1e-6
        inputs = np.append((outputs - mean) / std, [0, 0])[:, None]
        regression = LogisticRegression().fit(inputs, np.append(split.targets, [0, 1]))
        scale = regression.coef_.item() / std
        return scale, regression.intercept_.item() - scale * mean

    def score(self, outputs: np.ndarray, split: Split) -> scores.BaseScores:
        return scores.TagScores(split.targets, (outputs >= 0).astype("float32"))

    def list_predictions(self, values: np.ndarray, top_k: int | None) -> Iterator[dict[str, Any]]:
        count = top_k or int(np.sum(values >= 0.5))
        return super().list_predictions(values, count) if count else iter([{"class_name": ""}])


class RegressionTask(RunTask):
    """`fit` trains on standardized targets, so that one learning rate suits every unit."""

    scores_type, declaration, output_name = scores.RegressionScores, tasks.Regression(), "values"
    activation = staticmethod(keras.activations.linear)

    def build_encoder(self, train: Split) -> Encoder:
        std, mean = self.compute_target_transform(train)
        return lambda split: (split.targets - mean) / std

    def compute_target_transform(self, train: Split) -> Transform:
        std = train.targets.std(axis=0)
        return np.where(std > 0, std, 1), train.targets.mean(axis=0)

    def build_compile_arguments(self) -> dict[str, Any]:
        return {"loss": "mean_squared_error"}

    def calibrate(self, outputs: np.ndarray, split: Split) -> Transform:
        return 1.0, 0.0

    def score(self, outputs: np.ndarray, split: Split) -> scores.BaseScores:
        return scores.RegressionScores(split.targets, outputs)

    def get_output_unit(self, values: np.ndarray) -> Any:
        return values.std(axis=0) + 1e-3 * np.abs(values).max(axis=0) + 1e-30

    def list_predictions(self, values: np.ndarray, top_k: int | None) -> Iterator[dict[str, Any]]:
        yield {"values": dict(zip(self.names, values.tolist(), strict=True))}


def build_task(settings: Settings, names: Sequence[str]) -> RunTask:
    types = {"multi-label": MultiLabelTask, "regression": RegressionTask}
    return types.get(settings.task or "", RunTask)(settings, names)
