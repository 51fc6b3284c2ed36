"""SelectAugment for Keras 3: image augmentation that tunes itself during `fit`."""

from keras_selectaugment import augment, networks, selectors, tasks
from keras_selectaugment.model import SelectAugment, Selection

__version__ = "0.2.0"
__all__ = ["SelectAugment", "Selection", "augment", "networks", "selectors", "tasks"]
