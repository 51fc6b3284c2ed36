"""SelectAugment as published, and the paper's learned baselines."""

import keras

from keras_selectaugment.augment.validation import check_integer
from keras_selectaugment.selectors.paper import algorithm, variants
from keras_selectaugment.selectors.protocol import ActionSpace, Component, Selector
from keras_selectaugment.selectors.scheduled import RandomOperation, RandomSamples


@keras.saving.register_keras_serializable("keras_selectaugment")
class Paper(Selector):
    """Hierarchical A2C: a parent samples the ratio, and a child takes its top samples.

    Args:
        intervals: The ratio pool is `{0, 1/intervals, ..., 1}`.
        parent_learning_rate: Of the parent's Adam.
        child_learning_rate: Of the child's and the operation policy's, before cosine decay.
        feature_layer: Name of the layer whose output is the child's state. By default the state
            is the input of the classifier's last layer with weights.
    """

    name = "paper"
    probes_each_batch = True

    def __init__(
        self,
        intervals: int = 10,
        parent_learning_rate: float = 1e-5,
        child_learning_rate: float = 1e-3,
        feature_layer: str | None = None,
    ) -> None:
        intervals = check_integer("intervals", intervals, 1)
        super().__init__(
            intervals=intervals,
            parent_learning_rate=parent_learning_rate,
            child_learning_rate=child_learning_rate,
            feature_layer=feature_layer,
        )
        self.parent = algorithm.Parent(intervals, parent_learning_rate)
        self.child_learning_rate = child_learning_rate
        self.feature_layer = feature_layer

    def build_sample_components(self) -> list[Component]:
        return [self.parent, algorithm.Child(self.child_learning_rate)]

    def build_components(self, actions: ActionSpace) -> list[Component]:
        member_count = len(actions.names)
        policy = variants.OperationPolicy(member_count, self.child_learning_rate)
        return [*self.build_sample_components(), policy if member_count > 1 else RandomOperation(1)]


@keras.saving.register_keras_serializable("keras_selectaugment")
class OnlyParent(Paper):
    """The paper's parent, with random samples."""

    name = "only_parent"

    def build_sample_components(self) -> list[Component]:
        return [self.parent, RandomSamples()]


@keras.saving.register_keras_serializable("keras_selectaugment")
class OnlyChild(Paper):
    """No parent: a binary action for each sample as one joint action, with the batch's reward."""

    name = "only_child"

    def build_sample_components(self) -> list[Component]:
        return [variants.JointSamples(self.child_learning_rate)]


@keras.saving.register_keras_serializable("keras_selectaugment")
class OnlineRL(Paper):
    """A learned probability for each sample, sampled, with each sample rewarded for itself."""

    name = "online_rl"

    def build_sample_components(self) -> list[Component]:
        return [variants.IndependentSamples(self.child_learning_rate)]
