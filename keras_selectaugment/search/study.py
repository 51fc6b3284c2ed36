"""A search as an Optuna study: opening it, running its trials, and writing the policy."""

import dataclasses
import hashlib
import json
import random
import time
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna
from sqlalchemy import URL
from sqlalchemy.exc import ArgumentError, DBAPIError

from keras_selectaugment.augment.policies.tables import Policy, load_policy, save_policy
from keras_selectaugment.data.outputs import save_output
from keras_selectaugment.search import child, migration, space
from keras_selectaugment.search.figures import plot_operations, plot_rewards
from keras_selectaugment.search.samplers import get_trial_sampler
from keras_selectaugment.search.settings import Settings

DATABASE_NAME = "study.db"

type ProgressCallback = Callable[[optuna.Study], None]


def build_sqlite_url(output_directory: Path) -> str:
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
    version = migration.read_metadata(study)["format"]
    return ValueError(
        f"Cannot resume the study {study.study_name!r} (format {version}): it was started with "
        f"{difference}. Its trials are unchanged. Use the original settings and data, or another "
        "output directory or study name."
    )


def open_study(url: str, name: str, settings: Settings) -> optuna.Study:
    """Create or load the study `name`. Raise `ValueError` if it has other settings."""
    study = optuna.create_study(
        storage=_connect_storage(url), study_name=name, direction="maximize", load_if_exists=True
    )
    # The round trip converts tuples to lists, as the database does.
    fields = json.loads(json.dumps(dataclasses.asdict(settings)))
    if not study.get_trials(deepcopy=False) and migration.METADATA_KEY not in study.user_attrs:
        study.set_user_attr(migration.METADATA_KEY, {"format": migration.FORMAT_VERSION, **fields})
    metadata = migration.read_metadata(study)
    if changed := [f"{key}={metadata[key]!r}" for key in fields if metadata[key] != fields[key]]:
        raise _build_mismatch_error(study, ", ".join(changed))
    return study


def select_study_dataset(
    study: optuna.Study, x: np.ndarray, y: np.ndarray, settings: Settings
) -> child.ChildDataset:
    """Return the samples of `x` and `y` that `study` uses.

    The first call stores their indices and fingerprint. Later calls use the stored indices, and
    raise `ValueError` if the fingerprint differs.
    """
    metadata = migration.read_metadata(study)
    dataset = child.split_dataset(x, y, settings, migration.get_sample_order(metadata))
    fingerprint = dataset.compute_fingerprint()
    if metadata.get("data", fingerprint) != fingerprint:
        difference = "other images or labels, or a different decoding of them"
        raise _build_mismatch_error(study, difference)
    if "rows" not in metadata:
        updates = {"data": fingerprint, "rows": dataset.sample_indices.tolist()}
        study.set_user_attr(migration.METADATA_KEY, metadata | updates)
    return dataset


def run_trials(
    study: optuna.Study,
    compute_reward: child.RewardFunction,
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
        score = compute_reward(space.suggest_policy(trial), on_midpoint)
        trial.set_user_attr("loss", score.loss)
        return score.accuracy

    study.pruner = optuna.pruners.MedianPruner(n_startup_trials=space.BEST_TRIAL_COUNT)
    study.sampler = get_trial_sampler(study, settings.sampler, settings.seed, 0)
    while len(space.get_finished_trials(study)) < trial_count:
        study.optimize(run_trial, n_trials=1)
        if on_trial_end:
            on_trial_end(study)


class Result(NamedTuple):
    """The `policy` of up to 25 sub-policies, from the five best trials, and the Optuna `study`."""

    policy: Policy
    study: optuna.Study


def search_policy(
    x: np.ndarray,
    y: np.ndarray,
    out: str | PathLike[str],
    trials: int = 60,
    settings: Settings | None = None,
    storage: str | None = None,
    name: str = "autoaugment",
    progress: ProgressCallback | None = None,
) -> Result:
    """Search for an AutoAugment policy. Call it again to resume, or concurrently to add a worker.

    Args:
        x: Training images of shape `(N, H, W)` or `(N, H, W, C)`, in Keras's data format. The
            validation samples are split from these.
        y: One class for each image: integers, names or one-hot vectors.
        out: The output directory for `policy.json`, `rewards.png`, `operations.png` and `study.db`.
        trials: The total number of finished trials, those of earlier calls included.
        settings: A `Settings` instance. Defaults to `Settings()`.
        storage: A database URL to use instead of `study.db`, for workers on several machines.
        name: The name of the study in the database.
        progress: A function that is called with the study at the start and after each trial.
    """
    if trials < 1:
        raise ValueError(f"`trials` must be at least 1. Received: trials={trials}")
    settings, output_directory = settings or Settings(), Path(out).expanduser()
    child.split_dataset(x, y, settings)  # Validates the data before any file is written.
    output_directory.mkdir(parents=True, exist_ok=True)
    study = open_study(storage or build_sqlite_url(output_directory), name, settings)
    dataset = select_study_dataset(study, x, y, settings)
    if progress:
        progress(study)
    if len(space.get_finished_trials(study)) < trials:
        build = child.build_fast_reward if settings.reward == "fast" else child.build_scratch_reward
        run_trials(study, build(child.ChildNetwork(dataset, settings)), trials, settings, progress)

    policy = space.concatenate_policies(space.get_best_trials(study))
    _write_policy(policy, output_directory / "policy.json", study)
    save_output(output_directory / "rewards.png", plot_rewards(study).savefig)
    save_output(output_directory / "operations.png", plot_operations(study).savefig)
    return Result(policy, study)


def _write_policy(policy: Policy, path: Path, study: optuna.Study) -> None:
    """Save `policy`. An existing file at `path` that `study` did not write is backed up first."""
    if path.exists():
        contents = path.read_bytes()
        try:
            written_by_study = _compute_policy_key(load_policy(path)) in study.user_attrs
        except ValueError:
            written_by_study = False
        if not written_by_study:
            path.with_stem(f"policy-kept-{_compute_short_hash(contents)}").write_bytes(contents)
    study.set_user_attr(_compute_policy_key(policy), True)
    save_policy(policy, path)


def _compute_policy_key(policy: Policy) -> str:
    """Return the key of the user attribute which records that a study has written `policy`."""
    return f"wrote {_compute_short_hash(json.dumps(policy).encode())}"


def _compute_short_hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]
