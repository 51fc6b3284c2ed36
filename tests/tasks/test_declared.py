"""Declared keypoints and boxes move with the image in `fit`, and a task is saved with its model."""

import keras
import numpy as np
import pytest
import toy
from keras import layers, ops

import keras_selectaugment as ksa
from keras_selectaugment import tasks
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.augment.tuned.sampling import CONTINUOUS_OPERATIONS

SHAPE = 12, 20, 3
# The center of one pixel in each channel. Channels 1 and 2 are in one row, with 1 on the left.
GENERATOR = np.random.default_rng(0)
PIXELS = np.stack(
    [
        GENERATOR.integers(0, [20, 10, 10], (16, 3)) + np.array([0, 0, 10]),
        GENERATOR.integers(0, 12, (16, 2))[:, [0, 1, 1]],
    ],
    axis=-1,
)
POINTS = (PIXELS + 0.5).astype("float32")
X = np.zeros((16, *SHAPE), "float32")
X[np.arange(16)[:, None], PIXELS[..., 1], PIXELS[..., 0], np.arange(3)] = 255


def locate_points(images):
    """Return the center of each channel's brightest pixel, with the left one of the pair first."""
    y, x = np.divmod(images.reshape(len(images), -1, 3).argmax(axis=1), SHAPE[1])
    points = np.stack([x, y], axis=-1) + 0.5
    return np.where((x[:, 1] > x[:, 2])[:, None, None], points[:, [0, 2, 1]], points)


def build_model(task, shape, augmentation="flipcrop", selector="all", loss="mae"):
    network = toy.build_linear(SHAPE, int(np.prod(shape)), kernel_initializer="zeros")
    network.add(layers.Reshape(shape))
    model = ksa.SelectAugment(network, augmentation, selector, seed=0, task=task)
    return toy.compile_model(model, keras.optimizers.SGD(0.0), loss)


@pytest.mark.parametrize(("shape", "scale"), [((3, 2), (1, 1)), ((6,), (20, 12))])
def test_keypoints_move_swap_and_never_leave(shape, scale):
    task = tasks.Keypoints([(1, 2)], is_relative=scale != (1, 1))
    batch = build_model(task, shape).select(X, (POINTS / scale).reshape(-1, *shape))
    points = batch.labels.reshape(-1, 3, 2) * scale
    np.testing.assert_allclose(points, locate_points(batch.images), atol=1e-4)
    assert ((batch.images == 255).sum(axis=(1, 2)) == 1).all()
    assert 3 < (batch.images != X).any(axis=(1, 2, 3)).sum() < 16


@pytest.mark.core
def test_fit_trains_on_the_moved_points_and_their_swapped_weights():
    """The outputs are 0, so the loss is the mean of the weighted coordinates."""
    model = build_model(tasks.Keypoints([(1, 2)]), (3, 2), ksa.augment.FlipCrop(0))
    batch = model.select(X, POINTS)
    is_flipped = (batch.images != X).any(axis=(1, 2, 3))
    weights = np.float32([[0, 1, 0]] * 16)
    expected = batch.labels[np.arange(16), 1 + is_flipped].mean() / 3
    logs = toy.fit_model(model, X, POINTS, 16, sample_weight=weights)
    assert is_flipped.any() and logs["loss"][0] == pytest.approx(expected, rel=1e-5)


def test_default_selector_drops_only_the_warp_and_draws_the_points():
    recipe = ksa.augment.Tuned(
        always=["mirror", "shift"], never=[*CONTINUOUS_OPERATIONS, "upside_down"]
    )
    model = build_model(tasks.Keypoints([(1, 2)]), (3, 2), recipe, "adaptive")
    points = POINTS.copy()
    points[:, 1:, 0], points[:8, 1:, 1], points[8:, 1:, 1] = (0.5, 19.5), 0.5, 11.5
    batch = model.select(X, points)  # nearly every shift would lose one of this pair
    np.testing.assert_array_equal(batch.labels[:, 1:, 0], points[:, 1:, 0])
    assert (batch.images == X[:, :, ::-1]).all(axis=(1, 2, 3)).sum() >= 3

    toy.fit_model(model, X, POINTS)
    assert model.tuned().flip_pairs == ((1, 2),)
    axes = next(a for a in model.report().plot().axes if a.get_title() == "Horizontal flip")
    x, y = np.int32(axes.collections[0].get_offsets()).T
    assert (axes.images[0].get_array()[y, x, [0, 1, 2] * 4] == 1).all()


