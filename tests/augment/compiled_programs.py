"""Prints, as JSON, the image-sized operations of each layer on 8 JAX devices and for a TPU."""

import json
import math
import os
import re
from collections import Counter

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

import jax
import jax.extend
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_selectaugment import augment
from keras_selectaugment.augment.tuned.sampling import MIXING_OPERATIONS, NAMES

SHAPE = 256, 224, 224, 3
MIN_SIZE = 64 * 64 * SHAPE[0]  # the number of elements from which a tensor is image-sized
COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


def build_tuned(names):
    return augment.Tuned(settings={name: {"strength": 0.5, "rate": 0.2} for name in names})


def count_collectives(hlo):
    shapes = re.findall(rf"= (.*?) (?:{COLLECTIVES})(?:-start)?\(", hlo)
    return sum(
        math.prod(map(int, sizes.split(","))) >= MIN_SIZE // 8
        for shape in shapes
        for sizes in re.findall(r"\[([\d,]+)\]", shape)
    )


def count_primitives(jaxpr, counts):
    """Count the primitives that read or write an image-sized tensor."""
    for equation in jaxpr.eqns:
        if any(value.aval.size >= MIN_SIZE for value in (*equation.invars, *equation.outvars)):
            counts[equation.primitive.name] += 1
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            count_primitives(inner, counts)
    return counts


def describe_program(layer, mesh, with_masks=False, **kwargs):
    def run(images, masks, seed, selected):
        return layer.augment_batch(images, seed, selected, (0.0, 255.0), masks, **kwargs)

    def build_spec(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes))
        )

    specs = (
        build_spec(SHAPE, "float32", "batch"),
        build_spec((*SHAPE[:3], 1), "int32", "batch") if with_masks else None,
        build_spec((2,), "int32"),
        build_spec(SHAPE[:1], "bool", "batch"),
    )
    traced = jax.jit(run).trace(*specs)
    tpu_program = traced.lower(lowering_platforms=("tpu",)).as_text()
    primitives = count_primitives(traced.jaxpr.jaxpr, Counter())
    return {
        "collectives": count_collectives(traced.lower().compile().as_text()),
        "tpu_operations": sorted(set(re.findall(r"stablehlo\.(\w+)", tpu_program))),
        "gathers": primitives["gather"],
        "reductions": sum(n for name, n in primitives.items() if name.startswith("reduce_")),
    }


def main():
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("batch",))
    unmixed = build_tuned([name for name in NAMES if name not in MIXING_OPERATIONS])
    classes = np.zeros((SHAPE[0], 1), "int32")
    programs = {
        "FlipCrop": describe_program(augment.FlipCrop(), mesh),
        "RandomResizedCrop": describe_program(augment.RandomResizedCrop(192), mesh, True),
        "TrivialAugment": describe_program(augment.TrivialAugment(), mesh),
        "Tuned": describe_program(unmixed, mesh),
        "Tuned with masks": describe_program(unmixed, mesh, True),
        "Tuned with mixing": describe_program(build_tuned(NAMES), mesh, classes=classes),
    }
    print(json.dumps(programs))


if __name__ == "__main__":
    main()
