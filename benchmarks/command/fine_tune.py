"""The default of `selectaugment train`, beside the linear head that it starts from.

    python benchmarks/command/fine_tune.py flowers OUT --train-size 400 --validation-size 100 --test
    python benchmarks/command/fine_tune.py signs.npz OUT --network small-cnn --test

Only --test shows test accuracies. Finished runs are kept. There is no export, audit or report, so
neither TensorFlow nor Optuna is needed.
"""

import argparse
import json
import statistics
from pathlib import Path

from keras_selectaugment import runs
from keras_selectaugment.runs import builders, plan
from keras_selectaugment.runs.evaluation import score_split
from keras_selectaugment.runs.execution import train_model
from keras_selectaugment.runs.linear_head import fit_linear_head
from keras_selectaugment.runs.recipes import resolve_settings


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    for name in ("network", "pretrained", "weights", "resize", "selector"):
        parser.add_argument(f"--{name}")
    for name in ("train-size", "validation-size", "test-size", "image-size"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("epochs", "trained-blocks", "batch-size"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--hardware", choices=plan.BUDGETS, help="plan for this, not this machine")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--test", action="store_true")
    return vars(parser.parse_args())


def main():
    options = parse_arguments()
    directory, hardware, seeds, show_test = map(options.pop, ("out", "hardware", "seeds", "test"))
    data, results = plan.load_run_data(resolve_settings(**options), hardware=hardware), []
    print(f"{len(data.train)} training, {len(data.validation)} validation, {len(data.test)} test")
    for seed in seeds:
        settings = plan.apply_plan(resolve_settings(seed=seed, **options), data, hardware)
        if seed == seeds[0]:
            print(plan.describe_plan(settings, data), flush=True)
        run = train_model(settings, runs.Run(directory / f"seed{seed}"), data, watch=False)
        results.append({k: v for k, v in run.result.items() if show_test or "test" not in k})
        curve = [round(logs["val_accuracy"], 3) for logs in run.history if "val_accuracy" in logs]
        print(f"seed {seed}: {json.dumps(results[-1])}; validation {curve}", flush=True)

    if show_test and settings.head_first:
        classifier = builders.build_network(settings, data.shape, data.num_classes)
        classifier.set_weights(fit_linear_head(classifier, data, data.validation, settings)[0])
        scores = score_split(classifier, data.test)
        print(f"linear head: test_accuracy {100 * scores.accuracy:.1f}")
    for metric in ("test_accuracy", "test_balanced_accuracy") if show_test else ("val_accuracy",):
        values = [100 * result[metric] for result in results]
        deviation = statistics.stdev(values) if len(seeds) > 1 else float("nan")
        print(f"{metric} {statistics.fmean(values):.1f} +- {deviation:.1f}, {len(seeds)} seeds")


if __name__ == "__main__":
    main()
