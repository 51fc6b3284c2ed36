"""A data set of tensorflow-datasets, read record by record in any order.

Its own `tf.data` pipeline can only shuffle within a buffer, and cannot start at a later epoch.
"""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_selectaugment.backend import private
from keras_selectaugment.data.blobs import Blob
from keras_selectaugment.data.sources import SPLIT_NAMES, Listing, Source, format_truncated_list

try:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2
except ImportError as error:
    raise ImportError(
        "--data is no file or directory, and a data set's name needs tensorflow-datasets: "
        f"install keras-selectaugment[all]. ({error})"
    ) from error

private.disable_tfds_cloud_storage(tfds)


def _parse_features(read: Callable[[], bytes]) -> Any:
    return tf_example_pb2.Example.FromString(read()).features.feature


def _read_image(read: Callable[[], bytes], key: str) -> bytes:
    return _parse_features(read)[key].bytes_list.value[0]


def _read_bytes(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def _iterate_readers(builder: Any, split: str) -> Iterator[Callable[[], bytes]]:
    if builder.info.file_format != tfds.core.FileFormat.TFRECORD:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split, deserialize_method=raw)
        yield from (partial(records.__getitem__, index) for index in range(len(records)))
        return
    # A TFRecord file repeats: length (8 bytes), checksum (4), data, checksum (4).
    for path in builder.info.splits[split].filepaths:
        with path.open("rb") as file:
            while header := file.read(12):
                start, length = file.tell(), int.from_bytes(header[:8], "little")
                yield partial(_read_bytes, path, start, length)
                file.seek(start + length + 4)


def _find_feature_key(info: Any, kind: type, default: str) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    for key in (*(info.supervised_keys or ()), default, *(keys if len(keys) == 1 else ())):
        if key in keys:
            return key
    raise ValueError(
        f"{info.name} is not for image classification: no {default} among {list(info.features)}."
    )


def _prepare_dataset(builder: Any) -> None:
    if builder.name == "caltech_birds2011" and not importlib.util.find_spec("cv2"):
        raise ImportError("Preparing CUB needs OpenCV: install keras-selectaugment[cub].")
    instructions = builder.MANUAL_DOWNLOAD_INSTRUCTIONS
    try:
        builder.download_and_prepare()
    except Exception as error:  # It raises a dozen exception types, AssertionError among them.
        directory = Path(builder.data_dir_root, "downloads", "manual")
        advice = f"Put its archives in {directory}. {instructions}" if instructions else ""
        raise OSError(
            " ".join(f"{builder.name} could not be prepared. {advice or error}".split())
        ) from error


def read_tfds(name: str) -> Source:
    """`name` is a registered name, which is downloaded if necessary, or a prepared directory."""
    try:
        builder = tfds.builder_from_directory(name) if Path(name).is_dir() else tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise ValueError(
            f"{name} is not a file, a directory or the name of a data set in tensorflow-datasets."
        ) from error
    image = _find_feature_key(builder.info, tfds.features.Image, "image")
    label = _find_feature_key(builder.info, tfds.features.ClassLabel, "label")
    if not builder.is_prepared():
        _prepare_dataset(builder)
    splits, rows = sorted(set(SPLIT_NAMES) & set(builder.info.splits)), []
    for split in splits:
        for index, read in enumerate(_iterate_readers(builder, split)):
            blob = Blob(f"Record {index} of the {split} split", partial(_read_image, read, image))
            # A withheld label, such as that of ImageNet's test images, is -1.
            class_index = _parse_features(read)[label].int64_list.value[0]
            rows.append((blob, class_index, f"{split}[{index}]", "", split))
    if not rows:
        raise ValueError(f"{name} has no train, validation or test split.")
    listing = Listing(*map(np.array, zip(*rows, strict=True)))
    features = builder.info.features
    channel_count = 1 if features[image].shape[-1] == 1 else 3
    description = (
        f"Read from tensorflow-datasets: {builder.name}, features {image!r} and {label!r}."
    )
    notes = []
    if other_splits := sorted(set(builder.info.splits) - set(splits)):
        notes.append(f"These splits are not read: {format_truncated_list(other_splits)}.")
    return Source(listing, features[label].names, channel_count, description, notes)
