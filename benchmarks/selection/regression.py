"""The default selector beside no augmentation, on targets that some operations change.

python benchmarks/selection/regression.py mnist.npz    # x_train, y_train, x_test, y_test

Each run prints one line of JSON, with the mean absolute error on the test images.
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_selectaugment as ksa

SIZE, DIGIT_SIZE = 20, 14


def build_scenes(digits, values, generator):
    """Paste each digit at a random position and exposure. Return the images and three targets."""
    digits = digits.reshape(-1, DIGIT_SIZE, 2, DIGIT_SIZE, 2).mean(axis=(2, 4))
    offsets = generator.integers(0, SIZE - DIGIT_SIZE + 1, (len(digits), 2))
    exposures = generator.uniform(0.4, 1, len(digits))
    images = np.full((len(digits), SIZE, SIZE), 30.0)
    for image, digit, (top, left) in zip(images, digits, offsets, strict=True):
        image[top : top + DIGIT_SIZE, left : left + DIGIT_SIZE] += 0.8 * digit
    images = images * exposures[:, None, None] + generator.uniform(0, 20, images.shape)
    targets = {"position": offsets[:, 1], "exposure": exposures, "value": values.ravel()}
    standardized = {name: np.float32((y - y.mean()) / y.std()) for name, y in targets.items()}
    return images[..., None].astype("float32"), standardized


def train_and_score(selector, seed, x, y, args):
    keras.utils.set_random_seed(seed)
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
    head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(1)]
    start = [keras.Input(x.shape[1:]), layers.Rescaling(1 / 64, -0.5)]
    model = ksa.SelectAugment(keras.Sequential(start + convolutions + head), selector=selector)
    rate = keras.optimizers.schedules.CosineDecay(0.005, args.epochs * 15)
    model.compile(keras.optimizers.Adam(rate), "mse")
    training, validation, test = zip(*(np.split(a, [480, 640]) for a in (x, y)), strict=True)
    options = {"validation_data": validation, "validation_freq": args.epochs + 1, "verbose": 0}
    model.fit(*training, batch_size=32, epochs=args.epochs, **options)
    error = np.abs(model.predict(test[0], 512, verbose=0)[:, 0] - test[1]).mean()
    result = {"selector": selector, "seed": seed, "error": round(float(error), 4)}
    if selector == "adaptive":
        operations = model.report().operations.values()
        result["in_use"] = {op.name: round(op.strength, 2) for op in operations if op.in_use}
        result["harm"] = {op.name: round(op.harm, 2) for op in operations if op.harm is not None}
    return result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", help="the split of the file to take digits from")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    with np.load(args.data) as file:
        digits, values = file[f"x_{args.split}"], file[f"y_{args.split}"]
    for seed in args.seeds:
        generator = np.random.default_rng(seed)
        order = generator.permutation(len(digits))
        x, targets = build_scenes(digits[order], values[order], generator)
        for name, y in targets.items():
            for selector in ("none", "adaptive"):
                result = train_and_score(selector, seed, x, y, args)
                print(json.dumps({"target": name} | result), flush=True)


if __name__ == "__main__":
    main()
