"""A classifier's scores on a split, and the report of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_selectaugment.analysis.plots import plot_curves
from keras_selectaugment.analysis.report_page import Misclassification, RunReport
from keras_selectaugment.analysis.scores import Scores, compute_mcnemar_p_value
from keras_selectaugment.data import Split, load_evaluation_data, outputs
from keras_selectaugment.data.duplicates import find_matches
from keras_selectaugment.data.sources import format_truncated_list, normalize_name
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.prediction import predict_logits

MAX_MISCLASSIFICATIONS = 24
_LINEAR_HEAD_MESSAGE = (
    "The model is the linear head: the unchanged pretrained network, with a last layer fitted by "
    "logistic regression on images without augmentation."
)
_KEPT_MESSAGES = {
    "probe": "Fine-tuning did not beat the linear head on the validation images, so the model "
    "is the linear head.",
    "earlier": "The added epochs did not improve on the validation images, so the model is the "
    "earlier one.",
}


def score_split(classifier: keras.Model, split: Split) -> Scores:
    """Return the scores of `split`. Only one batch of logits is in memory at a time."""
    parts, offset = [], 0
    for logits in predict_logits(classifier, split.images()):
        parts.append(Scores.from_logits(logits, split.labels[offset : offset + len(logits)]))
        offset += len(logits)
    return Scores.concatenate(parts)


def _describe_accuracy(
    split: Split, scores: Scores, leak_mask: np.ndarray, metric_name: str
) -> Iterator[str]:
    def format_metric(value: float, balanced: bool) -> str:
        low, high = scores.compute_interval(split.groups, balanced)
        return f"{value:.2%} (95% interval {low:.1%} to {high:.1%})"

    group_count = len(np.unique(split.groups))
    groups = f" in {group_count:,} groups" if group_count < len(split) else ""
    class_sizes = np.unique(scores.labels, return_counts=True)[1]
    yield (
        f"{metric_name} {format_metric(scores.accuracy, False)} on {len(split):,} images{groups}. "
        f"Balanced accuracy {format_metric(scores.balanced_accuracy, True)}. "
        f"Always predicting the most frequent class scores {class_sizes.max() / len(split):.1%}, "
        f"or {1 / len(class_sizes):.1%} balanced."
    )
    if leak_mask.any():
        sentence = f"{leak_mask.sum():,} of the images duplicate training or validation images."
        if not leak_mask.all():
            sentence += (
                f" On the others the accuracy is {scores.is_correct[~leak_mask].mean():.2%}."
            )
        yield sentence


def _describe_result(run: Run, scores: Scores) -> Iterator[str]:
    if len(run.class_names) > 100:
        yield f"Top-5 accuracy {scores.in_top_5.mean():.2%}."
    result = run.result
    if "probe_val_accuracy" in result:
        criterion = "balanced accuracy" if run.settings.balance_classes else "accuracy"
        yield (
            f"On the validation images the model has {result['val_accuracy']:.1%}, and the linear "
            f"head that it started from {result['probe_val_accuracy']:.1%}. The one with the "
            f"higher {criterion} is kept."
        )
    if result.get("kept") in _KEPT_MESSAGES:
        yield _KEPT_MESSAGES[result["kept"]]


def _compare_with_baseline(run: Run, split: Split, scores: Scores) -> Iterator[str]:
    baseline_run = Run(run.path / "baseline")
    if baseline_run.trained_epochs != run.trained_epochs:
        return
    baseline = score_split(baseline_run.load_model().classifier, split)
    independent = np.unique(split.groups, return_index=True)[1]
    gained, lost, p_value = compute_mcnemar_p_value(
        scores.is_correct[independent], baseline.is_correct[independent]
    )
    points = 100 * (scores.accuracy - baseline.accuracy)
    yield (
        f"Without augmentation the accuracy is {baseline.accuracy:.2%}. Augmentation "
        f"{'gains' if points >= 0 else 'loses'} {abs(points):.1f} points, which is "
        f"{'beyond' if p_value < 0.05 else 'within'} the noise of these images ({gained} fixed, "
        f"{lost} broken; McNemar's p = {p_value:.2g}). Another seed may differ further."
    )


def build_report(
    run: Run,
    model: keras.Model,
    split: Split,
    leak_mask: np.ndarray,
    data_description: list[str],
    metric_name: str = "Test accuracy",
    scores: Scores | None = None,
) -> RunReport:
    """Return the report on `split`, of which `model` has trained on the samples in `leak_mask`."""
    scores = scores or score_split(model.classifier, split)
    class_names, settings = run.class_names, run.settings
    indices = scores.get_misclassified_indices(MAX_MISCLASSIFICATIONS)
    misclassifications = [
        Misclassification(
            str(split.names[index]),
            class_names[scores.labels[index]],
            class_names[scores.predicted[index]],
            scores.confidence[index],
            pixels,
        )
        for index, pixels in zip(indices, split.take(indices).arrays()[0], strict=True)
    ]
    history = run.history[: run.model_epochs]  # Later epochs trained a model that was discarded.
    selector_report, augmentation = None, _LINEAR_HEAD_MESSAGE
    if history:
        selector_report = model.report(class_names) if settings.selector == "adaptive" else None
        ratio = np.mean([logs["augment_ratio"] for logs in history])
        augmentation = (
            f"The selector {settings.selector!r} gave {ratio:.0%} of the training images the "
            f"augmentation {settings.augmentation!r}."
        )
    network = settings.pretrained or settings.network
    return RunReport(
        title=f"{network} in {normalize_name(run.path.resolve().name)}",
        summary=[
            *_describe_accuracy(split, scores, leak_mask, metric_name),
            *_describe_result(run, scores),
            *_compare_with_baseline(run, split, scores),
        ],
        data_description=data_description,
        scores=scores,
        class_names=class_names,
        misclassifications=misclassifications,
        curves=plot_curves(history) if history else None,
        augmentation=augmentation,
        selector_report=selector_report,
        operations=selector_report.plot(split.sample(4).arrays()[0]) if selector_report else None,
    )


def save_report(report: RunReport, path: Path) -> Path:
    """Write the page, and return its path, which is numbered if `path` holds a user's file."""
    return outputs.save_output(path, lambda target: target.write_text(report.to_html(), "utf-8"))


def evaluate_run(
    run: Run, source: str, output_path: Path | None = None, **layout: Any
) -> tuple[RunReport, Path]:
    """Write the run's report on other data, as `selectaugment evaluate` does. Return it too."""
    path = (output_path or run.path / f"report-{Path(source).resolve().stem}.html").expanduser()
    path = path / "report.html" if path.is_dir() or not path.suffix else path
    if output_path:
        outputs.check_outside(source, path)
        outputs.check_outside(run.settings.data, path)
    model = run.load_model()
    split, notes = load_evaluation_data(source, run.decode_config, run.class_names, **layout)
    leak_mask = np.isin(split.digests, run.training_digests)
    if (signatures := run.training_signatures) is not None:
        leak_mask |= find_matches(split.signatures, signatures, split.labels)
    description = [f"Scored: {normalize_name(source)}", *notes]
    if leak_mask.any():
        listing = format_truncated_list(split.names[leak_mask])
        description.append(f"Duplicates of training or validation images: {listing}.")
    report = build_report(run, model, split, leak_mask, description, "Accuracy")
    return report, save_report(report, path)
