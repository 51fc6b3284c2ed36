"""`Cutout`, `RandomErasing` and `FlipCrop`."""

import numpy as np
import pytest
from augment.helpers import build_noise, to_numpy

from keras_selectaugment.augment import (
    Cutout,
    FlipCrop,
    RandomErasing,
)


def test_cutout_fills_gray_square_clipped_at_border():
    cut = to_numpy(Cutout(size=5)(np.zeros((300, 12, 20, 1), "uint8")))[..., 0]
    assert set(np.unique(cut)) == {0, 128}
    heights, widths = cut.any(2).sum(1), cut.any(1).sum(1)
    np.testing.assert_array_equal((cut > 0).sum((1, 2)), heights * widths)
    assert set(heights) == set(widths) == {3, 4, 5}
    assert to_numpy(Cutout()(np.zeros((50, 32, 40, 1)))).astype(bool).sum((1, 2)).max() == 16 * 16


@pytest.mark.parametrize("flip", [True, False])
def test_flipcrop_produces_every_crop_of_padded_image(flip):
    image = build_noise(6, 9, 3) / 127.5 - 1
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), constant_values=-1)
    crops = [padded[y : y + 6, x : x + 9] for y in range(5) for x in range(5)]
    crops += [crop[:, ::-1] for crop in crops if flip]
    result = to_numpy(FlipCrop(2, flip, value_range=(-1, 1))(np.stack([image] * 600)))
    assert {x.tobytes() for x in result} == {x.tobytes() for x in crops}


def test_fill_is_in_value_range_of_images():
    images = np.full((20, 6, 6, 2), 0.5, "float32")
    for layer in (Cutout(fill=(-1, 3)), FlipCrop(2, fill=(-1, 3)), RandomErasing(fill=(-1, 3))):
        assert set(map(tuple, to_numpy(layer(images)).reshape(-1, 2))) == {(0.5, 0.5), (-1, 3)}
    noise = to_numpy(RandomErasing(1, fill="random", value_range=(0, 1))(images))
    noise = noise[noise != 0.5]
    assert 0 <= noise.min() < 0.05 and 0.95 < noise.max() <= 1 and len(set(noise)) == len(noise)
