"""The commands that prepare and train one run: `train`, `preview`, `recipes` and `audit`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment import runs
from keras_selectaugment.analysis.audit import FEATURE_RESOLUTION, audit_data, compute_features
from keras_selectaugment.cli.inference import print_report
from keras_selectaugment.cli.options import DataSource, Out, Recipe, add_settings_options
from keras_selectaugment.cli.output import console, print_lines, print_table, show_progress
from keras_selectaugment.data import load_data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.runs.figures import save_preview
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS, RECIPES, resolve_settings

_PRINTED_FINDING_COUNT = 10


@add_settings_options()
def train(
    out: Out,
    recipe: Recipe = None,
    baseline: Annotated[
        bool, typer.Option(help="Also train without augmentation, and compare the two.")
    ] = False,
    update: Annotated[
        bool, typer.Option(help="Take added, removed and relabelled images into the run.")
    ] = False,
    **options: Any,
) -> None:
    """Train a model, report its accuracy, and export it as a SavedModel.

    Run the same command again to resume, or with more --epochs to continue. A directory that holds
    another run is never written to.

    \b
    From DINOv2-small, which is downloaded once:
      selectaugment train --data photos --out run
    From scratch, with no download:
      selectaugment train --data photos --network small-cnn --out run
    A cell of the paper:
      selectaugment train --recipe cifar10-wrn-28-10 --augmentation mixup \\
        --selector paper --out run
    """
    with show_progress() as progress_bar:
        runs.train(
            output_directory=out,
            recipe=recipe,
            baseline=baseline,
            update=update,
            callbacks=[progress_bar],
            log=print_lines,
            on_report=print_report,
            **options,
        )


@add_settings_options(
    *("data", *LAYOUT_OPTIONS, "image_size", "resize", "selector", "policy", "seed"),
    *("augmentation", "flip", "padding", "alpha", "cutout_size"),
    *("autoaugment_policy", "cutout_after_policy", "sub_policies", "randomize"),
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
    print_lines(f"Figure: {save_preview(out, runs.Run(run) if run else None, recipe, **options)}")


def recipes(
    name: Annotated[str | None, typer.Argument(help="Show every setting of this one.")] = None,
) -> None:
    """List the recipes: the defaults, the paper's Table 6, and AutoAugment's reduced set-ups."""

    def get_values(recipe: str) -> dict[str, Any]:
        settings = resolve_settings(recipe, data="-")
        values = asdict(settings) | dict.fromkeys(settings.inferred, "chosen for the data")
        values["data"] = RECIPES[recipe].get("data", "yours")
        return {key: str(value) for key, value in values.items() if key != "inferred"}

    if name:
        print_table([("Setting", "Value"), *get_values(name).items()])
        return
    rows = [("Recipe", "Data", "Network", "Epochs")]
    for recipe, overrides in RECIPES.items():
        values = get_values(recipe)
        network = overrides.get("pretrained", values["network"])
        rows.append((recipe, values["data"], network, values["epochs"]))
    print_table(rows)


@add_settings_options(*LAYOUT_OPTIONS)
def audit(
    data: DataSource,
    out: Out,
    check_labels: Annotated[
        bool, typer.Option(help="Look for wrong labels too. This downloads DINOv2-small once.")
    ] = True,
    **layout: Any,
) -> None:
    """List duplicates, near-duplicates and suspected wrong labels in OUT/audit.csv and a page.

    \b
    Your data is not changed:
      selectaugment audit --data photos --out audit
    """
    check_outside(data, out)
    with console.status("Reading the images"):
        dataset = load_data(data, resize="squash", max_image_size=FEATURE_RESOLUTION, **layout)
    print_lines(*dataset.describe())
    check_labels = check_labels and dataset.task == "classification"
    with console.status("Auditing"):
        result = audit_data(dataset, compute_features(dataset) if check_labels else None)
    table_path, page_path = result.save(out)
    if findings := result.findings[:_PRINTED_FINDING_COUNT]:
        rows = [(f.samples[0].file, f.samples[0].label, f.finding, f.detail) for f in findings]
        print_table([("File", "Label", "Finding", "Detail"), *rows], "The worst findings")
    print_lines(*result.describe(), f"Table: {table_path}", f"Page: {page_path}")
