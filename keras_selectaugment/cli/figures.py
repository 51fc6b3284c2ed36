"""`selectaugment preview` and `selectaugment figures`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment.cli.options import AUGMENTATION_HELP, Out, Recipe, add_settings_options
from keras_selectaugment.cli.output import console, print_lines
from keras_selectaugment.data import outputs
from keras_selectaugment.experiments.figures import plot_paper_figures
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.figures import save_figures, save_preview
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS


@add_settings_options(
    *("data", *LAYOUT_OPTIONS, "image_size", "resize"),
    *(*AUGMENTATION_HELP, "selector", "policy", "seed"),
)
def preview(
    out: Annotated[Path, typer.Option(help="The image to write.")] = Path("preview.png"),
    run: Annotated[
        Path | None, typer.Option(help="Show what was chosen while this run of `train` trained.")
    ] = None,
    recipe: Recipe = None,
    **options: Any,
) -> None:
    """Draw images before and after augmentation, with the chosen ones marked.

    \b
    Before training, to see whether an augmentation keeps your images' meaning;
    a random half is chosen unless you give --selector:
      selectaugment preview --data photos --augmentation cutmix
    After it, to see the selector's own choice:
      selectaugment preview --run run
    """
    print_lines(f"Figure: {save_preview(out, Run(run) if run else None, recipe, **options)}")


def figures(
    runs: Annotated[list[Path], typer.Argument(help="Finished runs on the same data.")],
    out: Out,
    data: Annotated[str | None, typer.Option(help="Where the data is, if it has moved.")] = None,
) -> None:
    """Draw the paper's figures for finished runs, side by side.

    They are the ratio over training, Grad-CAM, t-SNE, the selection rate by class, and the
    distances to the class centroids.

    selectaugment figures run-all run-adaptive --out figures
    """
    outputs.check_outside(data or Run(runs[0]).settings.data, out)
    with console.status("Drawing"):
        print_lines(*save_figures(plot_paper_figures([Run(path) for path in runs], data), out))
