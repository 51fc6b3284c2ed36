from dataclasses import replace

import numpy as np
import pytest
from fakes import make_data

from keras_selectaugment.runs import plan
from keras_selectaugment.runs.builders import build_network
from keras_selectaugment.runs.settings import resolve_settings


def make_plan(side, sample_count=200, hardware="small-cpu", **options):
    images = np.broadcast_to(np.uint8(0), (sample_count, side, side, 3))
    data = make_data(images, np.arange(sample_count) % 2, 2)
    return plan.apply_plan(resolve_settings(data="-", **options), data, hardware), data


def test_epochs_decrease_with_the_sample_count_and_increase_with_the_hardware():
    epochs = [make_plan(126, count)[0].epochs for count in (20, 200, 50_000)]
    assert plan.MAX_EPOCHS == epochs[0] > epochs[1] > epochs[2] == plan.MIN_EPOCHS
    assert make_plan(224, hardware="accelerator")[0].epochs > epochs[1]
    assert make_plan(126, hardware="medium-cpu")[0].epochs > epochs[1]


@pytest.mark.parametrize(
    ("core_count", "expected"), [(2, "small-cpu"), (4, "medium-cpu"), (8, "large-cpu")]
)
def test_hardware_follows_the_core_count(core_count, expected, monkeypatch):
    monkeypatch.setattr(plan.kernels, "is_on_cpu", lambda: True)
    monkeypatch.setattr(plan.joblib, "cpu_count", lambda: core_count)
    assert plan.detect_hardware() == expected


def test_small_images_are_scaled_up_and_train_every_block():
    (small, _), (large, _) = make_plan(32), make_plan(126)
    assert (small.resolution, small.trained_blocks, small.learning_rate) == (56, 12, 2e-3)
    assert (large.resolution, large.trained_blocks, large.learning_rate) == (126, 4, 4e-4)
    assert (small.batch_size, large.batch_size) == (32, 16)
    assert make_plan(126, batch_size=64)[0].batch_size == 64


def test_options_override_the_plan_and_only_the_last_blocks_train():
    settings, data = make_plan(28, epochs=3, trained_blocks=1, learning_rate=0.5, weights="random")
    assert (settings.epochs, settings.learning_rate) == (3, 0.5)
    network = build_network(settings, data.shape, 2)
    layer_names = {weight.path.split("/")[0] for weight in network.trainable_weights}
    assert layer_names == {"block_11", "norm", "logits"}
    assert "last 1 of the 12 blocks" in plan.describe_plan(settings, data)


def test_resumed_run_keeps_its_plan_on_other_hardware():
    stored, data = make_plan(126)
    resumed = plan.apply_plan(resolve_settings(None, stored, data="-"), data, "accelerator")
    assert resumed == stored
    extended = resolve_settings(None, stored, data="-", epochs=99)
    assert replace(extended, inferred=stored.inferred) == replace(stored, epochs=99)


def test_run_whose_plan_had_no_batch_size_resumes_unchanged():
    stored, data = make_plan(126, batch_size=32)
    stored = replace(stored, learning_rate=1e-3)
    assert plan.apply_plan(resolve_settings(None, stored, data="-"), data) == stored


@pytest.mark.parametrize(("epochs", "side"), [(0, 126), (None, 224)])
def test_large_arrays_are_reduced_to_what_the_plan_affords(epochs, side, tmp_path, monkeypatch):
    monkeypatch.setitem(plan.BUDGETS, "small-cpu", 1.6e11)
    images = np.random.default_rng(0).integers(0, 256, (20, 300, 300, 1), "uint8")
    np.savez(path := tmp_path / "data.npz", x_train=images, y_train=np.arange(20) % 2)
    assert (
        plan.load_run_data(resolve_settings(data=path, epochs=epochs), hardware="small-cpu").shape[
            0
        ]
        == side
    )
