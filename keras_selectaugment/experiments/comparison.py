"""Tables of runs: plan the cells, train those that are not finished, and summarize them."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from keras_selectaugment.data import Data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.experiments.tables import TABLES, Grid, ResultTable, summarize_runs
from keras_selectaugment.runs import Run, builders, plan, settings
from keras_selectaugment.runs.callbacks import EpochLogger
from keras_selectaugment.runs.execution import Callbacks, Log, get_pretraining_settings, train_model
from keras_selectaugment.runs.settings import NO_POLICY, Settings
from keras_selectaugment.text import format_count


def _get_cell_settings(base: Settings, overrides: dict[str, Any], seed: int) -> Settings:
    """Return a cell's settings. Those without an effect are reset, so that tables share it."""
    if overrides["selector"] not in settings.LEARNED_SELECTORS:
        overrides = overrides | NO_POLICY
    cell = replace(base, **overrides, seed=seed)
    return cell if cell.pretrain_beside else replace(cell, pretrain_epochs=None)


def _format_cell_name(cell: Settings, base: Settings) -> str:
    """Name a directory by the cell's differences from `base`: "mixup-paper-batch_size=64-seed0"."""
    parts = ["baseline"] if cell.selector == "none" else [cell.augmentation, cell.selector]
    for field, value in asdict(cell).items():
        differs = bool(value) if field in NO_POLICY else value != getattr(base, field)
        if differs and field not in ("augmentation", "selector", "seed"):
            text = str(value)
            if not re.fullmatch(r"[\w.-]{1,40}", text):
                text = hashlib.sha256(text.encode()).hexdigest()[:8]
            parts.append(field if value is True else f"{field}={text}")
    return "-".join([*parts, f"seed{cell.seed}"]).replace(":", "=")


def _format_caption(base: Settings, data: Data, seeds: Sequence[int]) -> str:
    statistic = "Mean ± standard deviation over seeds" if len(seeds) > 1 else "Seed"
    return (
        f"{base.pretrained or base.network} on {Path(base.data).name}: {len(data.train):,} "
        f"training images, {format_count(base.epochs, 'epoch')}, {len(data.test):,} test images. "
        f"{statistic} {', '.join(map(str, seeds))}."
    )


def compare(
    output_directory: str | Path,
    recipe: str | None = None,
    tables: Sequence[str] = ("selectors",),
    grid: Grid | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    watch: bool = False,
    callbacks: Callbacks = (),
    log: Log = print,
    **options: Any,
) -> list[ResultTable]:
    """Train the tables' cells under `output_directory/runs`, and write the tables beside them.

    `recipe` also selects the published values. Without it or `pretrained`, it is "scratch".
    `watch` is as in `train_model`, and `options` are those of `runs.train`, for all cells.
    """
    directory, seeds = Path(output_directory).expanduser(), list(dict.fromkeys(seeds))
    for table in tables:
        settings.check_choice("table", table, tuple(TABLES))
    existing_runs = (Run(path) for path in sorted(directory.glob("runs/*")))
    first_run = next((run for run in existing_runs if run.exists), None)
    base_recipe = recipe or (None if options.get("pretrained") else "scratch")
    stored = first_run.settings if first_run else None
    base = settings.resolve_settings(base_recipe, stored, **options)
    check_outside(base.data, directory)
    data = plan.load_run_data(base, first_run)
    for line in data.describe():
        log(line)
    base = plan.apply_plan(base, data)
    cells: dict[str, Settings] = {}

    def add_cell(overrides: dict[str, Any], seed: int) -> Run:
        cell = _get_cell_settings(base, overrides, seed)
        cells[name := _format_cell_name(cell, base)] = cell
        return Run(directory / "runs" / name)

    rows = {}
    for table in tables:
        rows[table] = [
            (row, [add_cell(row.overrides, seed) for seed in seeds])
            for row in TABLES[table].list_rows(grid or Grid(), base)
        ]
        if not rows[table] or not seeds:
            raise ValueError(f"The table {table!r} has no rows with these selectors and seeds.")

    # Invalid settings in the last cell must raise before the others have trained.
    pending = []
    for name, cell in cells.items():
        builders.build_augmentation(cell, data.shape)
        builders.build_selector(cell)
        (run := Run(directory / "runs" / name)).check_settings(cell, data)
        pending += [] if run.is_finished else [(run, cell)]

    log(f"{format_count(len(pending), 'run')} to train.")
    for count, (run, cell) in enumerate(pending, 1):
        log(f"Run {count} of {len(pending)}: {run.path.name}")
        pretraining_name = _format_cell_name(get_pretraining_settings(cell), base)
        pretraining = directory / "pretraining" / pretraining_name
        try:
            train_model(cell, run, data, [EpochLogger(log), *callbacks], watch, pretraining)
        except FloatingPointError as error:  # All cells need the same learning rate.
            raise FloatingPointError(f"{error} and another --out.") from error

    caption = _format_caption(base, data, seeds)
    return [
        summarize_runs(table, rows[table], recipe, caption).save(directory / table)
        for table in rows
    ]
