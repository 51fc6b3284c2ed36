"""The wrapper and the plain network read each other's weights files."""

import keras
import pytest
import toy

import keras_selectaugment as ksa

X, Y = toy.generate_data(8)


def build_subclassed():
    network = toy.Subclassed()
    network(X)
    return network


@pytest.mark.smoke
@pytest.mark.filterwarnings("error:Skipping")
@pytest.mark.parametrize("build", [toy.build_convnet, build_subclassed])
def test_plain_network_loads_the_weights_and_the_optimizer(build, tmp_path):
    model = toy.build_wrapper(build(), "cutout")
    toy.fit_model(model, X, Y)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    model.save_weights(tmp_path / "sharded.weights.json", max_shard_size=1e-5)
    for name in ("model.keras", "model.weights.h5", "sharded.weights.json"):
        network = toy.compile_model(build())
        network.optimizer.build(network.trainable_weights)
        network.load_weights(tmp_path / name)
        toy.assert_same(network.get_weights(), model.classifier.get_weights())
        toy.assert_same(*(toy.to_numpy(m.optimizer.variables) for m in (network, model)))


def test_wrapper_loads_a_plain_file_and_keeps_its_selector(tmp_path):
    network, model = toy.build_convnet(), ksa.SelectAugment(toy.build_convnet(), selector="paper")
    network.save_weights(tmp_path / "plain.weights.h5")
    state = toy.to_numpy(model.selection.weights)
    model.load_weights(tmp_path / "plain.weights.h5")
    toy.assert_same(model.get_weights(), network.get_weights())
    toy.assert_same(toy.to_numpy(model.selection.weights), state)


def test_adopted_optimizer_resumes(tmp_path):
    model = ksa.SelectAugment(toy.compile_model(toy.build_convnet(), "adam"), "cutout", "all")
    toy.fit_model(model, X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    toy.assert_same(toy.get_all_variables(loaded), toy.get_all_variables(model))
