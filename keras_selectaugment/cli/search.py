"""`selectaugment search`."""

from dataclasses import fields
from functools import partial
from typing import Any

import typer

from keras_selectaugment.cli.options import HELP, DataSource, Out, add_settings_options
from keras_selectaugment.cli.output import build_progress, console, print_lines
from keras_selectaugment.data import load_data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.runs.plan import describe_device
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS


@add_settings_options(*LAYOUT_OPTIONS)
def search(
    context: typer.Context,
    data: DataSource,
    out: Out,
    trials: int = typer.Option(60, help="Total number of policies to evaluate."),
    sampler: str = typer.Option("ppo", help="ppo (the published one), tpe or random."),
    reward: str = typer.Option(
        "scratch", help="scratch trains a child for each policy; fast fine-tunes one."
    ),
    prune: bool = typer.Option(False, help="Stop trials that are below the median halfway."),
    seed: int = typer.Option(0, help="Seed of the split, the child and the proposals."),
    image_size: int | None = typer.Option(
        None, help="Resize images to squares with this side length."
    ),
    resize: str = typer.Option("squash", help=HELP["resize"]),
    train_size: int = typer.Option(4000, help="Maximum number of images that the child trains on."),
    validation_size: int = typer.Option(
        2000, help="Maximum number of images held out to evaluate it."
    ),
    child: str = typer.Option("small_cnn", help="small_cnn or wrn-40-2."),
    epochs: int = typer.Option(60, help="Epochs of a training from scratch."),
    batch_size: int = typer.Option(64, help=HELP["batch_size"]),
    flip: bool = typer.Option(False, help="Flip half of the images horizontally."),
    padding: int | None = typer.Option(
        None, help="Maximum shift in pixels; by default an eighth of the side."
    ),
    storage: str | None = typer.Option(None, help="A database URL to use instead of OUT/study.db."),
    name: str = typer.Option("autoaugment", help="The study's name in the database."),
    **layout: Any,
) -> None:
    """Search for an AutoAugment policy on your images, and write it to OUT/policy.json.

    Run the same command again to resume, with a larger --trials to extend the search, or
    concurrently to add a worker. The test images are not used.

    \b
    selectaugment search --data photos --trials 60 --out found
    selectaugment train --data photos --out run \\
      --autoaugment-policy found/policy.json
    """
    import optuna

    from keras_selectaugment.search import Settings, search_policy
    from keras_selectaugment.search.migration import load_study_data
    from keras_selectaugment.search.space import get_best_trials, get_finished_trials
    from keras_selectaugment.search.study import find_study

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
    dataset.check_is_classification("search")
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
            best = f", best validation accuracy {study.best_value:.2%}" if finished_count else ""
            console.print(f"{finished_count} of {trials} trials finished{best}")
            progress_bar.update(task, completed=finished_count)

        policy, study = search_policy(x, y, out, trials, settings, storage, name, print_progress)
    trial_numbers = ", ".join(str(trial.number) for trial in get_best_trials(study))
    policy_summary = f"{len(policy)} sub-policies; trials {trial_numbers}"
    console.print(f"Figures of the rewards and the operations: {out}")
    console.print(f"Policy: {out / 'policy.json'} ({policy_summary})")
