"""The child with other actions: SelectAugment+, and the paper's learned baselines."""

from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.paper.algorithm import Child
from keras_selectaugment.selectors.paper.perceptron import compute_entropy, sample_actions
from keras_selectaugment.selectors.protocol import Choice, Observation, State


class OperationPolicy(Child):
    """SelectAugment+: samples a member of the pool for each sample."""

    def __init__(self, member_count: int, learning_rate: float) -> None:
        super().__init__(learning_rate, "operation", member_count)

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        operation = sample_actions(self.compute_logits(observation), observation.seed)
        return choice._replace(operation=operation), {}

    def evaluate_action(self, logits: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
        return gather_actions(ops.log_softmax(logits), choice.operation), choice.selected


class JointSamples(Child):
    """Samples a binary action for each sample, as one action with the batch's reward."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__(learning_rate, "rows", 2)

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        logits = self.compute_logits(observation)
        logs = {"log/policy_entropy": compute_entropy(logits)}
        return choice._replace(selected=sample_actions(logits, observation.seed) == 1), logs

    def evaluate_action(self, logits: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
        actions = ops.cast(choice.selected, "int32")
        return gather_actions(ops.log_softmax(logits), actions), actions >= 0


class IndependentSamples(JointSamples):
    """The same actions, with a separate reward and value estimate for each sample."""

    def build_critic_example(self, features: Tensor, rewards: Tensor) -> tuple[Tensor, Tensor]:
        return features, rewards


def gather_actions(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[i, index[i]]` for each sample `i`."""
    chosen = index[:, None] == ops.arange(values.shape[1], dtype="int32")
    return ops.sum(ops.where(chosen, values, 0.0), axis=1)
