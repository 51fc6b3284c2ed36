"""Checks of constructor arguments and JSON files. Each returns a value or raises a ValueError."""

import difflib
import json
import os
import reprlib
from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np


def build_argument_error(name: str, expected: str, value: Any) -> ValueError:
    """Return the error for an invalid argument or JSON key. A long `value` is abbreviated."""
    return ValueError(f"`{name}` must be {expected}. Received: {reprlib.repr(value)}")


def check_integer(name: str, value: Any, min_value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < min_value:
        raise build_argument_error(name, f"an integer of at least {min_value}", value)
    return int(value)


def check_number(name: str, value: Any, min_value: float, max_value: float) -> float:
    if not isinstance(value, Real) or not min_value <= value <= max_value:  # type: ignore[operator]
        raise build_argument_error(name, f"a number from {min_value} to {max_value}", value)
    return float(value)


def check_interval(name: str, value: Any, max_value: float) -> tuple[float, float]:
    """Return `value` as two ascending floats, above 0 and at most `max_value`."""
    ends = np.asarray(value)
    is_pair = ends.shape == (2,) and ends.dtype.kind in "iuf"
    if not is_pair or not 0 < ends[0] <= ends[1] <= max_value:
        raise build_argument_error(name, f"(low, high) with 0 < low <= high <= {max_value}", value)
    return float(ends[0]), float(ends[1])


def check_flip_pairs(flip_pairs: Any) -> tuple[tuple[int, int], ...]:
    """Return `flip_pairs` as tuples of two indices, or raise a ValueError."""
    pairs = np.asarray(flip_pairs, object)
    indices = pairs.ravel().tolist()
    if indices and not (
        pairs.shape[1:] == (2,)
        and all(isinstance(index, int | np.integer) and index >= 0 for index in indices)
        and len(set(indices)) == len(indices)
    ):
        expected = "pairs of distinct keypoint indices, such as [(1, 2), (3, 4)]"
        raise build_argument_error("flip_pairs", expected, flip_pairs)
    return tuple((int(first), int(second)) for first, second in pairs.reshape(-1, 2))


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise build_argument_error(name, f"one of {', '.join(choices)}", value)
    return value


def check_keys(name: str, value: Any, required: Collection[str], optional: Collection[str]) -> None:
    """Check that `value` is a mapping with all `required` keys, and otherwise `optional` ones."""
    if not isinstance(value, Mapping):
        raise build_argument_error(name, "a mapping", value)
    expected_keys = [*required, *optional]
    for key in value:
        if key not in expected_keys:
            closest_keys = difflib.get_close_matches(str(key), expected_keys, 1)
            raise ValueError(
                f"Unknown key {reprlib.repr(key)} in `{name}`. Expected "
                f"{' or '.join(map(repr, closest_keys or expected_keys))}."
            )
    for key in required:
        if key not in value:
            raise ValueError(f"The key {key!r} is missing from `{name}`.")


def check_version(content: Any, version: int) -> None:
    """Check the "version" key of a file's `content` before its other keys."""
    if isinstance(content, Mapping) and content.get("version", version) != version:
        raise ValueError(
            f'"version" is {reprlib.repr(content["version"])}, and this release reads version '
            f"{version}. Upgrade keras-selectaugment."
        )


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a JSON file. Duplicate keys are an error, since one of the values would be ignored."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"the key {reprlib.repr(key)} occurs twice in one object")
            result[key] = value
        return result

    try:
        return json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=build_object)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"The file is not valid JSON: {error}") from error
