"""Train a small CNN on CIFAR-10 under XLA, export it, and check the SavedModel.

python examples/cifar10.py --augmentation mixup --selector paper
python examples/cifar10.py --data cifar10.npz    # x_train, y_train, x_test, y_test
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_selectaugment as ksa

BATCH_SIZE, VALIDATION_SIZE = 125, 500


def load_data(path):
    """Return `(x_train, y_train), (x_test, y_test)`."""
    if path is None:
        import tensorflow_datasets as tfds

        return tfds.as_numpy(
            tfds.load("cifar10", split=["train", "test"], batch_size=-1, as_supervised=True)
        )
    with np.load(path) as file:
        return (file["x_train"], file["y_train"]), (file["x_test"], file["y_test"])


def train_and_export(data, augmentation, selector, args):
    (x, y), (x_test, y_test) = data
    keras.utils.set_random_seed(args.seed)
    model = ksa.SelectAugment(
        ksa.networks.small_cnn(input_shape=(32, 32, 3), num_classes=10, weight_decay=1e-3),
        augmentation,
        selector,
        base_augmentation=ksa.augment.FlipCrop(),
    )
    rate = keras.optimizers.schedules.CosineDecay(0.1, args.epochs * (args.rows // BATCH_SIZE))
    model.compile(
        optimizer=keras.optimizers.SGD(rate, momentum=0.9, nesterov=True),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=True,
    )
    dataset = tf.data.Dataset.from_tensor_slices((x[: args.rows], y[: args.rows]))
    ticks = []
    history = model.fit(
        dataset.shuffle(args.rows, seed=args.seed).batch(BATCH_SIZE, drop_remainder=True),
        validation_data=(x[-VALIDATION_SIZE:], y[-VALIDATION_SIZE:]),
        validation_batch_size=BATCH_SIZE,
        epochs=args.epochs,
        shuffle=False,
        verbose=args.verbose,
        callbacks=[
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: ticks.append(time.perf_counter())
            )
        ],
    )

    directory = args.out / f"{augmentation}-{selector}"
    model.export(directory, verbose=False)
    served = tf.saved_model.load(str(directory))
    parts = np.array_split(x_test.astype("float32"), 20)
    logits = np.concatenate([served.serve(part) for part in parts])
    np.testing.assert_allclose(logits[:BATCH_SIZE], model(x_test[:BATCH_SIZE]), atol=1e-2)
    print(
        f"{augmentation}, {selector}: test accuracy of {directory} "
        f"{np.mean(logits.argmax(axis=1) == y_test.ravel()):.2%}, "
        f"median step {1000 * np.median(np.diff(ticks)):.0f} ms, ratio by epoch",
        *(f"{ratio:.2f}" for ratio in history.history["augment_ratio"]),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, help="an .npz; by default tensorflow-datasets downloads it"
    )
    parser.add_argument("--augmentation", nargs="+", default=["autoaugment"])
    parser.add_argument("--selector", nargs="+", default=["adaptive"], choices=ksa.selectors.NAMES)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    parser.add_argument("--verbose", type=int, default=2)
    args = parser.parse_args()
    data = load_data(args.data)
    if not BATCH_SIZE <= args.rows <= len(data[0][1]) - VALIDATION_SIZE:
        parser.error(
            f"--rows must be at least {BATCH_SIZE}, and leave {VALIDATION_SIZE} for validation"
        )
    for augmentation in args.augmentation:
        for selector in args.selector:
            train_and_export(data, augmentation, selector, args)


if __name__ == "__main__":
    main()
