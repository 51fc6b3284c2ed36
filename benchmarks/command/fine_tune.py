"""The accuracy, time and memory of `selectaugment train`, and whether its figures are true.

    python benchmarks/command/fine_tune.py train trashnet OUT -- --epochs 0
    python benchmarks/command/fine_tune.py train signs.npz OUT --seeds 0 -- --test-size 500
    python benchmarks/command/fine_tune.py unknown OUT/seed0 flowers waste
    python benchmarks/command/fine_tune.py coverage OUT/seed0

Of a directory of class directories, each seed draws 500 labelled photos and 500 test photos. What
follows `--` goes to the command. Finished runs are kept.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np

PHOTO_COUNT = 500


def list_photos(directory, seed):
    photos = sorted(Path(directory).resolve().rglob("*.jpg"))
    return random.Random(seed).sample(photos, len(photos))


def link_subset(source, directory, seed):
    for index, photo in enumerate(list_photos(source, seed)[: 2 * PHOTO_COUNT]):
        link = directory / ("train", "test")[index // PHOTO_COUNT] / photo.parent.name / photo.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(photo)
    return directory


def measure_run(options, seed):
    data, run = options.data[0], Path(options.data[1], f"seed{seed}")
    if not (path := run.with_suffix(".json")).exists():
        if Path(data).is_dir():
            data = link_subset(data, run.with_name(f"photos{seed}"), seed)
        arguments = ["train", "--data", data, "--out", run, "--seed", str(seed), *options.options]
        process = subprocess.Popen([sys.executable, "selectaugment.py", *arguments])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"The command failed for seed {seed}.")
        cost = {"cpu": round(usage.ru_utime + usage.ru_stime), "gigabytes": usage.ru_maxrss / 1e6}
        path.write_text(json.dumps(json.loads((run / "result.json").read_text()) | cost))
    return json.loads(path.read_text())


def run_training(options):
    results = [measure_run(options, seed) for seed in options.seeds]
    for key in ("test_accuracy", "cpu", "gigabytes", "kept"):
        print(key, [result.get(key) for result in results])


def run_unknown(options):
    """Print the flagged fraction of a run's own test photos, and of 100 photos of other kinds."""
    from keras_selectaugment import runs

    run = runs.Run(options.data[0])
    print(f"own kind: {run.read_arrays('scores')['unknown'].mean():.1%}")
    predict = runs.Predictor(run)
    for directory in options.data[1:]:
        flags = [each.unknown for each in predict(*list_photos(directory, 0)[:100])]
        print(f"{Path(directory).name}: {np.mean(flags):.0%}")


def run_coverage(options):
    """Cross-validate 150 of a run's photos, and compare with their head on all the others."""
    from keras_selectaugment.analysis.linear import FOLD_VARIANCE_FACTOR
    from keras_selectaugment.runs import Run, linear_head, plan

    run = Run(options.data[0])
    samples, task = plan.load_run_data(run.settings, run).join_splits(), run.task
    features, rows = linear_head.load_features(run, samples), []
    for seed in range(100):
        order = np.random.default_rng(seed).permutation(len(samples))
        own, is_other = order[:150], ~np.isin(samples.groups, samples.groups[order[:150]])
        arguments = features[own], samples.take(own), task
        scores = linear_head.cross_validate_head(*arguments)
        outputs = linear_head.fit_head(*arguments)(features[is_other])
        accuracy = task.score(outputs, samples.take(is_other)).accuracy
        low, high = scores.compute_interval(samples.groups[own], False, FOLD_VARIANCE_FACTOR)
        rows.append([low <= accuracy <= high, scores.accuracy, accuracy])
    print("covered {:.0%}, estimate {:.1%}, on the others {:.1%}".format(*np.mean(rows, axis=0)))


if __name__ == "__main__":
    commands = {"train": run_training, "unknown": run_unknown, "coverage": run_coverage}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    end = [*sys.argv, "--"].index("--")
    arguments = parser.parse_args(sys.argv[1:end], argparse.Namespace(options=sys.argv[end + 1 :]))
    commands[arguments.command](arguments)
