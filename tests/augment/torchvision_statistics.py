"""Writes torchvision_statistics.json, so that the tests can compare with torchvision without it."""

import json
from pathlib import Path

import numpy as np

SHAPE = 24, 40
RECORD = Path(__file__).with_suffix(".json")


def build_image():
    y, x = np.mgrid[:32, :32]
    waves = [np.sin(x / 3 + y / 7), np.cos(y / 4), np.sin(x * y / 90)]
    return np.uint8(130 + 90 * np.stack(waves, axis=-1))


def measure_boxes(top, left, height, width):
    return {"top": top, "left": left, "area": height * width, "shape": width / height}


def measure_images(images):
    images = np.float32(images)
    return {
        "change": np.abs(images - build_image()).mean((1, 2, 3)),
        "mean": images.mean((1, 2, 3)),
        "black": (images == 0).all(3).mean((1, 2)),
    }


def summarize(measures):
    """Return the deciles of each measure, each with the fraction of the samples at or below it."""
    result = {}
    for name, values in measures.items():
        thresholds = np.unique(np.quantile(values, np.arange(1, 10) / 10)).round(3) + 0.001
        result[name] = [[round(float(cut), 3), float((values <= cut).mean())] for cut in thresholds]
    return result


def main(samples=20000):
    import torch
    import torchvision
    from torchvision.transforms import v2

    torch.manual_seed(0)
    record = {"version": torchvision.__version__}
    blank, image = torch.zeros(3, *SHAPE), torch.from_numpy(build_image()).permute(2, 0, 1)
    for transform, keys in (
        (v2.RandomResizedCrop(8), ("top", "left", "height", "width")),
        (v2.RandomErasing(), "ijhw"),
    ):
        boxes = [transform.make_params([blank]) for _ in range(samples)]
        sides = np.array([[box[key] for box in boxes] for key in keys])
        record[type(transform).__name__] = summarize(measure_boxes(*sides))
    for transform in (v2.RandAugment(), v2.TrivialAugmentWide()):
        images = [transform(image).permute(1, 2, 0).numpy() for _ in range(samples)]
        record[type(transform).__name__] = summarize(measure_images(images))
        record[f"{type(transform).__name__} ranges"] = {
            name: [round(value, 5) for value in amounts(31, 32, 32).tolist()]
            for name, (amounts, _) in transform._AUGMENTATION_SPACE.items()
            if amounts(31, 32, 32) is not None
        }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
