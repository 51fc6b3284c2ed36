"""The paper's tables as rows of overrides to the settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from keras_selectaugment.runs import settings
from keras_selectaugment.runs.settings import PAPER_POOL, Settings


class Row(NamedTuple):
    labels: tuple[str, ...]
    overrides: dict[str, Any]
    key: str = ""  # of its value in published.json


@dataclass(frozen=True)
class Grid:
    """What to compare. Where a field is empty, each table has the paper's choice."""

    selectors: Sequence[str] = ()
    augmentations: Sequence[str] = ()
    batch_sizes: Sequence[int] = ()
    interval_counts: Sequence[int] = ()
    sub_policy_counts: Sequence[int] = ()
    transfer: Sequence[str] = ()


def _make_row(augmentation: str, selector: str) -> Row:
    if selector == "none":
        return Row(("baseline", "none"), {"selector": "none"}, "baseline")
    overrides = {"augmentation": augmentation, "selector": selector}
    return Row((augmentation, selector), overrides, f"{augmentation} {selector}")


def _cross_rows(grid: Grid, augmentations: Sequence[str], selectors: Sequence[str]) -> list[Row]:
    return [
        _make_row(augmentation, selector)
        for augmentation in grid.augmentations or augmentations
        for selector in grid.selectors or selectors
        if selector != "none"
    ]


def _list_selectors_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    if not grid.selectors or "none" in grid.selectors:
        yield _make_row("", "none")
    selectors = ("all", "random", "fixed", "linear", "online_rl", "paper", "adaptive")
    yield from _cross_rows(grid, ("mixup", "cutmix", "autoaugment"), selectors)


def _list_ablation_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    yield from _cross_rows(grid, ["mixup"], ("only_parent", "only_child", "paper", "adaptive"))


def _list_cost_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    for row in _cross_rows(grid, ["mixup"], ("all", "paper", "adaptive")):
        yield row._replace(key=f"{row.key} cost")


def _list_ratio_pool_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    for size in grid.batch_sizes or (32, 64, 128, 256):
        for labels, overrides, key in _cross_rows(grid, ["mixup"], ("all", "paper")):
            labels, key = (*labels, str(size)), f"{key} batch {size}"
            overrides = overrides | {"batch_size": size}
            if overrides["selector"] not in settings.RATIO_POOL_SELECTORS:
                yield Row((*labels, ""), overrides, key)
                continue
            for count in grid.interval_counts or (1, 5, 10, 20, 100):
                variant = overrides | {"intervals": count}
                yield Row((*labels, str(count)), variant, f"{key} intervals {count}")


def _list_plus_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    yield _make_row("", "none")
    yield from _cross_rows(grid, ("mixup", "autoaugment", PAPER_POOL), ("all", "paper", "adaptive"))


def _list_pretraining_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    source = {"policy": base.policy}
    if not base.policy:
        source = {"pretrain_beside": base.pretrain_beside or "resnet-18"}
    starts: dict[str, dict[str, Any]] = {
        "untrained": {"policy": None, "pretrain_beside": None, "freeze_policy": False},
        "pre-trained": {**source, "freeze_policy": False},
        "pre-trained, frozen": {**source, "freeze_policy": True},
    }
    for labels, overrides, key in _cross_rows(grid, ["mixup"], ["paper"]):
        if overrides["selector"] not in settings.LEARNED_SELECTORS:
            yield Row((*labels, ""), overrides, key)
            continue
        for name, start in starts.items():
            yield Row((*labels, name), overrides | start, key if name == "pre-trained" else "")


def _list_policies_rows(grid: Grid, base: Settings) -> Iterator[Row]:
    variants: list[tuple[str, dict[str, Any]]] = [("the whole policy", {})]
    for count in grid.sub_policy_counts or (1, 5):
        variants.append((f"{count} of its sub-policies", {"sub_policies": count}))
    variants.append(("random probabilities and magnitudes", {"randomize": "levels"}))
    variants.append(("a wholly random policy", {"randomize": "all"}))
    for name in grid.transfer or ("svhn", "imagenet"):
        variants.append((f"carried over from {Path(name).name}", {"autoaugment_policy": name}))
    yield Row(("no policy", "none"), {"selector": "none"}, "baseline")
    for selector in grid.selectors or ["all"]:
        _, overrides, key = _make_row("autoaugment", selector)
        for name, variant in variants if selector != "none" else ():
            yield Row((name, selector), overrides | variant, "" if variant else key)


class TableSpec(NamedTuple):
    title: str
    header: tuple[str, ...]
    list_rows: Callable[[Grid, Settings], Iterator[Row]]


_HEADER = ("Augmentation", "Selector")
TABLES = {
    "selectors": TableSpec("Selectors (Tables 1, 2 and 3)", _HEADER, _list_selectors_rows),
    "ablation": TableSpec("Parent and child alone (Tables 4 and 8)", _HEADER, _list_ablation_rows),
    "cost": TableSpec("Cost (Table 5)", _HEADER, _list_cost_rows),
    "ratio-pool": TableSpec(
        "Ratio pool and batch size (Table 7)",
        (*_HEADER, "Batch size", "Intervals"),
        _list_ratio_pool_rows,
    ),
    "plus": TableSpec("SelectAugment+ (Table 9)", _HEADER, _list_plus_rows),
    "pretraining": TableSpec(
        "Pre-training the policy", (*_HEADER, "Policy"), _list_pretraining_rows
    ),
    "policies": TableSpec("AutoAugment's ablations", ("Policy", "Selector"), _list_policies_rows),
}
