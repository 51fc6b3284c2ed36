"""Near-duplicate search: one picture re-encoded, resized, brightened, shifted, flipped or rotated.

Each image is reduced to a signature: a 32 x 32 grey thumbnail, 4 x 4 mean colours, and a grey
thumbnail of the central square, whose disc has the same content after any rotation or flip.

A forest of random projection trees finds each signature's nearest neighbours in `O(N log N)`. A
pair is then aligned by least squares, and is accepted if what remains is small, both in absolute
terms and relative to the other neighbours. The relative test keeps apart images that all look
alike, such as handwritten ones or the frames of a fixed camera.
"""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image
from scipy import fft, ndimage, sparse

_SIDE = 32
_COLOR_SIDE = 4
UPRIGHT_SIGNATURE_SIZE = _SIDE**2 + 3 * _COLOR_SIDE**2
"""The size of the part without the central square."""
SIGNATURE_SIZE = UPRIGHT_SIGNATURE_SIZE + _SIDE**2

_CENTER = (_SIDE - 1) / 2
_OFFSETS = np.mgrid[:_SIDE, :_SIDE].astype("float32") - _CENTER  # each pixel's y and x
_RING_RADII = np.arange(3, 14, 2)  # Smoothing mixes the corners' fill into larger rings.
_DISC_MASK = np.hypot(*_OFFSETS) <= _RING_RADII[-1] + 0.5
_HARMONIC_COUNT = 12
_QUARTER_TURN_TOLERANCE = 1  # in degrees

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


def _convert_to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.shape[2] == 3:
        return Image.fromarray(pixels)
    gray = pixels.mean(axis=2).astype("uint8")
    if np.ptp(gray) <= 1:  # Channels such as `x` and `255 - x` cancel in the mean.
        gray = next((band for band in np.moveaxis(pixels, 2, 0) if np.ptp(band) > 1), gray)
    return Image.fromarray(gray)


