"""Print the tables of docs/results.md from the results of `run.py`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from data import PAIRS
from scenarios import FINE_TUNINGS, RECIPES, SCRIPTS, SET_ASIDE, TUNED

RESULTS_PATH = Path(__file__).with_name("results.jsonl")
GROUPS = {
    "Keras's defaults": SCRIPTS,
    "Set aside": SET_ASIDE,
    "Tuned, from scratch": TUNED,
    "Fine-tuning": FINE_TUNINGS,
}


def read_results(path):
    return list(map(json.loads, path.read_text().splitlines()))


def print_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def format_scores(scores):
    spread = f" ± {np.std(scores, ddof=1):.1f}" if len(scores) > 1 else ""
    return f"{np.mean(scores):.1f}{spread}"


def print_leads(title, names, scores):
    """`scores` holds the accuracy of each seed, by scenario, method and whether it is averaged."""
    headings = "Nothing", "Averaging alone", "Best recipe", "Best averaged", "Default"
    rows = [[title, *headings, "Lead", "Over averaged"]]
    all_leads = []
    for name in (name for name in names if scores[name, "default", True]):
        default, cells, leads = scores[name, "default", True], [], []
        for is_averaged in (False, True):
            runs = {recipe: scores[name, recipe, is_averaged] for recipe in RECIPES}
            best = max(filter(runs.get, runs), key=lambda recipe: np.mean(runs[recipe]))
            cells.append(f"{best} {format_scores(runs[best])}")
            leads.append(np.mean(default) - np.mean(runs[best]))
        plain = (format_scores(scores[name, "nothing", flag]) for flag in (False, True))
        rows.append([name, *plain, *cells, format_scores(default), *map("{:+z.1f}".format, leads)])
        all_leads.append(leads)
    if len(all_leads) > 1:
        medians = map("**{:+z.1f}**".format, np.median(all_leads, axis=0))
        rows.append(["**Median**", *[""] * len(headings), *medians])
    if all_leads:
        print_table(rows)


def print_planted_pairs(results, split):
    groups, by_method = PAIRS | {"the other six": [1, 3, 4, 5, 6, 9]}, defaultdict(list)
    for result in results:
        if result["scenario"] == "planted" and result["averaged"]:
            by_method[result["method"]].append(np.array(result[f"{split}_classes"]))
    rows = [
        [method, *(format_scores([run[[*g]].mean() for run in runs]) for g in groups.values())]
        for method, runs in by_method.items()
    ]
    if rows:
        print_table([["Accuracy, %", *groups], *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS_PATH)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    options = parser.parse_args()
    results = [result for result in read_results(options.results) if options.split in result]
    scores = defaultdict(list)
    for result in results:
        scores[result["scenario"], result["method"], result["averaged"]].append(
            result[options.split]
        )
    for title, names in GROUPS.items():
        print_leads(title, names, scores)
    print_planted_pairs(results, options.split)


if __name__ == "__main__":
    main()
