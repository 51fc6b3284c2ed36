"""`SelectAugment`: a classifier that chooses what to augment while Keras trains it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import Tuned
from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.backend.private import call_compute_loss, copy_training_argument
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors import Selector
from keras_selectaugment.selectors.adaptive.report import Report
from keras_selectaugment.storage import model_file
from keras_selectaugment.storage.stored_model import StoredModel
from keras_selectaugment.tasks.base import MixedTargets, Task, build_metric_inputs
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.tasks.losses import compute_mixed_loss
from keras_selectaugment.trainers import StepContext, Trainer
from keras_selectaugment.trainers.proxy import ClassifierProxy
from keras_selectaugment.training import reporting
from keras_selectaugment.training.arguments import Arguments, check_classifier, has_custom_step
from keras_selectaugment.training.features import find_feature_source
from keras_selectaugment.training.fit import inputs
from keras_selectaugment.training.fit.inspection import inspect_batches
from keras_selectaugment.training.fit.session import FitSession
from keras_selectaugment.training.layout import infer_layout, infer_layout_from_shapes
from keras_selectaugment.training.preprocessing import Preprocessing
from keras_selectaugment.training.run_variables import EpochLogs
from keras_selectaugment.training.step import StepCache


class Selection(NamedTuple):
    """What a training step would make of a batch."""

    images: np.ndarray  # float32, as the classifier gets them
    labels: Any  # moved with the images; if the augmentation mixes them, one column per output
    selected: np.ndarray  # one bool per sample


@keras.saving.register_keras_serializable("keras_selectaugment")
class SelectAugment(ClassifierProxy, StoredModel, Trainer):
    """Wraps a network whose input is images. Compile it and fit it as you would the network.

    Args:
        classifier: The Keras model to train: for classification, regression or segmentation, with
            any number of outputs, and one input that is a batch of images.
        augmentation: "auto", under which the default selector finds its own recipe; "mixup",
            "cutmix", "cutout", "autoaugment", "randaugment", "trivialaugment"; a layer from
            `ksa.augment`, `keras.layers` or `keras_cv.layers`; or a function of a batch. A
            `Sequential` or `Pipeline` is applied in order, and what its layers do in inference is
            done to every image. A list is a pool, from which each sample gets one member.
        selector: One of `ksa.selectors.NAMES`, or an object from `ksa.selectors`.
        base_augmentation: Applied to every training sample before selection. It may set the size.
        value_range: The pixel values of black and white, or one of each for each channel. By
            default, the standard scales are recognized from the data.
        seed: Of the selector and the augmentations. By default, `keras.utils.set_random_seed`'s.
        average_weights: Whether validation, callbacks and the finished model get averaged weights
            and current batch-normalization statistics. By default, only under the default selector.
        task: What the targets are: an object from `ksa.tasks`, or a dict of them by output name. By
            default it is inferred. Keypoints and boxes move with the image only if declared.
    """

    def __init__(
        self,
        classifier: keras.Model,
        augmentation: Any = "auto",
        selector: str | Selector = "adaptive",
        base_augmentation: Any = None,
        value_range: ValueRange | None = None,
        seed: int | None = None,
        average_weights: bool | None = None,
        task: Task | dict[str, Task] | None = None,
        **kwargs: Any,
    ) -> None:
        check_classifier(classifier)
        super().__init__(**{"dtype": classifier.dtype_policy, "autocast": False, **kwargs})
        self.classifier = classifier
        self._takes_training = copy_training_argument(classifier, self)
        self._arguments = arguments = Arguments(
            classifier, augmentation, selector, base_augmentation, value_range, seed, task
        )
        self._preprocessing = Preprocessing(classifier, arguments)
        self.selection = model_file.RunState(arguments, average_weights, self.build_backend())
        self.epoch_logs = EpochLogs(self.selection.keys)
        self.extra_log_names = self.epoch_logs.names
        self._session = FitSession(self, StepCache(arguments))
        if arguments.normalizations:
            self.normalizations = arguments.normalizations  # so that their statistics are saved
        self.built = classifier.built
        self.adopt_compilation()

    def train_step(self, *arguments: Any) -> Any:
        """Augment one batch, and pass it to Keras's own step."""
        context = StepContext(self, *arguments)  # the backend's batch and variables
        step, run, classify = context.step, self.selection, context.classify
        stored, progress = run.read_state(context.read), context.read(run.progress)

        batch, state = step.prepare_batch(stored, context.data, progress, classify, context.replica)
        choice, state = step.select(state, batch)
        augmented, probed = step.augment(batch, choice)
        state = step.learn(state, batch, choice, probed, classify)

        images = step.layout.get_images(context.data[0])
        assignments = run.finish_step(progress, stored, state)
        context.assign(assignments + self.epoch_logs.add_step(context.read, images, choice, state))
        return context.run_train_step(step.build_keras_data(batch, augmented))

    @property
    def selector(self) -> Selector:
        return self._arguments.selector

    @property
    def selector_parameters(self) -> int:
        """The number of weights in the selector's actors and critics."""
        policy = self.selection.get_policy()
        return sum(value.size for key, value in policy.items() if key.endswith("/weights"))

    def build(self, input_shape: Any) -> None:
        if not self.classifier.built:
            layout = infer_layout_from_shapes(self.classifier, input_shape)
            with self.open_variable_scope():
                images = ops.zeros((1, *layout.shape))
                self.call(layout.build_inputs(images, lambda spec: ops.zeros((1, *spec.shape))))

    def call(self, x: Any, training: bool | None = None) -> Tensor:
        if self._takes_training and training is None:
            training = False  # otherwise Keras's random layers in the classifier would augment
        return self.classifier(self._preprocessing(x), training=training)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if has_custom_step(self.classifier):
            arguments = self._preprocessing(x), y, y_pred, sample_weight
            return call_compute_loss(self.classifier, *arguments, training=training)
        if not isinstance(y, MixedTargets):
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        if y.sources.shape[1] == 1 and y.replica_weight is None:
            return super().compute_loss(x, y.y, y_pred, sample_weight, training)
        return compute_mixed_loss(self, self._session.step.task, y, y_pred, sample_weight)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict:
        if has_custom_step(self.classifier):
            return self.classifier.compute_metrics(self._preprocessing(x), y, y_pred, sample_weight)
        if not isinstance(y, MixedTargets):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        logs = super().compute_metrics(x, *build_metric_inputs(y, y_pred, sample_weight))
        return logs | self.epoch_logs.compute_means()

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Train as `keras.Model.fit` does. The default selector also uses the validation data."""
        self.adopt_compilation()
        if not self.compiled:
            raise ValueError("You must call `compile()` before calling `fit()`.")
        fit_kwargs = inputs.bind_arguments(super().fit, args, kwargs)
        self._session = FitSession(self, self._session.cache, self._session.inspection)
        with self._session.prepare_fit(fit_kwargs) as prepared_kwargs:
            self._check_checkpoints(inputs.get_callbacks(fit_kwargs))
            return super().fit(**prepared_kwargs)

    # Inspection.

    def report(self, class_names: Sequence[str] | None = None) -> Report:
        """Return what the default selector chose and why. Print it, or call its `plot`.

        Args:
            class_names: A name for each class index. Several heads count on, in output order.
        """
        return reporting.build_report(self._session, class_names)

    def tuned(self) -> Tuned:
        """Return a copy of the `Tuned` layer with its settings before the cool-down."""
        if inspection := self._session.inspection:  # the layer needs the count to mix class indices
            task = inspection.step.task
            output_count = task.output_count if isinstance(task, Classification) else 1
        else:
            shapes = getattr(self, "output_shape", ())
            output_count = shapes[1] if isinstance(shapes, tuple) and len(shapes) == 2 else 1
        return reporting.build_tuned_layer(inspection, self.selection, output_count)

    def select(self, x: Any, y: Any) -> Selection:
        """Return what a training step would make of this batch now. Changes no state.

        Args:
            x: One batch of inputs, as `fit` takes them.
            y: Its targets.
        """
        x, y, read = inputs.convert_to_array(x), inputs.convert_to_array(y), ops.convert_to_tensor
        run, session = self.selection, self._session
        is_untrained = run.get_progress()["step"] == 0
        step = inspect_batches(
            self, session.cache, [(x, y)], session.announce, may_change_range=is_untrained
        ).step
        x = step.layout.pack_inputs(read(step.layout.get_images(x), "float32"), x)
        data = keras.tree.map_structure(read, x), keras.tree.map_structure(read, y), None
        classify = step.build_classify(self.build_inference_function(read))
        batch, state = step.prepare_batch(run.read_state(), data, read(run.progress), classify, 0)
        choice, _ = step.select(state, batch)
        augmented, _ = step.augment(batch, choice)
        _, targets, _ = step.build_keras_data(batch, augmented)
        images = step.layout.from_canonical(augmented.images)
        is_mixed = step.mixes_labels or ops.min(ops.max(targets.shares, axis=1)) < 1
        labels = step.task.mix_targets(targets) if is_mixed else targets.y
        selection = Selection(images, labels, choice.selected)
        return keras.tree.map_structure(ops.convert_to_numpy, selection)

    def features(self, x: Any, batch_size: int = 128) -> np.ndarray:
        """Return the deep features of `x`, averaged over space: `(samples, channels)`.

        Args:
            x: Inputs, as `predict` takes them.
            batch_size: The number of samples in one forward pass.

        Returns:
            The float32 input of the last layer with weights, or the output of `feature_layer`.
        """
        layout = infer_layout(self.classifier, x)
        self.build(layout.input_shape)
        images, x = layout.get_images(x), layout.select_inputs(x)

        def slice_inputs(start: int, count: int) -> Any:
            return keras.tree.map_structure(lambda array: array[start : start + count], x)

        source = find_feature_source(self, slice_inputs(0, 1), self.selector.feature_layer)
        batches = (slice_inputs(start, batch_size) for start in range(0, len(images), batch_size))
        forward = functools.partial(self.__call__, training=False)
        features = (source.extract_features(forward, batch)[1] for batch in batches)
        return np.concatenate(list(map(ops.convert_to_numpy, features)))
