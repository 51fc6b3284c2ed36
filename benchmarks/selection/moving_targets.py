"""The default selector beside fixed recipes, on keypoints or on one box for each image.

python benchmarks/selection/moving_targets.py mouse.npz --flip-pairs 1 2
python benchmarks/selection/moving_targets.py raccoons.npz

The file has x_train, x_val, x_test, and their `y` in pixels: `(samples, points, 2)` or xyxy boxes.
The network trains at half the resolution. Each run prints one line of JSON, with the mean absolute
error of a coordinate in the file's pixels.
"""

import argparse
import json
import math
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_selectaugment as ksa

BATCH_SIZE = 16
RECIPES = "none", "shift", "shift+mirror", "default"


def halve(key, values):
    """Return images or their coordinates at half the resolution."""
    if key.startswith("y"):
        return values / 2
    count, height, width, channel_count = values.shape
    blocks = values.reshape(count, height // 2, 2, width // 2, 2, channel_count)
    return blocks.mean(axis=(2, 4)).round().astype("uint8")


def build_network(image_shape, target_shape):
    side = min(image_shape[:2])
    return keras.Sequential(
        [
            keras.Input(image_shape),
            layers.Rescaling(1 / 64, -2),
            *(layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (16, 32, 32, 64)),
            layers.Flatten(),
            layers.Dense(math.prod(target_shape)),
            layers.Rescaling(side / 4, side / 2),
            layers.Reshape(target_shape),
        ]
    )


def train_and_score(recipe, seed, data, task, args):
    keras.utils.set_random_seed(seed)
    x, y = data["x_train"], data["y_train"]
    network = build_network(x.shape[1:], y.shape[1:])
    if recipe == "default":
        model = ksa.SelectAugment(network, task=task)
    elif recipe == "none":
        model = network
    else:
        layer = ksa.augment.FlipCrop(x.shape[1] // 8, flip=recipe == "shift+mirror")
        model = ksa.SelectAugment(network, layer, "all", task=task)
    epoch_steps = math.ceil(len(x) / BATCH_SIZE)
    epochs = round(args.steps / epoch_steps)
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * epoch_steps)
    model.compile(keras.optimizers.Adam(rate), "mae")
    options = {"validation_data": (data["x_val"], data["y_val"]), "validation_freq": epochs + 1}
    start = time.process_time()
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0, **options)
    result = {"recipe": recipe, "seed": seed, "cpu_seconds": round(time.process_time() - start)}
    for split in args.splits:
        errors = network.predict_on_batch(data[f"x_{split}"]) - data[f"y_{split}"]
        result[f"{split}_error"] = round(2 * float(np.abs(errors).mean()), 2)
    if recipe == "default":
        report = model.report()
        result["overfitting"] = round(report.overfitting, 2)
        operations = report.operations.values()
        result["in_use"] = {op.name: round(op.strength, 2) for op in operations if op.in_use}
        result["harm"] = {op.name: round(op.harm, 2) for op in operations if op.harm is not None}
    return result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--flip-pairs", type=int, nargs="+", default=[], help="two for each pair")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--splits", nargs="+", choices=("val", "test"), default=["test"])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    data = {key: halve(key, values) for key, values in np.load(args.data).items()}
    if data["y_train"].ndim == 3:
        task = ksa.tasks.Keypoints(np.reshape(args.flip_pairs, (-1, 2)).tolist())
    else:
        task = ksa.tasks.Boxes("xyxy")
    for seed in args.seeds:
        for recipe in args.recipes:
            print(json.dumps(train_and_score(recipe, seed, data, task, args)), flush=True)


if __name__ == "__main__":
    main()
