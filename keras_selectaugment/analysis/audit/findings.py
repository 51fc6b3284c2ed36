"""The findings of an audit, each about one sample."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from keras_selectaugment.analysis.audit.label_scores import score_labels
from keras_selectaugment.data import Data

LABEL_CONFLICT, LEAK, SUSPECT_LABEL, REDUNDANCY = range(4)
"""The severities, worst first."""


class SampleId(NamedTuple):
    split: str
    position: int


class Finding(NamedTuple):
    """A line of `audit.csv`, its severity, and the samples that the page shows for it."""

    file: str
    split: str
    label: str
    finding: str  # "copy", "near_copy" or "suspect_label"
    detail: str
    severity: int
    samples: tuple[SampleId, ...]  # This sample, then its duplicate if it has one.


class _Member(NamedTuple):
    id: SampleId
    file: str
    label: str
    digest: int


def _list_members(data: Data, split_name: str) -> Iterator[_Member]:
    split = data.splits[split_name]
    for index, (name, label) in enumerate(zip(split.names, split.labels, strict=True)):
        sample_id = SampleId(split_name, index)
        yield _Member(sample_id, str(name), data.class_names[label], int(split.digests[index]))


def _describe_cluster(members: list[_Member]) -> Iterator[Finding]:
    """Yield a finding for each member, paired with the other member that matters most."""
    # Two members for each combination suffice, which keeps a large cluster linear.
    by_kind: dict[tuple, list[_Member]] = defaultdict(list)
    by_digest: dict[int, dict[tuple, list[_Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        kind = member.label, member.id.split
        by_kind[kind].append(member)
        by_digest[member.digest][kind].append(member)
    for member in members:
        groups = [*by_digest[member.digest].values(), *by_kind.values()]
        other = min(
            (other for group in groups for other in group[:2] if other is not member),
            key=lambda other: (other.label == member.label, other.id.split == member.id.split),
        )
        severity = LEAK if other.id.split != member.id.split else REDUNDANCY
        severity = LABEL_CONFLICT if other.label != member.label else severity
        is_exact = other.digest == member.digest
        detail = (
            f"{'same pixels as' if is_exact else 'nearly the same as'} {other.file} "
            f"({other.id.split}, {other.label})"
        )
        finding = "copy" if is_exact else "near_copy"
        samples = member.id, other.id
        yield Finding(
            member.file, member.id.split, member.label, finding, detail, severity, samples
        )


def find_duplicates(data: Data) -> Iterator[Finding]:
    """Yield a finding for each sample that has a duplicate or a near-duplicate, by cluster."""
    clusters = defaultdict(list)
    for name, split in data.splits.items():
        for cluster_id, member in zip(split.duplicate_ids, _list_members(data, name), strict=True):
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
    members = [member for name in features for member in _list_members(data, name)]
    for index in np.argsort(-scores.error_odds, kind="stable")[: scores.suspect_mask.sum()]:
        sample_id, file, label, _ = members[index]
        detail = (
            f"looks like {data.class_names[scores.other_classes[index]]} "
            f"({scores.other_probabilities[index]:.0%})"
        )
        yield Finding(
            file, sample_id.split, label, "suspect_label", detail, SUSPECT_LABEL, (sample_id,)
        )
