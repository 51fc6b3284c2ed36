"""Connects the default selector's report to a model's state and augmentations."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import Tuned
from keras_selectaugment.augment.base import Augmented, labels_kept
from keras_selectaugment.augment.layouts import infer_axes, to_batch
from keras_selectaugment.augment.pixel_range import to_uint8_range
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.adaptive import report
from keras_selectaugment.selectors.adaptive.report import Strip
from keras_selectaugment.selectors.adaptive.rules import Rule
from keras_selectaugment.selectors.adaptive.selector import Adaptive
from keras_selectaugment.selectors.adaptive.state import AdaptiveState
from keras_selectaugment.tasks import Boxes, Keypoints, Segmentation
from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.movers import Mover
from keras_selectaugment.tasks.multi_head import MultiHead
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.fit.inspection import Inspection
from keras_selectaugment.training.fit.session import FitSession
from keras_selectaugment.training.layout import Layout
from keras_selectaugment.training.network_layers import find_random_layers, measure_layers
from keras_selectaugment.training.preprocessing import build_chains
from keras_selectaugment.training.run_variables import RunVariables

_EXAMPLE_COUNT = 4


def _read_state(inspection: Inspection | None, run: RunVariables) -> tuple[AdaptiveState, Rule]:
    arguments = run.arguments
    if not isinstance(arguments.selector, Adaptive):
        raise ValueError("Only the default selector, 'adaptive', tunes the augmentation.")
    task = inspection.step.task if inspection else None
    rule = arguments.selector.build_rule(arguments.build_action_space(task))
    state = AdaptiveState.from_dict(run.to_numpy())
    settings = state.settings._replace(rate=state.settings.rate * ~rule.is_never)
    return state._replace(settings=settings), rule


def build_tuned_layer(inspection: Inspection | None, run: RunVariables, output_count: int) -> Tuned:
    (state, rule), layer = _read_state(inspection, run), run.arguments.tuned
    if layer is None:
        raise ValueError('Only augmentation="auto" or a Tuned layer is tuned. See report().')
    settings = {
        name: {
            "strength": float(state.settings.strength[index]),
            "rate": float(state.settings.rate[index]),
            "spared": state.settings.get_excluded_classes(index),
        }
        for index, name in enumerate(rule.names)
        if state.settings.rate[index] > 0
    }
    task, target_arguments = run.arguments.task, dict[str, Any]()
    if isinstance(task, Keypoints):
        target_arguments["flip_pairs"] = task.flip_pairs
    elif isinstance(task, Boxes):
        target_arguments["bounding_box_format"] = task.format
    return layer.copy_with_arguments(
        **target_arguments,
        settings=settings,
        always=[name for name in layer.always if name in settings],
        num_classes=output_count if output_count > 1 else None,
        value_range=layer.value_range or run.arguments.value_range,
    )


def build_report(session: FitSession, class_names: Sequence[str] | None) -> report.Report:
    def get_class_name(index: int) -> str:
        return str(index if class_names is None else class_names[index])

    model, run, inspection = session.wrapper, session.run, session.inspection
    result = report.build_report(
        *_read_state(inspection, run),
        run.arguments.get_disabled_reasons(inspection.step.task if inspection else None),
        get_class_name,
        functools.partial(_render_examples, inspection, run.arguments),
    )
    layers = find_random_layers(model.classifier)
    result.network_layers = [report.NetworkLayer(layer.name) for layer in layers]
    if samples := session.layer_samples:
        result.network_layers = [*measure_layers(model, session.step, samples, get_class_name)]
    result.averaging_gain = run.average.gain if run.average else None
    result.lacks_validation = session.holds_out
    return result


def _render_examples(
    inspection: Inspection | None, arguments: Arguments, result: report.Report, images: Any
) -> dict[str, Strip]:
    """Return a strip of `images`: unaugmented, and under each operation in use."""
    task = y = None
    if images is None:
        if inspection is None:
            raise ValueError("A loaded model holds no images: pass some to `plot` as `images`.")
        images, task = inspection.images, inspection.step.task
        y = keras.tree.map_structure(lambda part: part[:_EXAMPLE_COUNT], inspection.targets)
        y = keras.tree.map_structure(ops.convert_to_tensor, y)
    images = ops.convert_to_tensor(np.asarray(images)[:_EXAMPLE_COUNT], "float32")
    data_format = keras.config.image_data_format()
    images = to_batch(images, "BHW" if images.ndim == 3 else infer_axes(images.shape, data_format))
    chains = build_chains(arguments, Layout(tuple(images.shape[1:]), channels_first=False))
    images, pool = chains.base.at_inference(images), arguments.build_pool(chains.members)
    seed, selected = ops.arange(2, dtype="int32"), ops.ones(len(images), "bool")
    targets = _collect_drawn_targets(task, y, images) if task else Targets()
    batches = {"as given": labels_kept(chains.members[0].at_inference(images), *targets)}
    for index, entry in enumerate(result.operations.values()):
        if entry.in_use:
            operation = np.full(len(images), index, "int32")
            if arguments.tuned:
                one_hot = np.eye(len(result.operations), dtype="float32")
                operation = one_hot[operation] * entry.strength
            title = entry.describe_effect()
            batches[title] = pool.apply(images, seed, selected, operation, targets)
    value_range = getattr(arguments.tuned, "value_range", None)
    value_range = value_range or chains.inference_chain.output_spec.value_range
    return {
        title: Strip(
            _join_samples(to_uint8_range(batch.images, value_range)) / 255,
            None if batch.masks is None else _join_samples(batch.masks),
            *_join_coordinates(batch),
        )
        for title, batch in batches.items()
    }


def _collect_drawn_targets(task: Task, y: Any, images: Tensor) -> Targets:
    """Return the coordinates, and the first targets for each pixel if they are classes."""
    collector = Mover(images)
    task.move_targets(y, None, collector)
    tasks = [head.task for head in task.heads] if isinstance(task, MultiHead) else [task]
    first = next((each for each in tasks if each.has_pixel_targets), None)
    masks = collector.arrays["masks"][0] if isinstance(first, Segmentation) else None
    return collector.build_targets()._replace(masks=masks)


def _join_coordinates(batch: Augmented) -> list[np.ndarray]:
    """Return the keypoints and the boxes at their positions in the strip, if there are any."""
    count, _, width, _ = batch.images.shape
    offsets = np.arange(count).reshape(-1, 1, 1) * np.array([width, 0, width, 0])
    arrays = map(ops.convert_to_numpy, (batch.coordinates or ())[:2])
    return [np.concatenate(array + offsets[..., : array.shape[-1]]) for array in arrays]


def _join_samples(batch: Tensor) -> np.ndarray:
    return np.hstack(list(ops.convert_to_numpy(batch)))
