"""The Optuna samplers that propose policies: AutoAugment's PPO controller, TPE and random."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from optuna import Study
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from keras_selectaugment.rng import Tensor
from keras_selectaugment.search import space
from keras_selectaugment.search.space import CHOICE_SIZES

# Published values (Cubuk et al. 2019).
LSTM_UNITS = 100
MAX_INITIAL_WEIGHT = 0.1
LEARNING_RATE = 0.00035
ENTROPY_WEIGHT = 1e-5
BASELINE_DECAY = 0.95
# Values that the paper does not state. `CLIP_RANGE` is the usual value for PPO.
TRIALS_PER_UPDATE = 10
STEPS_PER_UPDATE = 4
CLIP_RANGE = 0.2

# Each value of each choice is a separate token, with a separate embedding and output weights.
# Token 0 starts the sequence.
_TOKEN_OFFSETS = (1 + np.cumsum(CHOICE_SIZES) - CHOICE_SIZES).astype("int32")
_TOKEN_COUNT = 1 + int(CHOICE_SIZES.sum())
_VALID_MASK = np.arange(CHOICE_SIZES.max()) < CHOICE_SIZES[:, None]
SAMPLER_NAMES = ("ppo", "tpe", "random")


def compute_ppo_loss(targets: Tensor, log_probabilities: Tensor) -> Tensor:
    """Return `-min(r * A, clip(r) * A) - ENTROPY_WEIGHT * entropy`, of shape `(batch_size, 30)`.

    Args:
        targets: Shape `(batch_size, 30, 3)`: the choice, its log-probability before the update,
            and the advantage `A`.
        log_probabilities: Shape `(batch_size, 30, 16)`. `r` is the ratio of the choice's current
            probability to its probability before the update.
    """
    choices, old_log_probabilities, advantages = ops.unstack(targets, 3, axis=-1)
    one_hot = ops.one_hot(ops.cast(choices, "int32"), _VALID_MASK.shape[1], dtype="float32")
    ratios = ops.exp(ops.sum(one_hot * log_probabilities, axis=-1) - old_log_probabilities)
    clipped_ratios = ops.clip(ratios, 1 - CLIP_RANGE, 1 + CLIP_RANGE)
    objective = ops.minimum(ratios * advantages, clipped_ratios * advantages)
    entropy = -ops.sum(ops.exp(log_probabilities) * log_probabilities, axis=-1)
    return -objective - ENTROPY_WEIGHT * entropy


def _build_network() -> keras.Model:
    """Map choices `(batch_size, 30)` to autoregressive log-probabilities `(..., 30, 16)`."""
    choices = keras.Input((len(CHOICE_SIZES),), dtype="int32")
    previous_tokens = ops.pad((choices + _TOKEN_OFFSETS)[:, :-1], [[0, 0], [1, 0]])
    x = layers.Embedding(_TOKEN_COUNT, LSTM_UNITS, dtype="float32")(previous_tokens)
    x = layers.LSTM(LSTM_UNITS, return_sequences=True, dtype="float32")(x)
    x = layers.EinsumDense("btu,tuv->btv", _VALID_MASK.shape, bias_axes="tv", dtype="float32")(x)
    return keras.Model(choices, ops.log_softmax(ops.where(_VALID_MASK, x, -1e9)), name="controller")


class Controller:
    """An LSTM that emits a policy choice by choice, with its optimizer and reward baseline."""

    def __init__(self, seed: int = 0) -> None:
        self.network = _build_network()
        rng = np.random.default_rng(seed)
        for weight in self.network.weights:
            weight.assign(rng.uniform(-MAX_INITIAL_WEIGHT, MAX_INITIAL_WEIGHT, weight.shape))
        self.network.compile(keras.optimizers.Adam(LEARNING_RATE), compute_ppo_loss)
        self.baseline: float | None = None

    def sample_choices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample `count` policies autoregressively, as choices of shape `(count, 30)`."""
        choices = np.zeros((count, len(CHOICE_SIZES)), "int32")
        for index in range(len(CHOICE_SIZES)):
            logits = self.network.predict_on_batch(choices)[:, index]
            choices[:, index] = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
        return choices

    def update_weights(self, choices: np.ndarray, rewards: np.ndarray) -> None:
        """Run one PPO update on `choices` `(batch_size, 30)` and `rewards` `(batch_size,)`."""
        choices = choices.astype("int32")
        baseline = float(rewards.mean()) if self.baseline is None else self.baseline
        predictions = self.network.predict_on_batch(choices)
        old_log_probabilities = np.take_along_axis(predictions, choices[..., None], axis=-1)[..., 0]
        advantages = (rewards - baseline)[:, None]
        targets = np.stack(np.broadcast_arrays(choices, old_log_probabilities, advantages), axis=-1)
        for _ in range(STEPS_PER_UPDATE):
            self.network.train_on_batch(choices, targets.astype("float32"))
        for reward in rewards:
            baseline = BASELINE_DECAY * baseline + (1 - BASELINE_DECAY) * float(reward)
        self.baseline = baseline


