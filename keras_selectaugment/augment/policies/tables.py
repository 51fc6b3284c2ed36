"""AutoAugment as data: the operations, the amounts that their levels map to, and the policies."""

import itertools
import json
import os
import reprlib
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.augment import validation
from keras_selectaugment.files import write_atomically

OPERATIONS = (
    *("shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("color", "contrast", "brightness", "sharpness"),
    *("posterize", "solarize", "auto_contrast", "equalize", "invert"),
    *("cutout", "sample_pairing"),
)
WARPS = OPERATIONS[: OPERATIONS.index("color")]
RAND_AUGMENT_OPERATIONS = OPERATIONS[: OPERATIONS.index("invert")]  # also TrivialAugment's
OPERATIONS_WITHOUT_LEVEL = ("auto_contrast", "equalize", "invert")
MAX_LEVEL = 9
PUBLISHED_POLICIES = ("cifar10", "svhn", "imagenet")
FORMAT_VERSION = 1

# A list of sub-policies, each of two (operation, probability, level) entries.
type Policy = list[Sequence[tuple[str, float, int]]]


class Range(NamedTuple):
    """An operation's amount, which is linear in the magnitude: a level as a fraction of 1."""

    start: float  # the amount at magnitude 0
    span: float  # the change of the amount from magnitude 0 to 1
    is_signed: bool = False  # whether the change has a random sign
    rounding: Callable[[np.ndarray], np.ndarray] | None = None  # applied to the change
    in_pixels: bool = False  # whether a length is in pixels instead of a fraction of the side


type Ranges = dict[str, Range]

_BLENDS = ("color", "contrast", "brightness", "sharpness")  # the amount is a factor

# torchvision's ranges for AutoAugment and RandAugment, after the authors' ImageNet code.
_STANDARD: Ranges = {
    **dict.fromkeys(("shear_x", "shear_y"), Range(0, 0.3, is_signed=True)),
    **dict.fromkeys(("translate_x", "translate_y"), Range(0, 150 / 331, is_signed=True)),
    "rotate": Range(0, 30, is_signed=True),  # degrees
    **dict.fromkeys(_BLENDS, Range(1, 0.9, is_signed=True)),
    "posterize": Range(8, -4, rounding=np.round),  # bits kept
    "solarize": Range(255, -255),  # the lowest value that is inverted
    "auto_contrast": Range(1, 0),  # the weight of the result
    "equalize": Range(1, 0),
    "invert": Range(0, 0),  # as solarize
    "cutout": Range(0, 60 / 331),  # the square's side
    "sample_pairing": Range(0, 0.4),  # the weight of the other image
}

# torchvision's ranges for TrivialAugmentWide.
_WIDE: Ranges = _STANDARD | {
    **dict.fromkeys(("shear_x", "shear_y"), Range(0, 0.99, is_signed=True)),
    **dict.fromkeys(("translate_x", "translate_y"), Range(0, 32, True, np.trunc, in_pixels=True)),
    "rotate": Range(0, 135, is_signed=True),
    **dict.fromkeys(_BLENDS, Range(1, 0.99, is_signed=True)),
    "posterize": Range(8, -6, rounding=np.round),
}

# The ranges of the authors' CIFAR code (tensorflow/models, research/autoaugment), for images of
# 32 x 32 pixels. It divides a level by 10, so level 9 gives 0.9 of the nominal maximum.
_CIFAR: Ranges = _STANDARD | {
    **dict.fromkeys(("shear_x", "shear_y"), Range(0, 0.9 * 0.3, is_signed=True)),
    **dict.fromkeys(("translate_x", "translate_y"), Range(0, 0.9 * 10 / 32, is_signed=True)),
    "rotate": Range(0, 0.9 * 30, is_signed=True),
    **dict.fromkeys(_BLENDS, Range(0.1, 0.9 * 1.8)),
    "posterize": Range(4, 0.9 * -4, rounding=np.trunc),
    "solarize": Range(256, 0.9 * -256, rounding=np.trunc),
    "cutout": Range(0, 0.9 * 20 / 32),
}

RANGES = {"standard": _STANDARD, "wide": _WIDE, "cifar": _CIFAR}


def build_amount_table(ranges: Ranges, magnitudes: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return float32 `(operations, magnitudes, 2)`: the amounts with negative and positive sign."""
    table = []
    for start, span, is_signed, rounding, _ in (ranges[name] for name in OPERATIONS):
        change = np.round(np.multiply(magnitudes, span), 9)  # makes integer products exact
        change = rounding(change) if rounding else change
        table.append(start + np.outer(change, (-1 if is_signed else 1, 1)))
    return np.array(table, "float32")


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
    """Load the AutoAugment policy "cifar10", "svhn" or "imagenet", or that of a JSON file.

    The result is a list of sub-policies, each two `(operation, probability, level)` tuples. They
    carry the policy's ranges, which `AutoAugment` and `save_policy` use by default.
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
        content = validation.read_json(path)
        if not isinstance(content, dict):
            return check_policy(content), "standard"
        validation.check_version(content, FORMAT_VERSION)
        validation.check_keys("policy", content, ("version", "sub_policies"), ("ranges",))
        ranges = validation.check_choice("ranges", content.get("ranges", "standard"), RANGES)
        return check_policy(content["sub_policies"]), ranges
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def save_policy(policy: Policy, path: str | os.PathLike[str], ranges: str | None = None) -> None:
    """Write a policy like `load_policy`'s atomically as JSON, with one sub-policy on each line.

    `ranges` is "standard", "wide" or "cifar". It defaults to the ranges that `load_policy` attached
    to `policy`, or else to "standard".
    """
    lines = ",\n".join(f"    {json.dumps(sub_policy)}" for sub_policy in check_policy(policy))
    ranges = validation.check_choice("ranges", ranges or infer_ranges(policy), RANGES)
    header = f'"version": {FORMAT_VERSION},\n  "ranges": "{ranges}"'
    text = f'{{\n  {header},\n  "sub_policies": [\n{lines}\n  ]\n}}\n'
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def build_policy_table(policy: Policy) -> np.ndarray:
    """Return float32 `(sub-policies, 2, 3)`: index into `OPERATIONS`, probability and level."""
    entries = itertools.chain.from_iterable(check_policy(policy))
    table = [(OPERATIONS.index(name), probability, level) for name, probability, level in entries]
    return np.array(table, "float32").reshape(-1, 2, 3)
