"""An image's signature, and how signatures are compared: upright, or under any rotation.

A signature is a 32 x 32 grey thumbnail, 4 x 4 mean colours, and a grey thumbnail of the central
square. The disc inside that square has the same content after any rotation or flip of the image.
"""

import numpy as np
from PIL import Image
from scipy import fft, ndimage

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


def compute_color_differences(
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


def compute_descriptors(signatures: np.ndarray, is_rotated: bool) -> np.ndarray:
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


def compute_residuals(first: np.ndarray, second: np.ndarray, is_rotated: bool) -> np.ndarray:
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
