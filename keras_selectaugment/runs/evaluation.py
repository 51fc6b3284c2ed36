"""The report of a run, on its own data or on other data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_selectaugment.analysis.plots import plot_curves
from keras_selectaugment.analysis.report_page import Mistake, RunReport
from keras_selectaugment.analysis.scores import BaseScores, compute_sign_test
from keras_selectaugment.data import Split, load_evaluation_data, outputs
from keras_selectaugment.data.duplicates import find_matches
from keras_selectaugment.data.sources import format_truncated_list, normalize_name
from keras_selectaugment.runs import inference
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.text import format_count

MAX_MISTAKES = 24
_LINEAR_HEAD_MESSAGE = (
    "The model is the linear head: the unchanged pretrained network, with a last layer fitted by "
    "ridge regression on images without augmentation."
)
_KEPT_MESSAGES = {
    "probe": "Fine-tuning did not beat the linear head on the validation images, so the model "
    "is the linear head.",
    "earlier": "The added epochs did not improve on the validation images, so the model is the "
    "earlier one.",
    "trained": "Training improved on the validation images, so the model is the trained one.",
}

type Scored = tuple[BaseScores, np.ndarray | None]  # and which of the samples are unknown


def score_run(run: Run, split: Split, model: keras.Model | None = None) -> Scored:
    network = inference.build_network((model or run.load_model()).classifier)
    return inference.score_split(network, run.task, split, run.references)


def load_scores(run: Run, split: Split, model: keras.Model | None = None) -> Scored:
    """Return the scores that `run` has stored, which formats 1 to 4 must compute from `split`."""
    if not (arrays := run.read_arrays("scores")):
        return score_run(run, split, model)
    unknown_mask = arrays.pop("unknown")
    return run.task.scores_type(**arrays), unknown_mask


def _format_metric(scores: BaseScores, mask: Any = slice(None)) -> str:
    subset = type(scores)(*(field[mask] for field in vars(scores).values()))
    value = next(iter(subset.metrics.values()))
    return f"the {scores.metric_name} is {value:{scores.metric_format}}"


def _describe_scores(
    split: Split, scored: Scored, leak_mask: np.ndarray, prefix: str, variance_factor: float
) -> Iterator[str]:
    (scores, unknown_mask), group_count = scored, len(np.unique(split.groups))
    samples = format_count(len(split), "image")
    samples += f" in {format_count(group_count, 'group')}" * (group_count < len(split))
    description = scores.describe(split.groups, samples, variance_factor)
    headline = f"{prefix}{scores.metric_name} {description}"
    yield headline[0].upper() + headline[1:]
    for mask, text in (
        (leak_mask, "duplicate training or validation images"),
        (unknown_mask, "are flagged as unknown"),
    ):
        if mask is not None and mask.any():
            others = "" if mask.all() else f" On the others {_format_metric(scores, ~mask)}."
            yield f"{mask.sum():,} of the images {text}.{others}"


def _describe_selection(run: Run, split: Split, scores: BaseScores) -> Iterator[str]:
    if run.trained_epochs and (kept := run.result.get("kept")):
        yield _KEPT_MESSAGES[kept]
    baseline_run = Run(run.path / "baseline")
    if not (baseline_run.has_result and baseline_run.trained_epochs == run.trained_epochs):
        return
    baseline, _ = score_run(baseline_run, split)
    independent = np.unique(split.groups, return_index=True)[1]
    gained, lost, p_value = compute_sign_test(*(s.errors[independent] for s in (scores, baseline)))
    yield (
        f"Without augmentation {_format_metric(baseline)}. The difference is "
        f"{'beyond' if p_value < 0.05 else 'within'} the noise of these images ({gained} improved, "
        f"{lost} worsened; the sign test's p = {p_value:.2g}). Another seed may differ further."
    )


def build_report(
    run: Run,
    model: keras.Model,
    split: Split,
    scored: Scored,
    leak_mask: np.ndarray,
    data_description: list[str],
    prefix: str = "",
    variance_factor: float = 1,
) -> RunReport:
    """Return the report on `split`, of which `model` has trained on the samples in `leak_mask`."""
    scores, class_names, settings = scored[0], run.class_names, run.settings
    indices = scores.get_worst_indices(MAX_MISTAKES)
    mistakes = [
        Mistake(str(split.names[index]), *scores.describe_sample(index, class_names), pixels)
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
            *_describe_scores(split, scored, leak_mask, prefix, variance_factor),
            *_describe_selection(run, split, scores),
        ],
        data_description=data_description,
        scores=scores,
        class_names=class_names,
        mistakes=mistakes,
        curves=plot_curves(history) if history else None,
        augmentation=augmentation,
        selector_report=selector_report,
        operations=selector_report.plot(split.sample(4).arrays()[0]) if selector_report else None,
    )


def evaluate_run(
    run: Run, source: str, output_path: Path | None = None, **layout: Any
) -> tuple[RunReport, Path]:
    """Write the run's report on other data, as `selectaugment evaluate` does. Return it too."""
    path = (output_path or run.path / f"report-{Path(source).resolve().stem}.html").expanduser()
    path = path / "report.html" if path.is_dir() or not path.suffix else path
    if output_path:
        outputs.check_outside(source, path)
        outputs.check_outside(run.settings.data, path)
    model, layout["task"] = run.load_model(), run.settings.task or "classification"
    split, notes = load_evaluation_data(source, run.decode_config, run.class_names, **layout)
    leak_mask = np.isin(split.digests, run.training_digests)
    if (signatures := run.training_signatures) is not None:
        leak_mask |= find_matches(split.signatures, signatures, split.labels)
    description = [f"Scored: {normalize_name(source)}", *notes]
    if leak_mask.any():
        listing = format_truncated_list(split.names[leak_mask])
        description.append(f"Duplicates of training or validation images: {listing}.")
    report = build_report(run, model, split, score_run(run, split, model), leak_mask, description)
    return report, outputs.save_text(path, report.to_html())
