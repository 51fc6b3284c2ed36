"""The samples of the selection benchmark, from one directory. docs/results.md lists its files.

Each reader returns "train", "validation", "dev" and "test" splits. Designs are compared on the dev
split, and the test split is for the final table alone.
"""

import io
import tarfile

import numpy as np
from PIL import Image, ImageOps


def slice_splits(x, y, **spans):
    return {name: (x[slice(*span)], y.reshape(-1)[slice(*span)]) for name, span in spans.items()}


def resize_splits(splits, side):
    def resize(image):
        image = image if isinstance(image, Image.Image) else Image.fromarray(image.squeeze())
        return np.atleast_3d(ImageOps.fit(image, (side, side)))

    return {name: (np.stack(list(map(resize, x))), y) for name, (x, y) in splits.items()}


def shuffle_splits(splits):
    orders = {name: np.random.default_rng(0).permutation(len(y)) for name, (_, y) in splits.items()}
    return {name: (x[orders[name]], y[orders[name]]) for name, (x, y) in splits.items()}


def read_npz(path, **keys):
    with np.load(path) as file:
        return {name: (file[f"x_{key}"], file[f"y_{key}"].ravel()) for name, key in keys.items()}


def read_tar(path):
    with tarfile.open(path) as archive:
        members = (m for m in archive if m.name.lower().endswith((".jpg", ".jpeg", ".png")))
        return {m.name: Image.open(io.BytesIO(archive.extractfile(m).read())) for m in members}


def read_cifar10(directory, side):
    stored = read_npz(directory / "cifar10.npz", train="train", test="test")
    spans = {"train": (0, 30000), "dev": (40000, 44000), "validation": (49500, None)}
    splits = slice_splits(*stored["train"], **spans) | {"test": stored["test"]}
    if side == 32:
        return splits
    return resize_splits({name: (x[:2000], y[:2000]) for name, (x, y) in splits.items()}, side)


def read_digits(directory, side):
    stored = shuffle_splits(read_npz(directory / "mnist5k.npz", train="train", test="test"))
    spans = {"train": (0, 300), "validation": (300, 800), "dev": (800, None)}
    return resize_splits(stored | slice_splits(*stored["train"], **spans), side)


def read_three_splits(path, side):
    """The data set is too small for a dev split of its own, so that is the validation split."""
    splits = read_npz(path, train="train", validation="val", dev="val", test="test")
    return resize_splits(shuffle_splits(splits), side)


def read_signs(directory, side):
    return read_three_splits(directory / "signs.npz", side)


def read_steel(directory, side):
    return read_three_splits(directory / "steel.npz", side)


def read_letters(directory, side):
    return read_three_splits(directory / "letters.npz", side)


def read_hands(directory, side):
    return read_three_splits(directory / "hands.npz", side)


def read_class_directories(path, side, ends):
    images = read_tar(path)
    names = np.random.default_rng(0).permutation(sorted(images))
    y = np.unique([name.split("/")[-2] for name in names], return_inverse=True)[1]
    x = [images[name].convert("RGB") for name in names]
    spans = zip((0, *ends), (*ends, None), strict=True)
    spans = dict(zip(("train", "validation", "dev", "test"), spans, strict=True))
    return resize_splits(slice_splits(x, y, **spans), side)


def read_flowers(directory, side):
    return read_class_directories(directory / "flowers.tar", side, (1000, 1500, 2400))


def read_trashnet(directory, side):
    return read_class_directories(directory / "trashnet.tar", side, (1000, 1150, 1700))


def add_label_noise(splits, generator):
    """Resample 30% of the training and validation labels."""
    for name in ("train", "validation"):
        x, y = splits[name]
        is_noisy = generator.random(len(y)) < 0.3
        splits[name] = x, np.where(is_noisy, generator.integers(0, y.max() + 1, len(y)), y)


def randomize_orientation(splits, generator):
    """Flip and transpose each image at random, which makes every flip safe by construction."""
    for name, (x, y) in splits.items():
        for flipped in (lambda x: x[:, ::-1], lambda x: x[:, :, ::-1], lambda x: x.swapaxes(1, 2)):
            x = np.where(generator.random((len(x), 1, 1, 1)) < 0.5, flipped(x), x)
        splits[name] = x, y


def randomize_grey_orientation(splits, generator):
    """Also store grey values as RGB, so that the `color` operation changes no pixel."""
    randomize_orientation(splits, generator)
    for name, (x, y) in splits.items():
        splits[name] = x.mean(axis=-1, keepdims=True).astype("uint8").repeat(3, axis=-1), y


PAIRS = {"mirror": (0, 10), "turn": (2, 11), "colour": (7, 12), "brightness": (8, 13)}


def plant_pairs(splits, generator):
    """Split four of CIFAR-10's classes in two, whose halves differ in one way alone.

    Aeroplanes get an arrow that points right or left, and birds a bar that is level or turned by
    45 degrees. Horses are tinted strongly or faintly, and ships keep their light or lose 60% of it.
    """
    down, across = np.indices((32, 32)) - 15.5
    arrow = (abs(down) < (7 - across) / 2) & (across > -7)
    bars = abs(down) < 2, abs(down - across) < 2 * 2**0.5
    bars = [bar & (down**2 + across**2 < 100) for bar in bars]

    def tint(x, depth):
        return x.mean(axis=-1, keepdims=True) * 0.7 + 40 + depth * np.array([1, -0.5, -0.5])

    renderers = {
        "mirror": lambda x, half: np.where(arrow[:, :: 1 - 2 * half, None], 255, x / 2),
        "turn": lambda x, half: np.where(bars[half][..., None], 255, x / 2),
        "colour": lambda x, half: tint(x, (36, 12)[half]),
        "brightness": lambda x, half: x * (1, 0.4)[half],
    }
    for name, (x, y) in splits.items():
        x, labels, second = x.copy(), y.copy(), generator.random(len(y)) < 0.5
        for kind, pair in PAIRS.items():
            for half, label in enumerate(pair):
                mask = (y == pair[0]) & (second == half)
                x[mask], labels[mask] = (
                    renderers[kind](x[mask].astype(float), half).clip(0, 255),
                    label,
                )
        splits[name] = x, labels
