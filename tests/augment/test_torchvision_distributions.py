"""The distributions of the layers, compared with recorded statistics of torchvision's."""

import json

import numpy as np
import pytest
import torchvision_statistics as reference
from augment.helpers import to_numpy
from PIL import Image

from keras_selectaugment.augment import (
    OPERATIONS,
    AutoAugment,
    RandAugment,
    RandomErasing,
    RandomResizedCrop,
    TrivialAugment,
)
from keras_selectaugment.augment.policies.tables import RANGES, build_amount_table

RECORD = json.loads(reference.RECORD.read_text())
BATCH_SIZE = 4000


def assert_same_distribution(measures, name, tolerance=0.0):
    """Sampling alone stays within 0.03, with this many samples, in 997 cases of 1,000."""
    for measure, thresholds in RECORD[name].items():
        fractions = [(measures[measure] <= cut + tolerance).mean() for cut, _ in thresholds]
        lower_fractions = [(measures[measure] <= cut - tolerance).mean() for cut, _ in thresholds]
        for (cut, fraction), low, high in zip(thresholds, lower_fractions, fractions, strict=True):
            assert low - 0.03 < fraction < high + 0.03, (measure, cut)


def test_random_erasing_boxes_match_torchvision():
    erased = to_numpy(
        RandomErasing(1, fill=1, seed=0)(np.zeros((BATCH_SIZE, *reference.SHAPE, 1)))
    )[..., 0]
    in_rows, in_columns = erased.any(2), erased.any(1)
    sides = in_rows.argmax(1), in_columns.argmax(1), in_rows.sum(1), in_columns.sum(1)
    np.testing.assert_array_equal(erased.sum((1, 2)), sides[2] * sides[3])
    assert_same_distribution(reference.measure_boxes(*sides), "RandomErasing")


def test_random_resized_crop_boxes_match_torchvision():
    coordinates = np.tile(
        np.mgrid[:24, :40].transpose(1, 2, 0).astype("uint8"), (BATCH_SIZE, 1, 1, 1)
    )
    crops = to_numpy(RandomResizedCrop(interpolation="nearest", seed=0)(coordinates))
    first, last = crops[:, 0, 0].T, crops[:, -1, -1].T
    assert_same_distribution(
        reference.measure_boxes(*first, *(last - first + 1)), "RandomResizedCrop"
    )


@pytest.mark.parametrize(
    ("name", "build_layer"),
    [
        ("RandAugment", lambda: RandAugment(magnitude=9, fill=0, seed=0)),
        ("TrivialAugmentWide", lambda: TrivialAugment("wide", fill=0, seed=0)),
    ],
)
def test_image_statistics_match_torchvision(name, build_layer):
    measures = reference.measure_images(
        to_numpy(build_layer()(np.tile(reference.build_image(), (BATCH_SIZE, 1, 1, 1))))
    )
    assert_same_distribution(measures, name)


@pytest.mark.parametrize(
    ("name", "ranges"), [("RandAugment", "standard"), ("TrivialAugmentWide", "wide")]
)
def test_ranges_match_torchvision(name, ranges):
    actual = dict(
        zip(OPERATIONS, build_amount_table(RANGES[ranges], np.arange(31) / 30)[..., 1], strict=True)
    )
    assert len(RECORD[f"{name} ranges"]) == 11
    for operation, values in RECORD[f"{name} ranges"].items():
        operation, values = (
            operation.replace("X", "_x").replace("Y", "_y").lower(),
            np.array(values),
        )
        if operation in ("color", "contrast", "brightness", "sharpness"):
            values = 1 + values
        elif operation.startswith("translate"):
            values = np.floor(values) if ranges == "wide" else values / 32
        elif operation == "solarize":
            values = 255 * values
        np.testing.assert_allclose(actual[operation], values, atol=2e-3, err_msg=operation)


def test_bilinear_warp_matches_pillow_with_per_channel_fill():
    image, fill = reference.build_image(), (1, 2, 3)
    layer = AutoAugment([[("rotate", 1, 6)] * 2], interpolation="bilinear", fill=fill)
    pil_image, method = Image.fromarray(image), Image.Resampling.BILINEAR
    rotated = [pil_image.rotate(a, method).rotate(b, method) for a in (20, -20) for b in (20, -20)]
    result = to_numpy(layer(np.stack([image] * 8)))
    for actual in result:  # Pillow truncates after each rotation, and blends nothing with the fill
        assert min(np.abs(actual - other)[8:24, 8:24].max() for other in rotated) <= 2
    assert (result == fill).all(3).any((1, 2)).all()
