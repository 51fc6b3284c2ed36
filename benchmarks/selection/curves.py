"""Plot the validation accuracy of one script: plain, with Keras's layers, and wrapped.

python benchmarks/selection/curves.py --data DATA
"""

import keras
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from run import build_parser, load_splits
from scenarios import SCENARIOS
from tables import RESULTS_PATH

import keras_selectaugment as ksa

TITLES = {
    "flowers-normalized": "608 flower photos, with batch normalization",
    "cifar-plain": "1,600 CIFAR-10 photos, without it",
}


def add_keras_layers(network):
    flip, shift = keras.layers.RandomFlip("horizontal"), keras.layers.RandomTranslation(0.1, 0.1)
    return keras.Sequential([flip, shift, network])


VARIANTS = {
    "Plain": ("tab:gray", lambda network: network),
    "Keras's flip and shift": ("tab:orange", add_keras_layers),
    "Wrapped": ("tab:blue", ksa.SelectAugment),
}


def train_variant(name, variant, seed, data_directory):
    scenario, splits = SCENARIOS[name], load_splits(name, data_directory)
    x, y = splits["train"]
    keras.utils.set_random_seed(seed)
    model = VARIANTS[variant][1](scenario.network(x.shape[1:], int(y.max()) + 1))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    history = model.fit(
        x, y, scenario.batch_size, scenario.epochs, verbose=0, validation_data=splits["validation"]
    )
    return 100 * np.array(history.history["val_accuracy"])


def main():
    options = build_parser(
        __doc__, TITLES, RESULTS_PATH.parents[2] / "docs/curves.png"
    ).parse_args()
    figure = Figure((4.5 * len(options.scenarios), 3.2), layout="constrained")
    for index, name in enumerate(options.scenarios):
        axes = figure.add_subplot(1, len(options.scenarios), index + 1)
        for variant, (color, _) in VARIANTS.items():
            curves = np.array(
                [train_variant(name, variant, s, options.data) for s in options.seeds]
            )
            epochs = np.arange(1, curves.shape[1] + 1)
            axes.plot(epochs, curves.mean(axis=0), color=color, label=variant)
            axes.fill_between(epochs, curves.min(0), curves.max(0), color=color, alpha=0.15, lw=0)
        axes.set(title=TITLES.get(name, name), xlabel="Epoch", ylabel="Validation accuracy, %")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
