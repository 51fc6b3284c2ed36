"""A callback that records which samples a selector selects during training."""

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.training.shuffling import compute_permutation

MAX_PREVIEW_COUNT = 24


class Snapshot(NamedTuple):
    """The selections at the start of one epoch. Run directories store these field names."""

    selected: np.ndarray  # bool, with one element for each sample of the log
    shown: np.ndarray  # indices of the preview samples: half of them selected, if there are enough
    images: np.ndarray  # the classifier's inputs for the preview samples


class SelectionLog(keras.callbacks.Callback):
    """Records which samples a `SelectAugment` model selects, at the start of some epochs.

    It modifies no state of the model. The selections must be recorded during training, because a
    selector's final state does not represent the earlier epochs.

    Args:
        x: Training images. A final partial batch is dropped.
        y: Their labels, as passed to `fit`.
        batch_size: The batch size of `fit`.
        times: The number of evenly spaced epochs to record.

    Example:

    ```python
    log = SelectionLog(x_train[:256], y_train[:256], batch_size=32)
    model.fit(x_train, y_train, batch_size=32, epochs=20, callbacks=[log])
    plot_selection_rates(log.y, log.selected)
    plot_preview(*log.example())
    ```
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, batch_size: int = 32, times: int = 10) -> None:
        super().__init__()
        self.batch_size, self.times = min(batch_size, len(x)), times
        sample_count = len(x) - len(x) % self.batch_size
        self.x, self.y = np.asarray(x[:sample_count]), np.asarray(y[:sample_count])
        self.snapshots: dict[int, Snapshot] = {}  # by zero-based epoch index

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        recorded_epochs = (np.arange(self.times) + 0.5) * self.params["epochs"] // self.times
        if epoch in recorded_epochs:
            self.snapshots[epoch] = self._take_snapshot(epoch)

    def _take_snapshot(self, epoch: int) -> Snapshot:
        order = compute_permutation(seed=epoch, pass_index=0, sample_count=len(self.x))
        selected = np.zeros(len(order), bool)
        selected_images: dict[int, np.ndarray] = {}
        unselected_images: dict[int, np.ndarray] = {}
        for indices in order.reshape(-1, self.batch_size):
            batch = self.model.select(self.x[indices], self.y[indices])
            selected[indices] = batch.selected
            for index, image in zip(indices, batch.images, strict=True):
                group = selected_images if selected[index] else unselected_images
                if len(group) < MAX_PREVIEW_COUNT:
                    group[index] = image.copy()
        interleaved = itertools.chain(*itertools.zip_longest(selected_images, unselected_images))
        preview_indices = [index for index in interleaved if index is not None][:MAX_PREVIEW_COUNT]
        preview_indices.sort(key=lambda index: not selected[index])
        images_by_index = selected_images | unselected_images
        images = np.stack([images_by_index[index] for index in preview_indices])
        return Snapshot(selected, np.array(preview_indices), images)

    @property
    def selected(self) -> np.ndarray:
        """A boolean mask of shape `(snapshot_count, sample_count)`."""
        return np.stack([self.snapshots[epoch].selected for epoch in sorted(self.snapshots)])

    def example(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return `(before, after, selected, labels)` of up to 24 samples, for `plot_preview`.

        They are from the last snapshot with at least 12 selected samples, or else the most.
        """
        latest_first = [self.snapshots[epoch] for epoch in sorted(self.snapshots, reverse=True)]
        selected, indices, images = max(
            latest_first, key=lambda snapshot: min(snapshot.selected.sum(), MAX_PREVIEW_COUNT // 2)
        )
        return self.x[indices], images, selected[indices], self.y[indices]
