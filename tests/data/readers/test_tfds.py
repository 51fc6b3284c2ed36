import pytest
from data.inputs import X, Y

from keras_selectaugment.data import load_data


@pytest.mark.tensorflow
@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_prepared_tensorflow_dataset_loads_by_name_and_by_path(
    file_format, tmp_path, monkeypatch
):
    pytest.importorskip("tensorflow_datasets")
    from keras_selectaugment.data.readers.tfds import tfds

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            label = tfds.features.ClassLabel(names=["x", "y", "z"])
            features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "kind": label})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            # As in ImageNet, the test split's labels are withheld.
            parts = {
                "train": (X[:40], Y[:40]),
                "validation": (X[40:], Y[40:]),
                "test": (X[:3], [-1] * 3),
            }
            return {name: self._generate_examples(*part) for name, part in parts.items()}

        def _generate_examples(self, x, y):
            return enumerate({"photo": a, "kind": b} for a, b in zip(x, y, strict=True))

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))  # Set by TFDS_DATA_DIR.
    builder = Toy(data_dir=tmp_path, file_format=file_format)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    )

    def list_samples(*splits):
        pairs = (pair for split in splits for pair in zip(*split, strict=True))
        return sorted((image.tobytes(), label) for image, label in pairs)

    data = load_data("toy")
    assert data.class_names == ["x", "y", "z"]
    assert list_samples(data.train.arrays(), data.validation.arrays()) == list_samples(
        (X[:40], Y[:40])
    )
    assert list_samples(data.test.arrays()) == list_samples((X[40:], Y[40:]))
    assert load_data(builder.data_dir).fingerprint == data.fingerprint
    with pytest.raises(ValueError, match="not a file, a directory or the name"):
        load_data("cifar11")


@pytest.mark.tensorflow
def test_missing_archives_raise_a_one_line_error(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_datasets")
    from keras_selectaugment.data.readers.tfds import tfds

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils, "has_sufficient_disk_space", lambda *_, **__: True)
    with pytest.raises(OSError, match="ILSVRC2012_img_train") as error:
        load_data("imagenet2012")
    assert str(tmp_path) in str(error.value) and "\n" not in str(error.value)
