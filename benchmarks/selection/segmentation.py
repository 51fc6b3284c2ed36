"""The default selector beside fixed recipes, for a small U-Net.

python benchmarks/selection/segmentation.py camvid.tar --ignore-class 11

The archive holds `{train,val,test}/{images,masks}/NAME.*`. Each run prints one line of JSON.
"""

import argparse
import io
import json
import tarfile
import time
from pathlib import Path, PurePosixPath

import keras
import numpy as np
from keras import layers
from PIL import Image

import keras_selectaugment as ksa

BATCH_SIZE = 16


def define_flips(*names):
    settings = {name: {"strength": 1, "rate": 0.5} for name in names}
    return lambda: {"augmentation": ksa.augment.Tuned(settings=settings), "selector": "all"}


def build_light_transforms(library):
    """The usual first pipeline: a flip, a small affine warp, brightness and contrast."""
    return [
        library.HorizontalFlip(),
        library.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-15, 15)),
        library.RandomBrightnessContrast(),
    ]


def build_heavy_transforms(library):
    """After the CamVid tutorial of segmentation_models.pytorch."""
    tones = [library.CLAHE(), library.RandomBrightnessContrast(), library.RandomGamma()]
    filters = [library.Sharpen(), library.Blur(3), library.MotionBlur(3)]
    return [
        library.HorizontalFlip(),
        library.Affine(scale=(0.5, 1.5), translate_percent=(-0.1, 0.1), p=1),
        library.GaussNoise((0.01, 0.03), p=0.2),
        library.Perspective(),
        library.OneOf(tones, p=0.9),
        library.OneOf(filters, p=0.9),
    ]


ALBUMENTATIONS = {"light": build_light_transforms, "heavy": build_heavy_transforms}
# Each returns the arguments of SelectAugment.
RECIPES = dict.fromkeys(["none", *ALBUMENTATIONS], lambda: {"selector": "none"}) | {
    "mirror": define_flips("mirror"),
    "flips": define_flips("mirror", "upside_down"),
    "default": dict,
}


def generate_batches(x, y, recipe, seed):
    """Yield shuffled batches forever, through the recipe's Albumentations pipeline if any."""
    generator, pipeline = np.random.default_rng(seed), None
    if recipe in ALBUMENTATIONS:
        import albumentations

        pipeline = albumentations.Compose(ALBUMENTATIONS[recipe](albumentations), seed=seed)
    while True:
        order = generator.permutation(len(x))[: len(x) // BATCH_SIZE * BATCH_SIZE]
        for indices in order.reshape(-1, BATCH_SIZE):
            images, masks = x[indices], y[indices]
            for index in range(BATCH_SIZE if pipeline else 0):
                result = pipeline(image=images[index], mask=masks[index])
                images[index], masks[index] = result["image"], result["mask"]
            yield images, masks


def load_splits(path, downscale):
    """Return `{split: (images, masks)}`."""
    arrays = {}
    with tarfile.open(path) as archive:
        for member in sorted(filter(tarfile.TarInfo.isfile, archive), key=lambda m: m.name):
            *_, split, kind, _ = PurePosixPath(member.name).parts
            image = Image.open(io.BytesIO(archive.extractfile(member).read()))
            size = image.width // downscale, image.height // downscale
            image = image.resize(size, Image.NEAREST if kind == "masks" else Image.BOX)
            array = np.asarray(image) if kind == "masks" else np.atleast_3d(image)
            arrays.setdefault(split, {}).setdefault(kind, []).append(array)
    return {name: (np.stack(s["images"]), np.stack(s["masks"])) for name, s in arrays.items()}


def build_unet(shape, class_count, width):
    def convolve(x, filters, strides=1):
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    images = keras.Input(shape)
    skips = [convolve(layers.Rescaling(1 / 64, -2)(images), width)]
    for level in (1, 2, 3):
        skips.append(convolve(skips[-1], width * 2**level, strides=2))
    x = skips.pop()
    for skip in reversed(skips):
        x = layers.UpSampling2D()(convolve(x, skip.shape[-1])) + skip
    head = layers.Conv2D(class_count, 1, activation="softmax")
    return keras.Model(images, head(convolve(x, width)))


def compute_defect_loss(masks, probabilities):
    """Cross-entropy plus Dice loss. Under cross-entropy alone, small defects are not learned."""
    dice = keras.losses.dice(keras.ops.cast(masks, "float32"), probabilities[..., 1])
    return keras.losses.sparse_categorical_crossentropy(masks, probabilities) + dice


def train_and_score(recipe, seed, splits, args):
    keras.utils.set_random_seed(seed)
    x, y = splits["train"]
    class_count = int(y[y != args.ignore_class].max()) + 1
    network = build_unet(x.shape[1:], class_count, args.width)
    model = ksa.SelectAugment(network, **RECIPES[recipe]())
    rate = keras.optimizers.schedules.CosineDecay(0.01, args.epochs * (len(x) // BATCH_SIZE))
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=args.ignore_class)
    model.compile(keras.optimizers.Adam(rate), compute_defect_loss if class_count == 2 else loss)
    ticks = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ticks.append(time.process_time())
    )
    model.fit(
        generate_batches(x, y, recipe, seed),
        epochs=args.epochs,
        shuffle=False,
        steps_per_epoch=len(x) // BATCH_SIZE,
        validation_data=splits["val"],
        validation_freq=args.epochs + 1,  # only the default selector reads it
        callbacks=[timer],
        verbose=0,
    )
    result = {"recipe": recipe, "seed": seed}
    for name in ("val", "test"):
        images, masks = splits[name]
        metric = keras.metrics.MeanIoU(class_count, ignore_class=args.ignore_class)
        metric.update_state(masks, model.predict(images, verbose=0).argmax(axis=-1))
        result[f"{name}_miou"] = round(100 * float(metric.result()), 2)
    result["cpu_seconds_per_epoch"] = round(float(np.median(np.diff(ticks))), 3)
    if recipe == "default":
        operations = model.report().operations.values()
        result["in_use"] = {op.name: round(op.strength, 2) for op in operations if op.in_use}
        result["harm"] = {op.name: round(op.harm, 2) for op in operations if op.harm is not None}
    return result


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("archive", type=Path)
    parser.add_argument("--ignore-class", type=int)
    parser.add_argument("--downscale", type=int, default=1)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=80)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    args = parser.parse_args()
    splits = load_splits(args.archive, args.downscale)
    for seed in args.seeds:
        for recipe in args.recipes:
            print(json.dumps(train_and_score(recipe, seed, splits, args)), flush=True)
            keras.backend.clear_session()


if __name__ == "__main__":
    main()
