"""One reader for each format of labelled images, and `read_source`, which selects among them."""

import re
from pathlib import Path

from keras_selectaugment.data import sources
from keras_selectaugment.data.decoding import DecodeConfig
from keras_selectaugment.data.readers import npz
from keras_selectaugment.data.sources import DirectoryLayout, Source

_FILE_SUFFIXES = (".npz", ".parquet")


def _call_reader(
    source: str, layout: DirectoryLayout, decode_config: DecodeConfig | None
) -> Source:
    # pandas, pyarrow and tensorflow-datasets are slow to import, so their readers load on demand.
    path = Path(source).expanduser()
    is_tfds_name = re.fullmatch(r"\w[\w/:.*=,-]*", source) and path.suffix not in _FILE_SUFFIXES
    if not path.exists() and not is_tfds_name:
        raise FileNotFoundError(f"There is no file or directory {path}.")
    if path.suffix == ".parquet" or (path.is_dir() and not (path / "features.json").exists()):
        from keras_selectaugment.data.readers.directory import read_directory

        return read_directory(path, layout, bool(decode_config and decode_config.legacy_reading))
    names = [name for name, value in vars(layout).items() if value and value != "classification"]
    if options := [f"--{name.replace('_', '-')}" for name in names]:
        raise ValueError(f"{', '.join(options)} needs a directory of images. Received: {source}")
    if path.is_file():
        return npz.read_npz(path, decode_config)
    from keras_selectaugment.data.readers.tfds import read_tfds

    return read_tfds(str(path) if path.exists() else source)


def read_source(
    source: str, layout: DirectoryLayout, decode_config: DecodeConfig | None = None
) -> Source:
    """List the labelled samples of `source`. Arrays are rescaled as `decode_config` states."""
    contents = _call_reader(source, layout, decode_config)
    listing = contents.listing
    is_labelled = listing.labels != sources.UNLABELLED
    for split in dict.fromkeys(listing.split_names[~is_labelled]):
        mask = ~is_labelled & (listing.split_names == split)
        names = sources.format_truncated_list(listing.names[mask])
        contents.notes.append(f"Left out, since they have no label: {names}.")
    contents.listing = listing.take(is_labelled)
    return contents
