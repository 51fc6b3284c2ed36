"""SelectAugment (Lin et al. 2023) in the paper's order: parent, child, reward, A2C.

Equation numbers are the paper's.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_selectaugment.augment.tuned.sampling import CLASS_BUCKETS
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors import protocol
from keras_selectaugment.selectors.paper import perceptron
from keras_selectaugment.selectors.paper.perceptron import compute_entropy, sample_actions
from keras_selectaugment.selectors.protocol import Choice, Component, Observation, State

_TOP_CLASSES = 8


# 1. The parent policy: how many samples?


class Parent(Component):
    """Samples the ratio from `{0, 1/n, ..., 1}`, given the labels and the state of training."""

    def __init__(self, intervals: int, learning_rate: float) -> None:
        self.intervals, self.learning_rate = intervals, learning_rate
        self.a2c = A2C("parent", (_TOP_CLASSES + 10, 64, 64), intervals + 1)

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return self.a2c.build_state(generator) | {"parent/mean_loss": np.zeros(2)}  # mean, count

    def encode_observation(self, observation: Observation) -> Tensor:
        assert observation.clean is not None
        # The frequencies of the most common classes encode any labels in a fixed width.
        buckets = observation.classes[:, 0] % CLASS_BUCKETS
        counts = ops.segment_sum(ops.ones_like(observation.valid_mask), buckets, CLASS_BUCKETS)
        frequencies = ops.top_k(counts, _TOP_CLASSES)[0] / ops.sum(counts)
        scores = observation.clean.probability, observation.clean.margin
        statistics = ops.mean, ops.std, ops.min, ops.max
        response = [statistic(values) for values in scores for statistic in statistics]
        mean_loss = observation.state["parent/mean_loss"][0]
        status = [observation.progress.completed_fraction, ops.log1p(mean_loss)]
        return ops.concatenate([frequencies, ops.stack(status + response)])[None]

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        logits = self.a2c.actor(observation.state, self.encode_observation(observation))
        ratio = ops.stack([sample_actions(logits, observation.seed)[0], self.intervals])
        return choice._replace(ratio=ratio), {"log/policy_entropy": compute_entropy(logits)}

    def learn(self, observation: Observation, choice: Choice) -> State:
        def evaluate_action(logits: Tensor) -> tuple[Tensor, Tensor]:
            actions = ops.arange(self.intervals + 1, dtype="int32")
            return ops.log_softmax(logits[0]), actions == choice.ratio[0]

        inputs = self.encode_observation(observation)
        reward = ops.mean(compute_sample_rewards(observation, choice))
        updates = self.a2c.update(
            observation, inputs, inputs, evaluate_action, reward, self.learning_rate
        )
        assert observation.clean and observation.augmented
        losses = ops.where(choice.selected, observation.augmented.loss, observation.clean.loss)
        mean, count = ops.unstack(observation.state["parent/mean_loss"], 2)
        mean = mean + (ops.mean(losses) - mean) / (count + 1)
        return updates | {"parent/mean_loss": ops.stack([mean, count + 1])}


# 2. The child policy: which samples?


class Child(Component):
    """Scores each sample's deep features and takes the K highest. Its policy is their softmax."""

    def __init__(self, learning_rate: float, name: str = "child", actions: int = 1) -> None:
        self.learning_rate = learning_rate
        self.a2c = A2C(name, (protocol.FEATURE_WIDTH, 32), actions, weight_decay=5e-4)

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return self.a2c.build_state(generator)

    def compute_logits(self, observation: Observation) -> Tensor:
        return self.a2c.actor(observation.state, perceptron.standardize(observation.features))

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        scores = self.compute_logits(observation)[:, 0]
        return choice._replace(selected=protocol.build_top_mask(scores, choice.ratio)), {}

    def evaluate_action(self, logits: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
        """Return log-probabilities, and a mask of those that belong to the action."""
        return ops.log_softmax(logits[:, 0]), choice.selected

    def build_critic_example(self, features: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critic's input, and the reward that it is to predict."""
        return ops.mean(features, axis=0, keepdims=True), ops.mean(rewards)

    def learn(self, observation: Observation, choice: Choice) -> State:
        features = perceptron.standardize(observation.features)
        rewards = compute_sample_rewards(observation, choice)
        critic_inputs, reward = self.build_critic_example(features, rewards)
        fraction = observation.progress.completed_fraction
        rate = self.learning_rate * (1 + ops.cos(math.pi * fraction)) / 2
        evaluate_action = functools.partial(self.evaluate_action, choice=choice)
        return self.a2c.update(observation, features, critic_inputs, evaluate_action, reward, rate)


# 3. The reward, of both.


def compute_sample_rewards(observation: Observation, choice: Choice) -> Tensor:
    """Equation 3, per sample: `(l(clean) - l(selected)) + (l(augmented) - l(selected))`."""
    assert observation.clean and observation.augmented
    clean, augmented = observation.clean.loss, observation.augmented.loss
    selected = ops.where(choice.selected, augmented, clean)
    return (clean + augmented - 2 * selected) * observation.valid_mask


# 4. Advantage actor-critic, one step long, at each level.


def compute_critic_loss(reward: Tensor, value: Tensor) -> Tensor:
    """Equations 6 and 9: `A^2` with `A = r - V(s)`, averaged if there are several."""
    return ops.mean(ops.square(reward - value))


def compute_actor_loss(log_probabilities: Tensor, action_mask: Tensor, advantage: Tensor) -> Tensor:
    """Equations 7 and 10: `-sum_i log pi(a_i | s) * A` where `action_mask` is True."""
    return -ops.sum(ops.where(action_mask, log_probabilities * ops.stop_gradient(advantage), 0.0))


class A2C:
    def __init__(self, name: str, widths: tuple, actions: int, weight_decay: float = 0.0) -> None:
        self.actor = perceptron.Perceptron(f"{name}_actor", (*widths, actions), weight_decay)
        self.critic = perceptron.Perceptron(f"{name}_critic", (*widths, 1), weight_decay)

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        logs = {"log/reward": np.zeros(()), "log/policy_entropy": np.zeros(())}
        return self.actor.build_state(generator) | self.critic.build_state(generator) | logs

    def update(
        self,
        observation: Observation,
        actor_inputs: Tensor,
        critic_inputs: Tensor,
        evaluate_action: Callable[[Tensor], tuple[Tensor, Tensor]],
        reward: Tensor,
        learning_rate: Tensor,
    ) -> State:
        """Take an Adam step for the actor, and one for the critic."""
        advantage = reward - self.critic(observation.state, critic_inputs)[:, 0]

        def evaluate_actor(logits: Tensor) -> Tensor:
            return compute_actor_loss(*evaluate_action(logits), advantage)

        def evaluate_critic(values: Tensor) -> Tensor:
            return compute_critic_loss(reward, values[:, 0])

        actor = self.actor.apply_adam(observation, actor_inputs, evaluate_actor, learning_rate)
        critic = self.critic.apply_adam(observation, critic_inputs, evaluate_critic, learning_rate)
        return actor | critic | {"log/reward": ops.mean(reward)}
