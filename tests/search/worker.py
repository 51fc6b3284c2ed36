"""A search worker for the tests, with a reward that costs nothing.

    python worker.py URL NAME TRIALS LOG

It prints "ready", waits for a line, and opens the study. It prints "trial" inside each trial and
waits for another line (or the end of input), so that a test decides how the workers interleave.
Last, it prints a digest of its controller's weights.
"""

import hashlib
import json
import sys

from keras_selectaugment.search import Settings
from keras_selectaugment.search.child import Score
from keras_selectaugment.search.study import open_study, run_trials

url, name, trials, log_path = sys.argv[1:]


def wait_for_input(message):
    print(message, flush=True)
    sys.stdin.readline()


def compute_reward(policy, on_midpoint):
    wait_for_input("trial")
    accuracy = sum(operation[1] for sub_policy in policy for operation in sub_policy) / 10
    with open(log_path, "a") as file:
        print(json.dumps([policy, accuracy]), file=file)
    return Score(accuracy, 0.0)


wait_for_input("ready")
settings = Settings(sampler="ppo")
study = open_study(url, name, settings)
run_trials(study, compute_reward, int(trials), settings)
study.sampler.update_controller(study)
weights = study.sampler.controller.network.get_weights()
print(hashlib.sha256(b"".join(w.tobytes() for w in weights)).hexdigest())
