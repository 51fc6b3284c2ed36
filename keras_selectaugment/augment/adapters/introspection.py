"""Observation of code that declares nothing about itself: users' functions and third-party layers.

Whether such code can be traced, takes a dict, or was written for one image can only be found by
calling it. `call_or_error` is the one place where an exception is an answer instead of a failure.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor

_DETERMINISM_CALL_COUNT = 32  # equal results after which a function counts as deterministic
_DEPENDENCE_SEED_COUNT = 12
_CONFIRMATION_COUNT = 3

type SeededFunction = Callable[[np.ndarray, int], np.ndarray]  # of images and a seed


def call_or_error[T](fn: Callable[..., T], *args: Any) -> T | Exception:
    try:
        return fn(*args)
    except Exception as error:
        return error


def is_random(compute: Callable[[int], Tensor]) -> bool:
    """Return whether `compute(0)`, `compute(1)` and so on ever differ."""
    results = (ops.convert_to_numpy(compute(index)) for index in range(_DETERMINISM_CALL_COUNT))
    first = next(results)
    return not all(np.array_equal(first, result, equal_nan=True) for result in results)


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    tolerance = 1e-3 * float(np.nanmax(np.abs(first), initial=0))
    return first.shape == second.shape and np.allclose(first, second, 0, tolerance, equal_nan=True)


def _differs_reproducibly(first: Callable[[int], Any], second: Callable[[int], Any]) -> bool | None:
    """Return whether two functions of a seed differ, or None if the seed does not fix `first`."""
    for seed in range(_DEPENDENCE_SEED_COUNT):
        expected, actual = first(seed), second(seed)
        if not _is_close(expected, actual):
            is_reproducible = all(
                _is_close(expected, first(seed)) and _is_close(actual, second(seed))
                for _ in range(_CONFIRMATION_COUNT)
            )
            # A function with its own generator may repeat itself by chance, but not for long.
            return True if is_reproducible and not is_random(lambda _, s=seed: first(s)) else None  # type: ignore[misc]
    return False


def mixes_samples(fn: SeededFunction, images: np.ndarray) -> bool:
    """Return whether `fn` changes the batch size, or moves pixels between the `images`."""
    if any(fn(images, seed).shape[:1] != images.shape[:1] for seed in range(_CONFIRMATION_COUNT)):
        return True
    # A permutation of one image's pixels leaves the statistics of the batch unchanged.
    changed = images.copy()
    changed[0] = images[0, ::-1, ::-1]
    differs = _differs_reproducibly(lambda s: fn(images, s)[1:], lambda s: fn(changed, s)[1:])
    if differs is not None:
        return differs
    # `fn` has its own random generator, so follow a NaN. A batch statistic spreads it everywhere.
    changed[0] = np.nan
    for seed in range(_DETERMINISM_CALL_COUNT):
        result = call_or_error(fn, changed, seed)
        if not isinstance(result, Exception) and 0 < np.isnan(result[1:]).mean() < 1:
            return True
    return False


def depends_on_rank(fn: SeededFunction, image: np.ndarray) -> bool:
    """Return whether `fn` transforms `image` differently alone and as a batch of one."""
    if isinstance(call_or_error(fn, image, 0), Exception):
        return False
    return bool(_differs_reproducibly(lambda s: fn(image, s), lambda s: fn(image[None], s)[0]))
