"""An audit's findings, each about one sample, as lines of text, `audit.csv` and `audit.html`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_selectaugment.analysis.audit.label_scores import score_labels
from keras_selectaugment.analysis.pages import render_page, render_pixels
from keras_selectaugment.analysis.scores import format_row
from keras_selectaugment.data import Data
from keras_selectaugment.data.outputs import escape_cell, save_csv, save_text

LABEL_CONFLICT, LEAK, SUSPECT_LABEL, REDUNDANCY = range(4)
"""The severities, worst first."""

COLUMNS = ("file", "split", "label", "finding", "detail")
MAX_FINDINGS_PER_SECTION = 48
_SECTION_TITLES = {
    LABEL_CONFLICT: "Duplicates with different labels",
    LEAK: "Duplicates in different splits",
    SUSPECT_LABEL: "Suspected wrong labels",
    REDUNDANCY: "Duplicates within one split",
}


class Sample(NamedTuple):
    file: str
    split: str
    label: str
    position: int  # In its split.
    digest: int


class Finding(NamedTuple):
    """A line of `audit.csv`, its severity, and the samples that the page shows for it."""

    samples: tuple[Sample, ...]  # The line's sample, then its duplicate if it has one.
    finding: str  # "copy", "near_copy" or "suspect_label"
    detail: str
    severity: int


def _list_samples(data: Data, split_name: str) -> Iterator[Sample]:
    split = data.splits[split_name]
    for index, (name, label) in enumerate(zip(split.names, split.labels, strict=True)):
        if split.targets is None:
            text = data.class_names[label]
        else:
            text = format_row(split.targets[index], data.class_names)
        yield Sample(str(name), split_name, text, index, split.digests[index])


def _describe_cluster(members: list[Sample]) -> Iterator[Finding]:
    """Yield a finding for each member, paired with the other member that matters most."""
    # Two members for each combination suffice, which keeps a large cluster linear.
    by_kind: dict[tuple, list[Sample]] = defaultdict(list)
    by_digest: dict[int, dict[tuple, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        kind = member.label, member.split
        by_kind[kind].append(member)
        by_digest[member.digest][kind].append(member)
    for member in members:
        groups = [*by_digest[member.digest].values(), *by_kind.values()]
        other = min(
            (other for group in groups for other in group[:2] if other is not member),
            key=lambda other: (other.label == member.label, other.split == member.split),
        )
        severity = LEAK if other.split != member.split else REDUNDANCY
        severity = LABEL_CONFLICT if other.label != member.label else severity
        is_exact = other.digest == member.digest
        relation = "same pixels as" if is_exact else "nearly the same as"
        detail = f"{relation} {other.file} ({other.split}, {other.label})"
        yield Finding((member, other), "copy" if is_exact else "near_copy", detail, severity)


def _find_duplicates(data: Data) -> Iterator[Finding]:
    """Yield a finding for each sample that has a duplicate or a near-duplicate, by cluster."""
    clusters = defaultdict(list)
    for name, split in data.splits.items():
        for cluster_id, member in zip(split.duplicate_ids, _list_samples(data, name), strict=True):
            clusters[cluster_id].append(member)
    for members in clusters.values():
        if len(members) > 1:
            yield from _describe_cluster(members)


def _find_suspect_labels(data: Data, features: Mapping[str, np.ndarray]) -> Iterator[Finding]:
    """Yield a finding for each suspected label of the splits in `features`, worst first."""
    splits = [data.splits[name] for name in features]
    for (name, values), split in zip(features.items(), splits, strict=True):
        if len(values) != len(split):
            raise ValueError(
                f"`features[{name!r}]` must have {len(split)} samples. Received: {len(values)}"
            )
    scores = score_labels(
        np.concatenate([values for values in features.values() if len(values)]),
        np.concatenate([split.labels for split in splits]),
        np.concatenate([split.duplicate_ids for split in splits]),
    )
    members = [member for name in features for member in _list_samples(data, name)]
    for index in np.argsort(-scores.error_odds, kind="stable")[: scores.suspect_mask.sum()]:
        other_class = data.class_names[scores.other_classes[index]]
        detail = f"looks like {other_class} ({scores.other_probabilities[index]:.0%})"
        yield Finding((members[index],), "suspect_label", detail, SUSPECT_LABEL)


@dataclass(frozen=True, eq=False)
class Audit:
    """The `findings` about `data`, worst first. `checked_count` labels were checked."""

    data: Data
    findings: list[Finding]
    checked_count: int

    def describe(self) -> list[str]:
        counts = Counter(finding.severity for finding in self.findings)
        kinds = Counter(finding.finding for finding in self.findings)
        sample_count = sum(map(len, self.data.splits.values()))
        duplicates = (
            f"Of {sample_count:,} images, {kinds['copy']:,} have an exact duplicate and "
            f"{kinds['near_copy']:,} a near-duplicate"
        )
        if kinds["copy"] or kinds["near_copy"]:
            duplicates += (
                f": {counts[LABEL_CONFLICT]:,} with another label, and "
                f"{counts[LEAK]:,} more in another split"
            )
        labels = f"{kinds['suspect_label']:,} of {self.checked_count:,} labels may be wrong."
        return [f"{duplicates}.", labels if self.checked_count else "The labels were not checked."]

    def save(self, directory: str | Path) -> tuple[Path, Path]:
        directory = Path(directory).expanduser()
        page = render_page("Data audit", self._render_body())
        cells = ((*f.samples[0][:3], f.finding, f.detail) for f in self.findings)
        rows = [COLUMNS, *(map(escape_cell, row) for row in cells)]
        table_path = save_csv(directory / "audit.csv", rows, "utf-8", "\n")
        return table_path, save_text(directory / "audit.html", page)

    def _render_body(self) -> Iterator[str]:
        yield "<h1>Data audit</h1>"
        yield from (f'<p class="headline">{escape(line)}</p>' for line in self.describe())
        yield "<p>No file or label was changed. audit.csv lists every finding.</p>"
        for severity, title in _SECTION_TITLES.items():
            section: dict[frozenset, Finding] = {}  # A pair is shown once.
            for finding in self.findings:
                if finding.severity == severity:
                    section.setdefault(frozenset(finding.samples), finding)
            if section:
                yield f"<h2>{title}</h2>"
                shown = list(section.values())[:MAX_FINDINGS_PER_SECTION]
                yield from map(self._render_finding, shown)
            if len(section) > MAX_FINDINGS_PER_SECTION:
                yield f"<p>{len(section) - MAX_FINDINGS_PER_SECTION:,} more are in audit.csv.</p>"
        yield "<h2>The data</h2><ul>"
        yield from (f"<li>{escape(line)}</li>" for line in self.data.describe())
        yield "</ul>"

    def _render_finding(self, finding: Finding) -> str:
        images, sample = [], finding.samples[0]
        for file, split, _, position, _ in finding.samples:
            (pixels,), _ = self.data.splits[split].take(slice(position, position + 1)).arrays()
            images.append(render_pixels(pixels, file))
        return (
            f'<figure style="width: {144 * len(images)}px">{"".join(images)}<figcaption>'
            f"<b>{escape(sample.label)}</b>: {escape(sample.file)} ({sample.split})<br>"
            f"<small>{escape(finding.detail)}</small></figcaption></figure>"
        )


def audit_data(data: Data, features: Mapping[str, np.ndarray] | None = None) -> Audit:
    """Find duplicates, near-duplicates and suspected wrong labels. The data is not modified.

    Labels are checked in the splits for which `features` has pretrained features, by split name.
    """
    results = list(_find_duplicates(data))
    if features:
        results += _find_suspect_labels(data, features)
    results.sort(key=lambda finding: finding.severity)
    return Audit(data, results, sum(map(len, (features or {}).values())))