def test_boxes_are_clipped_and_padding_is_kept():
    corners = np.concatenate([PIXELS[:, 0] // 2, PIXELS[:, 0] // 2 + (3, 4)], axis=1)
    x = np.zeros_like(X)
    for image, (left, top, right, bottom) in zip(x, corners, strict=True):
        image[top:bottom, left:right] = 255
    y = np.zeros((16, 2, 4), "float32")
    y[:, 0] = np.concatenate([corners[:, :2], [(3, 4)] * 16], axis=1) / (20, 12, 20, 12)
    batch = build_model(tasks.Boxes("rel_xywh"), (2, 4)).select(x, y)
    for image, box in zip(batch.images, batch.labels[:, 0] * (20, 12, 20, 12), strict=True):
        rows, columns = np.nonzero(image[..., 0])
        expected = columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1
        np.testing.assert_allclose(box, expected, atol=1e-4)
    assert (batch.labels[:, 0, 2:] < y[:, 0, 2:] - 0.01).any() and not batch.labels[:, 1].any()


def test_tasks_of_several_outputs_are_saved_and_loaded(tmp_path):
    image = keras.Input(SHAPE)
    sizes = {"points": 6, "box": 4, "weight": 1}
    outputs = {name: toy.build_linear(SHAPE, size)(image) for name, size in sizes.items()}
    declared = {"points": tasks.Keypoints([(1, 2)]), "box": tasks.Boxes("xyxy")}
    model = ksa.SelectAugment(keras.Model(image, outputs), "flipcrop", "all", task=declared)
    toy.compile_model(model, loss=dict.fromkeys(sizes, "mae"))
    box = np.concatenate([POINTS[:, 0] - 0.5, POINTS[:, 0] + 0.5], axis=1)
    y = {"points": POINTS.reshape(16, 6), "box": box, "weight": POINTS[:, 0, 0]}
    model.save(tmp_path / "model.keras")
    batch = keras.saving.load_model(tmp_path / "model.keras").select(X, y)
    points = locate_points(batch.images)
    np.testing.assert_allclose(batch.labels["points"], points.reshape(16, 6))
    np.testing.assert_allclose(batch.labels["box"][:, 2:], points[:, 0] + 0.5)
    np.testing.assert_array_equal(batch.labels["weight"], y["weight"])
    assert (points != POINTS).any()


def test_embedding_is_scored_by_the_clean_neighbors_of_other_samples():
    y, task = ops.array([0, 0, 1, 1, 2, 2, 2, 3]), tasks.Embedding()
    clean = ops.array([[0], [1], [10], [11], [20], [20], [0.5], [40]], "float32")
    targets = task.build_targets(y, labels_kept(clean))._replace(clean_outputs=clean)
    scores = task.compute_class_scores(targets, clean)
    np.testing.assert_array_equal(toy.to_numpy([scores.weight])[0][:, 0], [1] * 7 + [0])
    # Sample 0 has one nearer negative of six. The only neighbor of the copies 4 and 5 is sample 6.
    expected = [(5 / 6) ** 4] * 2 + [1, 1] + [(2 / 5) ** 4] * 2
    np.testing.assert_allclose(toy.to_numpy([scores.value])[0][:6, 0], expected, rtol=1e-5)
    moved = task.compute_class_scores(targets, clean + 10)
    assert float(moved.value[0, 0]) == pytest.approx((4 / 6) ** 4)


@pytest.mark.parametrize(
    ("build_task", "y", "message"),
    [
        (lambda: "keypoints", POINTS, "`task` must be an object"),
        (lambda: {"nose": tasks.Keypoints()}, POINTS, "keys among the outputs"),
        (lambda: tasks.Keypoints([(1, 3)]), POINTS, "number of keypoints, 3"),
        (tasks.Keypoints, POINTS / 20, "is_relative=False, the coordinates range"),
        (lambda: tasks.Keypoints(is_relative=True), POINTS, "is_relative=True, the coordinates"),
        (tasks.Keypoints, POINTS.reshape(16, 2, 3), r"shape \(batch, points, 2\)"),
        (tasks.Keypoints, np.where(POINTS < 2, np.nan, POINTS), "NaN .* do not mask"),
        (lambda: tasks.Boxes("corners"), POINTS, "`format` must be one of xyxy"),
        (lambda: tasks.Boxes("xyxy"), np.float32([[9, 5, 3, 2]] * 16), "no area under format"),
        (lambda: tasks.Boxes("xyxy"), POINTS, "variable number of boxes.*`ksa.augment`"),
        (tasks.DenseRegression, POINTS, "DenseRegression needs .* the images' size"),
        (tasks.Segmentation, POINTS, "Segmentation needs"),
        (tasks.Embedding, POINTS, "Embedding needs"),
    ],
)
def test_task_that_does_not_fit_raises_value_error(build_task, y, message):
    with pytest.raises(ValueError, match=message):
        toy.fit_model(build_model(build_task(), y.shape[1:]), X, y)
