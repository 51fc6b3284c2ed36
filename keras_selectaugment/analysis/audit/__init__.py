"""The data audit: duplicates, near-duplicates and suspected wrong labels."""

from keras_selectaugment.analysis.audit.label_scores import FEATURE_RESOLUTION, compute_features
from keras_selectaugment.analysis.audit.report import audit_data

__all__ = ["FEATURE_RESOLUTION", "audit_data", "compute_features"]
