"""AutoAugment's controller: an LSTM that emits a policy choice by choice, trained by PPO."""

import keras
import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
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


class _ControllerNetwork(keras.Model):
    """Maps choices `(batch_size, 30)` to autoregressive log-probabilities `(..., 30, 16)`."""

    def __init__(self) -> None:
        super().__init__(name="controller", dtype="float32")
        self.embedding = keras.layers.Embedding(_TOKEN_COUNT, LSTM_UNITS, dtype="float32")
        self.lstm = keras.layers.LSTM(LSTM_UNITS, return_sequences=True, dtype="float32")
        self.heads = keras.layers.EinsumDense(
            "btu,tuv->btv", _VALID_MASK.shape, bias_axes="tv", dtype="float32"
        )

    def call(self, choices: Tensor) -> Tensor:
        tokens = choices + _TOKEN_OFFSETS
        previous_tokens = ops.pad(tokens[:, :-1], [[0, 0], [1, 0]])
        logits = self.heads(self.lstm(self.embedding(previous_tokens)))
        return ops.log_softmax(ops.where(_VALID_MASK, logits, -1e9))


class Controller:
    """The LSTM, its optimizer and the reward baseline."""

    def __init__(self, seed: int = 0) -> None:
        self.network = _ControllerNetwork()
        self.network(np.zeros((1, len(CHOICE_SIZES)), "int32"))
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
        old_log_probabilities = np.take_along_axis(
            self.network.predict_on_batch(choices), choices[..., None], axis=-1
        )[..., 0]
        advantages = (rewards - baseline)[:, None]
        targets = np.stack(np.broadcast_arrays(choices, old_log_probabilities, advantages), axis=-1)
        for _ in range(STEPS_PER_UPDATE):
            self.network.train_on_batch(choices, targets.astype("float32"))
        for reward in rewards:
            baseline = BASELINE_DECAY * baseline + (1 - BASELINE_DECAY) * float(reward)
        self.baseline = baseline
