"""What was compiled, read from the graphs and from XLA itself."""

import re

import keras
import numpy as np
import pytest
import toy

import keras_selectaugment as ksa
from keras_selectaugment.backend import kernels


def trace_step(model, x, y):
    """Fit, and return the `tf.function` that Keras ran for each batch."""
    import tensorflow as tf

    traced_functions, function = [], tf.function

    def record(fn=None, **settings):
        result = function(fn, **settings)
        if getattr(fn, "__name__", "") == "one_step_on_data":
            traced_functions.append(result)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf, "function", record)
        toy.fit_model(model, x, y, batch_size=8, epochs=3)
    (step,) = [item for item in traced_functions if item.experimental_get_tracing_count()]
    return step, (tf.constant(x[:8]), tf.constant(y[:8]))


def list_ops_outside_xla(step, batch):
    """Return the types of the operations outside any XLA function."""
    graph = step.get_concrete_function(batch).graph.as_graph_def()
    library = {function.signature.name: function for function in graph.library.function}

    def walk(nodes):
        for node in nodes:
            yield node.op
            for attribute in node.attr.values():
                called = library.get(attribute.func.name)
                if called and not called.attr["_XlaMustCompile"].b:
                    yield from walk(called.node_def)

    return set(walk(graph.node))


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("selector", "pool"),
    [
        pytest.param("paper", ["autoaugment", "mixup", "cutmix"], marks=pytest.mark.slow),
        pytest.param("adaptive", "auto", marks=pytest.mark.smoke),
    ],
    ids=["paper", "default"],
)
def test_whole_step_is_one_xla_program_traced_once(selector, pool):
    base = "flipcrop" if selector == "paper" else None
    model = toy.build_wrapper(
        toy.build_convnet(), pool, selector, base_augmentation=base, jit_compile=True
    )
    step, batch = trace_step(model, *toy.generate_data())
    assert model.jit_compile and step._jit_compile
    assert step.experimental_get_tracing_count() <= 2  # the first trace creates variables
    hlo = step.experimental_get_compiler_ir(batch)(stage="hlo")
    assert "convolution" in hlo and "sort" in hlo
    assert not re.search(r"<=\d|callback|outfeed|PyFunc", hlo)  # no dynamic shape, no host call
    written = hlo[: hlo.index("\n")].count("may-alias")
    assert written >= len(model.selection.get_policy()) + len(model.classifier.trainable_weights)


@pytest.mark.tensorflow
def test_layer_that_cannot_compile_is_alone_outside_xla():
    model = toy.build_wrapper(
        toy.build_convnet(), keras.layers.RandomRotation(0.1), "paper", jit_compile=True
    )
    step, batch = trace_step(model, *toy.generate_data())
    outside = list_ops_outside_xla(step, batch)
    assert model.jit_compile and not step._jit_compile
    assert "ImageProjectiveTransformV3" in outside
    assert not outside & {"Conv2D", "Conv2DBackpropFilter", "LogSoftmax", "MatMul"}


@pytest.mark.tensorflow
def test_on_a_cpu_the_classifier_alone_stays_outside_xla_by_default():
    if not kernels.is_on_cpu():
        pytest.skip("needs a machine without an accelerator")
    model = toy.build_wrapper(toy.build_convnet(), "mixup", "adaptive", jit_compile="auto")
    outside = list_ops_outside_xla(*trace_step(model, *toy.generate_data()))
    assert "Conv2D" in outside
    assert not outside & {"TopKV2", "UnsortedSegmentSum", "BitwiseXor"}


@pytest.mark.smoke
@pytest.mark.parametrize("selector", ["paper", "adaptive"])
def test_step_lowers_for_a_tpu_in_bfloat16(selector, monkeypatch):
    if keras.backend.backend() != "jax":
        pytest.skip("needs the JAX backend")
    import jax

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    keras.config.set_dtype_policy("mixed_bfloat16")
    x, y = toy.generate_data(8)
    pool = ["autoaugment", "cutmix"] if selector == "paper" else "auto"
    model = toy.build_wrapper(toy.build_convnet(), pool, selector, base_augmentation="flipcrop")
    state = toy.build_jax_state(model, x, y)
    exported = jax.export.export(jax.jit(model.train_step), platforms=["tpu"])(state, (x, y))
    module = exported.mlir_module()
    assert re.search(r"stablehlo.convolution.*bf16", module)
    assert not re.search(r"tensor<\?|callback|stablehlo\.(infeed|outfeed|send|recv)", module)
    if selector == "adaptive":  # on a GPU, each of these would wait for the host
        assert not re.search(r"stablehlo\.(case|if|while)\b", module)


def test_policy_is_not_among_the_trainable_weights():
    model = ksa.SelectAugment(ksa.networks.small_cnn(), selector="paper")
    assert list(map(id, model.trainable_weights)) == list(
        map(id, model.classifier.trainable_weights)
    )
    sizes = {key: value.size for key, value in model.selection.get_policy().items()}
    parent = sizes["parent_actor/weights"] + sizes["parent_critic/weights"]
    assert parent == pytest.approx(10_000, rel=0.2)
    assert model.selector_parameters - parent <= 0.06 * np.sum(model.classifier.count_params())


@pytest.mark.slow
def test_default_step_has_no_image_sized_scatter_or_collective_on_eight_devices():
    script = """
import math, re
import jax, keras, toy
from jax.sharding import NamedSharding, PartitionSpec
import keras_selectaugment as ksa

distribution = keras.distribution.DataParallel()
keras.distribution.set_distribution(distribution)
x, y = toy.generate_data(64, (96, 96, 3))
stack = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)]
layer = ksa.augment.Tuned(never=["mixup", "cutmix"])  # a mixing partner may be on another device
model = toy.build_wrapper(keras.Sequential([keras.Input(x.shape[1:]), *stack]), layer, "adaptive")
sharding = NamedSharding(distribution.device_mesh.backend_mesh, PartitionSpec("batch"))
state, batch = toy.build_jax_state(model, x, y), jax.device_put((x, y), sharding)
hlo = jax.jit(model.train_step).lower(state, batch).compile().as_text()
operations = "scatter|all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
shapes = " ".join(re.findall(rf"= (.*?) (?:{operations})(?:-start)?\\(", hlo))
sizes = [math.prod(map(int, s.split(","))) for s in re.findall(r"\\[([\\d,]+)\\]", shapes)]
assert 0 < max(sizes) < 8 * 96 * 96, sizes  # one channel of one device's images
"""
    pytest.importorskip("jax")
    toy.run_python_checked("-c", script, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="8")
