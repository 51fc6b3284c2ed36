"""Forward hooks: the only place in the package that replaces a layer's `call`.

Keras has no hook API, and a second `keras.Model` cannot reach the layers of a nested or subclassed
model. A hook shadows `call` on one instance, for the duration of a `with` block.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras


class LayerCall(NamedTuple):
    layer: keras.Layer
    inputs: Any  # the first argument
    outputs: Any


@contextlib.contextmanager
def override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


@contextlib.contextmanager
def forward_hook(layer: keras.Layer, hook: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Within this context, `layer` returns `hook(inputs, outputs)` instead of `outputs`."""
    call, outer_hook = layer.call, vars(layer).get("call")

    def call_with_hook(*args: Any, **kwargs: Any) -> Any:
        return hook(args[0] if args else next(iter(kwargs.values())), call(*args, **kwargs))

    vars(layer)["call"] = call_with_hook
    try:
        yield
    finally:
        del vars(layer)["call"]
        if outer_hook is not None:
            vars(layer)["call"] = outer_hook


@contextlib.contextmanager
def record_calls(*layers: keras.Layer) -> Iterator[list[LayerCall]]:
    """Yield a list that receives each call of `layers` within this context, as it returns."""
    calls: list[LayerCall] = []

    def record_call(layer: keras.Layer, inputs: Any, outputs: Any) -> Any:
        calls.append(LayerCall(layer, inputs, outputs))
        return outputs

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(forward_hook(layer, functools.partial(record_call, layer)))
        yield calls
