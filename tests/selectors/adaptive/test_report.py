"""What the report says: its opening lines, its table, and the network's own random layers."""

import keras
import numpy as np
import pytest
import toy
from keras import layers
from test_default_fit import SHAPE, generate_planted
from test_rules import ROTATE, build_state, build_tuned_rule

import keras_selectaugment as ksa
from keras_selectaugment.selectors.adaptive.report import AveragingGain, build_report
from keras_selectaugment.selectors.adaptive.wording import EFFECTS
from keras_selectaugment.training.network_layers import find_random_layers, find_swapped_classes


def build_plain_report(overfitting, harm, **fields):
    rule = build_tuned_rule()
    state = build_state(rule, overfitting, harm, 0.01, **{"held_out_error": 0.5} | fields)
    return build_report(state, rule, {}, str, None), state


def get_opening(report):
    return str(report).partition("\n\n")[0].splitlines()


@pytest.mark.parametrize(
    ("overfitting", "error", "expected"),
    [
        (0.05, 0.5, "underfits"),
        (0.3, 0.5, "moderately"),
        (0.8, 0.5, "add images"),
        (0.8, 0.01, "new"),
    ],
)
def test_opening_has_at_most_five_lines_and_ends_with_the_next_step(overfitting, error, expected):
    report, _ = build_plain_report(overfitting, 0.5, held_out_error=error)
    report.averaging_gain = AveragingGain(0.62, 0.55, 128)
    applied, left_out, averaged, next_step = get_opening(report)
    assert applied.startswith("Applied: shift to 100%") and "other operations" in applied
    assert left_out == "Left out: mirror, upside_down and transpose (harmful)."
    assert "+7.0 points on 128" in averaged and expected in next_step
    report.lacks_validation = True
    assert "validation data" in get_opening(report)[-1]


def test_harm_of_a_weakened_operation_is_that_at_its_printed_strength():
    report, state = build_plain_report(0.03, 1.0)
    rotate = report.operations["rotate"]
    assert rotate.describe_effect() == "Rotation: up to 2 degrees"
    assert rotate.tested_strength == rotate.strength
    assert rotate.harm == pytest.approx(state.harm.value[ROTATE] * rotate.strength / 2)


def test_extents_are_grammatical():
    assert EFFECTS["rotate"][1](1 / 135) == EFFECTS["shear_x"][1](0.001) == "up to 1 degree"
    assert EFFECTS["posterize"][1](0.01) == "no effect"
    assert EFFECTS["posterize"][1](0.2) == "up to 1 bit of 8 dropped"


def test_transposition_of_images_that_are_not_square_is_not_applicable():
    applicable = build_tuned_rule().find_applicable((8, 12, 3)).astype(float)
    report, _ = build_plain_report(0.3, 0.0, is_applicable=applicable)
    assert report.operations["transpose"].reason == "not applicable"


@pytest.mark.core
def test_own_flip_between_mirrored_classes_is_named_and_kept():
    keras.utils.set_random_seed(0)
    own = [layers.RandomFlip("horizontal", name="flip"), layers.RandomContrast(0.05, name="mild")]
    network = keras.Sequential([keras.Input(SHAPE), *own, toy.build_linear(SHAPE, 8)])
    model = toy.compile_model(ksa.SelectAugment(network, seed=0))
    validation = generate_planted(256, 2)
    toy.fit_model(model, *generate_planted(256, 1), epochs=25, validation_data=validation)
    variables = [variable.numpy() for variable in model.variables]
    report = model.report(["left", "right", *"cdefgh"])
    flip, mild = report.network_layers
    assert flip.swapped_classes == ("left", "right") and not mild.swapped_classes
    assert abs(mild.harm) < 0.05 and report.operations["mirror"].reason == "the network does it"
    opening = get_opening(report)
    assert len(opening) == 5 and opening[0].startswith("Your layer flip destroys labels")
    assert opening[-1] == "Next: remove flip from the network, and train it again."
    assert all(map(np.array_equal, variables, (variable.numpy() for variable in model.variables)))
    accuracy = np.mean(model.predict(validation[0][:256], verbose=0).argmax(1) == validation[1])
    assert report.averaging_gain.evaluation_score == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_flip_of_symmetric_classes_swaps_none_even_for_a_network_at_chance(seed):
    x, y = generate_planted(340, seed)
    x, y = x[y > 1].astype("float32"), y[y > 1]
    clean, flipped = (each.reshape(len(y), -1) for each in (x, x[:, :, ::-1]))
    assert find_swapped_classes(y, np.zeros(len(y)), clean, flipped) is None


def test_only_the_outermost_random_layers_are_listed():
    block = keras.Sequential([layers.RandomColorJitter(hue_factor=0.1, name="jitter")])
    network = keras.Sequential([block, layers.Dropout(0.1), ksa.augment.Cutout(name="cutout")])
    assert {layer.name for layer in find_random_layers(network)} == {"jitter", "cutout"}
