"""What a target is: how it moves, its loss under mixing, and the score of one sample.

Pass one of these as the `task` of `SelectAugment`. `base.py` has their interface.
"""

from keras_selectaugment.tasks.boxes import Boxes
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.tasks.dense_regression import DenseRegression
from keras_selectaugment.tasks.embedding import Embedding
from keras_selectaugment.tasks.keypoints import Keypoints
from keras_selectaugment.tasks.regression import Regression
from keras_selectaugment.tasks.segmentation import Segmentation

__all__ = [
    "Boxes",
    "Classification",
    "DenseRegression",
    "Embedding",
    "Keypoints",
    "Regression",
    "Segmentation",
]
