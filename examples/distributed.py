"""Train on several devices and machines with JAX and `keras.distribution.DataParallel`.

One machine with several GPUs, or one TPU host:

    python examples/distributed.py

A TPU pod or a SLURM cluster, where JAX finds its peers by itself. Run on every host:

    python examples/distributed.py --cluster

Any other machines, or two processes on one CPU to try it out:

    python examples/distributed.py --coordinator 127.0.0.1:29500 --processes 2 --index 0 &
    python examples/distributed.py --coordinator 127.0.0.1:29500 --processes 2 --index 1

For GPUs install "jax[cuda12]", and for a TPU "jax[tpu]". On either, add
`--precision mixed_bfloat16`.
"""

import argparse
import hashlib
import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_selectaugment as ksa


class ProcessShard(keras.utils.PyDataset):
    """This process's samples of each global batch. Every process shuffles alike."""

    def __init__(self, x, y, batch_size):
        super().__init__()
        self.x, self.y, self.batch_size, self.epoch = x, y, batch_size, 0

    def __len__(self):
        return len(self.y) // self.batch_size

    def __getitem__(self, index):
        order = np.random.default_rng(self.epoch).permutation(len(self.y))
        batch = order[index * self.batch_size : (index + 1) * self.batch_size]
        indices = np.split(batch, jax.process_count())[jax.process_index()]
        return self.x[indices], self.y[indices]

    def on_epoch_end(self):
        self.epoch += 1


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--index", type=int)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--selector", default="adaptive", choices=ksa.selectors.NAMES)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    if args.cluster:
        jax.distributed.initialize()
    elif args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.index, cluster_detection_method="deactivate"
        )
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    keras.config.set_dtype_policy(args.precision)
    keras.utils.set_random_seed(0)  # every process must start from the same weights

    digits = load_digits()
    x, y = (digits.images[..., None] * 255 / 16).astype("float32"), digits.target.astype("int32")
    classifier = ksa.networks.small_cnn(input_shape=(8, 8, 1), num_classes=10)
    model = ksa.SelectAugment(classifier, "mixup", args.selector)
    model.compile(
        "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    model.fit(
        ProcessShard(x[:1280], y[:1280], 64),
        validation_data=ProcessShard(x[1280:], y[1280:], 64),
        epochs=args.epochs,
        shuffle=False,
        verbose=2 if jax.process_index() == 0 else 0,
    )
    weights = *model.weights, *model.selection.weights
    digest = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in weights))
    print(
        f"process {jax.process_index()} of {jax.process_count()}: weights {digest.hexdigest()[:16]}"
    )


if __name__ == "__main__":
    main()
