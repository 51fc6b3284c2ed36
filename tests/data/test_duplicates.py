import io

import numpy as np
import pytest
from data.inputs import make_scene, write_file, write_npz
from PIL import Image, ImageEnhance, ImageOps

from keras_selectaugment.data import DecodeConfig, duplicates, load_data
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
        *(lambda image, method=method: image.transpose(method) for method in Image.Transpose),
        lambda image: image.rotate(17, Image.Resampling.BILINEAR),
        lambda image: ImageOps.mirror(
            image.rotate(-130, Image.Resampling.BILINEAR, fillcolor="white")
        ),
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


def test_mirrored_views_that_differ_only_in_a_corner_are_distinct():
    views = [make_scene(0, 96) for _ in range(20)]
    for seed, view in enumerate(views, 1):
        view.paste(make_scene(seed, 16).point(lambda value: 255 * (value > 90)))
    others = [make_scene(seed, 96) for seed in range(50, 90)]
    clusters, _ = cluster_images([views[0], ImageOps.mirror(views[1]), *others])
    assert len(set(clusters)) == 42


@pytest.mark.parametrize("angles", [[0, 90], range(0, 360, 25)])
def test_augmented_copies_stay_in_one_split_unless_the_run_is_stored(angles, tmp_path):
    for seed in range(24):
        image = make_scene(seed).resize((80, 60))
        for index, angle in enumerate(angles):
            copy = image.rotate(angle, Image.Resampling.BILINEAR, expand=angle == 90)
            write_file(
                tmp_path / f"{seed % 2}/{seed}_{angle}.jpg",
                ImageOps.mirror(copy) if index % 2 else copy,
            )

    def count_scenes(data):
        return sum(len({name.split("_")[0] for name in s.names}) for s in data.splits.values())

    assert count_scenes(load_data(tmp_path)) == 24
    config = DecodeConfig((8, 8, 3), legacy_reading=True)
    assert count_scenes(load_data(tmp_path, decode_config=config)) > 24


def test_channels_with_a_constant_mean_are_distinct_images(tmp_path):
    gray = np.array([make_scene(seed).convert("L") for seed in range(50)])
    gray[1] = gray[0] + 9
    data = load_data(write_npz(tmp_path, np.stack([gray, 255 - gray], axis=-1)))
    assert len({group for split in data.splits.values() for group in split.groups}) == 49
