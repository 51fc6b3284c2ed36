"""The figures of one run, and a preview of its augmentation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from keras_selectaugment import analysis
from keras_selectaugment.data import Data, outputs
from keras_selectaugment.runs import builders
from keras_selectaugment.runs.callbacks import StoredSelectionLog
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.execution import Log
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.settings import Settings, resolve_settings
from keras_selectaugment.runs.tasks import build_task


def load_shared_data(runs: Sequence[Run], source: str | None = None) -> Data:
    """Load the data that all `runs` were trained on, from `source` if it has moved."""
    settings = runs[0].settings
    settings = replace(settings, data=source or settings.data)
    data = load_run_data(settings, runs[0])
    data.check_is_classification("figures")
    for run in runs:
        if not run.matches_data(data):
            raise ValueError(f"{run.path} was not trained on these samples of {settings.data}.")
    return data


def _plot_first_step(settings: Settings, sample_count: int = 24) -> Figure:
    train_size = min(sample_count, settings.train_size or sample_count)
    data = load_run_data(replace(settings, train_size=train_size))
    data.check_is_classification("preview")
    model = builders.build_model(task := build_task(settings, data.class_names), data.shape)
    builders.compile_model(model, task, steps_per_epoch=1)
    if settings.policy:
        model.load_policy(Path(settings.policy).expanduser())
    images, labels = data.train.arrays()
    batch = model.select(images, task.build_encoder(data.train)(data.train))
    return analysis.plot_preview(images, batch.images, batch.selected, labels, data.class_names)


def plot_selections(run: Run, data: Data) -> dict[str, Figure]:
    """Plot which images and classes were selected, if the run has logged that."""
    log = StoredSelectionLog(run, data)
    if not log.snapshots:
        return {}
    return {
        "preview": analysis.plot_preview(*log.example(), data.class_names),
        "classes": analysis.plot_selection_rates(log.y, log.selected, data.class_names),
    }


def plot_ratios(runs: Mapping[str, Run]) -> Figure:
    ratios = {name: [logs["augment_ratio"] for logs in run.history] for name, run in runs.items()}
    return analysis.plot_ratio({name: {"augment_ratio": ratio} for name, ratio in ratios.items()})


def save_preview(path: Path, run: Run | None, recipe: str | None = None, **options: Any) -> Path:
    """Write images before and after augmentation, and return the file's path.

    They show the selections that `run` has logged or, without one, a first step under `options`.
    """
    path, source = (path if path.suffix else path.with_suffix(".png")).expanduser(), options["data"]
    if run is None:
        if not options.get("selector"):
            options["selector"] = "adaptive" if options.get("policy") else "fixed:0.5"
        settings = resolve_settings(recipe or "scratch", **options)
        outputs.check_outside(settings.data, path)
        return outputs.save_output(path, _plot_first_step(settings).savefig)
    if recipe or any(value is not None for name, value in options.items() if name != "data"):
        raise ValueError("A run has its own settings: with --run, pass only --data.")
    outputs.check_outside(source or run.settings.data, path)
    if not (plots := plot_selections(run, load_shared_data([run], source))):
        raise ValueError(f"{run.path} has logged no selections. `compare` logs them with --watch.")
    return outputs.save_output(path, plots["preview"].savefig)


def save_figures(figures: Iterable[tuple[str, Figure]], directory: Path, log: Log) -> None:
    for name, figure in figures:
        path = outputs.save_output(directory.expanduser() / f"{name}.png", figure.savefig)
        log(f"Figure: {path}")
