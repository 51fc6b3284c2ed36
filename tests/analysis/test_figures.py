import io

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex

import keras_selectaugment as ksa
from keras_selectaugment import analysis

NAMES = ["$\\frac{$ 5", "_hidden"]


def build_color_model():
    """Return a nested model whose logits are the mean red and green values, and three images."""
    conv = keras.layers.Conv2D(2, 1, use_bias=False, name="colours")
    inner = keras.Sequential([keras.Input((8, 12, 3)), conv, keras.layers.ReLU()])
    pool = keras.layers.GlobalAveragePooling2D(keepdims=True)
    head = keras.layers.Dense(2, use_bias=False)
    model = keras.Sequential([keras.Input((8, 12, 3)), inner, pool, keras.layers.Flatten(), head])
    model.set_weights([np.eye(3, 2)[None, None], np.eye(2)])
    images = np.zeros((3, 8, 12, 3), "float32")
    images[:2, :4, :3, 0] = 200
    images[:2, 5:, 6:, 1] = 100
    return model, images


def render_figure(figure):
    figure.savefig(io.BytesIO())
    return figure


@pytest.mark.core
@pytest.mark.parametrize("layer", [None, "colours"])
def test_grad_cam_highlights_the_region_of_each_label(layer):
    model, images = build_color_model()
    heatmaps = analysis.grad_cam(model, images, np.eye(2)[[0, 1, 0]], layer)
    expected = [images[0, ..., 0] / 200, images[1, ..., 1] / 100, np.zeros((8, 12))]
    np.testing.assert_allclose(heatmaps, expected, atol=1e-5)


def test_grad_cam_with_an_unknown_layer_raises_value_error():
    model, images = build_color_model()
    with pytest.raises(ValueError, match="no layer named 'other'"):
        analysis.grad_cam(model, images, [0, 1, 0], "other")


def test_statistics_match_known_values():
    clean = np.array([[0, 0], [6, 8], [1, 1]])
    np.testing.assert_allclose(analysis.centroid_distances(clean, [4, 4, 9]), [5, 5, 0])
    augmented = np.array([[3, 4], [3, 0], [1, 3]])
    np.testing.assert_allclose(analysis.centroid_distances(augmented, [4, 4, 9], clean), [0, 4, 2])
    selected = [[True, False, False], [True, True, False]]
    assert analysis.selection_rates([4, 4, 9], selected) == {4: 0.75, 9: 0.0}


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1))
def test_selection_rates_sum_to_the_selected_count(samples):
    labels, selected = map(np.array, zip(*samples, strict=True))
    rates = analysis.selection_rates(labels, selected)
    assert sum(rates[label] for label in labels) == pytest.approx(selected.sum())


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_preview_frames_only_the_selected_images(channels):
    before = np.full((5, 6, 6, channels), 51)
    selected = np.array([False, True, False, False, True])
    figure = render_figure(analysis.plot_preview(before, before * 2, selected, selected * 1, NAMES))
    framed = [to_hex(axes.spines["top"].get_edgecolor()) != "#000000" for axes in figure.axes]
    assert framed[1::2] == selected.tolist()
    assert not any(framed[::2])
    assert [axes.images[0].get_array().mean() for axes in figure.axes[:2]] == pytest.approx(
        [0.2, 0.4]
    )


def test_plots_contain_the_input_values_and_escape_names():
    figure = render_figure(
        analysis.plot_ratio({name: {"augment_ratio": [0.5, 0.1]} for name in NAMES})
    )
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[1, 0.5], [2, 0.1]]
    assert len(figure.legends[0].get_texts()) == 2

    figure = render_figure(analysis.plot_selection_rates([0, 0, 1], [True, False, False], NAMES))
    assert [bar.get_width() for bar in figure.axes[0].patches] == [0, 0.5]
    assert figure.axes[0].get_yticklabels()[0].get_text() == "_hidden"

    labels = np.arange(24) % 2
    features = np.random.default_rng(0).normal(size=(24, 5)) + 50 * labels[:, None]
    figure = render_figure(
        analysis.plot_tsne({NAMES[0]: features, "constant": 0 * features}, labels, NAMES)
    )
    first, second = (collection.get_offsets() for collection in figure.axes[0].collections)
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 3 * first.std(0).max()

    feature_sets = dict(zip(NAMES, [features, features + 20], strict=True))
    figure = render_figure(analysis.plot_centroid_distances(feature_sets, labels))
    near, far = (patch.get_data().values for patch in figure.axes[0].patches)
    assert near[:15].sum() == far[15:].sum() == 24

    model, images = build_color_model()
    figure = render_figure(analysis.plot_grad_cam({NAMES[0]: model}, images[:2], [0, 1], NAMES))
    np.testing.assert_allclose(
        figure.axes[3].images[1].get_array(), images[1, ..., 1] / 100, atol=1e-5
    )


def test_selection_log_records_the_ratio_and_matching_preview_images():
    x = np.random.default_rng(0).integers(0, 100, (43, 8, 12, 3)).astype("uint8")
    y = np.arange(43) % 2
    model = ksa.SelectAugment(build_color_model()[0], "cutout", "linear")
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    log = analysis.SelectionLog(x, y, batch_size=20, times=2)
    model.fit(x[:40], y[:40], batch_size=20, epochs=4, callbacks=[log], verbose=0)
    assert list(log.snapshots) == [1, 3]
    np.testing.assert_allclose(log.selected.mean(axis=1), [0.25, 0.75], atol=0.2)
    before, after, selected, _ = log.example()
    np.testing.assert_array_equal((before != after).any(axis=(1, 2, 3)), selected)
    assert 0 < selected.sum() < len(selected) == 24
