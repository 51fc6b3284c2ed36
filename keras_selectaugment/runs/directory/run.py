"""A run's directory. Every file is written atomically, so that a kill corrupts none."""

import contextlib
import hashlib
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import keras
import numpy as np

from keras_selectaugment.analysis.scores import BaseScores
from keras_selectaugment.data import Data, DecodeConfig, Split
from keras_selectaugment.files import TEMPORARY_PREFIX
from keras_selectaugment.runs.directory import file_io, migration
from keras_selectaugment.runs.directory.file_io import History, explain_load_errors, write_run_file
from keras_selectaugment.runs.inference import References
from keras_selectaugment.runs.settings import LEARNED_SELECTORS, Settings
from keras_selectaugment.runs.tasks import RunTask, build_task

_SCHEDULE_FIELDS = {"epochs", "milestones", "learning_rate"}
_UPDATE_INPUTS = {"settings.json", "class_names.json", "features.npz", "splits.npz", ".lock"}
_UNARCHIVED_PATTERNS = ("earlier-*", ".lock", f"{TEMPORARY_PREFIX}*", "features.npz")


class Outcome(NamedTuple):
    """A model to store, and what is stored with it."""

    model: keras.Model
    trained: Split  # the samples that it was trained or selected on
    references: References
    scores: BaseScores  # on the test split, or of cross-validation on all splits
    unknown_mask: Any  # of the scored samples
    record: dict[str, Any]  # entries of result.json


def _compute_file_digests(settings: Settings) -> dict[str, str]:
    """Return digests of the files that `settings` names. Runs compare these, not the paths."""
    digests = {}
    for name in ("policy", "autoaugment_policy", "weights"):
        if (path := Path(getattr(settings, name) or "").expanduser()).is_file():
            digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return digests


def _convert_lists(values: dict[str, Any]) -> dict[str, Any]:
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}


def list_epoch_files(directory: Path) -> dict[int, Path]:
    """Return the files named `epoch-N.*`, keyed by N."""
    epochs = {path: path.name.split(".")[0][6:] for path in directory.glob("epoch-*.*")}
    return {int(epoch): path for path, epoch in epochs.items() if epoch.isdecimal()}


