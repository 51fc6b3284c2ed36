"""The other libraries that are timed."""

import os
import random
from collections.abc import Callable

import keras
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from keras_selectaugment.augment import OPERATIONS, load_policy
from keras_selectaugment.backend.kernels import JAX

from .tools import is_installed

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it goes online
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def build_keras_layers(name: str) -> dict[str, keras.Layer]:
    """Return the `keras.layers` and KerasCV counterparts of our layer `name`."""
    layers = {
        "RandAugment": lambda: keras.layers.RandAugment(num_ops=2),
        "CutMix": keras.layers.CutMix,
        "RandomErasing": keras.layers.RandomErasing,
        "MixUp": keras.layers.MixUp,
    }
    counterparts = {"keras.layers": layers[name]()}
    if not JAX and is_installed("keras_cv"):  # its augmentations need the TensorFlow backend
        from keras_cv import layers as cv

        layers = {
            "RandAugment": lambda: cv.RandAugment((0, 255), augmentations_per_image=2),
            "CutMix": cv.CutMix,
            "RandomErasing": lambda: cv.RandomCutout(0.5, 0.5),
            "MixUp": cv.MixUp,
        }
        counterparts["KerasCV"] = layers[name]()
    return counterparts


def _apply_pillow_operation(image: Image.Image, name: str, level: float) -> Image.Image:
    amount, gray = random.choice((-1, 1)) * level / 9, (128,) * len(image.mode)
    shift = 150 / 331 * amount
    matrices = {
        "shear_x": (1, 0.3 * amount, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, 0.3 * amount, 1, 0),
        "translate_x": (1, 0, shift * image.width, 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, shift * image.height),
    }
    if name in matrices:
        return image.transform(image.size, Image.Transform.AFFINE, matrices[name], fillcolor=gray)
    if name == "rotate":
        return image.rotate(30 * amount, fillcolor=gray)
    if name == "posterize":
        return ImageOps.posterize(image, 8 - round(4 * level / 9))
    if name == "solarize":
        return ImageOps.solarize(image, 255 * (1 - level / 9))
    if name in ("color", "contrast", "brightness", "sharpness"):
        return getattr(ImageEnhance, name.title())(image).enhance(1 + 0.9 * amount)
    return getattr(ImageOps, name.replace("_", ""))(image)


def _build_pillow_runner(name: str, images: np.ndarray) -> Callable[[], object]:
    """The same operations, sampled with the same probabilities, image by image."""
    policy, choices = load_policy("cifar10"), [None, *OPERATIONS[:13]]
    sample_operations = {
        "AutoAugment": lambda: [
            (op, v) for op, p, v in random.choice(policy) if random.random() < p
        ],
        "RandAugment": lambda: [(random.choice(choices), 5) for _ in range(2)],
        "TrivialAugment": lambda: [(random.choice(choices), random.randrange(10))],
    }[name]

    def augment_image(array: np.ndarray) -> np.ndarray:
        image = Image.fromarray(array.squeeze())
        for operation, level in sample_operations():
            if operation:
                image = _apply_pillow_operation(image, operation, level)
        return np.asarray(image)

    return lambda: np.stack([augment_image(array) for array in images], dtype="float32")


def _build_albumentations_runner(name: str, images: np.ndarray) -> Callable[[], object]:
    """It has no such policies, so these are its nearest operations, sampled uniformly."""
    import albumentations as A

    warps = [{"shear": {"x": (-10, 10), "y": 0}}, {"shear": {"x": 0, "y": (-10, 10)}}]
    warps += [
        {"translate_percent": {axis: (-0.25, 0.25), other: 0}} for axis, other in ("xy", "yx")
    ]
    operations = [
        A.NoOp(p=1),
        *(A.Affine(**warp, interpolation=0, fill=128, p=1) for warp in warps),
        A.Rotate(17, interpolation=0, fill=128, p=1),
        A.ColorJitter(brightness=0, contrast=0, saturation=0.5, hue=0, p=1),
        A.RandomBrightnessContrast(0, 0.5, p=1),
        A.RandomBrightnessContrast(0.5, 0, p=1),
        *(kind(p=1) for kind in (A.Sharpen, A.Posterize, A.Solarize, A.AutoContrast, A.Equalize)),
    ]
    transform = A.SomeOf(operations, n=2 if name == "RandAugment" else 1, replace=True)
    if name == "Tuned":
        _, height, width, _ = images.shape
        shift = A.Pad((width // 8, height // 8), border_mode=2), A.RandomCrop(height, width)
        transform = A.Compose([*shift, A.HorizontalFlip(), transform])
    return lambda: np.stack([transform(image=x)["image"] for x in images], dtype="float32")


def _build_torchvision_runner(name: str, images: np.ndarray, device: str) -> Callable[[], object]:
    import torch
    from torchvision.transforms import v2

    transform = {
        "AutoAugment": v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        "RandAugment": v2.RandAugment(magnitude=17),
        "TrivialAugment": v2.TrivialAugmentWide(),
    }[name]
    batch = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(device)
    return lambda: torch.stack([transform(image) for image in batch]).float()[0, 0, 0, 0].item()


def build_per_image_runners(name: str, images: np.ndarray) -> dict[str, Callable]:
    """Return a runner, from uint8 to float32, for each library that draws image by image."""
    runners = {} if name == "Tuned" else {"Pillow": _build_pillow_runner(name, images)}
    if is_installed("albumentations") and name != "AutoAugment":
        runners["Albumentations"] = _build_albumentations_runner(name, images)
    if is_installed("torchvision") and name != "Tuned":
        import torch

        runners["torchvision"] = _build_torchvision_runner(name, images, "cpu")
        if torch.cuda.is_available():
            runners["torchvision, GPU"] = _build_torchvision_runner(name, images, "cuda")
    return runners


def build_imagenet_runners(images: np.ndarray, labels: np.ndarray) -> dict[str, Callable]:
    """Return runners for torchvision's recipe, on tensors and on Pillow's images."""
    if not is_installed("torchvision"):
        return {}
    import torch
    from torchvision.transforms import v2

    first = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    first.append(v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR))
    last = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    last.append(v2.RandomErasing(0.1))
    classes, class_count = torch.from_numpy(labels.argmax(axis=1)), labels.shape[1]
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.2, num_classes=class_count), v2.CutMix(num_classes=class_count)]
    )

    def build_runner(inputs: object, *steps: Callable) -> Callable[[], object]:
        transform = v2.Compose(steps)
        return lambda: mix(torch.stack([transform(image) for image in inputs]), classes)

    tensors, pil_images = torch.from_numpy(images).permute(0, 3, 1, 2), map(Image.fromarray, images)
    return {
        "torchvision on tensors": build_runner(tensors, *first, *last),
        "torchvision on Pillow": build_runner(list(pil_images), *first, v2.PILToTensor(), *last),
    }
