"""Measure the near-duplicate search and the wrong-label detection of `selectaugment audit`.

    python benchmarks/command/audit.py duplicates flowers.tar steel.npz --fixed-camera flowers.tar
    python benchmarks/command/audit.py scale cifar10.npz
    python benchmarks/command/audit.py labels flowers.tar trashnet.tar --cache features

A data set is an .npz, or a .tar of JPEG files in class directories. `labels` needs cleanlab.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
from audit_data import KINDS, make_fixed_camera_views, make_near_duplicate, read_images
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[2]))

from keras_selectaugment.data import duplicates
from keras_selectaugment.data.duplicates import SIGNATURE_SIZE, compute_signature


def count_pairs(*keys):
    """Return the number of pairs of samples that are equal in all `keys`."""
    counts = np.unique(keys, axis=1, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def measure_duplicates(name, images, labels, planted_count, seed):
    """Print pairwise precision and recall. Any pair that was not planted counts as false."""
    generator, count = np.random.default_rng(seed), len(images)
    origins = np.r_[:count, :planted_count]
    signatures = np.empty((len(origins), SIGNATURE_SIZE), "uint8")
    for index, origin in enumerate(origins):
        image = images[origin]
        if index >= count:
            image = make_near_duplicate(image, KINDS[origin % len(KINDS)], generator)
        signatures[index] = compute_signature(image)
    start = time.process_time()
    clusters, _ = duplicates.cluster_near_duplicates(signatures, labels[origins])
    seconds = time.process_time() - start
    is_found = clusters[count:] == clusters[:planted_count]
    by_kind = ", ".join(
        f"{kind} {is_found[i :: len(KINDS)].mean():.1%}" for i, kind in enumerate(KINDS)
    )
    print(
        f"{name}: {count:,} + {planted_count:,} images, "
        f"precision {count_pairs(clusters, origins) / count_pairs(clusters):.1%}, "
        f"recall {is_found.mean():.1%} ({by_kind}), "
        f"{count_pairs(clusters[:count])} pairs among the originals, "
        f"largest cluster {np.bincount(clusters).max()}, search {seconds:.1f} CPU s",
        flush=True,
    )


def run_duplicates(options):
    for path in options.data:
        images, labels = read_images(path, options.count or 3000, options.seed)
        measure_duplicates(Path(path).stem, images, labels, len(images) // 4, options.seed)
    if options.fixed_camera:
        images, _ = read_images(options.fixed_camera, 804, options.seed)
        generator = np.random.default_rng(options.seed)
        views = [
            make_fixed_camera_views(images[i], images[4 + i :: 4], generator) for i in range(4)
        ]
        views = [view for group in zip(*views, strict=True) for view in group]
        measure_duplicates("fixed cameras", views, np.arange(800) // 4 % 2, 200, options.seed)


def run_scale(options):
    """Search a quarter, a half and all of `count` images."""
    count = options.count or 60_000
    images, labels = read_images(options.data[0], count, options.seed)
    for size in (count // 4, count // 2, count):
        subset = images[: size * 9 // 10]
        measure_duplicates(size, subset, labels[: len(subset)], size // 10, options.seed)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def load_features(path, count, skip, resolution, cache):
    from keras_selectaugment.networks.dinov2 import FEATURE_BLOCKS, compute_features

    file = Path(cache, f"{Path(path).stem}-{count}-{skip}-{resolution}.npz")
    if not file.exists():
        images, labels = (values[skip:] for values in read_images(path, skip + count))
        size = resolution, resolution
        pixels = np.array([i.convert("RGB").resize(size, Image.Resampling.BICUBIC) for i in images])
        features = compute_features(
            np.array_split(pixels, max(1, len(pixels) // 50)), None, FEATURE_BLOCKS
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, features=features, labels=labels)
    with np.load(file) as arrays:
        return arrays["features"], arrays["labels"].astype(int)


def redraw_labels(labels, seed):
    """Return `labels` with a tenth replaced by another class, and the mask of those."""
    generator, class_count = np.random.default_rng(seed), labels.max() + 1
    is_wrong = generator.permutation(len(labels)) < len(labels) // 10
    shifts = generator.integers(1, class_count, len(labels))
    return np.where(is_wrong, (labels + shifts) % class_count, labels), is_wrong


def run_labels(options):
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    from keras_selectaugment.analysis.audit import label_scores

    def run_cleanlab(features, labels, l2_penalty):
        features = (features - features.mean(0)) / features.std(0) / features.shape[1] ** 0.5
        model = LogisticRegression(max_iter=1000)
        weights = {"sample_weight": np.full(len(labels), 1 / l2_penalty)}
        probabilities = cross_val_predict(
            model, features, labels, method="predict_proba", params=weights
        )
        return find_label_issues(labels, probabilities, n_jobs=1)

    methods = {
        "audit": lambda x, y: label_scores.score_labels(x, y, np.arange(len(y))).suspect_mask,
        "cleanlab, penalty 0.2": lambda x, y: run_cleanlab(x, y, 0.2),
        "cleanlab, penalty 0.02": lambda x, y: run_cleanlab(x, y, 0.02),
    }
    for path in options.data:
        features, labels = load_features(
            path, options.count or 1000, options.skip, options.resolution, options.cache
        )
        for name, find_suspects in methods.items():
            results, clean_count = [], find_suspects(features, labels).sum()
            for seed in range(options.seed, options.seed + 3):
                noisy_labels, is_wrong = redraw_labels(labels, seed)
                is_suspect = find_suspects(features, noisy_labels)
                results.append([is_wrong[is_suspect].mean(), is_suspect[is_wrong].mean()])
            mean, spread = 100 * np.mean(results, axis=0), 100 * np.std(results, axis=0, ddof=1)
            print(
                f"{Path(path).stem}, {name}: precision {mean[0]:.0f} +- {spread[0]:.0f}%, "
                f"recall {mean[1]:.0f} +- {spread[1]:.0f}%, {clean_count} of the given labels",
                flush=True,
            )


if __name__ == "__main__":
    commands = {"duplicates": run_duplicates, "scale": run_scale, "labels": run_labels}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--count", type=int, help="the number of images of each data set")
    parser.add_argument("--skip", type=int, default=0, help="images that `labels` skips first")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fixed-camera", help="photos from which to simulate four fixed cameras")
    parser.add_argument("--resolution", type=int, default=98, help="of DINOv2's input")
    parser.add_argument("--cache", default="features", help="the directory of cached features")
    arguments = parser.parse_args()
    commands[arguments.command](arguments)
