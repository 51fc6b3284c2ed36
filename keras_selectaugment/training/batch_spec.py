"""The static properties of a classifier and its data, inferred from one batch."""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.inference import infer_task
from keras_selectaugment.tasks.movers import Mover
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.features import FeatureSource, find_feature_source
from keras_selectaugment.training.layout import Layout
from keras_selectaugment.training.preprocessing import Chains, build_chains

_STEP_METHODS = "train_step", "test_step", "compute_loss", "compute_metrics"


class BatchSpec(NamedTuple):
    """Everything that is fixed when a step is traced."""

    layout: Layout
    chains: Chains
    task: Task
    feature_source: FeatureSource | None  # for selectors that probe each batch

    def resize(self, arguments: Arguments, shape: tuple) -> "BatchSpec":
        """Return the spec for images of another `shape` in the same stream."""
        layout = self.layout._replace(shape=shape)
        return self._replace(layout=layout, chains=build_chains(arguments, layout))


def has_custom_step(classifier: keras.Model) -> bool:
    """Return whether `classifier` overrides a part of Keras's training or test step."""
    return any(
        getattr(type(classifier), name) is not getattr(keras.Model, name) for name in _STEP_METHODS
    )


def infer_batch_spec(
    model: keras.Model, arguments: Arguments, layout: Layout, x: Any, y: Any
) -> BatchSpec:
    """Return the spec of a few inputs `x` and all targets `y`, or raise `ValueError`."""
    chains, selector = build_chains(arguments, layout), arguments.selector
    x = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
    task = infer_task(
        model, y, model(x, training=False), layout.canonical_shape[:2], arguments.task
    )
    _check_targets_stay_aligned(task, y, chains, layout)
    if has_custom_step(model.classifier):
        task = dataclasses.replace(task, loss_kind="batch", can_mix=False)
    elif layout.other_inputs:  # a float input may be a category, which must not be interpolated
        task = dataclasses.replace(task, can_mix=False)
    if not selector.probes_each_batch:
        return BatchSpec(layout, chains, task, None)
    return BatchSpec(layout, chains, task, find_feature_source(model, x, selector.feature_layer))


def _check_targets_stay_aligned(task: Task, y: Any, chains: Chains, layout: Layout) -> None:
    """`evaluate` reads the targets and other inputs as they are, so no pixel may move."""
    first = keras.tree.map_structure(lambda targets: keras.ops.convert_to_tensor(targets[:1]), y)
    collector = Mover(keras.ops.zeros((1, *layout.canonical_shape)))
    task.move_targets(first, None, collector)
    if not (collector.arrays or any(spec.is_aligned for spec in layout.other_inputs)):
        return
    height, width, _ = layout.canonical_shape
    positions = np.arange(height * width, dtype="float32").reshape(1, height, width, 1)
    moved = chains.inference_chain.masks_at_inference(keras.ops.convert_to_tensor(positions))
    if not np.array_equal(keras.ops.convert_to_numpy(moved), positions):
        raise ValueError(
            "The augmentation crops or resizes images in inference, so they would not match "
            "their masks, coordinates or aligned inputs. Crop or resize in the input pipeline."
        )
