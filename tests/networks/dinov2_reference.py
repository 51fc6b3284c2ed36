"""Writes dinov2_reference.npz with the reference implementation. Needs torch and transformers."""

from pathlib import Path

import numpy as np

SIZES = ((28, 28), (42, 70))


def make_images(height, width):
    y, x, channel = np.indices((height, width, 3))
    waves = [np.sin(x / (3 + channel + index)) * np.cos(y / (5 - index)) for index in range(2)]
    return np.rint(127.5 + 127.5 * np.stack(waves)).astype("uint8")


def main():
    import torch
    from transformers import Dinov2Model

    model, features = Dinov2Model.from_pretrained("facebook/dinov2-small").eval(), {}
    for height, width in SIZES:
        pixels = (make_images(height, width) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        with torch.no_grad():
            tokens = model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).last_hidden_state
        features[f"{height}x{width}"] = np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)])
    np.savez(Path(__file__).with_suffix(".npz"), **features)


if __name__ == "__main__":
    main()
