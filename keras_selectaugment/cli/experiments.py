"""The commands that compare several runs: `demo`, `compare` and `figures`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment.cli.options import Out, Recipe, add_settings_options, parse_list
from keras_selectaugment.cli.output import console, print_lines, print_table, show_progress
from keras_selectaugment.data import outputs
from keras_selectaugment.experiments import comparison
from keras_selectaugment.experiments.demo import run_demo
from keras_selectaugment.experiments.figures import plot_paper_figures
from keras_selectaugment.experiments.tables import TABLES, Grid
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.figures import save_figures
from keras_selectaugment.runs.plan import describe_device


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


def _build_option(help_text: str, default: str = "") -> Any:
    return typer.Option(default, help=help_text, metavar="A,B,...")


_TABLES_HELP = "; ".join(f"{name}: {table.title}" for name, table in TABLES.items())


@add_settings_options(exclude=("augmentation", "selector", "seed", "sub_policies", "randomize"))
def compare(
    out: Out,
    recipe: Recipe = None,
    tables: str = _build_option(f"{_TABLES_HELP}.", "selectors"),
    selectors: str = _build_option("In place of each table's own; none is the baseline."),
    augmentations: str = _build_option("In place of each table's own."),
    seeds: str = _build_option("Each cell is trained once for each.", "0,1,2"),
    batch_sizes: str = _build_option("For ratio-pool; by default 32,64,128,256."),
    interval_counts: str = _build_option("For ratio-pool; by default 1,5,10,20,100."),
    sub_policy_counts: str = _build_option("For policies; by default 1,5."),
    transfer: str = _build_option(
        "For policies: other data's policies, names or files; by default svhn,imagenet."
    ),
    watch: Annotated[
        bool, typer.Option(help="Log what `figures` needs to show which images were chosen.")
    ] = False,
    **options: Any,
) -> None:
    """Train selectors x augmentations x seeds, and write the paper's tables as Markdown and CSV.

    Finished runs are skipped and tables share them, so run it again to resume or to add more.
    With one of the paper's recipes, the published value stands beside each of yours. The network
    is small-cnn, from scratch, unless you choose another.

    \b
    Is selection worth it on my data?
      selectaugment compare --data photos --augmentations auto \\
        --selectors none,all,adaptive --out tables
    A column of Tables 1 and 4:
      selectaugment compare --recipe cifar10-wrn-28-10 \\
        --tables selectors,ablation --out tables
    """
    grid = Grid(
        selectors=parse_list(selectors),
        augmentations=parse_list(augmentations),
        batch_sizes=parse_list(batch_sizes, int),
        interval_counts=parse_list(interval_counts, int),
        sub_policy_counts=parse_list(sub_policy_counts, int),
        transfer=parse_list(transfer),
    )
    print_lines(describe_device())
    table_names, seed_list = parse_list(tables), parse_list(seeds, int)
    with show_progress() as progress_bar:
        results = comparison.compare(
            out, recipe, table_names, grid, seed_list, watch, [progress_bar], print_lines, **options
        )
    for result in results:
        print_table(result.text_rows, result.title)
        print_lines(result.caption, f"Written to {' and '.join(map(str, result.paths))}.\n")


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
        save_figures(plot_paper_figures([Run(path) for path in runs], data), out, print_lines)
