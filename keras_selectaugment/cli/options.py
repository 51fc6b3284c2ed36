"""The command-line options for the fields of `Settings`, shared by all commands."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from keras_selectaugment.runs.settings import AUGMENTATIONS, NETWORKS, PAPER_POOL, Settings
from keras_selectaugment.selectors import NAMES

Out = Annotated[Path, typer.Option(help="The directory to write to.")]
Recipe = Annotated[
    str | None,
    typer.Option(help="Settings that the other options override, from `selectaugment recipes`."),
]

HELP = {
    "data": "A directory of class directories, a directory of images with a table of labels, "
    "an .npz (x_train, y_train, x_test, y_test), or a name in tensorflow-datasets, such as "
    "cifar10, which is downloaded.",
    "labels": "A table of file names and labels. One in the directory is found without this.",
    "label_column": "The table's column of labels, if that is ambiguous, or its one-hot "
    "columns, as in a,b,c.",
    "file_column": "The table's column of file names, if that is ambiguous.",
    "group_column": "The table's column of groups, such as patients. A group is never divided "
    "between splits. none ignores a detected column.",
    "class_level": "Of nested directories, 1 takes the outer ones as classes, 2 the inner.",
    "group_by_directory": "Whether each subdirectory of a class is a group, such as a patient.",
    "task": "classification, multi-label or regression, where the table is ambiguous.",
    "image_size": "Resize images to squares of this side. By default it is chosen for DINOv2, "
    "224 for other pretrained networks, and at most 64 from scratch.",
    "resize": "How an image of another aspect ratio is resized: squash stretches it (the "
    "default), pad adds black bars, crop keeps its center (the paper's recipes).",
    "train_size": "At most this many training images, with the classes in proportion.",
    "validation_size": "Training images to hold out; by default a tenth, up to 5,000. The "
    "default selector measures overfitting on them.",
    "test_size": "Score on at most this many test images.",
    "network": f"To train from scratch: {NETWORKS}.",
    "pretrained": "To fine-tune: dinov2-small (the default), a name in keras.applications, "
    "such as ResNet50, or a KerasHub preset, such as hf://timm/resnet18.a1_in1k. Downloads its "
    "weights.",
    "weights": "For a pretrained network: imagenet (the published weights), random, or a file.",
    "trained_blocks": "Train this many of DINOv2's 12 blocks, from the last.",
    "head_first": "Fit the last layer alone first; on for a pretrained network.",
    "freeze_norm": "Keep a pretrained network's batch normalisation; on with --pretrained.",
    "augmentation": f"What the selected images get: {', '.join(AUGMENTATIONS)}. "
    "The default, auto, chooses operations and strengths as it trains. Join others "
    f"with + for SelectAugment+, as in {PAPER_POOL}.",
    "flip": "State that mirroring keeps the class, or that it does not. Unless told, auto "
    "finds out, and the other augmentations do not mirror.",
    "padding": "Shift all images by up to this many pixels. By default auto chooses the shift, "
    "and the other augmentations get an eighth of the side.",
    "alpha": "Mixup and CutMix draw their weight from Beta(alpha, alpha).",
    "cutout_size": "The side of Cutout's square; by default half the image's.",
    "autoaugment_policy": "cifar10, svhn, imagenet, or a policy.json from `search`. By default "
    "cifar10 up to 64 pixels and imagenet above.",
    "cutout_after_policy": "Follow AutoAugment with Cutout, as its CIFAR results do.",
    "sub_policies": "Ablation: keep this many of AutoAugment's sub-policies.",
    "randomize": "Ablation: redraw the policy's probabilities and magnitudes (levels), or its "
    "operations too (all).",
    "selector": f"What selects the images: {', '.join(NAMES)}, or a ratio, as in fixed:0.3.",
    "intervals": "For paper and only_parent: the ratio pool is 0, 1/n, ..., 1 for this n.",
    "policy": "Start the selector from the policy.npz of an earlier run.",
    "pretrain_beside": "First train the selector beside this network; resnet-18 in the paper.",
    "pretrain_epochs": "The length of that first run; by default --epochs.",
    "freeze_policy": "Keep the loaded or pre-trained policy from learning further.",
    "epochs": "Passes over the training images; 0 fits only the linear head. With more than a "
    "finished run had, it continues.",
    "batch_size": "Images in a step.",
    "optimizer": "sgd (with momentum 0.9), nesterov, adam, adamw or lamb.",
    "learning_rate": "The highest rate of the schedule.",
    "weight_decay": "L2 in the gradient; with adamw, its decoupled decay (0.05 by default).",
    "clip_norm": "Clip the gradient to this norm; 0 does not.",
    "label_smoothing": "Spread this fraction of each label over all classes, such as 0.1.",
    "balance_classes": "Give every class the same total weight; on, except in the paper's recipes.",
    "calibrate": "Fit the probabilities' temperature on the validation images; on, except in "
    "the paper's recipes.",
    "ema": "End with a moving average of the weights, over about the last tenth of the steps.",
    "warmup": "The fraction of the steps over which the rate first rises.",
    "precision": "float32, mixed_float16 (for GPUs) or mixed_bfloat16 (for TPUs).",
    "seed": "Determines the initial weights, the order of the images and the augmentation.",
}

DataSource = Annotated[str, typer.Option(help=HELP["data"])]
RunPath = Annotated[Path, typer.Argument(help="The --out of a finished `train`.")]


def add_settings_options[Command: Callable[..., None]](
    *names: str, exclude: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command's `**options` an option for each setting: those named, or else all."""
    types = get_type_hints(Settings)
    options = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[types[name] | None, typer.Option(help=text)],
        )
        for name, text in HELP.items()
        if (name in names if names else name not in exclude)
    ]

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*parameters, *options])
        return command

    return decorate


def parse_list(text: str, convert: Callable[[str], Any] = str) -> list[Any]:
    try:
        return [convert(item.strip()) for item in text.split(",") if item.strip()]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a comma-separated list of integers.") from None
