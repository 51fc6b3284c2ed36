"""The images of `audit.py`: readers for its data sets, and planted near-duplicates."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

KINDS = ("re-encoded", "resized", "brightened", "next frame", "flipped", "rotated")


def read_images(path, count, seed=0):
    """Return up to `count` random images of an .npz, a .tar or a directory, and their labels."""
    path, generator = Path(path), np.random.default_rng(seed)
    if path.suffix == ".npz":
        with np.load(path) as file:
            images, labels = (
                np.concatenate([file[key] for key in sorted(file) if key.startswith(prefix)])
                for prefix in ("x_", "y_")
            )
        indices = generator.permutation(len(images))[:count]
        return [Image.fromarray(images[i].squeeze()) for i in indices], labels[indices].ravel()
    with tarfile.open(path) as archive:
        files = {
            member.name: archive.extractfile(member).read()
            for member in archive
            if member.name.endswith(".jpg")
        }
    names = generator.permutation(sorted(files))[:count]
    labels = np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]
    return [Image.open(io.BytesIO(files[name])).convert("RGB") for name in names], labels


def encode_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def make_near_duplicate(image, kind, generator):
    """Return a variant of `image`. Each is also saved as a JPEG, as a user's copy would be."""
    if kind == "re-encoded":
        return encode_jpeg(image, int(generator.integers(50, 91)))
    if kind == "resized":
        scale = generator.uniform(0.5, 0.9)
        image = image.resize([round(side * scale) for side in image.size])
    elif kind == "brightened":
        image = ImageEnhance.Brightness(image).enhance(generator.uniform(0.7, 1.3))
    elif kind == "flipped":  # or turned by a multiple of 90 degrees
        image = image.transpose(Image.Transpose(generator.integers(7)))
    elif kind == "rotated":
        image = image.rotate(generator.uniform(-45, 45), Image.Resampling.BILINEAR)
    else:  # The camera zooms by 4% and moves by up to 2% of each side; the sensor adds noise.
        left, top = generator.uniform(0, 0.04, 2)
        box = np.array([left, top, left + 0.96, top + 0.96]) * np.tile(image.size, 2)
        pixels = np.asarray(image.resize(image.size, box=tuple(box)))
        pixels = pixels + generator.normal(0, 2, pixels.shape)
        image = Image.fromarray(pixels.round().clip(0, 255).astype("uint8"))
    return encode_jpeg(image, 90)


def make_fixed_camera_views(background, objects, generator):
    """Return `background` with each of `objects` pasted at random, a sixth of its width wide."""
    views = []
    for image in objects:
        view, side = background.copy(), background.width // 6
        offset = [int(generator.integers(0, size - side)) for size in view.size]
        view.paste(image.resize((side, side)), offset)
        views.append(encode_jpeg(view, 90))
    return views
