"""The paper's tables: each row's overrides to the settings, and its results beside the paper's."""

import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from keras_selectaugment.data.outputs import save_csv, save_text
from keras_selectaugment.runs import Run, settings
from keras_selectaugment.runs.settings import PAPER_POOL, Settings

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_bytes())["columns"]
_FULL_SIZE_RECIPES = {"cifar10-small": "cifar10-wrn-28-10"}

# For each metric of result.json: its heading, its scale factor and its decimals.
_METRICS = {
    "test_accuracy": ("Accuracy (%)", 100, 2),
    "test_top_5_accuracy": ("Top-5 (%)", 100, 2),
    "test_f1": ("F1 (%)", 100, 2),
    "test_mean_absolute_error": ("Mean absolute error", 1, 4),
    "augment_ratio": ("Augmented (%)", 100, 0),
}
_COST_METRICS = {
    "selector_parameters": ("Selector's parameters", 1, 0),
    "seconds": ("Wall time (s)", 1, 1),
    "cpu_seconds": ("CPU time (s)", 1, 1),
}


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


class ResultTable(NamedTuple):
    title: str
    caption: str
    text_rows: list[list[str]]
    """The header and the rows, with each metric as "mean ± standard deviation"."""
    numeric_rows: list[list[str | float]]
    """The header and the rows, with the mean and the standard deviation in separate columns."""
    paths: tuple[Path, ...] = ()

    @property
    def markdown(self) -> str:
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in self.text_rows)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"## {self.title}", "", _escape_markdown(self.caption), "", *lines, ""])

    def save(self, stem: Path) -> "ResultTable":
        markdown_path = save_text(stem.with_suffix(".md"), self.markdown)
        # Without the byte-order mark, Excel misreads the "±" of the published values.
        csv_path = save_csv(stem.with_suffix(".csv"), self.numeric_rows, "utf-8-sig", "\r\n")
        return self._replace(paths=(markdown_path, csv_path))


def _escape_markdown(text: str) -> str:
    """Escape Markdown's special characters, except an underscore inside a word."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def summarize_runs(
    table: str, rows: Sequence[tuple[Row, list[Run]]], recipe: str | None, caption: str
) -> ResultTable:
    """Summarize each row's runs, of which there is one for each seed."""
    column = _FULL_SIZE_RECIPES.get(recipe or "", recipe)
    published = [PUBLISHED.get(column, {}).get(row.key, "") for row, _ in rows]
    first_result = rows[0][1][0].result
    metrics = _METRICS | (_COST_METRICS if table == "cost" else {})
    metrics = {name: style for name, style in metrics.items() if name in first_result}
    header, headings = TABLES[table].header, [heading for heading, _, _ in metrics.values()]
    text_rows: list[list[str]] = [[*header, *headings]]
    numeric_headings = (heading + suffix for heading in headings for suffix in ("", " SD"))
    numeric_rows: list[list[str | float]] = [[*header, *numeric_headings]]
    for row, runs in rows:
        text_rows.append(list(row.labels))
        numeric_rows.append(list(row.labels))
        for name, (_, factor, decimals) in metrics.items():
            values = [factor * run.result[name] for run in runs]
            mean = statistics.fmean(values)
            deviation = statistics.stdev(values) if len(values) > 1 else None
            suffix = f" ± {deviation:.{decimals}f}" if deviation is not None and decimals else ""
            text_rows[-1].append(f"{mean:.{decimals}f}{suffix}")
            numeric_rows[-1] += [round(mean, 4), "" if deviation is None else round(deviation, 4)]
    if any(published):
        caption += f" The published values are those of the paper's set-up {column}."
        for index, value in enumerate(["Published", *published]):
            text_rows[index].append(value)
            numeric_rows[index].append(value)
    return ResultTable(TABLES[table].title, caption, text_rows, numeric_rows)
