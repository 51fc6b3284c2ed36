"""Each policy finds an answer that was planted, through `fit`, and not with a learning rate of 0.

The classifier is fixed and right: the first pixel row says the class. A bright last pixel row
marks the images that `Corruption` corrupts.
"""

import keras
import numpy as np
import pytest
import toy
from keras import ops

import keras_selectaugment as ksa
from keras_selectaugment.augment.base import Augmentation, labels_kept
from keras_selectaugment.selectors import OnlineRL, OnlyChild, OnlyParent, Paper


class Corruption(Augmentation):
    """Scales the evidence for the class: by one factor in marked images, another elsewhere."""

    needs_value_range = False

    def __init__(self, marked, unmarked):
        super().__init__()
        self.factors = marked, unmarked

    def transform(self, images, seed, selected, value_range):
        factor = ops.where(selected, ops.where(images[:, -1, 0, 0] > 0.5, *self.factors), 1.0)
        top = images[:, :1] * factor[:, None, None, None]
        return labels_kept(ops.concatenate([top, images[:, 1:]], axis=1))


def rows(count=640, seed=0):
    generator = np.random.default_rng(seed)
    y, marked = generator.integers(0, 2, count), generator.random(count) < 0.5
    x = generator.normal(0, 0.1, (count, 4, 4, 1)).astype("float32")
    x[:, 0], x[:, -1] = (2 * y - 1)[:, None, None], (4 * marked - 2)[:, None, None]
    return x, y, marked


def trained(augmentation, selector, epochs=20):
    classifier = keras.Sequential(
        [keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2)]
    )
    kernel = np.zeros((16, 2))
    kernel[0] = -1, 1
    classifier.set_weights([kernel, np.zeros(2)])
    model = toy.build_wrapper(
        classifier, augmentation, selector, optimizer=keras.optimizers.SGD(0.0)
    )
    x, y, _ = rows()
    return model, toy.fit_model(model, x, y, batch_size=32, epochs=epochs)


def batches_after(model, count=12):
    x, y, marked = rows(32 * count, seed=1)
    chosen = []
    for step, batch in enumerate(np.arange(len(y)).reshape(count, -1)):
        model.selection.set_progress(step=step)
        chosen.append(model.select(x[batch], y[batch]))
    selected, images = (
        np.concatenate([getattr(c, k) for c in chosen]) for k in ("selected", "images")
    )
    return selected, marked, images[:, 0, 0, 0] / x[:, 0, 0, 0]


@pytest.mark.parametrize(
    ("factor", "rate", "low", "high"),
    [(0.0, 3e-3, 0, 0.1), (3.0, 3e-3, 0.9, 1), (0.0, 0, 0.4, 0.6)],
)
def test_the_papers_parent_learns_the_best_ratio(factor, rate, low, high):
    _, logs = trained(Corruption(factor, factor), OnlyParent(parent_learning_rate=rate))
    assert low <= np.mean(logs["augment_ratio"][-3:]) <= high


@pytest.mark.parametrize("selector", [Paper, OnlyChild, OnlineRL])
@pytest.mark.slow
def test_the_papers_children_learn_which_rows_are_corrupted(selector):
    """Whichever rows are corrupted: weights that start in the right place could not pass both."""
    for corrupted_is_marked in (True, False):
        corruption = Corruption(*((0.4, 3.0) if corrupted_is_marked else (3.0, 0.4)))
        selected, marked, _ = batches_after(
            trained(corruption, selector(child_learning_rate=1e-2), 40)[0]
        )
        corrupted = marked == corrupted_is_marked
        # A batch that is selected almost whole, or hardly at all, leaves the child no choice.
        free = np.repeat(abs(selected.reshape(-1, 32).mean(axis=1) - 0.5) < 0.25, 32)
        assert selected[free & ~corrupted].mean() - selected[free & corrupted].mean() > 0.5


@pytest.mark.slow
def test_the_papers_child_fails_without_learning():
    choices = [
        batches_after(
            trained(Corruption(*f), Paper(parent_learning_rate=0, child_learning_rate=0), 2)[0]
        )[0]
        for f in ((0.4, 3.0), (3.0, 0.4))
    ]
    assert (choices[0] == choices[1]).mean() > 0.9


@pytest.mark.parametrize("rate", [3e-3, 0])
@pytest.mark.slow
def test_the_papers_operation_policy_avoids_a_harmful_operation(rate):
    pool = [Corruption(0.8, 0.8), Corruption(-1.0, -1.0)]
    selected, _, factor = batches_after(trained(pool, Paper(child_learning_rate=rate))[0])
    assert ((factor[selected] < 0).mean() < 0.2) == (rate > 0)


def test_the_baselines_ratios():
    assert ksa.SelectAugment(toy.build_linear(), "cutmix", "fixed").selector.ratio == 0.5
    assert ksa.SelectAugment(toy.build_linear(), "mixup", "fixed").selector.ratio == 0.8
    model = toy.build_wrapper(selector="random")
    ratios = toy.fit_model(model, *toy.generate_data(64), batch_size=64, epochs=60)["augment_ratio"]
    assert np.mean(ratios) == pytest.approx(0.5, abs=0.1)
    assert np.std(ratios) == pytest.approx(12**-0.5, abs=0.06)
