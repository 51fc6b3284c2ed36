"""A training script: `resumable.py DIRECTORY CASE MODE...`, each of killed, restored and loaded."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import toy

import keras_selectaugment as ksa

EPOCHS, STEPS = 8, 6
# The augmentation, the selector and whether there is validation data.
CASES = {
    "fixed": (lambda: ["mixup", keras.layers.RandomFlip()], "fixed", False),
    "paper": (lambda: ["mixup", keras.layers.RandomFlip()], "paper", False),
    "validated": (lambda: "auto", "adaptive", True),
    "held": (lambda: "auto", "adaptive", False),
}


def build(case, seed=0):
    keras.utils.set_random_seed(seed)
    augmentation, selector, _ = CASES[case]
    model = ksa.SelectAugment(toy.build_convnet(), augmentation(), selector)
    return toy.compile_model(model, keras.optimizers.Adam(0.02))


def train(model, case, **settings):
    validation = toy.generate_data(8, seed=1) if CASES[case][2] else None
    data = toy.generate_data(8 * STEPS)
    toy.fit_model(model, *data, 8, EPOCHS, shuffle=True, validation_data=validation, **settings)
    return toy.get_all_variables(model)


def build_checkpoint_callbacks(directory, interruption):
    """Return callbacks that keep every epoch, and call `interruption` within the third."""

    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.selection.get_progress()["step"] == 2 * STEPS + 1:
                interruption()

    backup = keras.callbacks.BackupAndRestore(str(directory / "backup"))
    return [backup, keras.callbacks.ModelCheckpoint(str(directory / "{epoch}.keras")), Interrupt()]


if __name__ == "__main__":
    directory, case, *modes = Path(sys.argv[1]), *sys.argv[2:]
    for mode in modes:
        if mode == "killed":
            callbacks = build_checkpoint_callbacks(
                directory, lambda: os.kill(os.getpid(), signal.SIGKILL)
            )
            train(build(case), case, callbacks=callbacks)
        elif mode == "restored":
            backup = keras.callbacks.BackupAndRestore(str(directory / "backup"))
            final_weights = train(build(case, seed=9), case, callbacks=[backup])
        else:
            final_weights = train(
                keras.saving.load_model(directory / "2.keras"), case, initial_epoch=2
            )
        np.savez(directory / f"{mode}.npz", *final_weights)