class Run:
    """The directory of one training run. `path` is the `--out` of `selectaugment train`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint_directory = self.path / "checkpoints"
        self.selection_directory = self.path / "selections"
        self.model_path = self.path / "model.keras"
        self.policy_path = self.path / "policy.npz"
        self.saved_model_path = self.path / "saved_model"
        self.report_path = self.path / "report.html"
        self._settings_path = self.path / "settings.json"
        self._digests_path = self.path / "training_digests.npy"
        self._signatures_path = self.path / "training_signatures.npy"
        self._divergence_marker = self.checkpoint_directory / "diverged"
        self._staging_directory = self.checkpoint_directory / "staged"
        self._lock_path = self.path / ".lock"
        self._is_locked = False

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def exists(self) -> bool:
        return self._settings_path.exists()

    def _read_settings_file(self) -> dict[str, Any]:
        if not self.exists:
            raise FileNotFoundError(f"{self.path} is not a run: it has no settings.json.")
        stored = file_io.read_json(self._settings_path)
        return migration.migrate_settings(stored, self._settings_path)

    @property
    def settings(self) -> Settings:
        values = self._read_settings_file()["settings"]
        try:
            return Settings(**_convert_lists(values))
        except (TypeError, AttributeError) as error:
            raise ValueError(
                f"{self._settings_path} was edited, or written by a later release: {error}"
            ) from None

    @property
    def decode_config(self) -> DecodeConfig:
        """How the run reads images. `shape` is `None` if the run has not stored one."""
        return DecodeConfig(**_convert_lists(self._read_settings_file()["reading"]))

    @property
    def class_names(self) -> list[str]:
        return file_io.read_json(self.path / "class_names.json")

    @property
    def task(self) -> RunTask:
        return build_task(self.settings, self.class_names)

    @property
    def references(self) -> References | None:
        """What flags an image as unknown. A run of formats 1 to 4 has none."""
        arrays: dict[str, Any] = self.read_arrays("references")
        return References(**arrays) if arrays else None

    @property
    def is_updated(self) -> bool:
        """Whether the splits are those of `splits.npz`, and cannot be derived from the data."""
        return self._read_settings_file().get("is_updated", False)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the contents of the run's file `name`.npz, or nothing if it has none."""
        if not (path := self.path / f"{name}.npz").exists():
            return {}
        with explain_load_errors(path, "Remove it, and run `train` again."), np.load(path) as file:
            return dict(file)

    def write_arrays(self, name: str, **arrays: Any) -> None:
        with write_run_file(self.path / f"{name}.npz") as temporary_path:
            np.savez(temporary_path, **arrays)

    @property
    def training_digests(self) -> np.ndarray:
        return np.load(self._digests_path) if self._digests_path.exists() else np.empty(0, "uint64")

    @property
    def training_signatures(self) -> np.ndarray | None:
        """The near-duplicate search's signatures of the training and validation images."""
        return np.load(self._signatures_path) if self._signatures_path.exists() else None

    @property
    def history(self) -> History:
        """The logs of each epoch. A run that has only fitted its linear head has none."""
        path = self.path / "history.csv"
        return file_io.read_history(path) if path.exists() or self.trained_epochs else []

    @property
    def has_result(self) -> bool:
        return (self.path / "result.json").exists()

    @property
    def result(self) -> dict[str, Any]:
        return file_io.read_json(self.path / "result.json")

    @property
    def start_epoch(self) -> int:
        """The number of epochs before the current learning-rate schedule."""
        return self._read_settings_file().get("start", 0)

    @property
    def trained_epochs(self) -> int:
        """The number of epochs up to the end of the last completed schedule."""
        if not self.has_result:
            return 0
        return int(self.result.get("epochs", self.start_epoch or self.settings.epochs))

    @property
    def model_epochs(self) -> int:
        """The number of epochs that trained the stored model: 0 for the linear head."""
        result = self.result
        defaults = {"probe": 0, "earlier": self.start_epoch}  # for results without the key
        return result.get("model_epochs", defaults.get(result.get("kept", ""), self.trained_epochs))

    @property
    def is_finished(self) -> bool:
        return self.has_result and self.trained_epochs == self.settings.epochs

    @property
    def is_restartable(self) -> bool:
        """Whether the run diverged before any result, so that other settings may replace it."""
        return self._divergence_marker.exists() and not self.has_result

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Hold exclusive write access, and repair what a killed process has left. Reentrant."""
        if self._is_locked:
            yield
            return
        self._check_directory()
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._lock_path).acquire(blocking=False)
        except filelock.Timeout:
            raise BlockingIOError(
                f"Another process is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        with lock:
            self._is_locked = True
            try:
                self._publish_staged_files()
                for pattern in (f"{TEMPORARY_PREFIX}*", f"[!.]*/{TEMPORARY_PREFIX}*"):
                    for path in list(self.path.glob(pattern)):
                        shutil.rmtree(path)
                yield
            finally:
                self._is_locked = False
                if not self.exists:  # Invalid arguments leave no directory behind.
                    with contextlib.suppress(OSError):
                        self._lock_path.unlink()
                        for path in created:
                            path.rmdir()

    def _check_directory(self) -> None:
        if self.exists:
            self._read_settings_file()
        elif self.path.is_file() or any(self.path.glob("[!.]*")):
            raise FileExistsError(f"{self.path} is not empty and not a run. Choose another --out.")

    def matches_data(self, data: Data) -> bool:
        """Return whether `data` has the samples and splits that the run was trained on."""
        stored = self._read_settings_file()
        return stored["contents"]["data"] == migration.compute_fingerprint(data, stored["version"])

    def _find_differences(self, settings: Settings) -> dict[str, str]:
        """The data and its labels are compared by content, and so not here."""
        stored = asdict(self.settings) | self._read_settings_file()["contents"]
        requested = asdict(settings) | _compute_file_digests(settings)
        return {
            name: f"{name} is {value}, not {requested[name]}"
            for name, value in stored.items()
            if name not in ("data", "labels", "inferred") and value != requested[name]
        }

    def check_settings(self, settings: Settings, data: Data, allow_extension: bool = False) -> bool:
        """Raise unless `settings` may train here, and return whether they start a new schedule.

        They may if the directory is empty, or holds this run or a diverged one. With
        `allow_extension` they may also add epochs to a finished run, at any learning rate.
        """
        self._check_directory()
        if not self.exists:
            return False
        differences = self._find_differences(settings)
        if not self.matches_data(data):
            differences["data"] = "the images, labels or splits differ"
        if not differences or self.is_restartable:
            return bool(differences)
        keeps_head = self.has_result and settings.epochs == self.trained_epochs == 0
        has_ended = self.is_finished or self._divergence_marker.exists()
        adds_epochs = has_ended and settings.epochs > self.trained_epochs
        changes_only_schedule = differences.keys() <= _SCHEDULE_FIELDS
        if allow_extension and changes_only_schedule and (adds_epochs or keeps_head):
            return True
        advice = "Choose another --out."
        if "data" in differences and self.read_arrays("splits"):
            advice = "To train it on the changed data, add --update."
        elif differences.keys() == {"data"}:
            advice += (
                " This run cannot be resumed on other splits than its own; "
                "`runs.load_checkpoint` loads what it has trained."
            )
        reasons = "; ".join(differences.values())
        raise FileExistsError(f"{self.path} holds a different run ({reasons}). {advice}")

    def initialize(self, settings: Settings, data: Data, allow_extension: bool = False) -> None:
        """Store `settings` and the description of `data`, after `check_settings`."""
        if self.check_settings(settings, data, allow_extension):
            start_epoch = self.trained_epochs
            self._remove_diverged_files(start_epoch)
        else:
            start_epoch = self.start_epoch if self.exists else 0
        self.store_settings(settings, data, start_epoch)
        self._divergence_marker.unlink(missing_ok=True)

    def store_settings(
        self, settings: Settings, data: Data, start_epoch: int = 0, is_update: bool = False
    ) -> None:
        stored = {
            "version": migration.FORMAT_VERSION,
            "settings": asdict(settings),
            "start": start_epoch,
            "contents": {"data": data.fingerprint, **_compute_file_digests(settings)},
            "reading": asdict(data.decode_config),
            "is_updated": is_update or (self.exists and self.is_updated),
        }
        file_io.write_json(self._settings_path, stored)
        file_io.write_json(self.path / "class_names.json", data.class_names)
        self.write_arrays("splits", **data.split_digests)

    def start_update(self, settings: Settings, data: Data) -> Path:
        """Move the run to a new subdirectory, and start it again on `data`. Return that path."""
        differences = self._find_differences(settings)
        if reasons := "; ".join(text for name, text in differences.items() if name != "epochs"):
            raise FileExistsError(f"--update changes only the data of {self.path}: {reasons}.")
        earlier = {path.name for path in self.path.glob("earlier-*")}
        names = (f"earlier-{number}" for number in itertools.count(len(earlier) + 1))
        name = next(name for name in names if name not in earlier)
        ignored = shutil.ignore_patterns(*_UNARCHIVED_PATTERNS)
        with write_run_file(self.path / name) as temporary_path:
            shutil.copytree(self.path, temporary_path, symlinks=True, ignore=ignored)
        (self.path / "result.json").unlink(missing_ok=True)
        for path in self.path.iterdir():
            if path.name not in {*_UPDATE_INPUTS, *earlier, name}:
                (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)
        self.store_settings(settings, data, is_update=True)
        return self.path / name

    def mark_diverged(self) -> None:
        with write_run_file(self._divergence_marker) as temporary_path:
            temporary_path.touch()

    def _remove_diverged_files(self, start_epoch: int) -> None:
        for epoch, path in list_epoch_files(self.checkpoint_directory).items():
            if epoch > start_epoch:
                path.unlink()
        for epoch, path in list_epoch_files(self.selection_directory).items():
            if epoch >= start_epoch:
                path.unlink()
        pretraining = Run(self.path / "pretraining")
        if not start_epoch and pretraining.trained_epochs:  # It has the diverged run's settings.
            count = len(list(self.path.glob("pretraining*")))
            pretraining.path.rename(self.path / f"pretraining-{count}")

    def save_checkpoint(self, model: keras.Model, history: History) -> None:
        """Store the whole training state, and remove the previous checkpoint."""
        file_io.write_history(self.path / "history.csv", history)
        previous = list_epoch_files(self.checkpoint_directory)
        path = self.checkpoint_directory / f"epoch-{len(history)}.weights.h5"
        with write_run_file(path) as temporary_path:
            model.save_weights(temporary_path)
        for epoch in previous.keys() - {len(history)}:
            previous[epoch].unlink()

    def restore_checkpoint(self, model: keras.Model) -> History:
        """Load the current schedule's last checkpoint, if any, and return the history up to it."""
        paths = list_epoch_files(self.checkpoint_directory)
        epoch = max([self.start_epoch, *paths])
        if epoch > self.start_epoch:
            model.optimizer.build(model.trainable_variables)  # Otherwise Keras skips its state.
            with explain_load_errors(paths[epoch], "Remove it to train those epochs again."):
                model.load_weights(paths[epoch])
        history = self.history[:epoch] if epoch else []
        if len(history) < epoch:
            raise ValueError(f"{self.path / 'history.csv'} lacks some of the {epoch} epochs.")
        return history

    def save_result(self, result: dict[str, Any], outcome: Outcome | None = None) -> None:
        """Store `result` and `outcome` in one transaction. `None` keeps the stored model."""
        with write_run_file(self._staging_directory) as directory:
            directory.mkdir()
            if outcome:
                model, trained, references, scores, unknown_mask, record = outcome
                model.save(directory / self.model_path.name)
                if self.settings.selector in LEARNED_SELECTORS:
                    model.save_policy(directory / self.policy_path.name)
                np.save(directory / self._digests_path.name, np.unique(trained.digests))
                np.save(directory / self._signatures_path.name, trained.signatures)
                np.savez(directory / "references.npz", **references._asdict())
                np.savez(directory / "scores.npz", **vars(scores), unknown=unknown_mask)
                metrics = {f"test_{name}": value for name, value in scores.metrics.items()}
                result = metrics | {"test_rows": len(scores.errors)} | record | result
            file_io.write_json(directory / "result.json", result)
        self._publish_staged_files()

    def _publish_staged_files(self) -> None:
        """Move the staged files into the run, `result.json` last. Idempotent."""
        staging = self._staging_directory
        if (staging / self.model_path.name).exists():
            shutil.rmtree(self.saved_model_path, ignore_errors=True)  # The previous model's.
        for path in sorted(staging.glob("*"), key=lambda path: path.name == "result.json"):
            path.replace(self.path / path.name)
        shutil.rmtree(staging, ignore_errors=True)

    def load_model(self) -> keras.Model:
        """Return the trained `SelectAugment`, not compiled."""
        if not self.model_path.exists():
            self._read_settings_file()
            raise FileNotFoundError(f"{self.path} is not a finished run: it has no model.keras.")
        advice = "To write it again from the checkpoint, remove result.json and run `train`."
        with warnings.catch_warnings(), explain_load_errors(self.model_path, advice):
            # A compiled KerasHub task warns about its own optimizer, which no run uses.
            warnings.filterwarnings("ignore", r"`compile\(\)` was not called")
            return keras.saving.load_model(self.model_path, compile=False)
