"""A search as an Optuna study: opening it, running trials, and reading the result."""

import dataclasses
import json
import random
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import ArgumentError, DBAPIError

from keras_selectaugment.augment.policies.tables import Policy
from keras_selectaugment.search.child import RewardFunction
from keras_selectaugment.search.dataset import ChildDataset, split_dataset
from keras_selectaugment.search.migration import (
    FORMAT_VERSION,
    METADATA_KEY,
    get_sample_order,
    read_metadata,
)
from keras_selectaugment.search.samplers import get_finished_trials, get_trial_sampler
from keras_selectaugment.search.settings import Settings
from keras_selectaugment.search.space import encode_params, get_trial_policy, suggest_policy

DATABASE_NAME = "study.db"
BEST_TRIAL_COUNT = 5  # The number of policies that are concatenated into the result.

type ProgressCallback = Callable[[optuna.Study], None]


def build_sqlite_url(output_directory: Path) -> str:
    """Return the URL of `study.db` in `output_directory`."""
    return str(URL.create("sqlite", database=str(output_directory.resolve() / DATABASE_NAME)))


def _connect_storage(url: str, max_attempts: int = 10) -> optuna.storages.RDBStorage:
    """Open the database, with retries: if workers create its tables concurrently, one succeeds."""
    try:
        return optuna.storages.RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
    except ArgumentError as error:
        # The value is not in the message, because it may contain a password.
        examples = "sqlite:///study.db or postgresql+psycopg://user@host/database"
        raise ValueError(f"`storage` must be a database URL, such as {examples}.") from error
    except DBAPIError as error:
        if max_attempts == 1:
            raise ValueError(f"Cannot open the study's database: {error.orig}") from error
    time.sleep(random.SystemRandom().uniform(0.1, 0.6))
    return _connect_storage(url, max_attempts - 1)


def find_study(output_directory: Path, storage: str | None, name: str) -> optuna.Study | None:
    """Return the study `name` in `storage` or `output_directory`, or None if there is none."""
    if not storage and not (output_directory / DATABASE_NAME).exists():
        return None
    database = _connect_storage(storage or build_sqlite_url(output_directory))
    try:
        return optuna.load_study(study_name=name, storage=database)
    except KeyError:
        return None


def _build_mismatch_error(study: optuna.Study, difference: str) -> ValueError:
    return ValueError(
        f"Cannot resume the study {study.study_name!r} (format {read_metadata(study)['format']}): "
        f"it was started with {difference}. Its trials are unchanged. Use the original settings "
        "and data, or another output directory or study name."
    )


def open_study(url: str, name: str, settings: Settings) -> optuna.Study:
    """Create or load the study `name`. Raise `ValueError` if it has other settings."""
    study = optuna.create_study(
        storage=_connect_storage(url), study_name=name, direction="maximize", load_if_exists=True
    )
    # The round trip converts tuples to lists, as the database does.
    fields = json.loads(json.dumps(dataclasses.asdict(settings)))
    if not study.get_trials(deepcopy=False) and METADATA_KEY not in study.user_attrs:
        study.set_user_attr(METADATA_KEY, {"format": FORMAT_VERSION, **fields})
    metadata = read_metadata(study)
    if changed := [f"{key}={metadata[key]!r}" for key in fields if metadata[key] != fields[key]]:
        raise _build_mismatch_error(study, ", ".join(changed))
    return study


def select_study_dataset(
    study: optuna.Study, x: np.ndarray, y: np.ndarray, settings: Settings
) -> ChildDataset:
    """Return the samples of `x` and `y` that `study` uses.

    The first call stores their indices and fingerprint. Later calls use the stored indices, and
    raise `ValueError` if the fingerprint differs.
    """
    metadata = read_metadata(study)
    dataset = split_dataset(x, y, settings, get_sample_order(metadata))
    fingerprint = dataset.compute_fingerprint()
    if metadata.get("data", fingerprint) != fingerprint:
        raise _build_mismatch_error(
            study, "other images or labels, or a different decoding of them"
        )
    if "rows" not in metadata:
        updates = {"data": fingerprint, "rows": dataset.sample_indices.tolist()}
        study.set_user_attr(METADATA_KEY, metadata | updates)
    return dataset


def run_trials(
    study: optuna.Study,
    compute_reward: RewardFunction,
    trial_count: int,
    settings: Settings,
    on_trial_end: ProgressCallback | None = None,
) -> None:
    """Run trials until `study` has `trial_count` finished trials, those of all workers included."""

    def run_trial(trial: optuna.Trial) -> float:
        def prune_if_below_median(accuracy: float) -> None:
            trial.report(accuracy, step=0)
            if trial.should_prune():
                raise optuna.TrialPruned

        study.sampler = get_trial_sampler(study, settings.sampler, settings.seed, trial.number)
        on_midpoint = prune_if_below_median if settings.prune else None
        score = compute_reward(suggest_policy(trial), on_midpoint)
        trial.set_user_attr("loss", score.loss)
        return score.accuracy

    study.pruner = optuna.pruners.MedianPruner(n_startup_trials=BEST_TRIAL_COUNT)
    study.sampler = get_trial_sampler(study, settings.sampler, settings.seed, 0)
    while len(get_finished_trials(study)) < trial_count:
        study.optimize(run_trial, n_trials=1)
        if on_trial_end:
            on_trial_end(study)


def get_best_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the five best trials with distinct policies. Validation loss breaks ties."""
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    trials_by_choices: dict[tuple[int, ...], FrozenTrial] = {}
    for trial in sorted(trials, key=lambda trial: (-trial.values[0], trial.user_attrs["loss"])):
        trials_by_choices.setdefault(tuple(encode_params(trial.params)), trial)
    return list(trials_by_choices.values())[:BEST_TRIAL_COUNT]


def concatenate_policies(trials: list[FrozenTrial]) -> Policy:
    """Return one policy with the sub-policies of all `trials`."""
    return [sub_policy for trial in trials for sub_policy in get_trial_policy(trial)]
