"""What is specific to the PyTorch backend."""

import keras
import pytest
import toy

import keras_selectaugment as ksa

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the PyTorch backend"),
]


def build_loader(x, y):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    return torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)


def test_shuffled_data_loader_gives_the_weights_of_plain_fit():
    weights, data = [], toy.generate_data()
    for wrap in (lambda network: network, lambda n: ksa.SelectAugment(n, selector="none")):
        keras.utils.set_random_seed(0)
        model = toy.compile_model(wrap(toy.build_convnet()))
        toy.fit_model(model, build_loader(*data), validation_data=build_loader(*data), epochs=2)
        weights.append(model.get_weights())
    toy.assert_same(*weights, tolerance=1e-6)


@pytest.mark.parametrize("has_validation", [False, True])
def test_default_selector_measures_on_a_data_loader_with_unit_pixels(has_validation):
    (x, y), (validation_x, validation_y) = toy.generate_data(200), toy.generate_data(32, seed=1)
    validation = build_loader(validation_x / 255, validation_y) if has_validation else None
    model = toy.build_wrapper(augmentation="auto", selector="adaptive")
    initial = model.selection.get_policy()
    toy.fit_model(model, build_loader(x / 255, y), validation_data=validation, epochs=4)
    toy.assert_policy_learned(model, initial)
    assert model.get_config()["value_range"] == [0, 1]
