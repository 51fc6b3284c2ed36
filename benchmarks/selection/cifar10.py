"""Train WRN-16-4 on all of CIFAR-10 under one method, on a GPU or TPU.

    python benchmarks/selection/cifar10.py default --data cifar10.npz --out results.jsonl

Every method trains on the same 49,000 images. Only the default reads the other 1,000.
"""

import argparse
import json
import time
from pathlib import Path

import keras
import numpy as np
from scenarios import METHODS, SCENARIOS

import keras_selectaugment as ksa

TRAIN_COUNT, BATCH_SIZE = 49_000, 250


def build_model(method, seed, epochs):
    keras.utils.set_random_seed(seed)
    network = ksa.networks.wide_resnet(16, 4, weight_decay=5e-4)
    model = ksa.SelectAugment(network, seed=seed, **METHODS[method](SCENARIOS["cifar-tuned"]))
    step_count = epochs * (TRAIN_COUNT // BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.01, step_count * 9 // 10, warmup_target=0.2, warmup_steps=step_count // 10
    )
    model.compile(
        keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    options = parser.parse_args()
    keras.config.set_dtype_policy("mixed_bfloat16")
    with np.load(options.data) as file:
        x, y, x_test, y_test = (file[key] for key in ("x_train", "y_train", "x_test", "y_test"))
    for seed in options.seeds:
        model, start = build_model(options.method, seed, options.epochs), time.perf_counter()
        model.fit(
            x[:TRAIN_COUNT],
            y[:TRAIN_COUNT],
            BATCH_SIZE,
            options.epochs,
            validation_data=(x[TRAIN_COUNT:], y[TRAIN_COUNT:]),
            verbose=0,
        )
        seconds = round(time.perf_counter() - start, 1)
        predictions = model.predict(x_test, BATCH_SIZE, verbose=0).astype("float32").argmax(axis=1)
        result = {"scenario": "cifar-full", "method": options.method, "seed": seed}
        result |= {"test": round(100 * np.mean(predictions == y_test), 2), "seconds": seconds}
        with options.out.open("a") as file:
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
