"""Automatic differentiation, for which `keras.ops` has no function."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_selectaugment.backend.kernels import JAX, TORCH
from keras_selectaugment.rng import Tensor


def compute_gradient(fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the gradient of the scalar `fn(x)` with respect to `x`."""
    if JAX:
        import jax

        return jax.grad(fn)(x)
    if TORCH:
        import torch

        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(fn(x), x)[0]
    import tensorflow as tf

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        value = fn(x)
    return tape.gradient(value, x)


def call_with_gradient_of(
    fn: Callable[..., Tensor], equivalent: Callable[..., Tensor], x: Tensor, *arguments: Any
) -> Tensor:
    """Return `fn(x, *arguments)`, whose gradient with respect to `x` is that of `equivalent`.

    TensorFlow and JAX cannot differentiate `kernels.for_each`. `equivalent` computes the same
    values without it, and is traced only if a gradient is taken. Neither may close over a tensor.
    """
    if TORCH or not keras.backend.is_float_dtype(x.dtype):
        return fn(x, *arguments)
    if JAX:
        import jax

        def compute_jvp(primals: tuple[Tensor, ...], tangents: tuple[Tensor, ...]) -> Tensor:
            return jax.jvp(lambda x: equivalent(x, *primals[1:]), primals[:1], tangents[:1])

        differentiable = jax.custom_jvp(fn)
        differentiable.defjvp(compute_jvp)
        return differentiable(x, *arguments)

    def run_forward(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def run_backward(upstream: Tensor) -> Tensor:
            return compute_gradient(lambda x: ops.sum(equivalent(x, *arguments) * upstream), x)

        return fn(x, *arguments), run_backward

    return ops.custom_gradient(run_forward)(x)
