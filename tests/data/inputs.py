"""Writers of the images, directory trees and arrays that the data tests read."""

import numpy as np
from PIL import Image

CLASSES = ["bus", "café au lait", "train"]
SPLITS = {"train": 6, "val": 2, "test": 3}
COLORS = ["red", "green", "blue"]
X = np.random.default_rng(0).integers(0, 256, (50, 8, 10, 3), "uint8")
Y = np.arange(50) % 3


def make_image(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), "uint8"))


def write_file(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content) if isinstance(content, bytes) else content.save(path, **options)
    return path


def write_tree(root, layout="{name}/{i}.png", splits=None, classes=CLASSES):
    for s, (split, count) in enumerate((splits or {"train": 10}).items()):
        for c, name in enumerate(classes):
            for i in range(count):
                path = root / layout.format(split=split, Split=split.title(), name=name, i=i)
                write_file(path, make_image(1000 * s + 100 * c + i), format="PNG")
    return root


def make_scene(seed, side=32):
    """Return smooth random pixels from 0 to about 180."""
    pixels = np.random.default_rng(seed).integers(0, 180, (8, 8, 3), "uint8")
    return Image.fromarray(pixels).resize((side, side))


def write_colored_image(path, seed):
    """Write an image whose brightest channel is `seed % 3`, and return that channel's name."""
    pixels = np.array(make_scene(seed)) // 2
    pixels[..., seed % 3] += 140
    write_file(path, Image.fromarray(pixels))
    return COLORS[seed % 3]


def write_lines(path, *lines):
    return write_file(path, "".join(f"{line}\n" for line in lines).encode())


def check_colors(data):
    """Assert that each label is the image's brightest channel, and return the split sizes."""
    assert sorted(data.class_names) == sorted(COLORS)
    for split in data.splits.values():
        images, labels = split.arrays()
        expected = [COLORS[index] for index in images.mean(axis=(1, 2)).argmax(axis=1)]
        assert [data.class_names[label] for label in labels] == expected
    return tuple(map(len, data.splits.values()))


def write_npz(directory, x=X, y=Y, **overrides):
    arrays = {"x_train": x[:40], "y_train": y[:40], "x_test": x[40:], "y_test": y[40:]} | overrides
    np.savez(directory / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
    return directory / "data.npz"
