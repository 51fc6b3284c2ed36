"""Model files and policy files."""

from pathlib import Path

import keras
import numpy as np
import pytest
import toy
from keras import layers

import keras_selectaugment as ksa
from keras_selectaugment.selectors import Adaptive, Fixed, Paper


@pytest.mark.parametrize("kind", [pytest.param("subclassed", marks=pytest.mark.core), "compiled"])
def test_saved_model_round_trips(kind, tmp_path):
    tf = pytest.importorskip("tensorflow")
    x, y = toy.generate_data(8)
    classifier = toy.Subclassed() if kind == "subclassed" else toy.build_nested()
    chain = keras.Sequential([ksa.augment.Cutout(), keras.layers.RandomFlip()])
    selector = Paper(intervals=4) if kind == "compiled" else Fixed(0.5)
    model = toy.build_wrapper(classifier, chain, selector, value_range=(0, 1))
    toy.fit_model(model, x / 255, y, batch_size=8)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    toy.assert_same(toy.get_all_variables(loaded), toy.get_all_variables(model))
    toy.assert_same(loaded.select(x / 255, y), model.select(x / 255, y))
    loaded.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(served.serve(x[:3].astype("float32")), model(x[:3]), atol=1e-5)


@pytest.mark.parametrize("selector", [pytest.param(Paper, marks=pytest.mark.slow), Adaptive])
def test_policy_moves_to_another_network_batch_size_and_class_count(selector, tmp_path):
    teacher = toy.build_wrapper(toy.build_convnet(), "mixup", selector())
    toy.fit_model(teacher, *toy.generate_data(200), batch_size=8, epochs=2)
    teacher.save_policy(tmp_path / "policy")
    policy = list(teacher.selection.get_policy().values())

    student = toy.build_wrapper(toy.build_linear((6, 10, 1), 7), "mixup", selector())
    data = toy.generate_data(85, (6, 10, 1), 7)
    student.load_policy(tmp_path / "policy", freeze=True)
    toy.fit_model(student, *data, batch_size=5, epochs=6)
    toy.assert_same(list(student.selection.get_policy().values()), policy)
    student.load_policy(tmp_path / "policy")
    toy.fit_model(student, *data, batch_size=5, epochs=6)
    toy.assert_policy_learned(student, teacher.selection.get_policy())


def test_wrong_policy_or_weights_file_is_named(tmp_path):
    path, paper = tmp_path / "policy.npz", toy.build_wrapper(selector="paper")
    paper.save_policy(path)
    with pytest.raises(ValueError, match=r"'paper'.*'adaptive'"):
        toy.build_wrapper(selector="adaptive").load_policy(path)
    with pytest.raises(ValueError, match="intervals"):
        toy.build_wrapper(selector=Paper(intervals=5)).load_policy(path)
    with pytest.raises(ValueError, match="learns nothing"):
        toy.build_wrapper(selector=Fixed()).save_policy(path)
    paper.load_policy(path)  # the refusal left the file alone
    np.savez(path, format=99, selector="paper")
    with pytest.raises(ValueError, match="Upgrade"):
        paper.load_policy(path)
    np.savez(path, format=1, selector=np.array([print], dtype=object))
    with pytest.raises(ValueError, match="not a file that save_policy wrote"):
        paper.load_policy(path)
    paper.save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(ValueError, match="another selector"):
        toy.build_wrapper(selector="adaptive").load_weights(tmp_path / "a.weights.h5")


@pytest.mark.core
def test_h5_checkpoint_holds_the_classifier_and_loads(tmp_path):
    (x, y), path = toy.generate_data(8), str(tmp_path / "best.h5")
    model = toy.build_wrapper(toy.build_convnet(), layers.Identity(), metrics=["accuracy"])
    toy.fit_model(model, x, y, callbacks=[keras.callbacks.ModelCheckpoint(path)])
    loaded, new_model = keras.saving.load_model(path), toy.build_wrapper(toy.build_convnet())
    new_model.load_weights(path)
    for item in (loaded, new_model.classifier):
        toy.assert_same(item.get_weights(), model.classifier.get_weights())
    loss, _ = loaded.evaluate(x, y, verbose=0)
    assert loss == pytest.approx(toy.compute_cross_entropy(y, model(x)), rel=1e-5)


@pytest.mark.parametrize("missing", ["preprocessing", "graph"])
def test_h5_checkpoint_that_would_not_be_complete_is_refused_before_training(missing, tmp_path):
    given = {"base_augmentation": layers.Rescaling(0.5)}
    model = (
        toy.build_wrapper(toy.Subclassed()) if missing == "graph" else toy.build_wrapper(**given)
    )
    checkpoint = keras.callbacks.ModelCheckpoint(str(tmp_path / "best.h5"))
    with pytest.raises(ValueError, match=rf"best.h5.*{missing}.*\.keras"):
        toy.fit_model(model, *toy.generate_data(8), callbacks=[checkpoint])
    assert model.selection.get_progress()["step"] == 0 and not list(tmp_path.iterdir())


def test_h5_file_of_format_2_restores_the_classifier_and_the_step_count():
    fixtures = Path(__file__).parents[1] / "fixtures/models"
    model = toy.build_wrapper(toy.build_convnet(), "cutout", "fixed")
    model.load_weights(fixtures / "format2_fixed.h5")
    expected = np.load(fixtures / "format2_fixed_expected.npz")["outputs"]
    np.testing.assert_allclose(toy.predict(model, toy.generate_data(4)[0]), expected, atol=1e-5)
    assert model.selection.get_progress()["step"] == 1
