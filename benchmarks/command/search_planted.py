"""The samplers on a planted optimum. The reward is the fraction of the 30 choices that match it.

    python benchmarks/command/search_planted.py --trials 60 --seeds 5
    python benchmarks/command/search_planted.py --trials 1000 --seeds 2 --samplers random ppo

The samplers see the reward with noise. The table has the true reward of the last tenth of the
trials, and of the five that would be concatenated.
"""

import argparse

import numpy as np
import optuna

from keras_selectaugment.search import Settings, space
from keras_selectaugment.search.child import Score
from keras_selectaugment.search.samplers import SAMPLER_NAMES
from keras_selectaugment.search.space import get_best_trials
from keras_selectaugment.search.study import run_trials


def run_search(sampler, trials, noise, seed):
    rng = np.random.default_rng([seed, 2**31])
    optimum = np.array(space.decode_policy(rng.integers(space.CHOICE_SIZES)), object)

    def compute_true_reward(policy):
        return np.mean(np.array(policy, object) == optimum)

    def compute_reward(policy, on_midpoint):
        return Score(compute_true_reward(policy) + rng.normal(0, noise), 0.0)

    study = optuna.create_study(direction="maximize")
    run_trials(study, compute_reward, trials, Settings(sampler=sampler, seed=seed))
    groups = study.get_trials(deepcopy=False)[-max(1, trials // 10) :], get_best_trials(study)
    return [
        np.mean([compute_true_reward(space.get_trial_policy(trial)) for trial in group])
        for group in groups
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--noise", type=float, default=0.05)
    parser.add_argument("--samplers", nargs="+", default=SAMPLER_NAMES)
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("| Sampler | Last tenth, mean +- s.d. | Best five |")
    for sampler in args.samplers:
        runs = np.array(
            [run_search(sampler, args.trials, args.noise, seed) for seed in range(args.seeds)]
        )
        cells = (f"{column.mean():.3f} +- {column.std(ddof=1):.3f}" for column in runs.T)
        print("|", " | ".join([sampler, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
