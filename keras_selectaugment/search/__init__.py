"""Search for an AutoAugment policy on your own images. See docs/search.md."""

from keras_selectaugment.search.figures import plot_operations, plot_rewards
from keras_selectaugment.search.samplers import PPOSampler
from keras_selectaugment.search.settings import Settings
from keras_selectaugment.search.study import Result, search_policy

__all__ = ["PPOSampler", "Result", "Settings", "plot_operations", "plot_rewards", "search_policy"]
