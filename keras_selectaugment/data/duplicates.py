"""Near-duplicate search: one picture re-encoded, resized, brightened, shifted, flipped or rotated.

Each image is reduced to a signature. A forest of random projection trees finds each signature's
nearest neighbours in `O(N log N)`. A pair is then aligned by least squares, and is accepted if what
remains is small, both in absolute terms and relative to the other neighbours. The relative test
keeps apart images that all look alike, such as handwritten ones or the frames of a fixed camera.
"""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from keras_selectaugment.data.signatures import (
    SIGNATURE_SIZE,
    compute_color_differences,
    compute_descriptors,
    compute_residuals,
)

_TREE_COUNT = 6
_LEAF_SIZE = 1024
_NEIGHBOR_COUNT = 12
_CHUNK_SIZE = 512

# The thresholds were chosen on flower photos, MNIST, steel surfaces and simulated fixed cameras.
_MIN_CORRELATION, _MIN_ROTATED_CORRELATION = 0.9, 0.97  # of two descriptors
_MAX_COLOR_DIFFERENCE = 0.1  # relative to the brightness
_MAX_RESIDUAL = 0.35  # in standard deviations of the thumbnail
_MAX_RESIDUAL_RATIO = 0.3  # to the median residual of either image's neighbours
_NEGLIGIBLE_RESIDUAL = 0.1  # accepted at any ratio, so that a long burst of frames is one cluster
_MIN_OVERSIZED_CLUSTER = 10  # distinct images


def _iterate_leaves(
    descriptors: np.ndarray, indices: np.ndarray, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the leaves of one random projection tree over `indices`."""
    if len(indices) <= _LEAF_SIZE:
        yield indices
        return
    first, second = descriptors[generator.choice(indices, 2, replace=False)]
    order = np.argsort(descriptors[indices] @ (first - second), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _iterate_leaves(descriptors, half, generator)


def _find_neighbors(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each descriptor's nearest neighbours, and their correlations."""
    count = len(descriptors)
    neighbors = np.repeat(np.arange(count)[:, None], _NEIGHBOR_COUNT, axis=1)
    correlations = np.full(neighbors.shape, -2, "float32")
    generator = np.random.default_rng(0)
    for _ in range(_TREE_COUNT if count > _LEAF_SIZE else 1):
        for leaf in _iterate_leaves(descriptors, np.arange(count), generator):
            scores = descriptors[leaf] @ descriptors[leaf].T
            np.fill_diagonal(scores, -2)
            # A neighbour from an earlier tree that is also in this leaf must not count twice.
            previous = np.where(np.isin(neighbors[leaf], leaf), -2, correlations[leaf])
            scores = np.hstack([scores, previous])
            candidates = np.hstack([np.tile(leaf, (len(leaf), 1)), neighbors[leaf]])
            best = np.argpartition(scores, -_NEIGHBOR_COUNT, axis=1)[:, -_NEIGHBOR_COUNT:]
            neighbors[leaf] = np.take_along_axis(candidates, best, axis=1)
            correlations[leaf] = np.take_along_axis(scores, best, axis=1)
    return neighbors, correlations


def _find_pairs(signatures: np.ndarray, is_rotated: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the near-duplicate pairs `(2, P)`, and which of them pass the relative test."""

    def map_chunks(function: Callable, *indices: np.ndarray) -> np.ndarray:
        results = [
            function(*(signatures[column[i : i + _CHUNK_SIZE]] for column in indices), is_rotated)
            for i in range(0, len(indices[0]), _CHUNK_SIZE)
        ]
        return np.concatenate(results) if results else np.empty(0)

    descriptors = map_chunks(compute_descriptors, np.arange(len(signatures)))
    neighbors, correlations = _find_neighbors(descriptors)
    is_candidate = correlations > (_MIN_ROTATED_CORRELATION if is_rotated else _MIN_CORRELATION)
    residuals = np.full(neighbors.shape, np.inf)

    def update_residuals(mask: np.ndarray) -> None:
        pairs = np.nonzero(mask)[0], neighbors[mask]
        residuals[mask] = map_chunks(compute_residuals, *pairs)

    update_residuals(is_candidate)
    is_close = residuals < _MAX_RESIDUAL
    pairs = np.stack([np.nonzero(is_close)[0], neighbors[is_close]])
    is_paired = np.isin(np.arange(len(signatures)), pairs)
    update_residuals(is_paired[:, None] & ~is_candidate & (correlations >= -1))

    reference = np.median(residuals, axis=1)[pairs].min(axis=0)
    is_distinctive = residuals[is_close] < _MAX_RESIDUAL_RATIO * reference
    is_accepted = is_distinctive | (residuals[is_close] < _NEGLIGIBLE_RESIDUAL)
    color_differences = map_chunks(compute_color_differences, *pairs)
    is_accepted &= color_differences < _MAX_COLOR_DIFFERENCE
    return pairs[:, is_accepted], is_distinctive[is_accepted]


def _find_components(count: int, pairs: np.ndarray) -> np.ndarray:
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def merge_groups(*keys: np.ndarray) -> np.ndarray:
    """Return group ids that join the samples with an equal value in any of `keys`, except ""."""
    indices, pairs = np.arange(len(keys[0])), []
    for key in keys:
        _, first_indices, inverse = np.unique(key, return_index=True, return_inverse=True)
        partners = first_indices[inverse]
        if key.dtype.kind in "UO":
            partners = np.where(key == "", indices, partners)
        pairs.append(np.stack([indices, partners]))
    return _find_components(len(indices), np.hstack(pairs))


def _build_oversized_mask(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return which samples are in a cluster that contains more than half of a class."""
    (ids, classes), counts = np.unique([clusters, labels], axis=1, return_counts=True)
    is_oversized = (2 * counts > np.bincount(labels)[classes]) & (counts >= _MIN_OVERSIZED_CLUSTER)
    return np.isin(clusters, ids[is_oversized])


def cluster_near_duplicates(
    signatures: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return an id for each sample that is equal for near-duplicates, and a mask.

    A cluster that contains most of a class is a fixed view, not one picture. Its pairs that fail
    the relative test are removed, then if necessary all its pairs. The mask marks its samples.
    Signatures of `UPRIGHT_SIGNATURE_SIZE` are compared only upright.
    """
    hashes = [hashlib.sha256(signature).digest() for signature in signatures]
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    passes = (False, True) if signatures.shape[1] == SIGNATURE_SIZE else (False,)
    results = [_find_pairs(signatures[first_indices], is_rotated) for is_rotated in passes]
    pairs, is_distinctive = map(np.hstack, zip(*results, strict=True))
    count, labels = len(first_indices), labels[first_indices]
    is_fixed_view = _build_oversized_mask(_find_components(count, pairs), labels)
    pairs = pairs[:, is_distinctive | ~is_fixed_view[pairs[0]]]
    pairs = pairs[:, ~_build_oversized_mask(_find_components(count, pairs), labels)[pairs[0]]]
    return _find_components(count, pairs)[inverse], is_fixed_view[inverse]


def find_matches(
    signatures: np.ndarray, reference_signatures: np.ndarray, labels: np.ndarray | None = None
) -> np.ndarray:
    """Return which `signatures` have a duplicate or near-duplicate in `reference_signatures`.

    `labels` are the class indices of `signatures`, which identify a class with a fixed view.
    """
    count = len(signatures)
    classes = np.zeros(count + len(reference_signatures), int)
    classes[:count] = 0 if labels is None else labels + 1
    clusters, _ = cluster_near_duplicates(np.vstack([signatures, reference_signatures]), classes)
    return np.isin(clusters[:count], clusters[count:])
