"""Files that earlier releases wrote. Each fixture was written by the commit of its format."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import toy

import keras_selectaugment as ksa
from keras_selectaugment.storage.migration import migrate_state

pytestmark = pytest.mark.core
FIXTURES = Path(__file__).parents[1] / "fixtures/models"


def open_fixture(name):
    """Return the model, whose classifier must be whole, and the state that it was saved with."""
    model = keras.saving.load_model(FIXTURES / f"{name}.keras")
    stored = dict(np.load(FIXTURES / f"{name}_expected.npz"))
    outputs = toy.predict(model, toy.generate_data(4)[0])
    np.testing.assert_allclose(outputs, stored.pop("outputs"), atol=1e-5)
    assert model.selection.get_progress()["step"] == int(model.optimizer.iterations) >= 12
    return model, stored


def load_fixture_policy(name, model):
    config = model.get_config()
    arguments = keras.saving.deserialize_keras_object([config["augmentation"], config["selector"]])
    fresh = ksa.SelectAugment(toy.build_linear(), *arguments)
    fresh.load_policy(FIXTURES / f"{name}_policy.npz")
    return fresh


@pytest.mark.smoke
def test_paper_state_of_format_1_is_restored_exactly():
    model, stored = open_fixture("format1_paper")
    np.testing.assert_equal(model.selection.to_numpy(), stored)
    policy = load_fixture_policy("format1_paper", model).selection.get_policy()
    np.testing.assert_equal(policy, model.selection.get_policy())


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["format4_adaptive", "format5_adaptive"])
def test_default_since_format_4_is_restored_exactly(name):
    model, stored = open_fixture(name)
    np.testing.assert_equal(model.selection.to_numpy(), stored)
    assert stored["run/measurements"].any()
    policy = load_fixture_policy(name, model).selection.get_policy()
    np.testing.assert_equal(policy, model.selection.get_policy())


def test_format_5_keeps_the_training_weights_and_the_task():
    """It was written at 4faf522, on the oldest supported Keras."""
    model, _ = open_fixture("format5_adaptive")
    assert model.get_config()["task"]["class_name"] == "Classification"
    expected = list(np.load(FIXTURES / "format5_adaptive_training.npz").values())
    assert not np.array_equal(model.get_weights()[0], expected[0])
    model.selection.average.swap_out(model.build_backend())
    toy.assert_same(model.get_weights(), expected)


def test_default_of_format_3_keeps_its_settings_and_claims_no_interval():
    model, stored = open_fixture("format3_adaptive")
    expected = json.loads((FIXTURES / "format3_adaptive_settings.json").read_text())
    settings, report = model.tuned().settings, model.report()
    assert settings.keys() == expected.keys()
    for name, setting in expected.items():
        assert settings[name].pop("spared") == list(map(int, setting.pop("spared")))
        assert settings[name] == pytest.approx(setting, rel=1e-5)
    assert report.overfitting == stored["policy/overfitting"] and len(report.history) > 5
    assert all(operation.harm_interval is None for operation in report.operations.values())
    from_policy = load_fixture_policy("format3_adaptive", model).tuned().settings
    assert from_policy["rotate"]["strength"] == settings["rotate"]["strength"]


@pytest.mark.parametrize("name", ["format1_adaptive", "format2_adaptive"])
def test_losses_and_critic_of_formats_1_and_2_become_overfitting_and_harm(name):
    model, stored = open_fixture(name)
    counts, loss = stored["gap/probed"][:2, :3]
    gap = np.maximum(stored["gap/estimate"] + stored["gap/correction"], 0)[:3]
    errors = [np.average(1 - np.exp(-loss / counts - each), weights=counts) for each in (0, gap)]
    assert model.report().overfitting == pytest.approx(1 - errors[0] / errors[1], abs=1e-4)

    weights = stored["operation_critic/weights"]
    first_layer = np.append(np.zeros(32), 2) @ weights[:528].reshape(33, 16) + weights[528:544]
    retained = 0.5 + np.maximum(first_layer, 0) @ weights[544:576].reshape(16, 2) + weights[576:]
    for migrated in (model, load_fixture_policy(name, model)):
        harm = [operation.harm for operation in migrated.report().operations.values()]
        # Format 3 added two assumed measurements of harm 1 to the critic's 50.
        np.testing.assert_allclose(harm, (50 * (1 - retained) + 2) / 52, rtol=1e-5)


def test_format_2_without_a_pool_keeps_its_loss_increase_as_harm():
    stored = dict(np.load(FIXTURES / "format2_adaptive_expected.npz"))
    stored = {key: value for key, value in stored.items() if not key.startswith("operation")}
    stored |= {"rise/overall": np.array([10, 10 * np.log(2)]), "gap/correction": np.ones(1024)}
    run = ksa.SelectAugment(toy.build_linear(), "mixup").selection
    state = migrate_state(stored, 2, run.arguments, is_policy=False)
    shapes = ({key: value.shape for key, value in each.items()} for each in (state, run.to_numpy()))
    assert next(shapes) == next(shapes)
    np.testing.assert_allclose(state["policy/harm"], [(5 + 2) / (10 + 2)])
    assert 0.1 < state["policy/overfitting"] < 1


def test_tuned_layer_of_format_1_keeps_its_settings():
    path = FIXTURES.parent / "policies/tuned1.json"
    layer = ksa.augment.Tuned.load(path)
    stored = json.loads(path.read_text())["settings"]
    assert layer.settings == stored and len(stored) > 10
    assert layer.never == ("erase",) and layer.value_range == (0, 255)
