"""Check the default's report in short fine-tunings on data whose safe flips are known.

    python benchmarks/selection/calibration.py --data DATA

After each run, every operation's harm is measured again on up to 1,000 test images.
"""

from pathlib import Path

import numpy as np
from run import Trainer, append_result, build_parser, load_splits
from scenarios import CALIBRATION, FLIPS, SCENARIOS
from scipy.special import softmax
from tables import print_table, read_results

from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.augment.tuned.sampling import CONTINUOUS_OPERATIONS, NAMES

# By the first word of a scenario's name.
SAFE_FLIPS = {"oriented": FLIPS, "cifar": FLIPS[:1]}
HARMFUL_FLIPS = {"signs": FLIPS, "cifar": FLIPS[1:]}
BATCH_SIZE = 250


def compute_confidences(model, images, labels, magnitudes):
    pool, outputs = model._session.step.pool, []
    for start in range(0, len(images), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        arguments = np.int32([0, start]), np.ones(BATCH_SIZE, bool), magnitudes[batch], Targets()
        outputs.append(model.predict_on_batch(pool.apply(np.float32(images[batch]), *arguments)[0]))
    probabilities = softmax(np.concatenate(outputs), axis=1)
    return probabilities[np.arange(len(labels)), labels] - 1 / probabilities.shape[1]


def measure_harm(model, images, labels, operations):
    """Return each operation's harm at its tested strength, with every class weighted equally."""
    shape, generator, harm = (len(labels), len(NAMES)), np.random.default_rng(0), {}
    clean = compute_confidences(model, images, labels, np.zeros(shape, "float32"))
    for operation in operations:
        magnitudes, weights = np.zeros(shape, "float32"), 1 / np.bincount(labels)[labels]
        fractions = generator.random(len(labels)) if operation.name in CONTINUOUS_OPERATIONS else 1
        magnitudes[:, NAMES.index(operation.name)] = operation.tested_strength * fractions
        if operation.name in FLIPS:
            weights *= ~np.isin(labels, list(map(int, operation.spared)))
        augmented = compute_confidences(model, images, labels, magnitudes)
        harm[operation.name] = float(weights @ (clean - augmented) / (weights @ clean))
    return harm


def run_scenario(name, options):
    finished = {r["seed"] for r in read_results(options.out) if r["scenario"] == name}
    splits = load_splits(name, options.data)
    count = min(len(splits[options.split][1]) // BATCH_SIZE * BATCH_SIZE, options.test_count)
    trainer = Trainer(SCENARIOS[name], "default", splits)
    for seed in (seed for seed in options.seeds if seed not in finished):
        trainer.train(seed)
        operations = trainer.model.report().operations
        measured = [operation for operation in operations.values() if operation.harm_interval]
        harm = measure_harm(
            trainer.model, *(part[:count] for part in splits[options.split]), measured
        )
        entries = {key: o._asdict() | {"test_harm": harm.get(key)} for key, o in operations.items()}
        append_result(options.out, {"scenario": name, "seed": seed, "operations": entries})


def print_summary(results):
    def select_flips(flips):
        kinds = ((run, run["scenario"].split("-")[0]) for run in results)
        return [run["operations"][name] for run, kind in kinds for name in flips.get(kind, ())]

    def is_covered(operation):
        low, high = operation["harm_interval"]
        return low - 1e-4 <= operation["test_harm"] <= high + 1e-4

    safe, harmful = select_flips(SAFE_FLIPS), select_flips(HARMFUL_FLIPS)
    measured = [o for r in results for o in r["operations"].values() if o["harm_interval"]]
    outcomes = {
        "Safe flips in use": [operation["in_use"] for operation in safe],
        "Harmful flips in use": [operation["in_use"] for operation in harmful],
        "Safe flips that name a class": [o["worst_class"] is not None for o in safe],
        "Intervals that cover the test harm": list(map(is_covered, measured)),
    }
    rows = [[name, f"{sum(each)} of {len(each)}"] for name, each in outcomes.items()]
    print_table([["Outcome", "Count"], *rows])


def main():
    parser = build_parser(__doc__, CALIBRATION, Path(__file__).with_name("calibration.jsonl"))
    parser.add_argument("--test-count", type=int, default=1000)
    options = parser.parse_args()
    options.out.touch()
    for name in options.scenarios:
        run_scenario(name, options)
    print_summary(read_results(options.out))


if __name__ == "__main__":
    main()
