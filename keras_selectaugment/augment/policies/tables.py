"""AutoAugment policies as data: the published ones, and JSON files."""

import json
import os
import reprlib
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from keras_selectaugment.augment.policies.ranges import MAX_LEVEL, RANGES
from keras_selectaugment.augment.policies.ranges import OPERATIONS as OPERATIONS
from keras_selectaugment.augment.validation import (
    check_choice,
    check_keys,
    check_version,
    read_json,
)
from keras_selectaugment.files import write_atomically

OPERATIONS_WITHOUT_LEVEL = ("auto_contrast", "equalize", "invert")
PUBLISHED_POLICIES = ("cifar10", "svhn", "imagenet")
FORMAT_VERSION = 1

# A list of sub-policies, each of two (operation, probability, level) entries.
type Policy = list[Sequence[tuple[str, float, int]]]


class _LoadedSubPolicy(tuple):
    """A sub-policy with the ranges of its file, which slicing or editing the policy preserves."""

    ranges: str


def _is_list(value: Any, length: int | None = None) -> bool:
    return isinstance(value, list | tuple) and length in (None, len(value))


def _is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= value <= high  # type: ignore[operator]


def _check_operation(entry: Any, location: str) -> tuple[str, float, int]:
    location = f"{location} {reprlib.repr(entry)}"
    if not _is_list(entry, 3):
        raise ValueError(f"{location}: expected [operation, probability, level].")
    name, probability, level = entry
    if name not in OPERATIONS:
        raise ValueError(f"{location}: unknown operation. Choose from {', '.join(OPERATIONS)}.")
    if not _is_between(probability, 0, 1):
        raise ValueError(f"{location}: the probability must be a number from 0 to 1.")
    if level is None and name in OPERATIONS_WITHOUT_LEVEL:
        level = 0
    if not _is_between(level, 0, MAX_LEVEL) or level != int(level):
        raise ValueError(f"{location}: the level must be an integer from 0 to {MAX_LEVEL}.")
    return str(name), float(probability), int(level)


def check_policy(policy: Any) -> Policy:
    """Return `policy` in plain Python types, or raise a ValueError that locates the bad entry."""
    if not _is_list(policy) or not policy:
        raise ValueError(
            f"Expected a list of one or more sub-policies. Received: {reprlib.repr(policy)}"
        )
    result: Policy = []
    for index, sub_policy in enumerate(policy, 1):
        location = f"sub-policy {index}"
        if not _is_list(sub_policy, 2):
            raise ValueError(
                f"{location} {reprlib.repr(sub_policy)}: expected two "
                "[operation, probability, level] entries."
            )
        entries = enumerate(sub_policy, 1)
        result.append(tuple(_check_operation(e, f"{location}, operation {i}") for i, e in entries))
    return result


def infer_ranges(policy: Policy) -> str:
    """Return the ranges of the sub-policies that came from `load_policy`, or else "standard"."""
    names = {entry.ranges for entry in policy if isinstance(entry, _LoadedSubPolicy)}
    if len(names) > 1:
        raise ValueError(
            f"The sub-policies were loaded with different ranges: {', '.join(sorted(names))}. "
            "Pass `ranges` to choose one."
        )
    return next(iter(names), "standard")


def load_policy(name_or_path: str | os.PathLike[str]) -> Policy:
    """Load an AutoAugment policy.

    Args:
        name_or_path: "cifar10", "svhn", "imagenet", or the path of a JSON file.

    Returns:
        A list of sub-policies, each two `(operation, probability, level)` tuples. They carry the
        policy's ranges, which `AutoAugment` and `save_policy` use by default.

    Example:

    >>> load_policy("cifar10")[0]
    (('invert', 0.1, 7), ('contrast', 0.2, 6))
    """
    policy, ranges = read_policy(name_or_path)
    sub_policies = [_LoadedSubPolicy(sub_policy) for sub_policy in policy]
    for sub_policy in sub_policies:
        sub_policy.ranges = ranges
    return [*sub_policies]


def read_policy(name_or_path: str | os.PathLike[str]) -> tuple[Policy, str]:
    """Return a published or stored policy, and the name of the ranges that its levels refer to."""
    path = Path(name_or_path).expanduser()
    if name_or_path in PUBLISHED_POLICIES:
        path = Path(__file__).with_name(f"{name_or_path}.json")
    if not path.is_file():
        raise ValueError(
            f"Unknown policy {str(name_or_path)!r}: it is neither a file nor one of "
            f"{', '.join(PUBLISHED_POLICIES)}."
        )
    try:
        content = read_json(path)
        if not isinstance(content, dict):
            return check_policy(content), "standard"
        check_version(content, FORMAT_VERSION)
        check_keys("policy", content, ("version", "sub_policies"), ("ranges",))
        ranges = check_choice("ranges", content.get("ranges", "standard"), RANGES)
        return check_policy(content["sub_policies"]), ranges
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save_policy(policy: Policy, path: str | os.PathLike[str], ranges: str | None = None) -> None:
    """Write an AutoAugment policy atomically as JSON, with one sub-policy on each line.

    Args:
        policy: A list of sub-policies, each two `(operation, probability, level)` entries.
        path: The file to write.
        ranges: "standard", "wide" or "cifar". Defaults to the ranges that `load_policy` attached
            to `policy`, or else to "standard".
    """
    lines = ",\n".join(f"    {json.dumps(sub_policy)}" for sub_policy in check_policy(policy))
    ranges = check_choice("ranges", ranges or infer_ranges(policy), RANGES)
    header = f'"version": {FORMAT_VERSION},\n  "ranges": "{ranges}"'
    text = f'{{\n  {header},\n  "sub_policies": [\n{lines}\n  ]\n}}\n'
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def build_policy_table(policy: Policy) -> np.ndarray:
    """Return float32 `(sub-policies, 2, 3)`: index into `OPERATIONS`, probability and level."""
    table = [
        [(OPERATIONS.index(name), probability, level) for name, probability, level in sub_policy]
        for sub_policy in check_policy(policy)
    ]
    return np.array(table, "float32")
