"""Writes torchvision_boxes.json: what torchvision's transforms make of some boxes.

It needs torchvision, which the tests do not: python tests/augment/torchvision_boxes.py
"""

import json
from pathlib import Path

import torch
import torchvision
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

SIZE = 40, 64
BOXES = [[10, 8, 30, 20], [0, 0, 64, 40], [40.5, 21.25, 60, 38], [28, 17, 33, 24]]
SHEAR = torch.tensor(0.3).atan().rad2deg().item()


def transform_affine(boxes, angle=0.0, translate=(0, 0), shear=(0.0, 0.0), center=None):
    return functional.affine(boxes, angle, list(translate), 1.0, list(shear), center=center)


def main():
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=SIZE, clamping_mode="hard")
    # The two signs of each operation at level 9, as torchvision's AutoAugment calls them.
    results = {
        "rotate": [functional.rotate(boxes, sign * 30.0) for sign in (-1, 1)],
        "shear_x": [transform_affine(boxes, shear=(s * SHEAR, 0), center=[0, 0]) for s in (-1, 1)],
        "shear_y": [transform_affine(boxes, shear=(0, s * SHEAR), center=[0, 0]) for s in (-1, 1)],
        "translate_x": [
            transform_affine(boxes, translate=(s * 64 * 150 / 331, 0)) for s in (-1, 1)
        ],
        "crop": [functional.resized_crop(boxes, 6, 12, 28, 40, [21, 50])],
    }
    results["crop"].append(functional.horizontal_flip(results["crop"][0]))
    content = {"torchvision": torchvision.__version__, "size": SIZE, "boxes": BOXES}
    content |= {
        key: torch.stack(v).double().round(decimals=3).tolist() for key, v in results.items()
    }
    Path(__file__).with_suffix(".json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    main()
