"""`selectaugment search`."""

from dataclasses import fields
from functools import partial
from typing import Annotated, Any

import typer

from keras_selectaugment.cli.options import HELP, DataSource, Out, add_settings_options
from keras_selectaugment.cli.output import build_progress, console, print_lines
from keras_selectaugment.data import load_data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.runs.device import describe_device
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS


def _build_option(panel: str, help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel=panel)


@add_settings_options(*LAYOUT_OPTIONS)
def search(
    context: typer.Context,
    data: DataSource,
    out: Out,
    trials: Annotated[int, _build_option("Search", "Total number of policies to evaluate.")] = 60,
    sampler: Annotated[
        str, _build_option("Search", "ppo (the published one), tpe or random.")
    ] = "ppo",
    reward: Annotated[
        str, _build_option("Search", "scratch trains a child for each policy; fast fine-tunes one.")
    ] = "scratch",
    prune: Annotated[
        bool, _build_option("Search", "Stop trials that are below the median halfway.")
    ] = False,
    seed: Annotated[
        int, _build_option("Search", "Seed of the split, the child and the proposals.")
    ] = 0,
    image_size: Annotated[
        int | None, _build_option("Data", "Resize images to squares with this side length.")
    ] = None,
    resize: Annotated[str, _build_option("Data", HELP["Data"]["resize"])] = "squash",
    train_size: Annotated[
        int, _build_option("Data", "Maximum number of images that the child trains on.")
    ] = 4000,
    validation_size: Annotated[
        int, _build_option("Data", "Maximum number of images held out to evaluate it.")
    ] = 2000,
    child: Annotated[str, _build_option("Child", "small_cnn or wrn-40-2.")] = "small_cnn",
    epochs: Annotated[int, _build_option("Child", "Epochs of a training from scratch.")] = 60,
    batch_size: Annotated[int, _build_option("Child", HELP["Training"]["batch_size"])] = 64,
    flip: Annotated[bool, _build_option("Child", "Flip half of the images horizontally.")] = False,
    padding: Annotated[
        int | None,
        _build_option("Child", "Maximum shift in pixels; by default an eighth of the side."),
    ] = None,
    storage: Annotated[
        str | None, _build_option("Workers", "A database URL to use instead of OUT/study.db.")
    ] = None,
    name: Annotated[
        str, _build_option("Workers", "The study's name in the database.")
    ] = "autoaugment",
    **layout: Any,
) -> None:
    """Search for an AutoAugment policy on your images, and write it to OUT/policy.json.

    Run the same command again to resume, with a larger --trials to extend the search, or
    concurrently to add a worker. The test images are not used.

    `selectaugment search --data photos --trials 60 --out found`

    `selectaugment train --data photos --autoaugment-policy found/policy.json --out run`
    """
    import optuna

    from keras_selectaugment.search import Settings, search_policy
    from keras_selectaugment.search.migration import load_study_data
    from keras_selectaugment.search.samplers import get_finished_trials
    from keras_selectaugment.search.study import find_study, get_best_trials

    check_outside(data, out)
    with console.status("Reading the images"):
        load_source = partial(
            load_data,
            data,
            image_size=image_size,
            train_size=train_size + validation_size,  # `search_policy` splits these samples.
            validation_size=0,
            test_size=1,
            resize=resize,
            **layout,
        )
        dataset = load_study_data(find_study(out.expanduser(), storage, name), load_source)
    print_lines(*dataset.notes, describe_device())
    x, y = dataset.train.arrays()
    padding = min(x.shape[1:3]) // 8 if padding is None else padding
    values: dict[str, Any] = context.params | {"padding": padding}
    settings = Settings(**{f.name: values[f.name] for f in fields(Settings) if f.name in values})
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with build_progress() as progress_bar:
        task = progress_bar.add_task("Searching", total=trials)

        def print_progress(study: optuna.Study) -> None:
            finished_count = len(get_finished_trials(study))
            best_text = (
                f", best validation accuracy {study.best_value:.2%}" if finished_count else ""
            )
            console.print(f"{finished_count} of {trials} trials finished{best_text}")
            progress_bar.update(task, completed=finished_count)

        policy, study = search_policy(x, y, out, trials, settings, storage, name, print_progress)
    trial_numbers = ", ".join(str(trial.number) for trial in get_best_trials(study))
    console.print(f"Figures of the rewards and the operations: {out}")
    console.print(
        f"Policy: {out / 'policy.json'} ({len(policy)} sub-policies; trials {trial_numbers})"
    )
