"""Search for policies on reduced CIFAR-10 or 1,000 MNIST digits, and train with the results.

    python benchmarks/command/search.py cifar10 cifar10.npz OUT search scratch:random:20 fast:ppo:60
    python benchmarks/command/search.py cifar10 cifar10.npz OUT train none published fast:ppo:60
    python benchmarks/command/search.py cifar10 cifar10.npz OUT report [--test]

A search is named REWARD:SAMPLER:TRIALS. Every stage resumes. Times are CPU seconds. The report
shows accuracy on held-out training samples that no search has used; --test shows test accuracy.
"""

import argparse
import dataclasses
import json
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import optuna
from scipy.stats import spearmanr

from keras_selectaugment.augment.policies.tables import load_policy
from keras_selectaugment.search import Settings, search_policy
from keras_selectaugment.search.ablations import random_policy
from keras_selectaugment.search.child import (
    IDENTITY_POLICY,
    ChildNetwork,
    build_scratch_reward,
    split_dataset,
)

# The number of samples for the search, the number held out from it, and its settings.
TASKS = {
    "cifar10": (2000, 5000, Settings(train_size=1000, flip=True, padding=4)),
    "digits": (1000, 500, Settings()),
}
FINAL_EPOCHS = {"cifar10": 60, "digits": 100}
SEEDS = (1, 2, 3)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def append_record(path, **record):
    with path.open("a") as file:
        print(json.dumps(record), file=file)


def run_search(name, search_dataset, settings, output_directory):
    reward, sampler, trials = name.split(":")
    study_directory = output_directory / f"{reward}-{sampler}"
    log_path, policy_path = output_directory / "trials.jsonl", output_directory / f"{name}.json"
    start_time, call_count = time.process_time(), 0

    def log_trial(study):
        nonlocal start_time, call_count
        # The first trial's time includes building and compiling, and the shared child.
        if call_count:
            trial, now = study.trials[-1], time.process_time()
            append_record(
                log_path,
                search=f"{reward}:{sampler}",
                number=trial.number,
                accuracy=trial.value,
                loss=trial.user_attrs["loss"],
                seconds=now - start_time,
            )
            print(f"{name}: trial {trial.number}, accuracy {trial.value:.4f}", flush=True)
            start_time = now
        call_count += 1

    if not policy_path.exists():
        settings = dataclasses.replace(settings, reward=reward, sampler=sampler)
        x, y = search_dataset.x_train, search_dataset.y_train
        search_policy(x, y, study_directory, int(trials), settings, progress=log_trial)
        policy_path.write_bytes((study_directory / "policy.json").read_bytes())


def get_policy(name, seed, output_directory):
    if name == "none":
        return 5 * IDENTITY_POLICY
    if name == "random":
        return random_policy(25, seed)
    return load_policy("cifar10" if name == "published" else output_directory / f"{name}.json")


def train_policies(names, search_dataset, data, settings, epochs, output_directory):
    """Train on the search's training samples, from seeds that no search has used."""
    log_path = output_directory / "final.jsonl"
    completed = {(record["policy"], record["seed"]) for record in read_records(log_path)}
    dataset = split_dataset(search_dataset.x_train, search_dataset.y_train, settings)
    dataset = dataset._replace(x_val=search_dataset.x_val, y_val=search_dataset.y_val)
    for seed in SEEDS:
        child = ChildNetwork(dataset, dataclasses.replace(settings, seed=seed, epochs=epochs))
        compute_reward = build_scratch_reward(child)
        for name in names:
            if (name, seed) not in completed:
                held_out = compute_reward(get_policy(name, seed, output_directory), None).accuracy
                child.dataset = dataset._replace(x_val=data["x_test"], y_val=data["y_test"])
                test, child.dataset = child.evaluate().accuracy, dataset
                append_record(log_path, policy=name, seed=seed, held_out=held_out, test=test)


def print_report(output_directory, column):
    trials, final_accuracies = defaultdict(list), defaultdict(list)
    for record in read_records(output_directory / "trials.jsonl"):
        trials[record["search"]].append(record)
    for record in read_records(output_directory / "final.jsonl"):
        final_accuracies[record["policy"]].append(100 * record[column])
    print(f"| Policy | {column} accuracy, mean +- s.d. | Seeds | Search, CPU s |")
    for name, values in final_accuracies.items():
        search_name, _, count = name.rpartition(":")
        records = trials[search_name][: int(count)] if search_name else []
        seconds = sum(record["seconds"] for record in records)
        spread = np.std(values, ddof=1) if len(values) > 1 else np.nan
        print(f"| {name} | {np.mean(values):.2f} +- {spread:.2f} | {len(values)} | {seconds:.0f} |")
    # Random search proposes the same policies under both rewards.
    pairs = list(zip(trials["scratch:random"], trials["fast:random"], strict=False))
    if len(pairs) > 2:
        rho, p = spearmanr([(full["accuracy"], fast["accuracy"]) for full, fast in pairs])
        print(f"Fast against from scratch, {len(pairs)} policies: Spearman {rho:.2f} (p = {p:.2g})")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path, help="an .npz with x_train, y_train, x_test, y_test")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("stage", choices=["search", "train", "report"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--test", action="store_true")
    args = parser.parse_args()
    if args.stage == "report":
        return print_report(args.output_directory, "test" if args.test else "held_out")

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    args.output_directory.mkdir(parents=True, exist_ok=True)
    sample_count, held_out_count, settings = TASKS[args.task]
    data = dict(np.load(args.data))
    sizes = Settings(train_size=sample_count, validation_size=held_out_count)
    search_dataset = split_dataset(data["x_train"], data["y_train"], sizes)
    if args.stage == "train":
        return train_policies(
            args.names,
            search_dataset,
            data,
            settings,
            FINAL_EPOCHS[args.task],
            args.output_directory,
        )
    for name in args.names:
        run_search(name, search_dataset, settings, args.output_directory)


if __name__ == "__main__":
    main()
