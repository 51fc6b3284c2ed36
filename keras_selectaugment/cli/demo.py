"""`selectaugment demo`."""

from pathlib import Path
from typing import Annotated

import typer

from keras_selectaugment.cli.options import Out
from keras_selectaugment.cli.output import print_lines, print_table, show_progress
from keras_selectaugment.experiments.demo import run_demo
from keras_selectaugment.runs.device import describe_device


def demo(
    out: Out = Path("selectaugment-demo"),
    epochs: Annotated[int, typer.Option(help="Epochs of each of the three runs.")] = 40,
    seed: Annotated[int, typer.Option(help="Seed of the weights and the augmentation.")] = 0,
) -> None:
    """See it work in a minute or two, with no download.

    Trains on handwritten digits three times: with AutoAugment on all images, with no more than a
    shift, and with the default, auto. Prints the accuracies and what auto chose, writes its report,
    and exports a SavedModel.
    """
    print_lines(describe_device())
    with show_progress() as progress_bar:
        table = run_demo(out.expanduser(), epochs, seed, [progress_bar], print_lines)
    print_table(table)