class PPOSampler(BaseSampler):
    """AutoAugment's LSTM controller as an Optuna sampler, for `search.space.suggest_policy`.

    The sampler stores no state outside the study. The controller's weights are a function of
    `seed` and of the finished trials in order of completion, so a resumed search and every worker
    compute the same weights. It is not thread-safe: use one sampler for each process.

    Example:

    ```python
    from keras_selectaugment.search.space import suggest_policy

    study = optuna.create_study(direction="maximize", sampler=PPOSampler(seed=0))
    study.optimize(lambda trial: train_and_evaluate(suggest_policy(trial)), n_trials=60)
    ```
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.controller = Controller(seed)
        self._processed_trial_numbers: list[int] = []

    def update_controller(self, study: Study) -> None:
        """Train the controller on each full batch of finished trials that it has not processed."""
        finished = space.get_finished_trials(study)
        trials = sorted(finished, key=lambda trial: (trial.datetime_complete, trial.number))
        trial_numbers = [trial.number for trial in trials]
        processed_count = len(self._processed_trial_numbers)
        if trial_numbers[:processed_count] != self._processed_trial_numbers:
            # Clock skew between workers has inserted a trial before the processed ones.
            self.controller = Controller(self.seed)
            self._processed_trial_numbers, processed_count = [], 0
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        for start in range(processed_count, len(trials) - TRIALS_PER_UPDATE + 1, TRIALS_PER_UPDATE):
            batch = trials[start : start + TRIALS_PER_UPDATE]
            values = [each.value if each.state == TrialState.COMPLETE else None for each in batch]
            rewards = sign * np.array(values, float)
            valid_mask = np.isfinite(rewards)
            if valid_mask.any():  # A pruned trial gets the minimum reward of its batch.
                rewards[~valid_mask] = rewards[valid_mask].min()
                choices = np.array([space.encode_params(trial.params) for trial in batch])
                self.controller.update_weights(choices, rewards)
            self._processed_trial_numbers += [trial.number for trial in batch]

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, Any]:
        return space.DISTRIBUTIONS

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict) -> dict:
        self.update_controller(study)
        rng = np.random.default_rng([self.seed, trial.number])
        return space.decode_params(self.controller.sample_choices(1, rng)[0])

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: object
    ) -> Any:
        raise ValueError(
            "`PPOSampler` samples only the parameters of `search.space.suggest_policy`. "
            f"Received: param_name={param_name!r}"
        )


def get_trial_sampler(study: Study, name: str, seed: int, trial_number: int) -> BaseSampler:
    """Return the sampler called `name` for one trial of `study`.

    Optuna's built-in samplers get a new seed for each trial. With one seed for the whole search,
    every worker and every resumed search would repeat the same proposals.
    """
    if name == "ppo":
        return study.sampler if isinstance(study.sampler, PPOSampler) else PPOSampler(seed)
    trial_seed = int(np.random.SeedSequence([seed, trial_number]).generate_state(1)[0])
    return TPESampler(seed=trial_seed) if name == "tpe" else RandomSampler(seed=trial_seed)
