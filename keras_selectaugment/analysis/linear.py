"""A linear classifier on fixed features."""

import numpy as np
from sklearn.linear_model import LogisticRegression

ABSENT_CLASS_BIAS = -20.0


def fit_linear_classifier(
    features: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    l2_penalty: float = 1.0,
    sample_weight: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `kernel` and `bias` of a logistic regression with logits `features @ kernel + bias`.

    At least two classes must occur in `labels`. A class without samples gets a probability near 0.
    `l2_penalty` weighs the L2 term against the summed loss. The features are first scaled to a
    fixed total variance, so one value suits every network.
    """
    mean = features.mean(axis=0)
    # The lower bound keeps the kernel finite if the features are constant.
    scale = max(features.std(), 1e-3) * (features.shape[1] / 512) ** 0.5
    # Dividing the sample weights equals `alpha=l2_penalty`, which scikit-learn 1.10 introduced.
    weights = (np.ones(len(labels)) if sample_weight is None else sample_weight) / l2_penalty
    regression = LogisticRegression(max_iter=1000).fit((features - mean) / scale, labels, weights)
    # With two classes, scikit-learn has coefficients for the second only.
    classes = regression.classes_[-len(regression.coef_) :]
    kernel, bias = np.zeros((features.shape[1], class_count)), np.zeros(class_count)
    kernel[:, classes], bias[classes] = regression.coef_.T / scale, regression.intercept_
    bias[np.setdiff1d(np.arange(class_count), labels)] = ABSENT_CLASS_BIAS
    return kernel, bias - mean @ kernel
