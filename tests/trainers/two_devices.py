"""Checks on two logical CPU devices, which only a new process can set up: `... CHECK...`."""

import contextlib
import os
import sys

os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"

import keras
import numpy as np
import toy

MIRRORED = keras.backend.backend() == "tensorflow"
if MIRRORED:
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@contextlib.contextmanager
def use_two_devices():
    if MIRRORED:
        with strategy.scope():
            yield
    else:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        yield
        keras.distribution.set_distribution(None)


def get_replica_values(variable):
    if MIRRORED:
        return [v.numpy() for v in strategy.experimental_local_results(variable.value)]
    return [np.array(shard.data) for shard in variable.value.addressable_shards]


# Under MirroredStrategy, the last batch of one sample leaves a replica empty.
SAMPLE_COUNT = 17 if MIRRORED else 18


def check_policies_stay_identical(augmentation, selector, has_validation):
    with use_two_devices():
        # In Keras's test step, oneDNN's convolution fails on a replica that has no samples.
        model = toy.build_wrapper(
            toy.build_linear() if has_validation else toy.build_convnet(), augmentation, selector
        )
        before = model.selection.get_policy()
        validation = toy.generate_data(SAMPLE_COUNT - 8, seed=1) if has_validation else None
        data = toy.generate_data(
            SAMPLE_COUNT + 400
        )  # enough for several held-out samples to meet a probe
        logs = toy.fit_model(model, *data, 8, 3, validation_data=validation, shuffle=True)
        assert np.isfinite(list(logs.values())).all(), logs
        assert all(np.isfinite(get_replica_values(variable)).all() for variable in model.weights)
        for variable in model.selection.weights + model.trainable_weights:
            np.testing.assert_array_equal(*get_replica_values(variable), err_msg=variable.path)
        toy.assert_policy_learned(model, before)
        assert model.selection.get_progress()["step"] == 159


def check_losses_match_one_device():
    final_weights, accuracies = [], []
    for scope in (contextlib.nullcontext, use_two_devices):
        keras.utils.set_random_seed(0)
        with scope():
            model = toy.build_wrapper(
                toy.build_linear(kernel_regularizer="l2"), selector="none", metrics=["accuracy"]
            )
            accuracies.append(
                toy.fit_model(model, *toy.generate_data(SAMPLE_COUNT), batch_size=8, epochs=2)[
                    "accuracy"
                ]
            )
            final_weights.append(model.classifier.get_weights())
    toy.assert_same(*final_weights, tolerance=1e-5)
    toy.assert_same(*accuracies, tolerance=1e-5)


def check_seeds_differ_by_replica():
    """Each half of the batch holds the same image, under opposite labels. With the same draws,
    the halves' gradients would cancel and the weights would stay 0."""
    x, y = toy.generate_data(1)[0].repeat(8, axis=0), np.repeat([0, 1], 4)
    with use_two_devices():
        model = toy.build_wrapper(toy.build_linear(outputs=2, kernel_initializer="zeros"), "cutout")
        toy.fit_model(model, x, y, batch_size=8)
        assert np.abs(model.classifier.get_weights()[0]).max() > 1e-3


def check_masks_match_one_device():
    final_weights, (x, _) = [], toy.generate_data(SAMPLE_COUNT + 2 * MIRRORED)
    for scope in (contextlib.nullcontext, use_two_devices):
        keras.utils.set_random_seed(0)
        with scope():
            stack = [keras.Input(toy.SHAPE), keras.layers.Rescaling(1 / 255), keras.layers.Dense(3)]
            model = toy.build_wrapper(keras.Sequential(stack), selector="none")
            toy.fit_model(model, x, x.argmax(axis=-1), batch_size=8)
            final_weights.append(model.get_weights())
    toy.assert_same(*final_weights, tolerance=1e-5)


CHECKS = {
    "masks": check_masks_match_one_device,
    "scaled": check_losses_match_one_device,
    "draws": check_seeds_differ_by_replica,
    "paper": lambda: check_policies_stay_identical(
        ["mixup", keras.layers.RandomFlip()], "paper", False
    ),
    "validated": lambda: check_policies_stay_identical("auto", "adaptive", True),
    "held": lambda: check_policies_stay_identical("auto", "adaptive", False),
}
for name in sys.argv[1:]:
    CHECKS[name]()
    print(name, "passed")
