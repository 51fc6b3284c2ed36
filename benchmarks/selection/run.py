"""Compare one run of the default with fixed recipes. Finished runs are not run again.

python benchmarks/selection/run.py --data DATA --methods default
python benchmarks/selection/tables.py

Each line of `--out` holds the accuracies of one run, under its evaluation weights if "averaged" is
true, and otherwise under the weights and statistics that plain Keras would end on.
"""

import argparse
import json
import time
from pathlib import Path

import joblib
import keras
import numpy as np
from scenarios import DESIGN, METHODS, RECIPES, SCENARIOS, Scenario
from tables import RESULTS_PATH, read_results

import keras_selectaugment as ksa


def load_splits(name, directory):
    cache = joblib.Memory(directory / "cache", verbose=0)
    return cache.cache(Scenario.load_splits)(SCENARIOS[name], directory)


def build_optimizer(scenario, step_count):
    if not scenario.has_schedule:
        return keras.optimizers.Adam(scenario.adam_rate)
    peak, warmup_steps = scenario.adam_rate or 0.1, step_count // 4
    schedule = keras.optimizers.schedules.CosineDecay(
        peak / 25, step_count - warmup_steps, warmup_target=peak, warmup_steps=warmup_steps
    )
    if scenario.adam_rate:
        return keras.optimizers.AdamW(schedule, weight_decay=0.01)
    return keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True)


class Trainer:
    """Trains one method on one scenario. It compiles once: a seed resets every variable."""

    def __init__(self, scenario, method, splits, is_averaged=True):
        self.scenario, self.method, self.splits = scenario, method, splits
        self.is_averaged, (self.x, self.y) = is_averaged, splits["train"]
        self.model = self.build_model(0)
        self.model.compile(
            build_optimizer(scenario, len(self.y) // scenario.batch_size * scenario.epochs),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    def build_model(self, seed):
        keras.utils.set_random_seed(seed)
        network = self.scenario.network(self.x.shape[1:], int(self.y.max()) + 1)
        arguments = METHODS[self.method](self.scenario)
        return ksa.SelectAugment(network, seed=seed, average_weights=self.is_averaged, **arguments)

    def train(self, seed):
        """Return the CPU seconds of `fit`."""
        model, scenario = self.model, self.scenario
        initial_variables = self.build_model(seed).variables
        for variable, initial in zip(model.variables, initial_variables, strict=True):
            variable.assign(initial)
        for variable in model.optimizer.variables:
            if variable.name != "learning_rate":
                variable.assign(np.zeros(variable.shape))
        stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        start = time.process_time()
        model.fit(
            self.x,
            self.y,
            scenario.batch_size,
            scenario.epochs,
            callbacks=[stop] if scenario.stops_early else [],
            validation_data=self.splits["validation"],
            validation_freq=1 if scenario.stops_early else [],  # nothing else reads `val_loss`
            verbose=0,
        )
        return time.process_time() - start

    def evaluate(self, split_name):
        images, labels = self.splits[split_name]
        padded = np.resize(images, (-(-len(images) // 250), 250, *images.shape[1:]))  # one shape
        outputs = np.concatenate([self.model.predict_on_batch(batch) for batch in padded])
        is_correct = outputs[: len(labels)].argmax(axis=1) == labels
        result = {split_name: round(100 * is_correct.mean(), 2)}
        if self.scenario.reports_classes:
            by_class = np.bincount(labels, is_correct) / np.bincount(labels)
            result[f"{split_name}_classes"] = np.round(100 * by_class, 1).tolist()
        return result


def append_result(path, result):
    with path.open("a") as file:
        print(json.dumps(result), file=file)


def run_method(name, method, is_averaged, options):
    scenario, key = SCENARIOS[name], {"scenario": name, "method": method, "averaged": is_averaged}
    results = [result for result in read_results(options.out) if options.split in result]
    finished = {result["seed"] for result in results if key.items() <= result.items()}
    if not (seeds := [seed for seed in options.seeds if seed not in finished]):
        return
    trainer = Trainer(scenario, method, load_splits(name, options.data), is_averaged)
    for seed in seeds:
        run = key | {"seed": seed, "seconds": round(trainer.train(seed), 1)}
        append_result(options.out, run | trainer.evaluate(options.split))
        if method in RECIPES and not scenario.stops_early:  # averaging did not affect training
            trainer.model.selection.average.swap_out(trainer.model.build_backend())
            append_result(options.out, run | {"averaged": False} | trainer.evaluate(options.split))


def build_parser(description, scenarios, output_path):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the data sets")
    parser.add_argument("--out", type=Path, default=output_path)
    parser.add_argument("--scenarios", nargs="+", default=list(scenarios), choices=SCENARIOS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="design on dev")
    return parser


def main():
    parser = build_parser(__doc__, DESIGN, RESULTS_PATH)
    parser.add_argument("--methods", nargs="+", default=[*RECIPES, "default"], choices=METHODS)
    options = parser.parse_args()
    options.out.touch()
    for name in options.scenarios:
        for method in options.methods:
            if method != "flip" or SCENARIOS[name].get_safe_flips():
                run_method(name, method, True, options)
                if method in RECIPES:
                    run_method(name, method, False, options)


if __name__ == "__main__":
    main()