def compute_signature(image: Image.Image | np.ndarray) -> np.ndarray:
    """Return the uint8 signature of an 8-bit image, or of a uint8 array `(H, W, C)`."""
    image = _convert_to_image(image) if isinstance(image, np.ndarray) else image
    left, top = ((side - min(image.size)) / 2 for side in image.size)
    thumbnail, square = (
        image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box, reducing_gap=4)
        for box in (None, (left, top, image.width - left, image.height - top))
    )
    colors = thumbnail.reduce(_SIDE // _COLOR_SIDE).convert("RGB")
    parts = thumbnail.convert("L"), colors, square.convert("L")
    return np.frombuffer(b"".join(part.tobytes() for part in parts), "uint8")


def _standardize_thumbnails(signatures: np.ndarray, is_disc: bool = False) -> np.ndarray:
    """Return smoothed thumbnails `(N, 32, 32)`, with mean 0 and standard deviation up to 1."""
    images = signatures[:, -(_SIDE**2) :] if is_disc else signatures[:, : _SIDE**2]
    images = images.reshape(-1, _SIDE, _SIDE).astype("float32")
    images = ndimage.gaussian_filter(images, (0, 1, 1), truncate=2)
    mask = _DISC_MASK if is_disc else True
    images -= images.mean(axis=(1, 2), keepdims=True, where=mask)
    return images / np.maximum(images.std(axis=(1, 2), keepdims=True, where=mask), 1)


def _regress_differences(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray | None = None
) -> np.ndarray:
    """Return the largest difference of each pair of thumbnails that is left after a regression.

    The regressors are the first-order effects of a shift, a zoom, a blur and a tone curve.
    """
    mean = (first + second) / 2
    center = mean[:, 2:-2, 2:-2]
    up, down = mean[:, 1:-3, 2:-2], mean[:, 3:-1, 2:-2]
    left, right = mean[:, 2:-2, 1:-3], mean[:, 2:-2, 3:-1]
    y, x = np.meshgrid(*[np.linspace(-1, 1, _SIDE - 4, dtype="float32")] * 2, indexing="ij")
    gradient_y, gradient_x = down - up, right - left
    motion = [gradient_y, gradient_x, gradient_y * y + gradient_x * x]
    blur = up + down + left + right - 4 * center
    tone = [np.ones_like(center), center, center * center]
    basis, difference = np.stack([*motion, blur, *tone], axis=1), (first - second)[:, 2:-2, 2:-2]
    if mask is not None:
        basis, difference = basis * mask[:, None, 2:-2, 2:-2], difference * mask[:, 2:-2, 2:-2]
    basis, difference = basis.reshape(len(mean), 7, -1), difference.reshape(len(mean), -1, 1)
    gram = basis @ basis.transpose(0, 2, 1) + 1e-2 * np.eye(7, dtype="float32")
    coefficients = np.linalg.solve(gram, basis @ difference)
    return np.abs(difference - basis.transpose(0, 2, 1) @ coefficients).max(axis=(1, 2))


def _compute_color_differences(
    first: np.ndarray, second: np.ndarray, is_rotated: bool
) -> np.ndarray:
    """Return the RMS difference in chroma of each pair of signatures, relative to brightness."""
    colors = np.stack([first, second])[..., _SIDE**2 : UPRIGHT_SIGNATURE_SIZE].astype("float32")
    colors = colors.reshape(2, len(first), _COLOR_SIDE, _COLOR_SIDE, 3)
    brightness = colors.mean(axis=(2, 3, 4), keepdims=True) + 16
    chroma = (colors - colors.mean(axis=4, keepdims=True)) / brightness
    if is_rotated:  # Only the mean of the central cells survives a rotation.
        chroma = chroma[:, :, 1:3, 1:3].mean(axis=(2, 3), keepdims=True)
    return np.sqrt(np.square(chroma[0] - chroma[1]).mean(axis=(1, 2, 3)))


def _compute_ring_spectra(images: np.ndarray) -> np.ndarray:
    """Return the angular harmonics `(N, ring, harmonic)` of thumbnails, from the first.

    A rotation by `a` multiplies harmonic `k` by `exp(i * k * a)`, and a flip conjugates it.
    """
    rings = np.maximum(1 - np.abs(np.hypot(*_OFFSETS) - _RING_RADII[:, None, None]) / 2, 0)
    rings = rings * _DISC_MASK / np.sqrt(rings.sum(axis=(1, 2), keepdims=True))
    waves = np.exp(1j * np.arange(1, _HARMONIC_COUNT + 1)[:, None, None] * np.arctan2(*_OFFSETS))
    return np.tensordot(images, (rings[:, None] * waves).astype("complex64"), ((1, 2), (2, 3)))


def _compute_descriptors(signatures: np.ndarray, is_rotated: bool) -> np.ndarray:
    """Return unit vectors that are close for near-duplicates."""
    images = _standardize_thumbnails(signatures, is_disc=is_rotated)
    if is_rotated:  # No rotation or flip changes the real part of two rings' cross-spectrum.
        spectra, (inner, outer) = _compute_ring_spectra(images), np.triu_indices(len(_RING_RADII))
        products = (spectra[:, inner] * spectra[:, outer].conj()).real.reshape(len(images), -1)
        vectors = np.sign(products) * np.sqrt(np.abs(products))
    else:
        vectors = fft.dctn(images, axes=(1, 2), norm="ortho")[:, :8, :8].reshape(-1, 64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)


def _rotate_images(images: np.ndarray, degrees: np.ndarray, is_flipped: np.ndarray) -> np.ndarray:
    points = (_OFFSETS[1] + 1j * _OFFSETS[0]) * np.exp(1j * np.radians(degrees))[:, None, None]
    rows = np.where(is_flipped[:, None, None], -points.imag, points.imag) + _CENTER
    indices = np.broadcast_to(np.arange(len(images))[:, None, None], rows.shape)
    coordinates = [indices, rows, points.real + _CENTER]
    return ndimage.map_coordinates(images, coordinates, order=1, mode="nearest")


def _compute_residuals(first: np.ndarray, second: np.ndarray, is_rotated: bool) -> np.ndarray:
    """Return the largest difference of each pair of signatures, in standard deviations.

    If `is_rotated`, a pair is first aligned by the rotation and flip at which its discs correlate
    best. A quarter turn or flip keeps the whole image, so a difference outside the disc counts too.
    """
    if not is_rotated:
        return _regress_differences(_standardize_thumbnails(first), _standardize_thumbnails(second))
    discs = [_standardize_thumbnails(each, is_disc=True) for each in (first, second)]
    first_spectra, second_spectra = map(_compute_ring_spectra, discs)
    products = np.stack([second_spectra.conj(), second_spectra], axis=1) * first_spectra[:, None]
    correlations = fft.irfft(np.pad(products.sum(axis=2), [(0, 0), (0, 0), (1, 0)]), 360)
    is_flipped, degrees = np.divmod(correlations.reshape(len(first), -1).argmax(axis=1), 360)
    quarter_turns = 90 * np.round(degrees / 90)
    is_whole = np.abs(degrees - quarter_turns) <= _QUARTER_TURN_TOLERANCE
    for disc, signatures in zip(discs, (first, second), strict=True):
        disc[is_whole] = _standardize_thumbnails(signatures[is_whole])
    aligned = _rotate_images(discs[1], np.where(is_whole, quarter_turns, degrees), is_flipped)
    return _regress_differences(discs[0], aligned, _DISC_MASK | is_whole[:, None, None])


def _iterate_leaves(
    descriptors: np.ndarray, indices: np.ndarray, generator: np.random.Generator
) -> Iterator[np.ndarray]:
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

    descriptors = map_chunks(_compute_descriptors, np.arange(len(signatures)))
    neighbors, correlations = _find_neighbors(descriptors)
    is_candidate = correlations > (_MIN_ROTATED_CORRELATION if is_rotated else _MIN_CORRELATION)
    residuals = np.full(neighbors.shape, np.inf)

    def update_residuals(mask: np.ndarray) -> None:
        pairs = np.nonzero(mask)[0], neighbors[mask]
        residuals[mask] = map_chunks(_compute_residuals, *pairs)

    update_residuals(is_candidate)
    is_close = residuals < _MAX_RESIDUAL
    pairs = np.stack([np.nonzero(is_close)[0], neighbors[is_close]])
    is_paired = np.isin(np.arange(len(signatures)), pairs)
    update_residuals(is_paired[:, None] & ~is_candidate & (correlations >= -1))

    reference = np.median(residuals, axis=1)[pairs].min(axis=0)
    is_distinctive = residuals[is_close] < _MAX_RESIDUAL_RATIO * reference
    is_accepted = is_distinctive | (residuals[is_close] < _NEGLIGIBLE_RESIDUAL)
    color_differences = map_chunks(_compute_color_differences, *pairs)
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
