"""Which split a name means: "Train", "val2017", "TestSet", "seg_test", "holdout"."""

import re
from functools import lru_cache

_PATTERNS = {
    "train": r"train(ing)?(val(id(ation)?)?)?",
    "validation": r"val(id(ate|ating|ation)?)?|dev(el(opment)?)?",
    "test": r"test(ing)?|eval(uate|uation)?|h[eo]ldout",
    "unlabelled": r"unlabell?ed|pred(ict(ion)?)?|inference|submission",
}
_FILLER = r"(data)?(set|split|image|img|file|folder|label)?s?"
_SPLIT_WORDS = {split: re.compile(f"({words}){_FILLER}") for split, words in _PATTERNS.items()}


@lru_cache(4096)
def parse_split_name(name: str) -> tuple[str | None, tuple[str, ...]]:
    """Return the split that `name` means, or None, and the other words of `name`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    name = re.sub(r"(?i)(h[eo]ld)[\W_]*(out)", r"\1\2", name)
    splits, other_words = [], []
    for word in re.findall("[a-z]+", name.lower()):
        matches = [split for split, pattern in _SPLIT_WORDS.items() if pattern.fullmatch(word)]
        splits += matches
        if not matches and not re.fullmatch(_FILLER, word):
            other_words.append(word)
    return next(iter(splits), None), tuple(other_words)


def infer_split(name: str) -> str | None:
    """Return "train", "validation", "test" or None."""
    split, _ = parse_split_name(name)
    return None if split == "unlabelled" else split


def describe_pooled_splits(names: dict[str, str | None]) -> list[str]:
    members: dict[str | None, dict[str, str]] = {}
    for name, split in names.items():
        members.setdefault(split, {})[name.casefold()] = name
    return [
        f"{' and '.join(sorted(spellings.values()))} are pooled as the {split} split."
        for split, spellings in members.items()
        if len(spellings) > 1 and split in ("train", "validation", "test")
    ]
