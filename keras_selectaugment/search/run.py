"""The entry point of a search: from arrays to an output directory with a policy."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optuna

from keras_selectaugment.augment.policies.tables import Policy, load_policy, save_policy
from keras_selectaugment.data.outputs import save_output
from keras_selectaugment.search.child import ChildNetwork, build_fast_reward, build_scratch_reward
from keras_selectaugment.search.dataset import split_dataset
from keras_selectaugment.search.figures import plot_operations, plot_rewards
from keras_selectaugment.search.samplers import get_finished_trials
from keras_selectaugment.search.settings import Settings
from keras_selectaugment.search.study import (
    ProgressCallback,
    build_sqlite_url,
    concatenate_policies,
    get_best_trials,
    open_study,
    run_trials,
    select_study_dataset,
)


class Result(NamedTuple):
    """The return value of `search_policy`.

    Args:
        policy: The concatenation of the five best policies: a list of up to 25 sub-policies.
        study: The Optuna study, with every trial.
    """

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
    split_dataset(x, y, settings)  # Validates the data before any file is written.
    output_directory.mkdir(parents=True, exist_ok=True)
    study = open_study(storage or build_sqlite_url(output_directory), name, settings)
    dataset = select_study_dataset(study, x, y, settings)
    if progress:
        progress(study)
    if len(get_finished_trials(study)) < trials:
        build_reward = build_fast_reward if settings.reward == "fast" else build_scratch_reward
        run_trials(study, build_reward(ChildNetwork(dataset, settings)), trials, settings, progress)

    policy = concatenate_policies(get_best_trials(study))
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
