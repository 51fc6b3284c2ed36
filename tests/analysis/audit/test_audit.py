import csv

import numpy as np
import pytest
from data.inputs import COLORS, make_scene, write_colored_image, write_file

from keras_selectaugment.analysis.audit import audit_data, label_scores
from keras_selectaugment.data import load_data
from keras_selectaugment.networks import dinov2


def compute_mean_colors(batches, resolution, feature_blocks):
    return np.concatenate([batch.mean(axis=(1, 2)) for batch in batches])


@pytest.fixture
def photos(tmp_path):
    """Three colours, with one wrong label and one duplicate pair of each severity."""
    root = tmp_path / "photos"
    for seed in range(90):
        split = "train" if seed < 66 else "val" if seed < 78 else "test"
        write_colored_image(root / split / COLORS[seed % 3] / f"{seed}.png", seed)
    write_colored_image(root / "train/red/wrong.png", 100)
    write_colored_image(root / "train/red/again.png", 0)
    write_colored_image(root / "test/green/leak.jpg", 1)
    for color in ("red", "blue"):
        write_file(root / f"train/{color}/<b>both.png", make_scene(200))
    return root


def test_audit_lists_findings_worst_first_and_modifies_no_file(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(dinov2, "compute_features", compute_mean_colors)
    before = {path: path.read_bytes() for path in photos.rglob("*.*")}
    data = load_data(photos)
    audit_data(data, label_scores.compute_features(data)).save(tmp_path / "out")
    assert {path: path.read_bytes() for path in photos.rglob("*.*")} == before

    with (tmp_path / "out/audit.csv").open(encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert header == ["file", "split", "label", "finding", "detail"]
    lines = [line for line in lines if not ("both" in line[0] and line[3] == "suspect_label")]
    assert [line[:4] for line in lines] == [
        ["train/blue/<b>both.png", "train", "blue", "copy"],
        ["train/red/<b>both.png", "train", "red", "copy"],
        ["train/green/1.png", "train", "green", "near_copy"],
        ["test/green/leak.jpg", "test", "green", "near_copy"],
        ["train/red/wrong.png", "train", "red", "suspect_label"],
        ["train/red/0.png", "train", "red", "copy"],
        ["train/red/again.png", "train", "red", "copy"],
    ]
    assert lines[3][4] == "nearly the same as train/green/1.png (train, green)"
    assert lines[4][4].startswith("looks like green")
    page = (tmp_path / "out/audit.html").read_text("utf-8")
    assert "&lt;b&gt;both" in page and "<b>both" not in page
    assert page.count("<img") >= 7


def test_audit_without_features_finds_duplicates_and_escapes_formulas(tmp_path):
    for seed in range(30):
        write_file(tmp_path / "data" / ("=a", "b")[seed % 2] / f"{seed}.png", make_scene(seed % 28))
    audit = audit_data(load_data(tmp_path / "data"))
    assert audit.describe() == [
        "Of 30 images, 4 have an exact duplicate and 0 a near-duplicate: 0 with another label, "
        "and 0 more in another split.",
        "The labels were not checked.",
    ]
    text = audit.save(tmp_path)[0].read_text("utf-8")
    assert "\n'=a/28.png," in text and ",'=a,copy," in text


def test_features_of_the_wrong_length_raise(photos):
    with pytest.raises(ValueError, match=r"features\['test'\]` must have 13"):
        audit_data(load_data(photos), {"test": np.zeros((3, 4))})


def test_missing_weights_raise_with_the_option(photos, monkeypatch):
    def raise_connection_error():
        raise ConnectionError

    monkeypatch.setattr(dinov2, "download_weights", raise_connection_error)
    with pytest.raises(ConnectionError, match="--no-check-labels"):
        label_scores.compute_features(load_data(photos))


@pytest.mark.parametrize("counts", [(200, 200), (300, 100, 15), (30,) * 20])
def test_wrong_labels_are_found_and_rare_classes_are_not_suspected(counts):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(counts)), counts)
    features = generator.normal(size=(len(counts), 64))[labels] + generator.normal(
        size=(len(labels), 64)
    )
    is_wrong = np.arange(len(labels)) % 20 == 0
    noisy_labels = np.where(is_wrong, np.where(labels == 0, 1, labels - 1), labels)
    scores = label_scores.score_labels(features, noisy_labels, np.arange(len(labels)))
    assert scores.suspect_mask[is_wrong].mean() >= 0.8
    assert is_wrong[scores.suspect_mask].mean() >= 0.9
    found = scores.suspect_mask & is_wrong
    np.testing.assert_array_equal(scores.other_classes[found], labels[found])


def test_tiny_classes_are_not_scored():
    groups = np.repeat(np.arange(42), 3)
    labels = np.where(groups < 40, groups % 2, 2)
    scores = label_scores.score_labels(np.eye(2)[groups % 2], labels, groups)
    assert not scores.suspect_mask.any()
