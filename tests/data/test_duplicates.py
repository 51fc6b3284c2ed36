import io

import numpy as np
import pytest
from data.inputs import make_scene
from PIL import Image, ImageEnhance

from keras_selectaugment.data import duplicates
from keras_selectaugment.data.duplicates import cluster_near_duplicates, compute_signature


def encode_jpeg(image, quality=60):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def add_noise(image, seed):
    noise = np.random.default_rng(seed).integers(0, 6, np.shape(image), "uint8")
    return Image.fromarray(np.asarray(image) + noise)


def cluster_images(images, labels=None):
    labels = np.zeros(len(images), int) if labels is None else np.array(labels)
    return cluster_near_duplicates(np.array([*map(compute_signature, images)]), labels)


@pytest.mark.parametrize(
    "transform",
    [
        encode_jpeg,
        lambda image: image.resize((40, 40)),
        lambda image: ImageEnhance.Brightness(image).enhance(1.25),
        lambda image: image.crop((2, 1, 95, 94)),
    ],
)
def test_variant_is_clustered_with_its_original_only(transform):
    originals = [make_scene(seed, 96) for seed in range(40)]
    clusters, _ = cluster_images([*originals, *map(transform, originals[:20])])
    assert len(set(clusters[:40])) == 40
    np.testing.assert_array_equal(clusters[40:], clusters[:20])


def test_search_finds_pairs_across_the_leaves_of_its_trees(monkeypatch):
    monkeypatch.setattr(duplicates, "_LEAF_SIZE", 32)
    originals = [make_scene(seed) for seed in range(300)]
    signatures = np.array([compute_signature(image) for image in originals])
    queries = np.array(
        [compute_signature(encode_jpeg(make_scene(seed), 90)) for seed in range(250, 350)]
    )
    assert duplicates.find_matches(queries, signatures).tolist() == [True] * 50 + [False] * 50


def test_same_shapes_in_other_colors_are_distinct():
    gray = np.asarray(make_scene(0).convert("L"))[..., None]
    clusters, _ = cluster_images([gray * np.uint8(tint) for tint in np.eye(3)])
    assert len(set(clusters)) == 3


def test_views_of_a_fixed_camera_are_distinct_but_their_copies_are_found():
    views = [make_scene(0, 96) for _ in range(60)]
    for seed, view in enumerate(views, 1):
        view.paste(
            make_scene(seed, 16).point(lambda value: 255 * (value > 90)),
            (seed % 8 * 10, seed // 8 * 10),
        )
    clusters, _ = cluster_images([*views, encode_jpeg(views[0], 90)])
    assert len(set(clusters)) == 60
    assert clusters[0] == clusters[60]


def test_long_burst_is_one_cluster_unless_it_is_most_of_a_class():
    images = [add_noise(make_scene(0), seed) for seed in range(30)]
    images += [make_scene(seed) for seed in range(1, 41)]
    clusters, is_fixed_view = cluster_images(images)
    assert (len(set(clusters[:30])), is_fixed_view.any()) == (1, False)
    clusters, is_fixed_view = cluster_images(images, [0] * 30 + [1] * 40)
    assert len(set(clusters)) == 70
    assert is_fixed_view.tolist() == [True] * 30 + [False] * 40


def test_uniform_images_match_only_equal_ones():
    clusters, _ = cluster_images([Image.new("L", (9, 9), value) for value in (0, 90, 200, 90)])
    assert len(set(clusters)) == 3
    assert clusters[1] == clusters[3]
