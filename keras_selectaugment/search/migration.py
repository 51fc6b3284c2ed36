"""The format of a study's metadata, and everything that is specific to earlier formats.

The metadata is one user attribute of the study: a dict with the fields of `Settings`, `"format"`,
`"data"` (the fingerprint of the `ChildDataset`) and `"rows"` (its `sample_indices`). A study keeps
the `"format"` that it was created with, because that determines how its image files are read.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from optuna import Study

from keras_selectaugment.data import Data
from keras_selectaugment.search.child import SampleOrder, order_distinct_samples

FORMAT_VERSION = 4
METADATA_KEY = "keras_selectaugment"

# The fields of `DecodeConfig` that reproduce the pixels of each earlier format.
_FORMAT_3_DECODING: dict[str, Any] = {"legacy_reading": True}
_FORMAT_2_DECODING = _FORMAT_3_DECODING | {
    "resize": "crop",
    "jpeg_draft": True,
    "invert_white_is_zero": False,
}
_DECODING_BY_FORMAT = {
    1: _FORMAT_2_DECODING | {"integers": (0, 65535), "floats": (0, 1), "light_on_black": False},
    2: _FORMAT_2_DECODING,
    3: _FORMAT_3_DECODING,
}


def read_metadata(study: Study) -> dict[str, Any]:
    """Return the metadata of `study`. Raise `ValueError` if its format is not supported."""
    metadata = study.user_attrs.get(METADATA_KEY, {})
    if metadata.get("format") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The study {study.study_name!r} is from a later release or from another program. "
            f"Expected format 1 to {FORMAT_VERSION}. Received: format={metadata.get('format')!r}"
        )
    return metadata


def load_study_data(study: Study | None, load_data: Callable[..., Data]) -> Data:
    """Call `load_data` with the options that reproduce the samples and pixels of `study`.

    `study` is None for a new search. `load_data` has the user's arguments bound.
    """
    metadata = study.user_attrs.get(METADATA_KEY, {}) if study else {}
    if metadata.get("format") not in _DECODING_BY_FORMAT:
        return load_data()
    # A study stores no `DecodeConfig`, so a first pass infers the shape and the value ranges.
    # Formats 1 and 2 split the samples without regard to groups.
    inferred_config = load_data(keep_groups=False).decode_config
    decode_config = replace(inferred_config, **_DECODING_BY_FORMAT[metadata["format"]])
    return load_data(keep_groups=metadata["format"] > 2, decode_config=decode_config)


def get_sample_order(metadata: dict[str, Any]) -> SampleOrder:
    """Return the order of a study's samples. Format 1 stores no indices, so they are recomputed."""
    if "rows" in metadata:
        # Indices out of range belong to other data. They wrap around, and the fingerprint differs.
        return lambda x, y, seed: np.array(metadata["rows"]) % len(y)
    return _order_format_1 if "data" in metadata else order_distinct_samples


def _order_format_1(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    """Return the sample order of format 1: stratified, with exact duplicates included."""
    rng, quantiles = np.random.default_rng(seed), np.empty(len(y))
    for class_index, count in enumerate(np.bincount(y)):
        quantiles[y == class_index] = rng.permutation(count) / count
    return np.lexsort((rng.random(len(y)), quantiles))
