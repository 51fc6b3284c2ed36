"""Labelled images: reading, decoding, duplicate search, splits and batches."""

from keras_selectaugment.data.decoding import DecodeConfig
from keras_selectaugment.data.loading import load_data, load_evaluation_data
from keras_selectaugment.data.splits import Data, Split

__all__ = ["Data", "DecodeConfig", "Split", "load_data", "load_evaluation_data"]
