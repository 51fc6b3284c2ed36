"""Automatic differentiation, for which `keras.ops` has no function."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_selectaugment.backend.kernels import JAX, TENSORFLOW, TORCH, is_on_single_cpu
from keras_selectaugment.rng import Tensor

if JAX:
    import jax
elif TORCH:
    import torch
elif TENSORFLOW:
    import tensorflow as tf


def compute_gradient(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if JAX:
        return jax.grad(fn)(x)
    if TORCH:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(fn(x), x)[0]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value = fn(x)
    return tape.gradient(value, x)


def dispatch_by_device(
    in_loop: Callable[..., Tensor], batched: Callable[..., Tensor], x: Tensor, *arguments: Any
) -> Tensor:
    """Return `in_loop(x, *arguments)` on a single CPU, and the equivalent `batched` elsewhere.

    TensorFlow and JAX cannot differentiate `kernels.for_each`, so the gradient with respect to `x`
    is always that of `batched`. Neither function may close over a tensor.
    """
    if not is_on_single_cpu():
        return batched(x, *arguments)
    if TORCH or not keras.backend.is_float_dtype(x.dtype):
        return in_loop(x, *arguments)
    if JAX:

        def compute_jvp(primals: tuple[Tensor, ...], tangents: tuple[Tensor, ...]) -> Tensor:
            return jax.jvp(lambda x: batched(x, *primals[1:]), primals[:1], tangents[:1])

        differentiable = jax.custom_jvp(in_loop)
        differentiable.defjvp(compute_jvp)
        return differentiable(x, *arguments)

    def run_forward(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def run_backward(upstream: Tensor) -> Tensor:
            return compute_gradient(lambda x: ops.sum(batched(x, *arguments) * upstream), x)

        return in_loop(x, *arguments), run_backward

    return ops.custom_gradient(run_forward)(x)
