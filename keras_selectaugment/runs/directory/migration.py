"""Earlier formats of `settings.json`. A run is migrated in memory when it is opened."""

import hashlib
import json
import zipfile
from pathlib import Path
from typing import Any

from keras_selectaugment.data import Data
from keras_selectaugment.runs.directory.file_io import explain_load_errors

FORMAT_VERSION = 5


def _read_input_shape(model_path: Path) -> list[int] | None:
    """Return the classifier's input shape, or `None` if the run has no model yet."""
    if not model_path.exists():
        return None
    with explain_load_errors(model_path, "Remove it and result.json, and run `train` again."):
        with zipfile.ZipFile(model_path) as archive:
            classifier = json.loads(archive.read("config.json"))["config"]["classifier"]
        return classifier["config"]["layers"][0]["config"]["batch_shape"][1:]


def _migrate_format_1(stored: dict[str, Any], directory: Path) -> dict[str, Any]:
    reading = {"integers": [0, 65535], "floats": [0, 1], "light_on_black": False}
    settings = {"autoaugment_ranges": "standard", **stored["settings"]}
    settings["inferred"] = ["autoaugment_ranges", "augmentation", "flip", "clip_norm"]
    reading["shape"] = _read_input_shape(directory / "model.keras")
    return stored | {"settings": settings, "reading": reading, "start": 0}


def _migrate_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    added = {"keep_groups": False, "resize": "crop", "balance_classes": False, "calibrate": False}
    changed_defaults = ["pretrained", "head_first", "epochs", "optimizer"]
    changed_defaults += ["learning_rate", "weight_decay", "label_smoothing"]
    inferred = [*stored["settings"].get("inferred", ()), *added, *changed_defaults]
    settings = stored["settings"] | added | {"inferred": inferred}
    reading = {"resize": "crop", "jpeg_draft": True, "invert_white_is_zero": False}
    return stored | {"settings": settings, "reading": stored["reading"] | reading}


def migrate_settings(stored: Any, path: Path) -> dict[str, Any]:
    if (
        not isinstance(stored, dict)
        or stored.get("version") not in range(1, FORMAT_VERSION + 1)
        or not all(isinstance(stored.get(key), dict) for key in ("settings", "contents"))
        or "data" not in stored["contents"]
        or (stored["version"] > 1 and not isinstance(stored.get("reading"), dict))
    ):
        raise ValueError(
            f"{path} is not that of a run of format version 1 to {FORMAT_VERSION}. It is another "
            "program's, or a later release's."
        )
    if stored["version"] == 1:
        stored = _migrate_format_1(stored, path.parent)
    if stored["version"] <= 2:
        stored = _migrate_format_2(stored)
    if stored["version"] <= 3:
        stored = stored | {"reading": stored["reading"] | {"legacy_reading": True}}
    if stored["version"] <= 4:
        inferred = [*stored["settings"].get("inferred", ()), "feature_blocks"]
        stored = stored | {"settings": stored["settings"] | {"inferred": inferred}}
    return stored


def compute_fingerprint(data: Data, format_version: int) -> str:
    if format_version > 1:
        return data.fingerprint
    hasher = hashlib.sha256(repr((data.shape, data.class_names)).encode())
    for split in (data.train, data.validation, data.test):
        hasher.update(split.labels.tobytes())
        height, width, channels = data.shape
        is_large = len(split) * height * width * channels > 2**30
        hasher.update((split.sample(256) if is_large else split).arrays()[0].tobytes())
    return hasher.hexdigest()[:16]
