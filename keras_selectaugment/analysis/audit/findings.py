"""The findings of an audit, each about one sample."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_selectaugment.analysis.audit.label_scores import score_labels
from keras_selectaugment.analysis.target_scores import format_row
from keras_selectaugment.data import Data

LABEL_CONFLICT, LEAK, SUSPECT_LABEL, REDUNDANCY = range(4)
"""The severities, worst first."""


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

    @property
    def cells(self) -> tuple[str, ...]:
        sample = self.samples[0]
        return sample.file, sample.split, sample.label, self.finding, self.detail


def _list_samples(data: Data, split_name: str) -> Iterator[Sample]:
    split = data.splits[split_name]
    for index, (name, label) in enumerate(zip(split.names, split.labels, strict=True)):
        text = (
            data.class_names[label]
            if split.targets is None
            else format_row(split.targets[index], data.class_names)
        )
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


def find_duplicates(data: Data) -> Iterator[Finding]:
    """Yield a finding for each sample that has a duplicate or a near-duplicate, by cluster."""
    clusters = defaultdict(list)
    for name, split in data.splits.items():
        for cluster_id, member in zip(split.duplicate_ids, _list_samples(data, name), strict=True):
            clusters[cluster_id].append(member)
    for members in clusters.values():
        if len(members) > 1:
            yield from _describe_cluster(members)


def find_suspect_labels(data: Data, features: Mapping[str, np.ndarray]) -> Iterator[Finding]:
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
